"""Runs a recorded window again, on stand-ins for the model's state."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import torch
from torch import Tensor

from gradwatch.pytorch import graph, parallel, private, team
from gradwatch.pytorch.ambient import autocast_off, torch_stream_position
from gradwatch.pytorch.intercept import Interceptor, Listener
from gradwatch.pytorch.routes import TRAINING, Route
from gradwatch.pytorch.snapshot import Shadow
from gradwatch.pytorch.window import Entry, Resets
from gradwatch.records import NotCheckable
from gradwatch.replaying import replaying
from gradwatch.taps import overridden

Move = Callable[[str, Tensor], Tensor]


@dataclass(frozen=True)
class Setup:
    route: Route = TRAINING
    listener: Listener | None = None
    """Without one, the step runs just as in training, compiled graphs included."""
    move: Move | None = None
    """Gives each named leaf another value."""
    stretch: float = 1.0
    """Multiplies the gradient that arrives at the loss."""
    backward: bool = True

    def leaf(self, name: str | None, value: Tensor) -> Tensor:
        return self.route.convert(self.move(name, value) if self.move and name else value, copy=True)


@dataclass
class Run:
    gradients: dict[str, Tensor] = field(default_factory=dict)
    losses: list[Tensor] = field(default_factory=list)
    objective: float = 0.0
    """The number that the last backward pass differentiated."""
    stream_position: bytes = b""
    leaves: dict[str, Tensor] = field(default_factory=dict)
    """The stand-ins as the run left them."""


class Program(Protocol):
    """Something with gradients that can be run again and again: a whole step, or one operator."""

    @property
    def leaves(self) -> Mapping[str, Tensor]:
        """The saved values of what it is differentiated by."""

    def run(self, setup: Setup) -> Run: ...


@contextmanager
def quarantine(setup: Setup) -> Iterator[None]:
    """Replays never compile: a new graph would count towards the live run's recompile limit."""
    eager = setup.listener is not None or private.uses_cuda_graphs()
    with ExitStack() as stack:
        stack.enter_context(replaying())
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        stack.enter_context(torch.compiler.set_stance("force_eager" if eager else "eager_on_recompile"))
        stack.enter_context(private.torchscript_unoptimised())  # replays must not count as its warm-up
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(autocast_off())
        if setup.listener and team.rank() is not None:  # a plain repeat only ever follows a replay like this one
            stack.enter_context(parallel.NoCollectives())  # type: ignore[no-untyped-call]
        yield


def objective_of(roots: Sequence[Tensor], factors: Sequence[Tensor]) -> float:
    pairs = zip(roots, factors, strict=True)
    return sum(float((root.detach() * factor.detach().conj()).real.sum()) for root, factor in pairs)


@dataclass(frozen=True)
class RecordedStep:
    entries: Sequence[Entry]
    parameters: Mapping[str, Tensor]
    substitute: Callable[[Any], Any] | None = None
    """Computes the loss from the batch in place of the user's step."""
    fresh: bool = False
    """Each backward pass starts without gradients, so that only the last one's remain."""

    wanted: frozenset[str] | None = None
    """The parameters whose gradients are needed."""

    @property
    def leaves(self) -> Mapping[str, Tensor]:
        return {name: self.entries[-1].forward.snapshot.saved(each) for name, each in self.parameters.items()}

    @property
    def losses(self) -> list[Tensor]:
        """As the live step computed them."""
        found = []
        for entry in self.entries:
            found += [root for backward in entry.forward.backwards for root in backward.roots]
            found += [output for index, output in enumerate(entry.forward.outputs) if index in entry.factors]
        return found

    def part(self, index: int) -> "RecordedStep":
        return replace(self, entries=[self.entries[index]], fresh=True)

    def run(self, setup: Setup) -> Run:
        run = Run()
        interceptor = Interceptor(setup.route, setup.listener) if setup.listener else None
        with quarantine(setup):
            for entry in self.entries:
                _EntryReplay(self, entry, setup, interceptor, run).run()
        return run


def _fitted(factor: Tensor, root: Tensor) -> Tensor:
    return factor.to(root).reshape(root.shape) if factor.numel() == root.numel() else factor.to(root).expand_as(root)


class _Finished(BaseException):
    """The rest of the user's step had not run yet when the live gradient was taken."""


class _EntryReplay:
    def __init__(self, step: RecordedStep, entry: Entry, setup: Setup, interceptor: Interceptor | None, run: Run):
        self._step, self._entry, self._setup, self._interceptor, self._run = step, entry, setup, interceptor, run
        self._names = {id(parameter): name for name, parameter in step.parameters.items()}
        self._backwards = [backward.resets for backward in entry.forward.backwards]
        if entry.factors:
            self._backwards.append(entry.resets)
        self._updates = iter(entry.forward.updates)
        self._shadow = Shadow({})

    def run(self) -> None:
        forward, setup, run = self._entry.forward, self._setup, self._run
        with ExitStack() as stack:
            installed = forward.snapshot.installed(lambda live, saved: setup.leaf(self._names.get(id(live)), saved))
            self._shadow = stack.enter_context(installed)
            stand_ins = self._shadow.stand_ins
            run.leaves = {name: stand_ins[key] for key, name in self._names.items() if key in stand_ins}
            for name, gradient in run.gradients.items():
                run.leaves[name].grad = gradient
            for stepper in forward.snapshot.reach.steppers:
                if isinstance(stepper, torch.optim.Optimizer):
                    stack.enter_context(overridden(stepper, "step", self._update))
            stack.enter_context(forward.step.inert(self._update))
            stack.enter_context(private.engine.alone(private.engine_listener(self._on_backward)))
            try:
                self._compute()
            except _Finished:
                run.gradients = {name: leaf.grad for name, leaf in run.leaves.items() if leaf.grad is not None}
            else:
                raise NotCheckable("a replay made fewer backward passes than the live step did.")

    def _compute(self) -> None:
        forward, factors = self._entry.forward, dict(sorted(self._entry.factors.items()))
        function = self._step.substitute or forward.step.function
        with forward.modes.entered(), self._setup.route.entered():
            with self._interceptor.forward() if self._interceptor else nullcontext():
                result = function(self._shadow.of(forward.batch))
            if not factors:
                return
            outputs = forward.step.outputs(result)
            if max(factors) >= len(outputs):
                raise NotCheckable("the replay's result is not a loss with a gradient.")
            roots = [outputs[index] for index in factors]
            pairs = zip(roots, factors.values(), strict=True)
            with autocast_off():
                torch.autograd.backward(roots, [_fitted(f, root) for root, f in pairs], inputs=self._targets(roots))

    def _targets(self, roots: Sequence[Tensor]) -> list[Tensor] | None:
        """With only some parameters wanted, the backward pass stops at them. Reentrant checkpointing forbids that."""
        trainable = {name: leaf for name, leaf in self._run.leaves.items() if leaf.requires_grad}
        wanted = [leaf for name, leaf in trainable.items() if self._step.wanted is None or name in self._step.wanted]
        if len(wanted) in (0, len(trainable)):
            return None
        return None if any(map(private.is_checkpoint_node, graph.walk(map(graph.node_of, roots)))) else wanted

    def _update(self, closure: Callable[[], Any] | None = None, **_: Any) -> Any:
        """Stands in for an optimizer's step, by loading the weights that the live one gave."""
        result = closure() if closure else None
        with torch.no_grad(), private.without_function_modes():
            for key, value in next(self._updates, {}).items():
                self._shadow.stand_ins[key].copy_(self._setup.leaf(self._names.get(key), value))
        return result

    def _on_backward(
        self, proceed: Callable[..., Any], roots: Sequence[Any], factors: Sequence[Any], *args: Any, **kwargs: Any
    ) -> Any:
        nested, accumulating = private.in_backward(), bool(kwargs.get("accumulate_grad"))
        if nested or not accumulating:
            with (
                self._shadow.sparing(roots) if accumulating else nullcontext(),
                self._intercepted(accumulating, args[1]),
            ):
                return proceed(roots, factors, *args, **kwargs)
        self._reset(self._backwards.pop(0))
        self._run.losses += [root.detach().clone() for root in roots]
        self._run.objective, self._run.stream_position = objective_of(roots, factors), torch_stream_position()
        if self._setup.backward or self._backwards:
            factors = tuple(factor * self._setup.stretch for factor in factors)
            with self._shadow.sparing(roots), self._intercepted(accumulating, args[1]):
                proceed(roots, factors, *args, **kwargs)
        if not self._backwards:
            raise _Finished
        return ()

    def _intercepted(self, accumulating: bool, create_graph: bool) -> AbstractContextManager[None]:
        return self._interceptor.backward(accumulating, create_graph) if self._interceptor else nullcontext()

    def _reset(self, resets: Resets) -> None:
        for name, leaf in self._run.leaves.items():
            if self._step.fresh or name in resets:
                held = None if self._step.fresh else resets[name]
                leaf.grad = None if held is None else held.to(leaf.device, leaf.dtype, copy=True)
