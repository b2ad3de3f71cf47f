"""Follows tensors that should carry a gradient and do not, to the operators that use them as constants.

A reentrant checkpoint computes its block without a graph, so what leaves it by a side door, such as keys that a later
layer shares, has none. Compiled code can lose an output's graph too.
"""

from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from gradwatch._torch.operators import Operator
from gradwatch._torch.recording import Leak
from gradwatch._torch.tensors import is_inexact, tensors_in


class Leaks:
    def __init__(self) -> None:
        self._origins = WeakIdKeyDictionary()

    def mark(self, result: Any, leaks: Iterable[Leak]) -> None:
        for tensor in filter(is_inexact, tensors_in(result)):
            if not tensor.requires_grad:
                self._origins[tensor] = tuple(leaks)

    def among(self, operator: Operator, tensors: Iterable[Tensor]) -> tuple[Leak, ...]:
        """What is detached, or only lends its shape, is meant to be a constant."""
        name = operator.name
        if (
            not self._origins
            or name in ("detach", "data")
            or name.endswith(("_like", "_as"))
            or name.startswith("new_")
        ):
            return ()
        constants = (each for each in tensors if not each.requires_grad)
        return tuple({leak: None for each in constants for leak in self._origins.get(each, ())})
