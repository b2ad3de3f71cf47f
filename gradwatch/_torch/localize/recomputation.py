"""Compares what a kernel computed again in its backward pass with its first run, call by call."""

from dataclasses import dataclass

import torch
from torch import Tensor

from gradwatch._numerics.gap import Gap
from gradwatch._numerics.tolerances import FLOAT32_UNIT, FLOOR, forward_floor
from gradwatch._torch.model import Site
from gradwatch._torch.recording import Kernel, Live
from gradwatch._torch.tensors import flatten, relative_distance


@dataclass(frozen=True)
class Mismatch:
    operator: str
    site: Site
    gap: Gap
    only_precision: bool
    """The two runs used different dtypes, and differ by no more than that explains."""


def first_mismatch(kernel: Kernel, live: Live) -> Mismatch | None:
    mismatch = None
    for key, calls in kernel.fingerprints.items():
        name, site, _ = key  # type: ignore[misc]
        for _, first in calls if key in live.recomputed else ():
            again = min((output for _, output in live.recomputed[key]), key=lambda each: relative_distance(each, first))
            unit = max(torch.finfo(each.dtype).eps / 2 for each in (first, again))
            gap = Gap.between(*(flatten(each).nan_to_num(0, 0, 0) for each in (again, first)))
            if relative_distance(again, first) > (forward_floor(unit) if unit > FLOAT32_UNIT or mismatch else FLOOR):
                return Mismatch(name, site, gap, False)  # type: ignore[has-type]
            if again.dtype != first.dtype:
                mismatch = mismatch or Mismatch(name, site, gap, True)  # type: ignore[has-type]
    return mismatch


def is_checkpoint(kernel: Kernel, live: Live) -> bool:
    """Whether its backward runs its forward pass again, and only hands gradients into and out of that."""
    if live.nested is None or 2 * len(kernel.fingerprints.keys() & live.recomputed.keys()) < len(kernel.fingerprints):
        return False
    passed = [each for each in (*live.given, *live.returned.values()) if each is not None and bool(each.any())]
    return bool(live.returned or kernel.hidden) and all(_is_among(each, live.nested) for each in passed)


def _is_among(gradient: Tensor, others: list[Tensor]) -> bool:
    return any(relative_distance(other, gradient) <= torch.finfo(gradient.dtype).eps for other in others)
