"""Splits a call into tiles that do not affect each other, so that widening one takes bounded memory.

A tile is the kernel's own call on some rows, channels or samples. No index changes, and no indexed dimension is cut.
"""

import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass

from torch import Tensor

from gradwatch._torch.aten.call import AtenCall
from gradwatch._torch.tensors import tensors_in

Key = str | int
"""An argument's name, or an output's position."""
Axes = Callable[[AtenCall, Key, Tensor], Mapping[int, int]]
"""For each of a tensor's dimensions that can be cut, the axis of the call that it runs along."""
Region = tuple[slice, ...]


@dataclass(frozen=True)
class Tile:
    call: AtenCall
    regions: list[Region]
    """Where each output lies in the whole call's."""
    partial: Collection[int] = ()
    """The outputs that are sums over all tiles, such as a weight's gradient."""


def tiles(call: AtenCall, axes: Axes | None, limit: int) -> Iterator[Tile]:
    """Each tensor of a tile holds about `limit` numbers, unless it cannot be cut that far."""
    if axes is None or all(each.numel() <= limit for each in call.tensors):
        yield Tile(call, [()] * len(call.outputs))
        return
    items: list[tuple[Key, object]] = [*call.arguments.items(), *enumerate(call.outputs)]
    placed = [(key, each, axes(call, key, each)) for key, value in items for each in tensors_in(value)]
    sizes = {axis: tensor.shape[dim] for _, tensor, dims in placed for dim, axis in dims.items()}
    lengths = _lengths(placed, sizes, limit)
    cut = [axis for axis in sorted(sizes) if lengths[axis] < sizes[axis]]
    partial = {key for key, _, dims in placed if isinstance(key, int) and not set(cut) <= set(dims.values())}
    for starts in itertools.product(*(range(0, sizes[axis], lengths[axis]) for axis in cut)):
        spans = {axis: slice(start, start + lengths[axis]) for axis, start in zip(cut, starts, strict=True)}
        regions = {(key, id(tensor)): _region(tensor, dims, spans) for key, tensor, dims in placed}
        parts = {key: _part(key, value, regions) for key, value in items}
        outputs = [parts[index] for index in range(len(call.outputs))]
        arguments = {name: parts[name] for name in call.arguments}
        for name in {"input_size", "input_sizes"} & arguments.keys():
            arguments[name] = list(tensors_in(outputs)[0].shape)
        of_outputs = [regions.get((index, id(each)), ()) for index, each in enumerate(call.outputs)]
        yield Tile(AtenCall(call.kernel, arguments, outputs), of_outputs, partial)  # type: ignore[arg-type]


def _lengths(placed: list[tuple[Key, Tensor, Mapping[int, int]]], sizes: dict[int, int], limit: int) -> dict[int, int]:
    """Cuts where the largest strides are, so that a tile lies together in memory."""
    lengths = dict(sizes)
    for _, tensor, dims in sorted(placed, key=lambda item: -item[1].numel()):
        for dim in sorted(dims, key=tensor.stride().__getitem__, reverse=True):
            numbers = math.prod(lengths[dims[d]] if d in dims else size for d, size in enumerate(tensor.shape))
            if numbers > limit:
                lengths[dims[dim]] = max(lengths[dims[dim]] * limit // numbers, 1)
    return lengths


def _region(tensor: Tensor, dims: Mapping[int, int], spans: Mapping[int, slice]) -> Region:
    return tuple(spans.get(dims.get(dim, -1), slice(None)) for dim in range(tensor.dim()))


def _part(key: Key, value: object, regions: Mapping[tuple[Key, int], Region]) -> object:
    if isinstance(value, Tensor):
        return value[regions[key, id(value)]]
    return [_part(key, each, regions) for each in value] if isinstance(value, list) else value


def elementwise(call: AtenCall, key: Key, tensor: Tensor) -> Mapping[int, int]:
    shape = tensors_in(call.outputs)[0].shape
    offset = len(shape) - tensor.dim()
    return {dim: dim + offset for dim, size in enumerate(tensor.shape) if size == shape[dim + offset]}


def beside_dim(call: AtenCall, key: Key, tensor: Tensor) -> Mapping[int, int]:
    """All dimensions but those that its `dim` argument names. A reduction may have dropped these."""
    rank = max(each.dim() for each in call.tensors)
    given = call.arguments.get("dim", 0 if call.name == "cat" else None)
    named = [given] if isinstance(given, int) else given or range(rank)
    others = [dim for dim in range(rank) if dim not in {each % rank for each in named}]
    if tensor.dim() == rank:
        return {dim: dim for dim in others}
    return dict(enumerate(others)) if tensor.dim() == len(others) and key != "index" and tensor.numel() else {}


def last_dims_together(call: AtenCall, key: Key, tensor: Tensor) -> Mapping[int, int]:
    """For a layer norm or a padding."""
    arguments = call.arguments
    together = len(arguments["pad"]) // 2 if "pad" in arguments else len(arguments["normalized_shape"])
    return {dim: dim for dim in range(tensor.dim() - together)}


def samples(call: AtenCall, key: Key, tensor: Tensor) -> Mapping[int, int]:
    """The first dimension, for the tensors that have as many dimensions as the batch."""
    batch = call.inputs[0]
    is_shared = key in ("weight", "bias") or (call.name == "convolution_backward" and key in (1, 2))
    return {} if is_shared or tensor.dim() != batch.dim() or len(tensor) != len(batch) else {0: 0}


def channels(call: AtenCall, key: Key, tensor: Tensor) -> Mapping[int, int]:
    return {min(tensor.dim() - 1, 1): 0} if tensor.is_floating_point() and tensor.numel() else {}


def features(call: AtenCall, key: Key, tensor: Tensor) -> Mapping[int, int]:
    """The last dimension of an embedding."""
    return {tensor.dim() - 1: 0} if tensor.is_floating_point() else {}


def scored_rows(call: AtenCall, key: Key, tensor: Tensor) -> Mapping[int, int]:
    return {0: 0} if tensor.dim() and key != "weight" and call.arguments["self"].dim() > 1 else {}


def product(call: AtenCall, key: Key, tensor: Tensor) -> Mapping[int, int]:
    """The batch, the left factor's rows and the right factor's columns."""
    *_, left, right = (name for name, each in call.arguments.items() if isinstance(each, Tensor))
    dims = {dim: dim for dim in range(tensor.dim())}
    if key == left:
        del dims[tensor.dim() - 1]
    elif key == right:
        del dims[tensor.dim() - 2]
    return dims if key in (left, right) else elementwise(call, key, tensor)
