"""Moves every intermediate result of a computation by one rounding, to measure what rounding can do to it."""

from itertools import count
from typing import Any

import torch
from torch import Tensor

from gradwatch._numerics.tolerances import MASKED
from gradwatch._torch import private
from gradwatch._torch.aten.rules import rule_for
from gradwatch._torch.tensors import is_inexact, tensors_in, uniform


class Jitter(private.TorchDispatchMode):
    """Values only shrink, so a probability stays one."""

    def __init__(self, unit: float, roll: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._unit = unit
        self._seeds = count(roll << 20)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:
        result = func(*args, **kwargs or {})
        if not rule_for(func).ignored:
            for each in filter(_can_move, tensors_in(result)):
                factors = 1 - self._unit * (1 + uniform(each, next(self._seeds)).double())
                each.mul_(torch.where(each.abs() < MASKED, factors, 1))
        return result


def _can_move(tensor: Tensor) -> bool:
    """Each of its numbers must have a place of its own in memory."""
    is_dense = tensor.layout == torch.strided and not private.is_lazy_zero(tensor)
    return is_inexact(tensor) and is_dense and 0 not in tensor.stride()
