"""Decides whether an optimizer moved a weight as its float64 copy did."""

import math
from collections.abc import Callable
from dataclasses import replace

from gradwatch._numerics.gap import Gap, Vector, norm
from gradwatch._numerics.verdict import Compared, Fault, decide

PATH = "update"


def judge_update(
    name: str, before: Vector, after: Vector, expected: Vector, unit: float, spread: Callable[[], float]
) -> Compared:
    """Compares the movement `after - before` with `expected - before`.

    Storing a weight w rounds it, so the error is  || max(|after - expected| - 2 * unit * |w|, 0) ||.
    `spread` gives the distance by which rounding or the optimizer's own draws move `expected`. It is costly, and is
    called only for an error above the floor.
    """
    whole = Gap.between(after - before, expected - before)
    if not math.isfinite(whole.norm):
        return decide(name, PATH, whole, unit)
    rounding = (abs(before) + abs(after)) * unit
    gap = replace(whole, distance=norm((abs(after - expected) - rounding).clip(min=0)))
    verdict = decide(name, PATH, gap, unit)
    if verdict.kind:
        verdict = decide(name, PATH, gap, unit, spread())
    return replace(verdict, gap=whole, kind=whole.kind) if isinstance(verdict, Fault) else verdict
