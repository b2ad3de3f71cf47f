"""Cuts a call that is too large to copy into pieces whose gradients can each be computed exactly."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from gradwatch._torch import devices, operators
from gradwatch._torch.recording import Call, Gradients, Kind, Node, Slot, add_to
from gradwatch._torch.tensors import copy_of, size_of

Cuts = tuple[tuple[int, int, int], ...]
"""The (dim, start, length) of each cut."""


@dataclass(frozen=True)
class Plan:
    inputs: dict[int, Cuts] = field(default_factory=dict)
    output: Cuts = ()
    exact: frozenset[int] | None = None
    """The inputs whose gradient the piece gives in full. None means all."""
    weight: Tensor | None = None
    """The piece's share of a loss that is a mean."""
    gives_outputs: bool = True
    """Whether the piece's outputs are a part of the whole call's."""

    @property
    def is_whole(self) -> bool:
        return not any(self.inputs.values())

    def size(self, call: Call) -> int:
        inputs = sum(size_of(_cut(each, self.inputs.get(index, ()))) for index, each in enumerate(call.inputs))
        return inputs + sum(size_of(_cut(each, self.output)) for each in call.outputs if each is not None)


class Piece:
    """Copies of a call's values, on the host, so that the device holds nothing for gradwatch."""

    def __init__(self, call: Call, plan: Plan) -> None:
        self._plan, self._body = plan, call.body if plan.is_whole else None
        self._addresses = call.addresses
        self._inputs = [_on_host(each, plan.inputs.get(index, ())) for index, each in enumerate(call.inputs)]
        self._outputs = [each if each is None else _on_host(each, plan.output) for each in call.outputs]
        shapes = [each.shape for each in call.outputs[:1] if each is not None]
        self._draws = call.draws and [
            _on_host(each, plan.output if [each.shape] == shapes else ()) for each in call.draws
        ]
        self._mask_is_cut = plan.is_whole or all([each.shape] == shapes for each in call.draws or ())
        self._incoming: Gradients = {}
        self._outgoing: Gradients = {}

    def enter(self, index: int, gradient: Tensor) -> None:
        gradient = gradient if self._plan.weight is None else gradient * self._plan.weight
        self._incoming[index] = _on_host(gradient, self._plan.output)

    def leave(self, index: int, gradient: Tensor) -> None:
        if self._plan.exact is None or index in self._plan.exact:
            add_to(self._outgoing, {index: _on_host(gradient, self._plan.inputs.get(index, ()))})

    def take(self, node: Node, wanted: Sequence[int], comparable: bool, hooked: bool) -> list[Call]:
        """The calls to check. An input that all rows share gets a call of its own, in which a repeat stands in."""
        plan, incoming, outgoing = self._plan, self._incoming, self._outgoing
        self._incoming, self._outgoing = {}, {}
        if not incoming:
            return []
        if not self._mask_is_cut:  # as with attention, whose mask has another shape than its output
            comparable = False
        outputs = self._outputs if plan.gives_outputs and plan.weight is None else []
        call = Call(node, self._inputs, outputs, incoming, None, [], self._draws, self._body, plan.is_whole)
        call.hooked, call.addresses, call.muted = hooked, self._addresses, not self._mask_is_cut
        exact = [index for index in wanted if comparable and (plan.exact is None or index in plan.exact)]
        rest = [
            index for index in wanted if index not in exact and not (comparable and node.operator.family and plan.exact)
        ]
        return [replace(call, wanted=own, outgoing=live) for own, live in ((exact, outgoing), (rest, None)) if own]


def calls_in(pieces: Sequence[Piece], call: Call) -> list[Call]:
    """Gives the pieces of a finished call its gradients."""
    for piece in pieces:
        for index, gradient in call.incoming.items():
            piece.enter(index, gradient)
        for index, gradient in (call.outgoing or {}).items():
            piece.leave(index, gradient)
    return [
        each for piece in pieces for each in piece.take(call.node, call.wanted, call.outgoing is not None, call.hooked)
    ]


def _cut(tensor: Tensor, cuts: Cuts) -> Tensor:
    for dim, start, length in cuts:
        if -tensor.dim() <= dim < tensor.dim() and start + length <= tensor.shape[dim]:
            tensor = tensor.to_dense().narrow(dim, start, length)
    return tensor


def _on_host(tensor: Tensor, cuts: Cuts) -> Tensor:
    devices.Waits.for_stream(tensor.device)
    return copy_of(_cut(tensor.detach(), cuts), devices.CPU)


class Cutter:
    def __init__(self, limit: int, seed: int) -> None:
        """Each tensor of a piece should hold about `limit` numbers."""
        self._limit, self._random = limit, random.Random(seed)

    def plans(self, call: Call) -> list[Plan]:
        """The call whole if it is small, or if the table does not say which of its parts are independent."""
        node, rows = call.node, call.node.operator.rows
        if node.kind is not Kind.OPERATOR or node.view or rows is None or not call.outputs:
            return [Plan()]
        args, kwargs = node.arguments
        slots = [each.index if type(each) is Slot else None for each in (*args, None, None, None)[:3]]
        if slots[0] is None or any(each.layout != torch.strided for each in call.inputs):
            return [Plan()]
        shapes = [each.shape for each in call.inputs]
        x, other, bias = slots[0], slots[1], kwargs["bias"].index if type(kwargs.get("bias")) is Slot else slots[2]
        rank, has_matrix = len(shapes[x]), other not in (None, x) and len(shapes[other or 0]) == 2
        if rows == "elementwise":
            main = max(range(len(shapes)), key=lambda index: (len(shapes[index]), shapes[index].numel()))
            broadcasts = call.outputs[0] is not None and call.outputs[0].shape == shapes[main]
            return self._by_row(shapes, main, range(len(shapes[main]))) if broadcasts else [Plan()]
        if rows == "last_dim" and _works_on_last_dim(args, kwargs, rank):
            return self._by_row(shapes, x, range(rank - 1))
        if rows == "batch" and rank > 2:
            return self._by_row(shapes, x, [0])
        if rows == "channel":
            span = self._span(shapes[x][1], shapes[x].numel() // shapes[x][1])
            return [Plan({index: _at(int(index == x), span) for index in range(len(shapes))}, _at(1, span))]
        if other is None:
            return [Plan()]
        if rows in ("linear", "matmul") and has_matrix:
            inner, outer = (1, 0) if rows == "linear" else (0, 1)
            return self._bilinear(shapes, x, other, bias, range(rank - 1), (-1, inner), (-1, outer))
        if rows == "addmm" and rank == 1 and bias not in (None, other):
            return self._bilinear(shapes, other, bias or 0, x, [0], (1, 0), (1, 1))
        if rows == "conv" and rank == len(shapes[other]) and shapes[x][1] == shapes[other][1]:
            return self._bilinear(shapes, x, other, bias, [0], (1, 1), (1, 0))
        if rows in ("conv", "matmul") and rank > 2 and rank == len(shapes[other]):
            return self._by_row(shapes, x, [0], shared={other, bias} if rows == "conv" else set())
        if rows == "embedding" and has_matrix and kwargs.get("max_norm") is None:
            span = self._span(shapes[other][1], max(shapes[other][0], shapes[x].numel()))
            return [Plan({other: _at(1, span)}, _at(-1, span))]
        if rows == "loss" and len(shapes) == 2 and rank == 2 and len(shapes[other]) == 1:
            return self._of_loss(call, x, other, kwargs)
        return [Plan()]

    def untested(self, call: Call) -> Plan:
        """Some of the first dimension. The rows may depend on each other, so a repeat stands in for the live call."""
        shapes = [each.shape for each in call.inputs]
        main = max(range(len(shapes)), key=lambda index: shapes[index].numel())
        rows = self._rows(shapes[main], range(min(len(shapes[main]), 1)), shapes[main].numel())
        return Plan(
            {i: rows for i, shape in enumerate(shapes) if shape[:1] == shapes[main][:1]}, rows, frozenset(), None, False
        )

    def _span(self, length: int, numbers_each: int) -> tuple[int, int] | None:
        """A random (start, length) that keeps a tensor within the limit; None if all of it fits."""
        kept = max(self._limit // max(numbers_each, 1), 1)
        return None if kept >= length else (self._random.randrange(length - kept + 1), kept)

    def _rows(self, shape: Sequence[int], dims: Sequence[int], numbers: int) -> Cuts:
        cuts: Cuts = ()
        for dim in dims:
            if span := self._span(shape[dim], numbers // max(shape[dim], 1)):
                cuts, numbers = cuts + _at(dim, span), numbers // shape[dim] * span[1]
        return cuts

    def _by_row(self, shapes: list[torch.Size], main: int, dims: Sequence[int], shared: Any = ()) -> list[Plan]:
        """Rows that do not affect each other. An input that all rows share gets only a part of its gradient."""
        rank, rows = len(shapes[main]), self._rows(shapes[main], dims, shapes[main].numel())
        aligned = [(dim - rank, start, length) for dim, start, length in rows]
        cuts = {
            index: tuple(cut for cut in aligned if -cut[0] <= len(shape) and shape[cut[0]] == shapes[main][cut[0]])
            for index, shape in enumerate(shapes)
            if index not in shared
        }
        return [Plan(cuts, rows, frozenset(i for i, own in cuts.items() if len(own) == len(rows))) if rows else Plan()]

    def _bilinear(
        self,
        shapes: list[torch.Size],
        x: int,
        weight: int,
        bias: int | None,
        row_dims: Sequence[int],
        inner: tuple[int, int],
        outer: tuple[int, int],
    ) -> list[Plan]:
        """`inner` is the summed dim of x and of the weight; `outer` is the new dim of the output and of the weight.

        The input's gradient needs every output feature but only some rows, and the weight's is the other way round.
        """
        inputs, outputs, weights = shapes[x][inner[0]], shapes[weight][outer[1]], shapes[weight].numel()
        positions = shapes[x].numel() // max(inputs, 1)
        if max(shapes[x].numel(), weights, positions * outputs) <= self._limit:
            return [Plan()]
        rows = self._rows(shapes[x], row_dims, positions * max(inputs, outputs))
        span = self._span(inputs, weights // inputs)
        of_input = Plan(
            {x: rows + _at(inner[0], span), weight: _at(inner[1], span)}, rows, frozenset({x}), None, not span
        )
        width = max(positions, math.isqrt(self._limit))
        span, features = self._span(inputs, width), self._span(outputs, width)
        cuts = {x: _at(inner[0], span), weight: _at(inner[1], span) + _at(outer[1], features)}
        cuts |= {} if bias is None else {bias: _at(0, features)}
        return [of_input, Plan(cuts, _at(outer[0], features), frozenset(cuts.keys() - {x}), None, not span)]

    def _of_loss(self, call: Call, scores: int, target: int, kwargs: dict[str, Any]) -> list[Plan]:
        rows, reduction = _at(0, self._span(*call.inputs[scores].shape)), kwargs.get("reduction")
        if not rows or reduction not in ("mean", "sum", "none"):
            return [Plan()]
        counted = call.inputs[target] != kwargs.get("ignore_index", -100)
        share = _cut(counted, rows).sum() / counted.sum() if reduction == "mean" else counted.new_ones(())
        if not share:  # every sampled row is ignored, so take those around one that counts
            start = min(int(counted.int().argmax()), len(counted) - rows[0][2])
            rows = _at(0, (start, rows[0][2]))
            share = _cut(counted, rows).sum() / counted.sum()
        return [Plan({scores: rows, target: rows}, rows if reduction == "none" else (), None, share)]


def _at(dim: int, span: tuple[int, int] | None) -> Cuts:
    return () if span is None else ((dim, *span),)


def _works_on_last_dim(args: Sequence[Any], kwargs: dict[str, Any], rank: int) -> bool:
    extent = operators.argument((1, "dim"), args, kwargs)
    return len(extent) == 1 if isinstance(extent, Sequence) else extent in (-1, rank - 1)
