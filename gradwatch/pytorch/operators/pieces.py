"""Cuts an operator that is too large to copy into pieces whose gradients can each be computed exactly."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from gradwatch.pytorch.intercept import Operation

Cuts = tuple[tuple[int, int, int], ...]
"""The (dim, start, length) of each cut."""

_BY_SAMPLE = (
    *("conv", "max_pool", "avg_pool", "adaptive_", "interpolate", "pad", "group_norm", "bmm", "baddbmm", "matmul"),
    *("scaled_dot_product_attention", "grid_sample", "pixel_"),
)
_BY_ROW = frozenset({"layer_norm", "rms_norm", "softmax", "log_softmax", "dropout"})
_ELEMENTWISE = frozenset({"relu", "gelu", "silu", "rsub", "truediv", "float", "iadd", "imul", "radd", "rmul"})


@dataclass(frozen=True)
class Piece:
    inputs: dict[int, Cuts] = field(default_factory=dict)
    """By the id of each input that is cut."""
    output: Cuts = ()
    exact: frozenset[int] | None = None
    """The ids of the inputs whose gradient the piece gives in full. None means all."""
    weight: Tensor | None = None
    """The piece's share of a loss that is a mean."""

    def size(self, tensors: Sequence[Tensor]) -> int:
        return sum(cut(tensor, self.inputs.get(id(tensor), ())).numel() for tensor in tensors)


def cut(tensor: Tensor, cuts: Cuts) -> Tensor:
    for dim, start, length in cuts:
        tensor = tensor.narrow(dim, start, length)
    return tensor


class Cutter:
    def __init__(self, limit: int, seed: int) -> None:
        """Each tensor of a piece should hold about `limit` numbers."""
        self._limit, self._random = limit, random.Random(seed)

    def pieces(self, operation: Operation) -> list[Piece]:
        """The operator whole if it is small or no rule fits it."""
        name, args, kwargs = operation.name.strip("_"), operation.args, operation.kwargs
        tensors = [each for each in args[:3] if isinstance(each, Tensor)]
        if not tensors or operation.custom:
            return self._by_row(operation, [0]) if tensors and tensors[0].dim() > 1 else [Piece()]
        x = tensors[0]
        if name == "linear" and len(tensors) > 1 and tensors[1].dim() == 2:
            return self._bilinear(x, tensors[1], _bias(operation, 2), range(x.dim() - 1), (-1, 1), (-1, 0))
        if name == "addmm" and len(tensors) == 3 and x.dim() == 1:
            return self._bilinear(tensors[1], tensors[2], x, [0], (1, 0), (1, 1))
        if name in ("matmul", "mm") and len(tensors) == 2 and tensors[1].dim() == 2 and x is not tensors[1]:
            return self._bilinear(x, tensors[1], None, range(x.dim() - 1), (-1, 0), (-1, 1))
        if name in ("conv1d", "conv2d", "conv3d") and len(tensors) > 1 and x.shape[1] == tensors[1].shape[1]:
            return self._bilinear(x, tensors[1], _bias(operation, 2), [0], (1, 1), (1, 0))
        if name == "embedding" and len(tensors) > 1 and kwargs.get("max_norm") is None and tensors[1].dim() == 2:
            span = self._span(tensors[1].shape[1], max(len(tensors[1]), x.numel()))
            return [Piece({id(tensors[1]): _at(1, span)}, _at(-1, span))]
        if name in ("batch_norm", "instance_norm"):
            span = self._span(x.shape[1], x.numel() // x.shape[1])
            return [Piece({id(each): _at(int(each is x), span) for each in operation.inputs}, _at(1, span))]
        if name in ("cross_entropy", "nll_loss") and len(operation.inputs) == 2 and x.dim() == 2:
            return self._of_loss(operation)
        if name in _ELEMENTWISE or _is_pointwise(name):
            return self._by_row(operation, range(max(each.dim() for each in tensors)))
        if name in _BY_ROW and _works_on_last_dim(operation):
            return self._by_row(operation, range(x.dim() - 1))
        return self._by_row(operation, [0]) if name.startswith(_BY_SAMPLE) and x.dim() > 2 else [Piece()]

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

    def _by_row(self, operation: Operation, dims: Sequence[int]) -> list[Piece]:
        """Rows that do not affect each other. An input that all rows share gets only a part of its gradient."""
        inputs = operation.inputs
        by_sample = not operation.custom and operation.name.startswith(_BY_SAMPLE) and len(dims) == 1
        main = inputs[0] if by_sample or operation.custom else max(inputs, key=lambda each: (each.dim(), each.numel()))
        rows = self._rows(main.shape, dims, main.numel())
        if not rows:
            return [Piece()]
        shared = inputs[1:] if operation.name.startswith(("conv", "group_norm")) else []
        cuts = {}
        for each in inputs:
            aligned = [
                (dim - main.dim(), start, length) for dim, start, length in rows if main.dim() - dim <= each.dim()
            ]
            fits = [one for one in aligned if each.shape[one[0]] == main.shape[one[0]]]
            cuts[id(each)] = () if any(each is other for other in shared) else tuple(fits)
        return [Piece(cuts, rows, frozenset(key for key, own in cuts.items() if len(own) == len(rows)))]

    def _bilinear(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        row_dims: Sequence[int],
        inner: tuple[int, int],
        outer: tuple[int, int],
    ) -> list[Piece]:
        """`inner` is the summed dim of x and of the weight; `outer` is the new dim of the output and of the weight.

        The input's gradient needs every output feature but only some rows, and the weight's is the other way round.
        """
        inputs, outputs = x.shape[inner[0]], weight.shape[outer[1]]
        positions = x.numel() // max(inputs, 1)
        if max(x.numel(), weight.numel(), positions * outputs) <= self._limit:
            return [Piece()]
        rows = self._rows(x.shape, row_dims, positions * max(inputs, outputs))
        span = self._span(inputs, weight.numel() // inputs)
        cuts = {id(x): rows + _at(inner[0], span), id(weight): _at(inner[1], span)}
        of_input = Piece(cuts, rows, frozenset({id(x)}))
        width = max(positions, math.isqrt(self._limit))
        span, features = self._span(inputs, width), self._span(outputs, width)
        cuts = {id(x): _at(inner[0], span), id(weight): _at(inner[1], span) + _at(outer[1], features)}
        cuts[id(bias)] = _at(0, features)
        return [of_input, Piece(cuts, _at(outer[0], features), frozenset({id(weight), id(bias)}))]

    def _of_loss(self, operation: Operation) -> list[Piece]:
        scores, target = operation.inputs
        span, reduction = self._span(len(scores), scores.shape[1]), operation.kwargs.get("reduction")
        if span is None or target.dim() != 1 or reduction not in ("mean", "sum", "none"):
            return [Piece()]
        counted = target != operation.kwargs.get("ignore_index", -100)
        share = cut(counted, _at(0, span)).sum() / counted.sum() if reduction == "mean" else None
        rows = _at(0, span)
        return [Piece({id(scores): rows, id(target): rows}, rows if reduction == "none" else (), None, share)]


def _at(dim: int, span: tuple[int, int] | None) -> Cuts:
    return () if span is None else ((dim, *span),)


def _bias(operation: Operation, position: int) -> Tensor | None:
    bias: Tensor | None = operation.kwargs.get("bias", (*operation.args, None, None)[position])
    return bias


def _works_on_last_dim(operation: Operation) -> bool:
    if operation.name == "dropout":
        return True
    extent = operation.kwargs.get("dim", (*operation.args, None)[1])
    return len(extent) == 1 if isinstance(extent, Sequence) else extent in (-1, operation.inputs[0].dim() - 1)


def _is_pointwise(name: str) -> bool:
    packet = getattr(torch.ops.aten, name, None) if name not in ("max", "min", "where", "prelu") else None
    return packet is not None and any(torch.Tag.pointwise in getattr(packet, each).tags for each in packet.overloads())
