"""Records what the live step did: its forward calls, its backward passes, and the gradient that they left."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from gradwatch.pytorch import graph, private
from gradwatch.pytorch.ambient import Modes, torch_stream_position
from gradwatch.pytorch.snapshot import Snapshot, equal
from gradwatch.records import NotCheckable

Resets = dict[str, Tensor | None]
"""What `.grad` held as a backward pass began, for the parameters where the previous pass had left something else."""

_WATCHED = "gradwatch.loss"


@dataclass(frozen=True)
class Step:
    """How to run the user's step. An integration makes one for each forward call."""

    function: Callable[[Any], Any]
    """Takes the batch."""
    roots: Sequence[Any] = ()
    """What the step uses besides the model and the batch."""
    inert: Callable[[Callable[..., Any]], AbstractContextManager[object]] = lambda update: nullcontext()
    """Silences the trainer for a replay. It is given the function that stands in for an optimizer's step."""
    user_batch: Callable[[Any], Any] = lambda batch: batch
    """What `reference=` should be given."""


def loss_in(result: Any) -> Tensor | None:
    if isinstance(result, Mapping):
        result = result.get("loss")
    elif isinstance(result, tuple | list) and result:
        result = result[0]
    return result if isinstance(result, Tensor) else None


@dataclass
class InnerBackward:
    resets: Resets
    loss: Tensor


@dataclass(eq=False)
class Forward:
    """One call of the user's step. Under manual optimization it holds backward passes and updates of its own."""

    step: Step
    batch: Any
    snapshot: Snapshot
    modes: Modes
    loss: Tensor | None = None
    stream_position: bytes = b""
    backwards: list[InnerBackward] = field(default_factory=list)
    updates: list[dict[int, Tensor]] = field(default_factory=list)


@dataclass
class Entry:
    """A forward call whose gradient is part of the window."""

    forward: Forward
    factor: Tensor | None = None
    """The gradient that arrived at its loss; None if all its backward passes were inside it."""
    resets: Resets = field(default_factory=dict)


@dataclass
class Window:
    """All that went into one update."""

    entries: list[Entry] = field(default_factory=list)
    gradients: dict[str, Tensor] = field(default_factory=dict)
    leftovers: set[str] = field(default_factory=set)
    """Parameters that began with a gradient."""
    outside: bool = False
    """Some gradient did not come from the recorded losses, or was changed on its way to `.grad`."""
    compiled: bool = False
    failure: Exception | None = None


class Recorder:
    def __init__(
        self,
        model: nn.Module,
        parameters: Mapping[str, Tensor],
        timing: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        self.window = Window()
        self._model, self._parameters, self._timing = model, parameters, timing
        self._open: Forward | None = None
        self._latest: Snapshot | None = None
        self._arrivals: dict[Forward, Tensor] | None = None
        self._updated = False
        self._thread = threading.get_ident()
        self._listener = torch.compiler.disable(self._on_backward)
        private.engine.add(self._listener)

    def close(self) -> None:
        private.engine.remove(self._listener)
        self.window, self._latest = Window(), None

    @contextmanager
    def _recording(self) -> Iterator[None]:
        """A failure here costs the check, not the step."""
        try:
            with self._timing():
                yield
        except Exception as error:
            self.window = Window(failure=error.with_traceback(None))

    def forward(self, step: Step, batch: Any, live: Callable[[], Any], snapshot: Snapshot | None = None) -> Any:
        if self._open or self.window.failure:
            return live()
        with self._recording():
            self._latest = snapshot or Snapshot([self._model, batch, step.function, *step.roots], self._latest)
            self._open = Forward(step, batch, self._latest, Modes.current())
        try:
            result = live()
        finally:
            forward, self._open = self._open, None
        if forward:
            with self._recording():
                self._watch(forward, loss_in(result))
        return result

    def _watch(self, forward: Forward, loss: Tensor | None) -> None:
        if loss is None or loss.grad_fn is None:
            return
        forward.loss, forward.stream_position = loss.detach().clone(), torch_stream_position()
        node, output = loss.grad_fn, loss.output_nr
        graph.notes_on(node)[_WATCHED] = forward  # only the graph refers to it, so an unused loss frees its snapshot

        def arrive(gradient: Tensor | None) -> None:
            if self._arrivals is not None and gradient is not None:
                self._arrivals[forward] = gradient.detach().clone()

        # Hooks that the step put on its own loss run again in a replay, so the factor is read ahead of them.
        if private.gradient_hooks(loss):
            raise NotCheckable("the step puts a gradient hook on its loss. Put it on a tensor before the loss.")
        node.register_prehook(lambda gradients: arrive(gradients[output]))

    def begin_update(self) -> None:
        self._updated = True
        if self._open:
            self._open.updates.append({})

    def end_update(self, parameters: Sequence[Tensor]) -> None:
        if self._open and self._open.updates:
            with self._recording():
                self._open.updates[-1].update({id(each): each.detach().clone() for each in parameters})

    def _on_backward(self, proceed: Callable[..., Any], roots: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        nested = private.in_backward() or threading.get_ident() != self._thread
        if nested or self.window.failure or not kwargs.get("accumulate_grad"):
            return proceed(roots, *args, **kwargs)
        resets: Resets = {}
        with self._recording():
            resets = self._before_backward(roots, restricted=bool(args[3]))
        arrivals: dict[Forward, Tensor] = {}
        try:
            self._arrivals = arrivals
            result = proceed(roots, *args, **kwargs)
        finally:
            self._arrivals = None
        if not self.window.failure:
            with self._recording():
                self._after_backward(roots, resets, arrivals)
        return result

    def _before_backward(self, roots: Sequence[Any], restricted: bool) -> Resets:
        held = {name: parameter.grad for name, parameter in self._parameters.items()}
        continues = bool(self._open and self._open.backwards)
        if not continues and (self._updated or all(gradient is None for gradient in held.values())):
            self.window = Window()
        self._updated = False
        window, resets = self.window, Resets()
        for name, gradient in held.items():
            left = window.gradients.get(name)
            if gradient is None or not gradient.to_dense().any():
                window.leftovers.discard(name)
                resets[name] = None
            elif not equal(left, gradient):
                resets[name] = gradient.detach().clone()
                if left is None:
                    window.leftovers.add(name)
        self._inspect(roots, restricted)
        return resets

    def _inspect(self, roots: Sequence[Any], restricted: bool) -> None:
        starts = [graph.node_of(root) for root in roots]
        nodes = list(graph.walk(starts))
        self.window.compiled |= any(map(private.is_compiled_node, nodes))
        self.window.outside |= any(map(private.has_post_accumulate_hooks, self._parameters.values()))
        watched = {node: forward for node in nodes if (forward := graph.notes_on(node).get(_WATCHED))}
        forwards = [self._open] if self._open else watched.values()
        brought_in = {tensor.grad_fn for forward in forwards for tensor in forward.snapshot.tensors}
        foreign = list(graph.walk(node for node in nodes if node in brought_in))
        if not self._open:
            foreign += graph.walk(starts, stop_at=watched)
            self.window.outside |= restricted
        own = set(map(id, self._parameters.values()))
        hides_parameters = any(node.name() == "CheckpointFunctionBackward" for node in foreign)
        self.window.outside |= hides_parameters or any(id(leaf) in own for leaf in graph.leaves(foreign))

    def _after_backward(self, roots: Sequence[Any], resets: Resets, arrivals: dict[Forward, Tensor]) -> None:
        window = self.window
        if self._open:
            if not self._open.backwards:
                window.entries.append(Entry(self._open))
            self._open.backwards.append(InnerBackward(resets, roots[0].detach().clone()))
            self._open.stream_position = torch_stream_position()
            window.outside |= bool(arrivals)
        else:
            for forward, factor in arrivals.items():
                if window.entries and window.entries[-1].forward is forward and window.entries[-1].factor is None:
                    window.entries.pop()
                window.entries.append(Entry(forward, factor, resets))
                resets = {}
            if not arrivals and not window.outside:  # another model's backward pass
                return
        gradients = {name: parameter.grad for name, parameter in self._parameters.items()}
        window.gradients = {name: each.detach().clone() for name, each in gradients.items() if each is not None}
