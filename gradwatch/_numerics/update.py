"""Decides whether an optimizer moved a weight as its float64 copy did."""

import math
from collections.abc import Callable

from gradwatch._numerics.gap import Gap, Vector, norm, ratio
from gradwatch._numerics.tolerances import STEADY, floor
from gradwatch._numerics.verdict import Verdict

PATH = "update"


def judge_update(
    name: str, before: Vector, after: Vector, expected: Vector, unit: float, spread: Callable[[], float]
) -> Verdict:
    """Compares the movement `after - before` with `expected - before`.

    Storing a weight w rounds it, so the error is  || max(|after - expected| - 2 * unit * |w|, 0) ||.
    `spread` gives the distance by which rounding or the optimizer's own draws move `expected`. It is costly, and is
    called only for an error above the floor.
    """
    whole = Gap.between(after - before, expected - before)
    rounding = (abs(before) + abs(after)) * unit
    gap = Gap(whole.norm, whole.reference_norm, norm((abs(after - expected) - rounding).clip(min=0)))
    verdict = Verdict(name, PATH, gap, math.nan, floor(unit))
    if not math.isfinite(whole.norm):
        return Verdict(name, PATH, whole, math.nan, floor(unit), "nonfinite")
    if gap.error <= verdict.allowance:
        return verdict
    noise = spread()
    if gap.distance <= STEADY * noise:
        return verdict.as_rounding(noise=ratio(noise, gap.reference_norm))
    return Verdict(name, PATH, whole, math.nan, floor(unit)).as_fault(ratio(noise, gap.reference_norm), persistent=None)
