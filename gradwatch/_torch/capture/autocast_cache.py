"""Notices when autocast reuses its cast of a weight that has changed since.

The stale result may be computed without grad, and so be a constant to every other check.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gradwatch._numerics.tolerances import FLOOR_16_BIT
from gradwatch._torch.capture.nodes import Nodes
from gradwatch._torch.devices import Autocast
from gradwatch._torch.model import Site
from gradwatch._torch.operators import Operator
from gradwatch._torch.tensors import address, is_ordinary, map_tensors, relative_distance, tensors_in


@dataclass(frozen=True)
class StaleCast:
    operator: Operator
    site: Site
    parameters: list[str]
    distance: float
    dtype: torch.dtype


class CastCache:
    def __init__(self) -> None:
        self.rewritten: set[int] = set()
        """The addresses written to inside the present autocast block."""
        self.stale: StaleCast | None = None

    def note_writes(self, tensors: Iterable[Tensor]) -> None:
        if Autocast.current().enabled and torch.is_autocast_cache_enabled():
            self.rewritten.update(address(each) for each in tensors if each.dtype == torch.float32 and each.is_leaf)

    def compare(self, nodes: Nodes, operator: Operator, function: Any, args: Any, kwargs: Any, result: Any) -> None:
        """Runs an operator that reads a rewritten weight again, without the cache."""
        autocast = Autocast.current()
        if self.stale or not autocast.enabled or not operator.family or not isinstance(result, Tensor):
            return
        tensors = tensors_in((args, kwargs))
        weights = [each for each in tensors if each.is_leaf and each.requires_grad and address(each) in self.rewritten]
        names = [name for each in weights if (name := nodes.autograd.leaf(each).name)]
        if names and all(map(is_ordinary, tensors)):
            args, kwargs = map_tensors(Tensor.detach, (args, kwargs))
            with autocast.entered():
                distance = relative_distance(result, function(*args, **kwargs))
            if distance > FLOOR_16_BIT:
                self.stale = StaleCast(operator, nodes.site(), names, distance, result.dtype)
