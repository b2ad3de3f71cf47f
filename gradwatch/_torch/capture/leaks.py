"""Follows tensors that should carry a gradient and do not, to the operators that use them as constants.

A reentrant checkpoint computes its block without a graph, so what leaves it by a side door, such as keys that a later
layer shares, has none. Compiled code can lose an output's graph too.
"""

from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from gradwatch._torch import private
from gradwatch._torch.operators import Operator
from gradwatch._torch.recording import Leak
from gradwatch._torch.tensors import is_inexact, tensors_in


class Leaks:
    def __init__(self) -> None:
        self._origins = WeakIdKeyDictionary()

    def mark(self, result: Any, leaks: Iterable[Leak]) -> None:
        for tensor in filter(is_inexact, tensors_in(result)):
            if is_detached(tensor):
                self._origins[tensor] = tuple(leaks)

    def among(self, operator: Operator, tensors: Iterable[Tensor]) -> tuple[Leak, ...]:
        if not self._origins or makes_constant(operator):
            return ()
        constants = filter(is_detached, tensors)
        return tuple({leak: None for each in constants for leak in self._origins.get(each, ())})


def is_detached(tensor: Tensor) -> bool:
    """A view may still say that it requires a gradient after its base has lost its graph."""
    base = private.base_of(tensor)
    if base is None or not tensor.requires_grad:
        return not tensor.requires_grad
    try:
        return tensor.grad_fn is None and not base.requires_grad
    except RuntimeError:  # it was made without a graph, and its base has been written to since
        return True


def makes_constant(operator: Operator) -> bool:
    """What is detached, or only lends its shape, is meant to take no gradient."""
    name = operator.name
    return name in ("detach", "data") or name.endswith(("_like", "_as")) or name.startswith("new_")
