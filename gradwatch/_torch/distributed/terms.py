"""Slopes, <gradient, direction>, in a form that adds up over ranks.

Each number's direction is a sign drawn from its own value. So the same weight has the same direction in a shard, a flat
buffer, a replica and a master copy, and nothing needs to be known of where it lies.
"""

from collections.abc import Hashable
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradwatch._numerics.terms import DIRECTIONS, Term
from gradwatch._torch import devices, private
from gradwatch._torch.tensors import digest, fingerprint

CHUNK = 2**20  # numbers at a time, which bounds the memory
_VALUES = 2**16  # of bfloat16


@cache
def _table(device: torch.device) -> Tensor:
    drawn = np.random.default_rng(0).choice(np.array([-1, 1], np.float32), (_VALUES, DIRECTIONS))
    return torch.from_numpy(drawn).to(device)


def _rows(values: Tensor) -> Tensor:
    return values.to(torch.bfloat16).reshape(-1).view(torch.int16).int() + _VALUES // 2


def signs_of(values: Tensor, turn: int) -> Tensor:
    """One direction, as int8. It is another at each turn."""
    column = _table(values.device)[:, 0].roll(turn).to(torch.int8)
    return column.index_select(0, _rows(values)).view(values.shape)


def measure(gradient: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
    """A row for the gradient and one for the weight, rounded to `dtype`: its slopes, squared norm, and digest."""
    total = torch.zeros(2, DIRECTIONS + 1, dtype=torch.float32, device=gradient.device)
    chunks = (each.detach().reshape(-1).split(CHUNK) for each in (gradient, weight))
    with devices.NO_AUTOCAST.entered():
        for gradients, weights in zip(*chunks, strict=True):
            rounded = weights.to(gradient.device, dtype).bfloat16()
            both = torch.stack([gradients.float(), rounded.float()])
            total[:, :-1] += both @ _table(both.device).index_select(0, _rows(rounded))
            total[:, -1] += both.square().sum(1)
    return torch.cat([total, torch.stack([mark(gradient), mark(weight).to(gradient.device)])], 1)


def mark(tensor: Tensor) -> Tensor:
    return digest(fingerprint(tensor))


def term_of(rows: Tensor, place: Hashable, factor: float = 1.0) -> Term:
    """From two rows on the host, as `measure` gives them. They may have any number of slopes."""
    *slopes, square = rows[0, :-4].tolist()
    first, second = map(tuple, rows[:, -4:].tolist())
    return Term(tuple(each * factor for each in slopes), square**0.5 * abs(factor), (first, second), place)


def placements_of(tensor: Any) -> tuple[Any, ...]:
    return tuple(getattr(tensor, "placements", ()))


def place_of(value: tuple[Any, ...], gradient: Any) -> tuple[Hashable, float] | None:
    """What tells this rank's term from others that happen to equal it, and the factor by which it counts.

    `value` are the placements of the tensor that the gradient is of. None if their local parts do not line up.
    """
    if not value:
        return (), 1.0
    if len(placements_of(gradient)) != len(value):
        return None
    mesh = gradient.device_mesh
    place = []
    factor = 1.0
    for dim, pair in enumerate(zip(value, gradient.placements, strict=True)):
        others = [each for each in pair if not each.is_replicate()]
        if len(others) == 1 and type(others[0]).__name__ == "Partial" and others[0].reduce_op in ("sum", "avg"):
            if others[0].reduce_op == "avg":
                factor /= mesh.size(dim)
        elif others and (pair[0] != pair[1] or pair[0].is_partial()):
            return None
        place.append(mesh.get_local_rank(dim) if others else None)
    return tuple(place), factor


def is_measurable(gradient: Tensor, value: Tensor) -> bool:
    """Both are local parts. An engine may have freed the value's memory."""
    if gradient.layout != torch.strided or not gradient.is_floating_point() or private.is_wrapper(value):
        return False
    return gradient.numel() == value.numel() and (value.untyped_storage().nbytes() > 0 or not value.numel())
