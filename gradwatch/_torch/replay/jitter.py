"""Moves every intermediate result of a computation by one rounding, to measure what rounding can do to it."""

from itertools import count
from typing import Any

import torch

from gradwatch._numerics.tolerances import MASKED
from gradwatch._torch import private
from gradwatch._torch.aten.rules import rule_for
from gradwatch._torch.tensors import is_inexact, tensors_in, uniform


class Jitter(private.TorchDispatchMode):
    """Values only shrink, so a probability stays one."""

    def __init__(self, unit: float, roll: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._unit, self._seeds = unit, count(roll << 20)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:
        result = func(*args, **kwargs or {})
        for each in () if rule_for(func).ignored else tensors_in(result):
            if (
                is_inexact(each)
                and each.layout == torch.strided
                and not private.is_lazy_zero(each)
                and 0 not in each.stride()
            ):
                factors = 1 - self._unit * (1 + uniform(each, next(self._seeds)).double())
                each.mul_(torch.where(each.abs() < MASKED, factors, 1))
        return result
