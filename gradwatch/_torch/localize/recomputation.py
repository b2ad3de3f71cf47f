"""Compares what a kernel computed again in its backward pass with its first run, call by call."""

from collections.abc import Iterator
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


def _pairs(kernel: Kernel, live: Live) -> Iterator[Mismatch]:
    """Each recomputed call that was given what one of the first run was, with the nearest of their results."""
    for key, calls in live.recomputed.items():
        for position, (given, again, _) in enumerate(calls):
            earlier = kernel.fingerprints.get(key, [])
            if any(torch.equal(first, again) for _, first, _ in earlier[position : position + 1]):
                yield Mismatch(key[0], earlier[position][2], Gap(1.0, 1.0, 0.0), False)
            elif alike := [(first, site) for same, first, site in earlier if not _differ(given, same)]:
                first, site = min(alike, key=lambda each: relative_distance(again, each[0]))
                gap = Gap.between(*(flatten(each).nan_to_num(0, 0, 0) for each in (again, first)))
                if _differ(again, first) or again.dtype != first.dtype:
                    yield Mismatch(key[0], site, gap, not _differ(again, first))
                else:
                    yield Mismatch(key[0], site, Gap(1.0, 1.0, 0.0), False)


def _differ(one: Tensor, other: Tensor) -> bool:
    unit = max(torch.finfo(each.dtype).eps / 2 for each in (one, other))
    return relative_distance(one, other) > (forward_floor(unit) if unit > FLOAT32_UNIT else FLOOR)


def first_mismatch(kernel: Kernel, live: Live) -> Mismatch | None:
    mismatches = [each for each in _pairs(kernel, live) if each.gap.distance]
    if any(each.only_precision for each in mismatches):  # later float32 results then carry 16-bit rounding
        mismatches = [each for each in mismatches if each.only_precision or each.gap.error > forward_floor(1.0)]
    return min(mismatches, key=lambda each: each.only_precision, default=None)


def is_checkpoint(kernel: Kernel, live: Live) -> bool:
    """Whether its backward runs its forward pass again, and only hands gradients into and out of that."""
    if live.nested is None or (kernel.fingerprints and not any(_pairs(kernel, live))):
        return False
    passed = [each for each in (*live.given, *live.returned.values()) if each is not None and bool(each.any())]
    return bool(live.returned or kernel.hidden) and all(_is_among(each, live.nested) for each in passed)


def _is_among(gradient: Tensor, others: list[Tensor]) -> bool:
    return any(relative_distance(other, gradient) <= torch.finfo(gradient.dtype).eps for other in others)
