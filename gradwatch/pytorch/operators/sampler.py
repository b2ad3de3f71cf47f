"""Copies a few operators' inputs and gradients out of the live step, without changing what it computes."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from gradwatch.pytorch import graph, private
from gradwatch.pytorch.ambient import torch_stream_position
from gradwatch.pytorch.calls import Call, Wiring, outputs_of
from gradwatch.pytorch.intercept import Listener, Operation, distinct, is_plain
from gradwatch.pytorch.operators.pieces import Cutter, Piece, cut
from gradwatch.pytorch.sites import current_site, module_names, parameters_by_name
from gradwatch.pytorch.snapshot import size_of
from gradwatch.replaying import is_replaying

# They compute nothing: the gradient only changes its shape or type.
_PASSING = frozenset(
    {
        *("view", "view_as", "reshape", "flatten", "unflatten", "transpose", "permute", "t", "T", "mT", "contiguous"),
        *("squeeze", "unsqueeze", "expand", "expand_as", "split", "chunk", "unbind", "narrow", "detach", "data"),
        *("clone", "to", "float", "half", "bfloat16", "double", "type", "type_as", "cpu", "cuda", "cat", "stack"),
        *("register_hook", "grad", "item", "__getitem__"),
    }
)


@dataclass
class Sample:
    call: Call
    place: int
    """Its position in the rotation."""
    affected: dict[str, list[str]]
    """For each leaf whose gradient it gives in full, the parameters that this gradient reaches first."""
    whole: bool
    random: bool = False
    differentiated: bool = False
    """The loss holds its derivative, so not all of its gradient comes through its outputs."""


@dataclass(frozen=True)
class Allowance:
    """What one step may copy."""

    start: int
    size: float
    numbers_each: int


@dataclass
class Survey:
    """What one forward pass showed of the model."""

    places: int = 0
    next_place: int = 0
    activation_bytes: int = 0
    parameters: set[str] = field(default_factory=set)
    too_large: set[str] = field(default_factory=set)
    ineligible: set[int] = field(default_factory=set)
    """Places where there turned out to be nothing to check."""


class Sampler(Listener):
    sees_functions = True

    def __init__(
        self,
        model: nn.Module,
        chosen: frozenset[str],
        allowance: Allowance,
        seed: int,
        timing: Callable[[], AbstractContextManager[object]],
    ) -> None:
        self.samples: list[Sample] = []
        self.survey = Survey()
        self.failure: Exception | None = None
        self._model, self._chosen, self._allowance, self._timing = model, chosen, allowance, timing
        self._bytes_left = allowance.size
        self._cutter = Cutter(allowance.numbers_each, seed)
        self._modules = module_names(model)
        self._names: dict[int, tuple[str | None, Tensor]] = {}
        self.restricted = False
        """The backward pass was for only some inputs."""
        self._closed = self._accumulating = False
        self._hooks = ExitStack()
        self._hooks.enter_context(private.engine.heard_by(private.engine_listener(self._follow_backward)))
        self._learn_names()

    def _learn_names(self) -> None:
        self._names.update({id(each): (name, each) for name, each in parameters_by_name(self._model).items()})

    def _name(self, tensor: Tensor) -> str | None:
        if isinstance(tensor, nn.Parameter) and id(tensor) not in self._names:
            self._learn_names()  # FSDP puts whole parameters in place of the shards only while their module runs
            self._names.setdefault(id(tensor), (None, tensor))
        return self._names.get(id(tensor), (None,))[0]

    def take_place(self) -> int | None:
        """Counts one operator or block, and returns its place if it is its turn."""
        place, self.survey.places = self.survey.places, self.survey.places + 1
        if place < self._allowance.start:
            return None
        if self._bytes_left <= 0:
            self.survey.next_place = self.survey.next_place or place
            return None
        return place

    def close(self) -> None:
        """A graph that is kept and run again must not change samples that the worker already has."""
        self._closed = True
        self._hooks.close()

    def _follow_backward(self, proceed: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """`autograd.grad` also runs the sampled nodes, and with `create_graph` opens other ways into them."""
        self.restricted |= bool(args[4] and kwargs.get("accumulate_grad"))
        before, self._accumulating = self._accumulating, bool(kwargs.get("accumulate_grad") or args[3])
        try:
            return proceed(*args, **kwargs)
        finally:
            self._accumulating = before

    def _listening(self) -> bool:
        return self._accumulating and not self._closed

    def start_over(self) -> bool:
        """Samples another forward pass in place of the last, unless gradient has already gone through that."""
        if any(sample.call.incoming for sample in self.samples):
            return False
        self.samples, self.survey, self._bytes_left = [], Survey(), self._allowance.size
        return True

    def exhaust(self) -> None:
        self._bytes_left = 0

    @contextmanager
    def _unseen(self) -> Iterator[None]:
        """Selective checkpointing counts operators, and must not count ours."""
        try:
            with self._timing(), private.without_dispatch_modes():
                yield
        except Exception as error:
            self.failure = error.with_traceback(None)

    def call(self, operation: Operation, run: Callable[[Operation], Any]) -> Any:
        names = [self._name(each) for each in operation.inputs if each.requires_grad]
        if not (names and torch.is_grad_enabled()) or private.in_transform() or is_replaying():
            return run(operation)
        self.survey.parameters.update(filter(None, names))
        if operation.name in _PASSING or (operation.custom and operation.custom.__module__.startswith("torch.")):
            return run(operation)
        self.survey.activation_bytes += size_of(operation.inputs[0]) * is_plain(operation.inputs[0])
        place = self.take_place()
        if place is None or not all(map(is_plain, operation.inputs)):
            return run(operation)
        planned: list[tuple[Sample, Piece]] = []
        with self._unseen():
            wiring, stream = Wiring(operation), torch_stream_position()
            planned = self._plan(operation, place, wiring)
        result = run(operation)
        if planned:
            with self._unseen():
                outputs = outputs_of(operation.name, operation.args, result)
                self._attach(operation, planned, wiring, outputs, random=stream != torch_stream_position())
        return result

    def _plan(self, operation: Operation, place: int, wiring: Wiring) -> list[tuple[Sample, Piece]]:
        tensors, planned = distinct(operation.inputs), []
        reached = {index: self._nearest_parameters(node) for (node, _), index in wiring.edges.items()}
        if not any(reached.values()):
            self.survey.ineligible.add(place)
        for piece in self._cutter.pieces(operation):
            exact = [
                i for i, names in reached.items() if names and (piece.exact is None or id(tensors[i]) in piece.exact)
            ]
            if not exact:
                continue
            if piece.size(tensors) > 16 * self._allowance.numbers_each:
                self.survey.too_large.add(operation.name)
                continue

            def copy(tensor: Tensor, piece: Piece = piece) -> Tensor:
                return cut(tensor.detach(), piece.inputs.get(id(tensor), ())).clone()

            call = Call.of(operation, copy, current_site(self._modules))
            affected = {str(index): reached[index] for index in exact}
            planned.append((Sample(call, place, affected, whole=not any(piece.inputs.values())), piece))
        return planned

    def _attach(
        self,
        operation: Operation,
        planned: list[tuple[Sample, Piece]],
        wiring: Wiring,
        outputs: list[Tensor],
        random: bool,
    ) -> None:
        if not any(output.requires_grad for output in outputs):
            self.survey.ineligible.add(planned[0][0].place)
            return
        tensors = distinct(operation.inputs)
        for sample, piece in planned:
            if not sample.whole and (len(outputs) > 1 or (operation.custom and len(outputs[0]) != len(tensors[0]))):
                self.survey.too_large.add(operation.name)
                continue
            cuts = {name: piece.inputs.get(id(tensors[int(name)]), ()) for name in sample.affected}
            size = sum(map(size_of, sample.call.inputs)) * 2 + sum(size_of(cut(each, piece.output)) for each in outputs)
            if wiring.attach(outputs, _Filler(sample, piece, cuts, self._unseen), self._listening):
                self._bytes_left -= size
                sample.random = random
                self.samples.append(sample)

    def _nearest_parameters(self, start: Node) -> list[str]:
        """The chosen parameters of the first layer that gradient reaches from `start`."""
        level, seen, found = [start], {start}, list[str]()
        levels_left = None
        while level and levels_left != 0:
            names = [name for leaf in graph.leaves(level) if (name := self._name(leaf))]
            found += names
            # A weight is often a transpose and a cast further away than its bias.
            levels_left = levels_left - 1 if levels_left else 2 if names else None
            passing = level if levels_left is None else [n for n in level if len(n.next_functions) == 1]
            if levels_left is not None:
                passing = [node for node in passing if node.name().startswith(("TBackward", "ToCopy"))]
            level = list(
                {after: None for node in passing for after, _ in node.next_functions if after and after not in seen}
            )
            seen.update(level)
        return [name for name in found if name in self._chosen]


@dataclass(frozen=True)
class _Filler:
    """Implements `calls.Receiver` for a piece."""

    sample: Sample
    piece: Piece
    cuts: Mapping[str, Any]
    unseen: Callable[[], AbstractContextManager[None]]

    def enter(self, index: int, gradient: Tensor) -> None:
        self.sample.differentiated |= torch.is_grad_enabled()
        with self.unseen():
            part = cut(gradient, self.piece.output)
            self.sample.call.enter(index, part if self.piece.weight is None else part * self.piece.weight)

    def leave(self, name: str, gradient: Tensor) -> None:
        if name in self.cuts:
            with self.unseen():
                self.sample.call.leave(name, cut(gradient.to_dense(), self.cuts[name]))
