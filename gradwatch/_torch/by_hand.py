"""For `gradwatch run`: notices and follows a loop that updates its weights without an optimizer."""

import zlib
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradwatch._core.patch import patch
from gradwatch._core.replaying import is_replaying
from gradwatch._torch import devices, private
from gradwatch._torch.capture.edges import walk
from gradwatch._torch.capture.intercept import is_own_work, unheard
from gradwatch._torch.loop import TorchWatch

MOST_VALUES = 2**16  # of each weight
DENSE_LOOKS = 31  # passes, after which one in as many is looked at; a prime, so that each of a loop's passes has a turn
REMEMBERED_LOOKS = 3  # models may take turns
CHANGES_BESIDE_AN_OPTIMIZER = 4  # sharpness-aware training moves the weights between the passes of one update


class ByHand:
    """Stands in for the optimizer. Nothing shows when such a loop writes its weights, so each pass is an update."""

    def __init__(self, watch: TorchWatch) -> None:
        self._watch = watch
        self._is_in_backward = False
        # Around the engine's call, where the recording of the pass is complete.
        for name, wrapper in (("backward", self._on_backward), ("grad", self._on_grad)):
            undo = patch(torch.autograd, name, torch.compiler.disable(wrapper), private.keep_out_of_dynamo)
            watch.on_close.callback(undo)

    @property
    def _is_the_loops_own(self) -> bool:
        return not (self._is_in_backward or is_replaying() or is_own_work() or private.is_tracing())

    def _on_backward(self, proceed: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if not self._is_the_loops_own:
            return proceed(*args, **kwargs)
        weights = list(self._watch.model.parameters().values())
        before = _marks(weights)
        self._run_pass(proceed, *args, **kwargs)
        self._update([weight for weight, old, new in zip(weights, before, _marks(weights), strict=True) if old != new])

    def _on_grad(self, proceed: Callable[..., Any], outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """The checks read `.grad`, so the gradients are put there for as long as those take."""
        if not self._is_the_loops_own:
            return proceed(outputs, inputs, *args, **kwargs)
        if not isinstance(inputs, Tensor | Mapping | tuple):
            inputs = tuple(inputs)  # it may be a generator
        result = self._run_pass(proceed, outputs, inputs, *args, **kwargs)
        watched = set(map(id, self._watch.model.parameters().values()))
        pairs = zip(private.tree_leaves(inputs), private.tree_leaves(result), strict=False)
        with private.without_function_modes():
            given = [(each, new, each.grad) for each, new in pairs if id(each) in watched and _fits(new, each)]
        try:
            _set_gradients((weight, new) for weight, new, _ in given)
            self._update([weight for weight, _, _ in given])
        finally:
            _set_gradients((weight, old) for weight, _, old in given)
        return result

    def _run_pass(self, proceed: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            self._is_in_backward = True
            return proceed(*args, **kwargs)
        finally:
            self._is_in_backward = False

    def _update(self, reached: list[Tensor]) -> None:
        if reached:
            self._watch.before_update(self, None, False, reached)
            self._watch.after_update(self, 0)


def _fits(gradient: Tensor | None, weight: Tensor) -> bool:
    """Not one that the loss will be computed from, nor a batch of them."""
    return gradient is not None and not gradient.requires_grad and gradient.shape == weight.shape


def _set_gradients(pairs: Iterable[tuple[Tensor, Tensor | None]]) -> None:
    with private.without_function_modes():
        for weight, gradient in pairs:
            weight.grad = gradient


def _marks(weights: Sequence[Tensor]) -> list[object]:
    """They change as a pass writes the gradients."""
    with private.without_function_modes():
        return [None if each.grad is None else (id(each.grad), private.version(each.grad)) for each in weights]


class Look(NamedTuple):
    """At the leaves of one backward pass."""

    checksums: dict[int, int]
    """By `id`, since torch cannot swap a tensor that has a weak reference."""
    held: list[Tensor]
    """Those that may be a batch, so that the next batch cannot get the same `id`."""


class HandUpdates:
    """A backward pass alone shows no training: it may be for a saliency map or a warm-up. Changing weights do."""

    def __init__(self) -> None:
        self.idle_passes = 0
        """Those since the last update that a watch saw."""
        self._most_passes = 0
        self._passes = 0
        self._changes = 0
        self._looks: deque[Look] = deque(maxlen=REMEMBERED_LOOKS)

    def note_update(self) -> None:
        self._most_passes = max(self._most_passes, self.idle_passes)
        self.idle_passes = 0
        self._forget()

    def note_pass(self, roots: Sequence[Any], has_optimizer: bool) -> list[Tensor]:
        """As a pass begins. Returns the weights, once they have been seen to change without an update."""
        self.idle_passes += 1
        self._passes += 1
        usual_passes = 2 * self._most_passes + (1 if has_optimizer else 0)
        if not _is_looked_at(self.idle_passes - usual_passes) or devices.is_capturing():
            return []
        with unheard():
            leaves = list(filter(_is_readable, _leaves(roots)))
            checksums = {id(leaf): _checksum(leaf) for leaf in leaves}
        earlier = {key: checksum for look in self._looks for key, checksum in look.checksums.items()}
        lasting = [leaf for leaf in leaves if id(leaf) in earlier]
        changed = sum(checksums[id(leaf)] != earlier[id(leaf)] for leaf in lasting)
        self._looks.append(Look(checksums, [leaf for leaf in leaves if type(leaf) is Tensor]))
        # A layer may also change a weight of its own, as an embedding with `max_norm` does.
        if changed > (len(lasting) // 2 if has_optimizer else 0):
            self._changes += 1
        if self._changes < (CHANGES_BESIDE_AN_OPTIMIZER if has_optimizer else 1):
            return []
        self._forget()
        return lasting

    def newcomers(self, roots: Sequence[Any], watch: TorchWatch) -> list[Tensor]:
        """Once the loop is known to update by hand: the parameters of a pass that reaches some unwatched ones."""
        if not (_is_looked_at(self._passes) or _is_looked_at(self.idle_passes - 1)):
            return []
        with unheard():
            reached: list[Tensor] = [leaf for leaf in _leaves(roots) if isinstance(leaf, nn.Parameter)]
        return [] if set(map(id, reached)) <= set(map(id, watch.model.parameters().values())) else reached

    def _forget(self) -> None:
        self._changes = 0
        self._looks.clear()


def _is_looked_at(number: int) -> bool:
    return number > 0 and (number < DENSE_LOOKS or number % DENSE_LOOKS == 0)


def _leaves(roots: Sequence[Any]) -> list[Tensor]:
    nodes = walk(root.grad_fn for root in roots if isinstance(root, Tensor))
    return [node.variable for node in nodes if node.name() == "torch::autograd::AccumulateGrad"]  # type: ignore[attr-defined]


def _is_readable(leaf: Tensor) -> bool:
    """FSDP frees the storage under its parameters, and a sum of a distributed tensor is a collective."""
    if type(leaf) not in (Tensor, nn.Parameter) or private.is_transformed(leaf):
        return False
    is_dense = leaf.layout is torch.strided and not (leaf.is_meta or leaf.is_nested)
    return is_dense and leaf.untyped_storage().nbytes() > 0


def _checksum(leaf: Tensor) -> int:
    """Of the bytes, so that no change is lost in rounding and a NaN equals itself."""
    values = leaf.detach().flatten()[:MOST_VALUES].clone(memory_format=torch.contiguous_format)
    return zlib.crc32(values.cpu().view(torch.uint8).numpy().tobytes())
