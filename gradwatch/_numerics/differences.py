"""Finite differences: is the float64 gradient the derivative of the float64 loss?"""

import math
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import Protocol

import numpy as np

from gradwatch._numerics.gap import Gap, Gradients, Vector, norm, ratio
from gradwatch._numerics.tolerances import CERTAIN, FLOOR
from gradwatch._numerics.verdict import Verdict

PATH = "finite_difference"
# Relative to a parameter's size. Small steps cross fewer kinks; large ones survive a float32-accurate operator.
STEPS = (1e-2, 1e-3, 1e-4, 1e-5, 1e-6, 1e-7, 1e-8)
FIRST_TRIED = (1e-7, 1e-6, 1e-8, 1e-5, 1e-4, 1e-3, 1e-2)
SCREENING_DIRECTIONS = 2
MEASURING_DIRECTIONS = 6
NARROWING_SECONDS = 10.0  # one fault can reach hundreds of parameters, and each costs dozens of passes


class Objective(Protocol):
    """A float64 loss around one point, with its random draws and detached values held fixed.

    Real weights often sit exactly on a kink (a zero bias before ReLU); a point slightly off them does not.
    """

    @property
    def gradients(self) -> Gradients: ...

    def direction(self, name: str, seed: int) -> Vector:
        """Random values, each about as large as one of the parameter's own. Must not use training's generator."""

    def loss(self, offsets: Mapping[str, Vector]) -> float:
        """The loss with each offset added to its parameter."""


@dataclass(frozen=True)
class Slope:
    """A directional derivative, as backward gives it and as the loss shows it."""

    claimed: float
    measured: float
    uncertainty: float
    step: float

    @property
    def gap(self) -> float:
        return abs(self.claimed - self.measured)

    def disagrees(self, tolerance: float) -> bool:
        return self.gap > max(tolerance, CERTAIN * self.uncertainty)


def measure_slope(along: Callable[[float], float], centre: float, claimed: float, tolerance: float) -> Slope:
    """Sweeps the step until one agrees with `claimed`. Failing that, trusts the three that agree with each other."""
    slopes: dict[float, Slope] = {}
    for step in FIRST_TRIED:
        slope = _central_difference(along, centre, claimed, step)
        if slope.gap <= tolerance and slope.measured:
            return Slope(claimed, slope.measured, 0.0, step)
        slopes[step] = slope
    if all(slope.measured == 0 for slope in slopes.values()):
        # With a gradient claimed, a value of ordinary size may have swallowed the change, however small the loss.
        swallowed = 4 * math.ulp(max(abs(centre), 1.0)) / STEPS[0]
        return replace(slopes[STEPS[0]], uncertainty=swallowed)
    estimates = []
    for steps in zip(STEPS, STEPS[1:], STEPS[2:], strict=False):
        values = [slopes[step].measured for step in steps]
        if all(values) and all(map(math.isfinite, values)):  # zero means that rounding swallowed the step
            middle = slopes[steps[1]]
            estimates.append(Slope(claimed, middle.measured, max(values) - min(values) + middle.uncertainty, steps[1]))
    return min(estimates, key=lambda slope: slope.uncertainty, default=Slope(claimed, claimed, math.inf, STEPS[0]))


def _central_difference(along: Callable[[float], float], centre: float, claimed: float, step: float) -> Slope:
    above, below = along(step), along(-step)
    kink = abs(above + below - 2 * centre) / 2  # half the gap between the two one-sided differences
    return Slope(claimed, (above - below) / (2 * step), (kink + 4 * math.ulp(centre)) / step, step)


@dataclass(frozen=True)
class Outcome:
    verdicts: list[Verdict]
    inconclusive: bool = False
    """The loss is too rough or too flat for any step size."""
    truncated: bool = False
    """Time ran out while narrowing, so more parameters may be affected."""

    @property
    def agrees(self) -> bool:
        return bool(self.verdicts) and not any(verdict.kind for verdict in self.verdicts)


def differentiate(objective: Objective, names: Sequence[str]) -> Outcome:
    """Tests all parameters at once, and single ones only after a disagreement."""
    return _Search(objective, names).run()


class _Search:
    def __init__(self, objective: Objective, names: Sequence[str]) -> None:
        self._objective, self._names = objective, list(names)
        self._centre = objective.loss({})
        self._seeds = count()
        self._sizes = {name: self._expected_slope(name) for name in names}
        self._typical = statistics.median([size for size in self._sizes.values() if size] or [0.0])

    def run(self) -> Outcome:
        if not (math.isfinite(self._centre) and all(map(math.isfinite, self._sizes.values()))):
            return Outcome([], inconclusive=True)
        slopes = self._screen(self._names)
        if not self._disagree(slopes):
            total = math.hypot(*(self._weight(name) * size for name, size in self._sizes.items()))
            if any(
                slope.gap > max(FLOOR * total, self._tolerance) or slope.uncertainty == math.inf for slope in slopes
            ):
                return Outcome([], inconclusive=True)
            gap = Gap(total, total, max(slope.gap for slope in slopes) if total else 0.0)
            return Outcome([Verdict(name, PATH, gap, math.nan, FLOOR) for name in self._names])
        deadline = time.monotonic() + NARROWING_SECONDS
        faults: list[Verdict] = []
        for verdict in self._narrow(self._names, slopes[-1].step):
            faults.append(verdict)
            if time.monotonic() > deadline:
                return Outcome(faults[::-1], truncated=True)
        return Outcome(faults[::-1])

    def _expected_slope(self, name: str) -> float:
        direction = self._objective.direction(name, 0)
        return norm(self._objective.gradients.get(name)) * norm(direction) / math.sqrt(max(len(direction), 1))

    def _weight(self, name: str) -> float:
        """Shortens the step of steep parameters, which would otherwise drown a fault in the rest."""
        return max(min(1.0, ratio(self._typical, self._sizes[name]) or 1.0), 1e-3)

    @property
    def _tolerance(self) -> float:
        return FLOOR / 2 * self._typical

    def _disagree(self, slopes: list[Slope]) -> bool:
        return slopes[-1].disagrees(self._tolerance)

    def _line(self, names: Sequence[str]) -> tuple[Callable[[float], float], float]:
        """The loss along a new random direction, and the slope that the gradients claim for it."""
        seed, gradients = next(self._seeds), self._objective.gradients
        direction = {name: self._objective.direction(name, seed) * self._weight(name) for name in names}
        claimed = sum(float(gradients[name] @ direction[name]) for name in names if name in gradients)
        return lambda step: self._objective.loss({name: part * step for name, part in direction.items()}), claimed

    def _screen(self, names: Sequence[str]) -> list[Slope]:
        slopes: list[Slope] = []
        while len(slopes) < SCREENING_DIRECTIONS and not (slopes and self._disagree(slopes)):
            along, claimed = self._line(names)
            slopes.append(measure_slope(along, self._centre, claimed, self._tolerance))
        return slopes

    def _slope_at(self, names: Sequence[str], step: float) -> Slope:
        along, claimed = self._line(names)
        return _central_difference(along, self._centre, claimed, step)

    def _narrow(self, names: Sequence[str], step: float) -> Iterator[Verdict]:
        """Bisects, taking the parameters nearest the loss first: they are nearest the cause."""
        if len(names) == 1:
            yield from self._measure(names[0], step)
            return
        for half in (names[len(names) // 2 :], names[: len(names) // 2]):
            tolerance = min(self._tolerance, FLOOR / 2 * math.hypot(*(self._sizes[name] for name in half)))
            if any(self._slope_at(half, step).disagrees(tolerance) for _ in range(SCREENING_DIRECTIONS)):
                yield from self._narrow(half, step)

    def _measure(self, name: str, step: float) -> Iterator[Verdict]:
        along, claimed = self._line([name])
        swept = measure_slope(along, self._centre, claimed, FLOOR / 10 * abs(claimed))
        slopes = [swept, *(self._slope_at([name], step) for _ in range(MEASURING_DIRECTIONS - 1))]
        gap = Gap.between(np.array([s.claimed for s in slopes]), np.array([s.measured for s in slopes]))
        uncertainty = math.hypot(*(slope.uncertainty for slope in slopes))
        if swept.disagrees(FLOOR / 10 * abs(claimed)) and gap.error > FLOOR and gap.distance > CERTAIN * uncertainty:
            noise = ratio(uncertainty, max(gap.norm, gap.reference_norm))
            yield Verdict(name, PATH, gap, noise, FLOOR).as_fault(noise)
