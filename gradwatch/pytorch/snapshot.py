"""Saves a step's starting state, and puts a disposable copy of it in place of the live state for a replay.

The modules themselves are not copied, only what they hold. So closures, hooks and compiled graphs that refer to a
module all see the copy, and a model that `deepcopy` refuses is no obstacle. Live tensors are never written to.
"""

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gradwatch import memory, signals
from gradwatch.pytorch import graph, private
from gradwatch.pytorch.ambient import RandomStates, global_generators
from gradwatch.pytorch.intercept import rebuilt
from gradwatch.pytorch.reach import LARGEST_BORROWED, Content, Holder, Reach, same
from gradwatch.records import NotCheckable
from gradwatch.taps import overridden

# Constants beyond this many bytes in all are taken for a data set. Replays share them, unless the step writes to them.
MOST_COPIED = {True: 2**30, False: 2**26}  # by whether they are owned
# At the peak of a confirmation: weights, gradients and running sums, at training's precision and in float64.
BYTES_PER_WEIGHT = 80

Convert = Callable[[Tensor, Tensor], Tensor]
"""From a live tensor and its saved value to a new tensor for the replay."""


def size_of(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size() if tensor.layout == torch.strided else 0


def require_memory(needed: float, device: torch.device) -> None:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        memory.require(needed, torch.cuda.mem_get_info(device)[0] + cached)
    else:
        memory.require(needed, memory.free_host_bytes())


class Copier:
    """Copies activations for as long as memory would also hold them in float64."""

    def __init__(self) -> None:
        self._needed = self._granted = 0

    def copy(self, tensor: Tensor) -> Tensor:
        self._needed += 8 * tensor.numel()
        if self._needed > self._granted + 2**28:
            require_memory(self._needed, tensor.device)
            self._granted = self._needed
        return tensor.detach().clone()


class NotReady(NotCheckable):
    """The next step can be checked, though this one cannot."""


class Snapshot:
    def __init__(
        self, roots: Iterable[Any], earlier: "Snapshot | None" = None, bytes_per_weight: int = BYTES_PER_WEIGHT
    ) -> None:
        """Values that have not changed since `earlier` are stored only once."""
        self.reach = Reach(roots)
        self.random = RandomStates([*global_generators(), *self.reach.generators])
        self._saved: dict[int, Any] = {}
        self._shared: list[tuple[Tensor, int]] = []
        self.tensors = [value for value, _ in self.reach.values.values() if isinstance(value, Tensor)]
        if any(map(nn.parameter.is_lazy, self.tensors)):
            raise NotReady("the model has lazy parameters. Run one forward pass first.")
        weights = [tensor for tensor in self.tensors if isinstance(tensor, nn.Parameter)]
        if weights:
            require_memory(bytes_per_weight * sum(map(Tensor.numel, weights)), weights[0].device)
        self._trainable = {id(tensor) for tensor in self.tensors if tensor.requires_grad}
        self._hooks = {id(tensor): private.gradient_hooks(tensor) for tensor in weights}
        room = dict(MOST_COPIED)
        for key, (value, owned) in sorted(self.reach.values.items(), key=lambda item: _constant_bytes(item[1][0])):
            room[owned] -= (size := _constant_bytes(value))
            if room[owned] >= 0 or not size:
                self._saved[key] = _copy(value, earlier._saved.get(key) if earlier else None)
            elif isinstance(value, Tensor):
                self._shared.append((value, private.version(value)))

    def saved(self, tensor: Tensor) -> Tensor:
        value: Tensor = self._saved.get(id(tensor), tensor)
        return value

    @contextmanager
    def installed(self, convert: Convert, defer_signals: bool = True) -> Iterator["Shadow"]:
        if any(private.version(tensor) != version for tensor, version in self._shared):
            raise NotCheckable("the step writes to a tensor that is too large to copy. Keep it out of the step.")
        shadow = Shadow({key: self._revive(key, saved, convert) for key, saved in self._saved.items()})
        live = [(holder, holder.read()) for holder in self.reach.holders]
        live = [(h, now) for h, now in live if h.owned or _holds_state(now) or _holds_state(h.before)]
        with signals.deferred() if defer_signals else nullcontext(), self.random.rewound():
            try:
                for holder, _ in live:
                    _fill(holder, (holder.before[0], [shadow.of(value) for value in holder.before[1]]))
                with self._inert():
                    yield shadow
            finally:
                for holder, content in live:
                    _fill(holder, content)

    @contextmanager
    def _inert(self) -> Iterator[None]:
        with ExitStack() as stack:
            for stepper in self.reach.steppers:
                stack.enter_context(overridden(stepper, "step", lambda *_, **__: None))
            for module in self.reach.modules:
                if isinstance(module, nn.parallel.DistributedDataParallel):
                    stack.enter_context(overridden(module, "forward", module.module))
                elif type(module).__name__ == "_FabricModule":  # it refuses a backward pass that is not Fabric's
                    stack.enter_context(overridden(module, "_register_backward_hook", lambda tensor: tensor))
            yield

    def _revive(self, key: int, saved: Any, convert: Convert) -> Any:
        if not isinstance(saved, Tensor):
            return _copy(saved, None)
        original, trainable = self.reach.values[key][0], key in self._trainable
        fresh = convert(original, saved)
        if isinstance(original, nn.Parameter):
            fresh = nn.Parameter(fresh, trainable)
            for hook in self._hooks[key] if trainable else ():
                fresh.register_hook(hook)
        elif trainable:
            fresh = fresh.requires_grad_() if original.is_leaf else fresh.requires_grad_().clone()
        if type(original) is type(fresh):
            vars(fresh).update(vars(original))
        return fresh


class Shadow:
    """The stand-ins of one replay."""

    def __init__(self, stand_ins: dict[int, Any]) -> None:
        self.stand_ins = stand_ins

    def of(self, value: Any) -> Any:
        if not issubclass(type(value), tuple) or isinstance(value, torch.Size):
            return self.stand_ins.get(id(value), value)
        items = [self.of(item) for item in value]
        return value if same(items, list(value)) else rebuilt(value, items)

    @contextmanager
    def sparing(self, roots: Sequence[Any]) -> Iterator[None]:
        """Keeps a backward pass from `roots` off the parameters that the snapshot could not reach."""
        stand_ins = set(map(id, self.stand_ins.values()))
        strangers = [leaf for leaf in graph.leaves(graph.walk(map(graph.node_of, roots))) if id(leaf) not in stand_ins]
        if any(id(leaf) in self.stand_ins for leaf in strangers):
            raise NotCheckable("the step gets at live parameters in a way that a replay cannot redirect.")
        spared = [(leaf, leaf.grad) for leaf in strangers if isinstance(leaf, nn.Parameter)]
        try:
            for leaf, _ in spared:
                leaf.grad = None
            yield
        finally:
            for leaf, gradient in spared:
                leaf.grad = gradient


def _constant_bytes(value: Any) -> int:
    if isinstance(value, Tensor):
        return 0 if value.requires_grad or isinstance(value, nn.Parameter) else size_of(value)
    return value.nbytes if isinstance(value, np.ndarray) else 0


def _copy(value: Any, earlier_copy: Any) -> Any:
    if isinstance(value, Tensor):
        return earlier_copy if equal(earlier_copy, value) else value.detach().clone()
    return value.copy(order="K") if isinstance(value, np.ndarray) else _fork(value)


def equal(one: Any, other: Tensor) -> bool:
    if not isinstance(one, Tensor) or (one.dtype, one.device, one.layout) != (other.dtype, other.device, other.layout):
        return False
    if one.layout != torch.strided:
        return torch.equal(one.to_dense(), other.to_dense())
    return not (one.is_nested or one.is_meta) and torch.equal(one, other)


def _fill(holder: Holder, content: Content) -> None:
    keys, values = holder.read()
    if not (same(keys, content[0]) and same(values, content[1])):
        holder.write(content)


def _holds_state(content: Content) -> bool:
    """A borrowed place is rolled back only if it holds tensors. Plain counters and logs are the user's to guard."""
    values = content[1][-LARGEST_BORROWED:]
    values += [item for value in values if type(value) is tuple for item in value[:LARGEST_BORROWED]]
    return any(issubclass(type(value), Tensor | np.ndarray | Iterator) for value in values)


def _fork(iterator: Iterator[Any]) -> Iterator[Any]:
    if isinstance(iterator, (itertools.count, type(iter([])), type(iter(())), type(iter(range(0))))):
        with suppress(TypeError):  # Python 3.14 no longer copies a count
            return copy.copy(iterator)
    return _Fence()


class _Fence(Iterator[Any]):
    """Stands in for an iterator, because a replay that drew from it would change the order of the data."""

    def __next__(self) -> Any:
        raise NotCheckable("the step takes data from an iterator. Take it before the step, and pass it in the batch.")
