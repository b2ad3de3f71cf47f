"""Is a backward pass the derivative of its forward pass? The one engine for every precision and framework.

By the gradient theorem, with g the incoming gradient,

    <g, f(b) - f(a)>  =  the integral of <backward(g), dx> from a to b.

A long path moves a 16-bit result by many roundings, and Simpson's rule removes its curvature. In float64 the path is
so short that this is a finite difference.
"""

import enum
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count, islice
from typing import Protocol

import numpy as np

from gradwatch._numerics.gap import Gap, Gradients, Vector, norm, ratio
from gradwatch._numerics.tolerances import COARSEST, FLOAT32_UNIT, MARGIN, kernel_floor
from gradwatch._numerics.verdict import Compared, Fault, Passed, decide, excused

PATH = "finite_difference"
SIZE_OF_ZEROS = 0.01  # the size given to an input that is still all zeros
DIRECTIONS = 4  # of each kind, in one round
BAND_EDGES = (-math.inf, -0.67, 0.0, 0.67, math.inf)  # in standard deviations: the quartiles of normal values
MOST_GROUPS = 6  # a compiled graph has hundreds of inputs, so they are tested in groups, and split on a disagreement
MOST_SPLITS = 6
MOST_SECONDS = 60.0  # well under the time for which other ranks wait
SIGNAL = 200  # the change that a path aims for, over the rounding of the result
ROUNDING_DEVIATION = 0.6  # of the difference of two rounded numbers, in rounding units
FEW_ROUNDINGS = 8  # units; on a path that moves no output further, rounding errors need not be independent
LEAST_MOVE = 32  # rounding units of an input; a path that must be shorter moves fewer of its numbers instead
LONGEST = 64.0  # times an input's typical size
CONFIRMED = 0.6  # the share of a fault's error that a shorter path must show too, as a fault
REFUTED = 0.75  # the share that may be left on one that passes
SATURATED = 30  # how many times steeper a saturated function is at smaller inputs


class Function(Protocol):
    """A forward pass around one point. Masks and infinities, in its inputs and outputs, read as zeros."""

    @property
    def unit(self) -> float:
        """The rounding unit that it computes in."""

    @property
    def point(self) -> Mapping[str, Vector]:
        """The inputs that can move."""

    @property
    def weights(self) -> Vector:
        """The incoming gradient, over all outputs."""

    def input_unit(self, name: str) -> float: ...

    def uniform(self, name: str, seed: int) -> Vector:
        """One value between -1 and 1 for each number of the input. Must not use training's generator."""

    def rounded(self, name: str, values: Vector) -> Vector:
        """As the input's dtype holds them."""

    def forward(self, moved: Mapping[str, Vector]) -> Vector:
        """All outputs, with some inputs replaced."""

    def backward(self, moved: Mapping[str, Vector]) -> tuple[Vector, Gradients]:
        """The outputs, and the gradients that the backward pass gives there. In float64, those at `point` will do."""


def judge(function: Function) -> list[Compared]:
    """A verdict for each input. One whose slope could not be measured is `blind`."""
    names = [name for name, values in function.point.items() if len(values)]
    if not names:
        return []
    with np.errstate(all="ignore"):  # a slope may be infinite, and then says nothing
        search = _Search(function, {}, time.monotonic() + MOST_SECONDS)
        return [search.unless_saturated(verdict) for verdict in search.by_group(names)]


def typical_size(values: Vector) -> float:
    return norm(values) / math.sqrt(max(len(values), 1)) or SIZE_OF_ZEROS


def within_domain(values: Vector, move: Vector) -> Vector:
    """A device's kernel may end the process on a value outside its domain. So an input with one sign keeps it, and
    probabilities stay below one. Each number goes at most three quarters of the way to such a bound."""
    allowed = _clipped(values, move)
    return allowed if allowed.any() else _clipped(values, -move)  # all ones or all zeros move only one way


def _clipped(values: Vector, move: Vector) -> Vector:
    lowest = float(values.min())
    highest = float(values.max())
    if lowest >= 0:
        move = move.clip(min=-0.75 * values)
        return move.clip(max=0.75 * (1 - values)) if highest <= 1 else move
    return move.clip(max=-0.75 * values) if highest <= 0 else move


class _Heading(enum.Enum):
    RANDOM = enum.auto()
    ALIGNED = enum.auto()
    """Along the gradient's sign."""
    BAND = enum.auto()
    """The same, but only the numbers in one band of values move. Consecutive seeds take the bands in turn."""


@dataclass(frozen=True)
class _Walk:
    """The change along one path, as the backward pass claims it and as the forward pass shows it."""

    claimed: tuple[float, ...]
    measured: tuple[float, ...]
    """Both have an entry for each of Simpson's panels."""
    rounding: float
    bias: float = 0.0
    """The estimated error of Simpson's rule."""


class _Search:
    def __init__(self, function: Function, start: Mapping[str, Vector], deadline: float) -> None:
        """`start` replaces some of the function's inputs."""
        self._function = function
        self._start = start
        self._deadline = deadline
        self._point = {**function.point, **start}
        self._outputs, self._gradients = function.backward(start)
        self._floor = kernel_floor(function.unit)
        self._seeds = count()
        self._splits = MOST_SPLITS

    def by_group(self, names: Sequence[str]) -> Iterator[Compared]:
        size = math.ceil(len(names) / MOST_GROUPS)
        for start in reversed(range(0, len(names), size)):  # those nearest the loss are nearest a cause
            group = names[start : start + size]
            verdict = self._judge(group)
            parts: list[Compared] = []
            if verdict.kind and len(group) > 1 and self._splits:
                self._splits -= 1
                parts = list(self.by_group(group))
            if any(part.kind for part in parts):
                yield from parts
            else:
                yield from (replace(verdict, parameter=name) for name in group)

    def unless_saturated(self, verdict: Compared) -> Compared:
        """A loss on a memorised batch is too flat for its own rounding, so it is judged at smaller inputs."""
        name = verdict.parameter
        gap = verdict.gap
        if not (verdict.kind or verdict.blind) or verdict.kind == "nonfinite":
            return verdict
        steepness = norm(self._gradients.get(name))
        if verdict.kind and gap.norm:
            steepness *= max(gap.reference_norm / gap.norm, 1)
        if verdict.kind and not steepness:  # a backward pass that gives nothing says nothing of the slope here
            return verdict
        faults = []
        for factor in (1 / 2, 1 / 8):
            start = {name: self._function.rounded(name, self._point[name] * factor)}
            search = _Search(self._function, start, self._deadline)
            if norm(search._gradients.get(name)) > SATURATED * steepness:
                there = replace(search._judge([name]), parameter=name)
                if there.kind:  # it may still be saturated there
                    faults.append(there)
                elif not there.blind:
                    return there
        return faults[-1] if faults else verdict

    def _judge(self, group: Sequence[str]) -> Compared:
        unit = self._function.unit
        if not all(math.isfinite(norm(self._gradients.get(name))) for name in group):
            return Passed("", PATH, Gap(0.0, 0.0, 0.0), math.inf, math.inf, unit)  # the sentinel's business
        length = self._first_length(group)
        screened = self._screen(group, length)
        verdict = self._at_any_length(group, length, screened)
        if screened.blind and not verdict.kind and unit > FLOAT32_UNIT and time.monotonic() <= self._deadline:
            return self._fault_in_bands(group, length) or verdict
        return verdict

    def _at_any_length(self, group: Sequence[str], length: float, screened: Passed) -> Compared:
        """The first fault, or else the sharpest pass."""
        unit = self._function.unit
        best = screened
        is_suspect = False
        factors = (1, 1 / 4, 4, 1 / 16, 1 / 64) if unit >= FLOAT32_UNIT else (1, 100, 1 / 100, 10_000)
        for factor in factors:
            if best.allowance <= COARSEST / 2 or time.monotonic() > self._deadline:
                break
            if length * factor > LONGEST:
                continue
            verdict = self._at_length(group, length * factor, is_suspect)
            is_suspect |= verdict is None
            if isinstance(verdict, Fault):
                return verdict
            if verdict and verdict.allowance < best.allowance:
                best = verdict
        return best

    def _fault_in_bands(self, group: Sequence[str], length: float) -> Fault | None:
        """An error that changes sign with the input, as a term dropped from Swish does, cancels along the gradient's
        sign. In 16 bits random directions show it too faintly to confirm. Within one band of values it adds up."""
        seeds = list(islice(self._seeds, len(BAND_EDGES) - 1))
        long = self._along(group, length, _Heading.BAND, seeds)
        if isinstance(long, Fault) and _confirms(self._along(group, length / 2, _Heading.BAND, seeds), long):
            return long
        return None

    def _first_length(self, group: Sequence[str]) -> float:
        """Relative to the inputs' size: long enough for the claimed change to stand out from the rounding."""
        unit = self._function.unit
        shortest = 1e-6
        if unit >= FLOAT32_UNIT:
            shortest = 1 / 4 if unit > FLOAT32_UNIT else 2.0**-7
        slope = sum(
            float(abs(self._gradients[name]).sum()) * typical_size(self._point[name]) / 2
            for name in group
            if name in self._gradients
        )
        needed = ratio(SIGNAL * self._rounding(self._outputs), slope) if slope else 0.0
        return min(max(shortest, needed), LONGEST if unit >= FLOAT32_UNIT else 1e-3)

    def _screen(self, group: Sequence[str], length: float) -> Passed:
        """A few coarse paths, which can only pass a function."""
        unit = self._function.unit
        aligned = self._along(group, length, _Heading.ALIGNED, [next(self._seeds)], panels=1)
        verdict = aligned
        if aligned.gap.error <= self._floor / 2:
            verdict = self._along(group, length, _Heading.RANDOM, list(islice(self._seeds, 3)), panels=1)
            if isinstance(aligned, Passed) and verdict.gap.error <= max(self._floor / 2, 2 * verdict.noise):
                return aligned
        return Passed("", PATH, verdict.gap, math.inf, math.inf, unit)

    def _at_length(self, group: Sequence[str], length: float, is_suspect: bool) -> Compared | None:
        """None if a shorter path neither confirms a fault nor refutes it. Then only random directions can clear it."""
        seeds = list(islice(self._seeds, 2 * DIRECTIONS))
        random, aligned = first = self._round(group, length, seeds)
        if random.kind or aligned.kind:
            # A fault is the same on shorter paths, where curvature, kinks and rounding are not.
            random, aligned = self._round(group, length / (2 if self._function.unit >= FLOAT32_UNIT else 30), seeds)
            suspects = [(long, short) for long, short in zip(first, (random, aligned), strict=True) if long.kind]
            for long, short in suspects:
                if _confirms(short, long):
                    return long
            lingers = any(short.gap.error > REFUTED * long.gap.error for long, short in suspects)
            if random.kind or aligned.kind or lingers:
                return None
        if is_suspect or random.gap.error > max(self._floor, 2 * random.noise):  # too much to rule a fault out
            return random
        return min(aligned, random, key=lambda verdict: verdict.allowance)

    def _round(self, group: Sequence[str], length: float, seeds: Sequence[int]) -> tuple[Compared, Compared]:
        """Along the gradient's sign an error in any row adds up. Random directions find what that sign hides."""
        random = self._along(group, length, _Heading.RANDOM, seeds[DIRECTIONS:])
        return random, self._along(group, length, _Heading.ALIGNED, seeds[:DIRECTIONS])

    def _along(
        self, group: Sequence[str], length: float, heading: _Heading, seeds: Sequence[int], panels: int = 2
    ) -> Compared:
        walks = [self._walk(group, length, heading, seed, panels) for seed in seeds]
        return self._compare(walks, pooled=heading is _Heading.ALIGNED)

    def _compare(self, walks: Sequence[_Walk], pooled: bool) -> Compared:
        """The noise is what the two halves of a path disagree by, once a common factor has been taken out."""
        unit = self._function.unit
        claimed = np.array([walk.claimed for walk in walks])
        measured = np.array([walk.measured for walk in walks])
        errors = measured - claimed
        if not np.isfinite(errors).all():
            return Passed("", PATH, Gap(0.0, 0.0, 0.0), math.inf, math.inf, unit)
        rest = errors - claimed * ((errors * claimed).sum() / (claimed * claimed).sum() if claimed.any() else 0.0)
        rounding = math.hypot(*(walk.rounding for walk in walks))
        scatter = max(norm(rest[:, 0] - rest[:, -1]), rounding)
        biases = np.array([walk.bias for walk in walks])
        if pooled:
            gap = Gap.between(claimed.sum().reshape(1), measured.sum().reshape(1))
            noise = scatter + abs(float(biases.sum()))
        else:
            gap = Gap.between(claimed.sum(1), measured.sum(1))
            noise = scatter + norm(biases)
        verdict = decide("", PATH, gap, unit, noise, self._floor)
        # No input moves the outputs at all, and the backward pass agrees. In float64 it cannot be told from that.
        is_flat = max(gap.norm, gap.reference_norm) <= MARGIN * rounding and (not gap.norm or unit < FLOAT32_UNIT)
        return excused(replace(verdict, gap=Gap(0.0, 0.0, 0.0)), self._floor) if is_flat else verdict

    def _walk(self, group: Sequence[str], length: float, heading: _Heading, seed: int, panels: int) -> _Walk:
        function = self._function
        direction = {name: self._direction(name, length, heading, seed) for name in group}
        # Real inputs often sit on a kink, and a path that starts elsewhere each time rounds in another way.
        first = 0.05 + 0.2 * (0.618 * seed % 1)
        values = []
        slopes = []
        rounding = 0.0
        for share in np.linspace(first, 1, 2 * panels + 1).tolist():
            nominal = {name: self._point[name] + share * move for name, move in direction.items()}
            moved = {name: function.rounded(name, each) for name, each in nominal.items()}
            outputs, gradients = function.backward({**self._start, **moved})
            present = [name for name in group if name in gradients]
            off_path = sum(float(gradients[name] @ (moved[name] - nominal[name])) for name in present)
            values.append(float(function.weights @ (outputs - self._outputs)) - off_path)
            slopes.append(sum(float(gradients[name] @ direction[name]) for name in present))
            rounding = max(rounding, self._rounding(outputs))
        if (abs(outputs - self._outputs) <= FEW_ROUNDINGS * function.unit * abs(outputs)).all():
            # Outputs that start alike and hardly move round alike, so their errors add up instead of cancelling.
            rounding = max(rounding, ROUNDING_DEVIATION * function.unit * float(abs(function.weights * outputs).sum()))
        step = (1 - first) / (2 * panels)
        starts = range(0, 2 * panels, 2)
        claimed = tuple(step / 3 * (slopes[i] + 4 * slopes[i + 1] + slopes[i + 2]) for i in starts)
        measured = tuple(values[i + 2] - values[i] for i in starts)
        coarse = panels * step / 3 * (slopes[0] + 4 * slopes[panels] + slopes[-1])
        return _Walk(claimed, measured, rounding, (sum(claimed) - coarse) / 4)

    def _rounding(self, outputs: Vector) -> float:
        """The standard deviation that rounding the outputs gives the difference of two weighted sums."""
        return ROUNDING_DEVIATION * self._function.unit * norm(self._function.weights * outputs)

    def _direction(self, name: str, length: float, heading: _Heading, seed: int) -> Vector:
        values = self._point[name]
        draws = self._function.uniform(name, seed)
        typical = typical_size(values)
        signs = _signs(draws)
        if heading is not _Heading.RANDOM and name in self._gradients:
            slope_signs = _signs(self._gradients[name])
            # Rows that the backward pass left unwritten have no sign, so they move further in order to show.
            signs = slope_signs + 3 * signs * (slope_signs == 0)
        if heading is _Heading.BAND:
            signs = signs * _is_in_band(values, seed % (len(BAND_EDGES) - 1))
        least = LEAST_MOVE * self._function.input_unit(name)
        if length < least:
            signs = signs * (abs(self._function.uniform(name, seed + 2**20)) < length / least)
            length = least
        # A short path moves each number in proportion to itself, so that none crosses a kink at zero.
        sizes = abs(values).clip(max=2 * typical) if length <= 1 and norm(values) else typical
        if self._function.unit < FLOAT32_UNIT:  # in float64 the caller has moved off the kinks
            sizes = sizes + typical * (values == 0)
        return within_domain(values, length * sizes * signs * (1 + abs(draws)) / 2)


def _confirms(short: Compared, long: Compared) -> bool:
    return bool(short.kind) and short.gap.error >= CONFIRMED * long.gap.error


def _is_in_band(values: Vector, band: int) -> Vector:
    centred = values - float(values.mean())
    scores = centred / typical_size(centred)
    return (scores > BAND_EDGES[band]) & (scores <= BAND_EDGES[band + 1])


def _signs(values: Vector) -> Vector:
    return (values > 0) * 1.0 - (values < 0) * 1.0
