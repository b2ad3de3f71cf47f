"""Reads a tensor for a trace, where it lives and in little memory. Only small results go to the host."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from gradwatch._core.errors import NotCheckable
from gradwatch._core.trace import HASH_RANGE, Rows
from gradwatch._numerics import sketch
from gradwatch._numerics.sketch import PERIOD, WIDTH, Floats, Sketch
from gradwatch._numerics.tolerances import FLOAT32_UNIT
from gradwatch._torch import devices, private
from gradwatch._torch.tensors import is_inexact, is_ordinary

Value = TypeVar("Value")
PIECE_ON_CPU = 2**18  # values, which stay in its cache
PIECE = (PERIOD - 1) * WIDTH
LARGEST_SPARSE = 2**26  # values, once dense


@contextmanager
def unseen() -> Iterator[None]:
    """Around all reading. Nothing here has a gradient, so the modes are all that could notice."""
    with private.without_function_modes(), private.without_dispatch_modes():
        yield


class Arriving(Generic[Value]):
    """Implements `tracer.Later`."""

    def __init__(self, own: Tensor, convert: Callable[[Any], Value]) -> None:
        """`own` must share no memory with the training's tensors."""
        self._transfer = devices.Transfer(own)
        self._convert = convert

    @property
    def has_arrived(self) -> bool:
        return self._transfer.has_arrived

    def wait(self) -> Value:
        with unseen():
            return self._convert(self._transfer.wait().numpy())


def has_values(tensor: Tensor) -> bool:
    """Engines empty a parameter, or free its memory and leave its shape."""
    if not is_ordinary(tensor) or private.is_transformed(tensor) or torch.nn.parameter.is_lazy(tensor):
        return False
    if tensor.layout != torch.strided:
        return tensor.is_sparse and tensor.numel() <= LARGEST_SPARSE
    return not private.is_lazy_zero(tensor) and (tensor.untyped_storage().nbytes() > 0 or not tensor.numel())


class Piece(NamedTuple):
    """Where the flat shard that an engine keeps lies in the whole parameter."""

    shape: Sequence[int]
    start: int


class TensorValues:
    """Implements `tracer.Values`."""

    def __init__(self, tensor: Tensor, piece: Piece | None = None) -> None:
        self._tensor = tensor
        self._piece = piece
        local = private.local_shard(tensor)
        shape = piece.shape if piece else tensor.shape
        self.is_shard = piece is not None or local is not tensor
        self.shape = [*shape, 2] if tensor.is_complex() else list(shape)
        self.share = local.numel() / math.prod(shape)
        self.unit = max(torch.finfo(tensor.dtype).eps / 2, FLOAT32_UNIT)  # it is read in float32

    @classmethod
    def of(cls, tensor: Tensor | None, piece: Piece | None = None) -> "TensorValues | None":
        if tensor is None or not has_values(private.local_shard(tensor)) or not is_inexact(tensor):
            return None
        is_block = all(each.is_replicate() or each.is_shard() for each in getattr(tensor, "placements", ()))
        is_empty = 0 in (piece.shape if piece else tensor.shape)
        return cls(tensor, piece) if is_block and not is_empty else None

    def _rows(self) -> tuple[Tensor, int]:
        """The whole tensor's rows that this rank has a part of, and the flat index at which they start."""
        if not has_values(private.local_shard(self._tensor)):
            raise NotCheckable("the optimizer has freed a weight's memory.")
        local = private.local_shard(self._tensor).detach()
        local = local.to_dense() if local.is_sparse else local
        local = torch.view_as_real(local.resolve_conj()) if local.is_complex() else local
        if self._piece:
            return local, self._piece.start
        if not (self.is_shard and local.dim() and local.numel()):
            return local, 0
        first, *others = private.shard_offsets(self._tensor)
        if list(local.shape[1:]) != self.shape[1:]:
            rows = local.new_zeros((len(local), *self.shape[1:]))
            places = (slice(start, start + size) for start, size in zip(others, local.shape[1:], strict=False))
            rows[(slice(None), *places)] = local
            local = rows
        return local, first * math.prod(self.shape[1:])

    def identity(self) -> Hashable:
        return private.identity_of(private.local_shard(self._tensor))

    def sketch(self) -> Arriving[Sketch]:
        whole = math.prod(self.shape)
        return _sketch(*self._rows(), self.share * whole, whole)

    def pooled(self) -> Arriving[Sketch]:
        rows, _ = self._rows()
        rows = rows.float() if rows.element_size() == 1 else rows  # float8 has no sum
        total = rows.sum(sketch.summed_axes(rows.dim()), dtype=torch.float32)
        return _sketch(total, 0, total.numel(), rows.numel())

    def sample(self) -> Arriving[Floats]:
        rows, start = self._rows()
        whole = math.prod(self.shape)
        stride = sketch.sample_stride(whole)
        before = -(-start // stride)
        own = rows.reshape(-1)[-start % stride :: stride]

        def placed(values: Floats) -> Floats:
            sample = np.zeros(-(-whole // stride))
            sample[before : before + len(values)] = values
            return sample

        return Arriving(own.to(torch.float32, copy=True), placed)


def _sketch(tensor: Tensor, start: int, count: float, whole: int) -> Arriving[Sketch]:
    total = torch.zeros(WIDTH + 1, dtype=torch.float32, device=tensor.device)  # the last is the sum of squares
    room = PIECE_ON_CPU if tensor.is_cpu else int(min(PIECE, max(devices.free_bytes(tensor.device) / 32, WIDTH)))
    for piece in _pieces(tensor, room):
        row, lead = divmod(start, WIDTH)
        start += piece.numel()
        rows = total.new_empty((-(-(lead + piece.numel()) // WIDTH), WIDTH))
        rows[:: max(len(rows) - 1, 1)] = 0  # the piece fills all but the first and the last
        rows.view(-1)[lead : lead + piece.numel()].view(piece.shape).copy_(piece)
        total[WIDTH] += torch.linalg.vector_norm(rows, dim=1).square().sum()
        total[:WIDTH] += rows.mul_(_signs(tensor.device)[row % PERIOD :][: len(rows)]).sum(0)
    return Arriving(total, lambda read: Sketch.of_folded(read[:WIDTH], float(read[WIDTH]), count, whole))


def _pieces(tensor: Tensor, room: int) -> Iterator[Tensor]:
    """In the order of the flat index, whatever the strides."""
    if tensor.numel() <= room:
        yield tensor
    elif len(tensor) == 1:
        yield from _pieces(tensor[0], room)
    else:
        for part in tensor.split(max(room // tensor[0].numel(), 1)):
            yield from _pieces(part, room)


@cache
def _signs(device: torch.device) -> Tensor:
    return torch.from_numpy(np.tile(sketch.signs(PERIOD), 2)[:, None]).to(device, non_blocking=True)


def total_of(loss: Tensor) -> Arriving[float]:
    return Arriving(loss.detach().real.sum(dtype=torch.float32), float)


def rows_of(data: Tensor) -> Arriving[Rows]:
    """Floats count as in bfloat16, so that a cast before the model changes nothing."""
    rows = data.detach().real.reshape(len(data) if data.dim() else 1, -1)
    is_integer = not is_inexact(data)
    rows = rows if is_integer else rows[:, :: rows.shape[1] // sketch.HASHED_COLUMNS | 1]
    columns = torch.arange(1, rows.shape[1] + 1, device=data.device)
    total = torch.zeros((), dtype=torch.int64, device=data.device)
    for part in rows.split(max(PIECE_ON_CPU // rows.shape[1], 1)):
        bits = part if is_integer else part.to(torch.bfloat16).view(torch.int16)
        total += sketch.hashed_rows(bits.long(), columns)
    shape = list(data.shape[1:])
    count = len(rows)
    return Arriving(total, lambda read: Rows(shape, is_integer, count, int(read) % HASH_RANGE))
