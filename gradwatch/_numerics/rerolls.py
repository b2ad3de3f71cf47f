"""Decides whether a gap between two gradients is a fault or rounding. docs/verdict.md gives the reasons."""

import math
import statistics
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from typing import Protocol

from gradwatch._numerics.gap import Gap, Gradients, Kind, Vector, difference, norm, ratio
from gradwatch._numerics.tolerances import (
    BLIND_NOISE,
    FLOAT32_UNIT,
    FLOOR,
    GARBAGE,
    MOST_ROLLS,
    PRECISION_LOSS_LIMIT,
    STEADY,
    TRANSIENT,
    UNDERFLOW,
    floor,
)

SAMPLED_VALUES = 256
REMEMBERED_CHECKS = 20  # an explanation may hide a small fault, so it is renewed


class Trial(Protocol):
    """One step's gradients on training's path and on another, with the means to compute both again.

    Any method may raise; the comparison is then reported as skipped.
    """

    @property
    def path(self) -> str: ...

    @property
    def unit(self) -> float:
        """The rounding unit of the coarsest precision that the observed gradients were computed in."""

    @property
    def observed(self) -> Gradients: ...

    @property
    def reference(self) -> Gradients: ...

    def repeat(self) -> Gradients:
        """The observed gradients, computed again on the same path."""

    def reroll(self, roll: int) -> tuple[Gradients, Gradients]:
        """A repeat and its reference, with the same draws but weights moved by up to `jitter(unit)`."""

    def widened(self) -> "Trial | None":
        """For a 16-bit trial, the same one in float32."""

    def blurred(self) -> Gradients | None:
        """The reference, with the steady errors that rounding may leave, as in a saturated softmax or tanh."""


@dataclass(frozen=True)
class Verdict:
    parameter: str
    path: str
    gap: Gap
    noise: float
    """The relative error that rounding explains; NaN where that was not measured."""
    allowance: float
    kind: Kind | None = None
    """Set for a fault."""
    persistent: bool | None = None
    precision_loss: bool = False
    sample: tuple[list[float], list[float]] | None = None
    """For a fault: some of the gradient's values, and the reference's in the same places."""
    negligible: bool = False
    """The true gradient is zero, and training's holds only rounding."""

    @property
    def blind(self) -> bool:
        """Rounding is so large that a flipped sign would not show."""
        return self.kind is None and (self.gap.error > BLIND_NOISE or self.noise > BLIND_NOISE)

    @property
    def excess(self) -> float:
        """The error over its allowance: above 1 is a fault."""
        return math.inf if self.kind == "nonfinite" else 0.0 if self.blind else ratio(self.gap.error, self.allowance)

    def as_fault(self, noise: float, kind: Kind | None = None, persistent: bool | None = True) -> "Verdict":
        allowance = min(max(self.allowance, STEADY * noise), self.gap.error / 1.01)
        return replace(self, noise=noise, allowance=allowance, kind=kind or self.gap.kind, persistent=persistent)

    def as_rounding(self, precision_loss: bool = False, noise: float | None = None) -> "Verdict":
        noise = self.noise if noise is None else noise
        return replace(self, noise=noise, allowance=STEADY * self.gap.error, precision_loss=precision_loss)


@dataclass
class _Explanation:
    error: float
    share: float
    """The distance over the norm of all gradients: what stays put when a true gradient is near zero."""
    precision_loss: bool
    noise: float
    uses: int = 0


class Explained:
    """Remembers noisy gradients, so that a steadily noisy model does not pay for confirmation at every check."""

    def __init__(self) -> None:
        self._known: dict[tuple[str, str], _Explanation] = {}

    def remember(self, verdict: Verdict, total: float) -> None:
        share = ratio(verdict.gap.distance, total)
        self._known[verdict.path, verdict.parameter] = _Explanation(
            verdict.gap.error, share, verdict.precision_loss, verdict.noise
        )

    def recall(self, verdict: Verdict, total: float) -> Verdict | None:
        known = self._known.get((verdict.path, verdict.parameter))
        if known is None or known.uses >= REMEMBERED_CHECKS:
            return None
        known.uses += 1
        if known.error > BLIND_NOISE:
            familiar = ratio(verdict.gap.distance, total) <= STEADY * known.share
        else:
            familiar = verdict.gap.error <= 1.5 * known.error
        return verdict.as_rounding(known.precision_loss, known.noise) if familiar else None


def judge(trial: Trial, names: Collection[str], explained: Explained) -> list[Verdict]:
    """A verdict for each name that has a gradient on either side, unless only its reference is not finite."""
    return confirm(trial, screen(trial, names, explained), explained)


def screen(trial: Trial, names: Collection[str], explained: Explained) -> list[Verdict]:
    """The first half of `judge`, which computes nothing again. Pass the result on to `confirm`."""
    verdicts = list(_measure(trial, names))
    total = _total(verdicts)
    for index, verdict in enumerate(verdicts):
        if is_suspect(verdict) and verdict.kind is None:
            if _is_negligible(verdict.gap, total, trial.unit):
                verdicts[index] = replace(verdict.as_rounding(), negligible=True)
            else:
                verdicts[index] = explained.recall(verdict, total) or verdict
    return verdicts


def is_suspect(verdict: Verdict) -> bool:
    return verdict.kind == "nonfinite" or verdict.gap.error > verdict.allowance


def confirm(trial: Trial, screened: Collection[Verdict], explained: Explained) -> list[Verdict]:
    """The second half: each suspect becomes a fault or rounding."""
    verdicts, total = {verdict.parameter: verdict for verdict in screened}, _total(screened)
    for verdict in screened:
        if verdict.kind == "nonfinite":
            persistent = not math.isfinite(norm(trial.repeat().get(verdict.parameter)))
            verdicts[verdict.parameter] = replace(verdict, persistent=persistent)
    for verdict in _confirm(trial, [each for each in screened if is_suspect(each) and each.kind is None]):
        if verdict.kind is None and not verdict.precision_loss and _is_garbage(trial, verdict, total):
            verdict = verdict.as_fault(0.0)
        verdicts[verdict.parameter] = verdict
        if verdict.kind is None:
            explained.remember(verdict, total)
        else:
            verdicts[verdict.parameter] = with_sample(verdict, trial.observed, trial.reference)
    return list(verdicts.values())


def _total(verdicts: Collection[Verdict]) -> float:
    return math.hypot(*(v.gap.reference_norm for v in verdicts if math.isfinite(v.gap.reference_norm)))


def with_sample(verdict: Verdict, observed: Gradients, reference: Gradients) -> Verdict:
    sides = [observed.get(verdict.parameter), reference.get(verdict.parameter)]
    ours, theirs = (list[float]() if v is None else v[:: len(v) // SAMPLED_VALUES | 1].tolist() for v in sides)
    return replace(verdict, sample=(ours or [0.0] * len(theirs), theirs or [0.0] * len(ours)))


def _measure(trial: Trial, names: Collection[str]) -> Iterator[Verdict]:
    for name in names:
        observed, reference = trial.observed.get(name), trial.reference.get(name)
        if observed is None and reference is None:
            continue
        gap = Gap.between(observed, reference)
        if not math.isfinite(gap.norm):
            yield Verdict(name, trial.path, gap, math.nan, floor(trial.unit), "nonfinite")
        elif math.isfinite(gap.reference_norm):
            yield Verdict(name, trial.path, gap, math.nan, floor(trial.unit))


def _is_negligible(gap: Gap, total: float, unit: float) -> bool:
    """A gradient that underflows, or is zero in truth (a bias before BatchNorm) and holds only rounding."""
    if gap.distance < UNDERFLOW and unit >= FLOAT32_UNIT:
        return True
    return gap.reference_norm < 1e-6 * gap.norm and gap.norm < min(100 * max(unit, FLOAT32_UNIT), 0.01) * total


def _is_garbage(trial: Trial, verdict: Verdict, total: float) -> bool:
    """Uninitialised memory changes with each re-roll as rounding does, but no rounding dwarfs all stable gradients."""
    if not 0 < GARBAGE * total < verdict.gap.distance:
        return False
    return Gap.between(trial.reroll(1)[1].get(verdict.parameter), trial.reference.get(verdict.parameter)).error < FLOOR


def _confirm(trial: Trial, suspects: list[Verdict]) -> Iterator[Verdict]:
    if not suspects:
        return
    repeat = trial.repeat()
    repeated: list[Verdict] = []
    strays: list[Verdict] = []
    for verdict in suspects:
        drift = norm(difference(trial.observed.get(verdict.parameter), repeat.get(verdict.parameter)))
        (repeated if drift <= verdict.gap.distance / 2 else strays).append(verdict)
    for verdict in _confirm_transient(trial, strays):
        if verdict.kind:
            yield verdict
        else:  # a fault that gives a new wrong value every time may still be a steady one on average
            repeated.append(verdict)
    yield from _confirm_16_bit(trial, repeated) if trial.unit > FLOAT32_UNIT else _confirm_steady(trial, repeated)


def _confirm_transient(trial: Trial, suspects: list[Verdict]) -> Iterator[Verdict]:
    distances: dict[str, list[float]] = {verdict.parameter: [] for verdict in suspects}
    for roll in range(1, MOST_ROLLS + 1):
        if not suspects:
            return
        observed, reference = trial.reroll(roll)
        undecided = []
        for verdict in suspects:
            name, gap = verdict.parameter, verdict.gap
            distances[name].append(norm(difference(observed.get(name), reference.get(name))))
            usual = statistics.median_high(distances[name])  # a flaky kernel also hits some re-rolls
            needed = TRANSIENT if roll == MOST_ROLLS else TRANSIENT**3
            if roll >= 3 and gap.distance > needed * usual:
                yield verdict.as_fault(ratio(usual, gap.reference_norm), persistent=False)
            elif roll == MOST_ROLLS or (roll >= 3 and gap.distance < STEADY * min(distances[name])):
                yield verdict
            else:
                undecided.append(verdict)
        suspects = undecided


def _confirm_16_bit(trial: Trial, suspects: list[Verdict]) -> Iterator[Verdict]:
    wide = trial.widened() if suspects else None
    in_float32 = {v.parameter: v for v in judge(wide, [v.parameter for v in suspects], Explained())} if wide else {}
    large = []
    for verdict in suspects:
        other = in_float32.get(verdict.parameter)
        if other and other.kind and other.kind != "nonfinite":
            yield verdict.as_fault(other.noise, other.kind)
        elif other and other.blind:
            yield verdict.as_rounding()
        elif verdict.gap.error > PRECISION_LOSS_LIMIT:
            large.append(verdict)
        else:
            yield verdict.as_rounding(precision_loss=True)
    for verdict in _confirm_steady(trial, large, PRECISION_LOSS_LIMIT):
        yield verdict if verdict.kind else verdict.as_rounding(precision_loss=True)


def _confirm_steady(trial: Trial, suspects: list[Verdict], least: float = FLOOR) -> Iterator[Verdict]:
    """Rounding error changes with every re-roll; a fault stays put."""
    rolls = {verdict.parameter: _Rolls() for verdict in suspects}
    steady = []
    for roll in range(MOST_ROLLS):
        if not suspects:
            break
        observed, reference = trial.reroll(roll) if roll else (trial.repeat(), trial.reference)
        undecided = []
        for verdict in suspects:
            seen = rolls[verdict.parameter]
            seen.add(observed.get(verdict.parameter), reference.get(verdict.parameter))
            decision = seen.decide(least)
            if decision is None:
                undecided.append(verdict)
            elif decision:
                steady.append(verdict)
            else:
                # An error that only the exact values have, as when a sigmoid rounds to 1, loses digits all the same.
                yield verdict.as_rounding(verdict.gap.error > TRANSIENT**2 * seen.typical_error, seen.typical_error)
        suspects = undecided
    blurred = trial.blurred() if steady else None
    for verdict in steady:
        name, gap = verdict.parameter, verdict.gap
        blur = norm(difference(blurred.get(name), trial.reference.get(name))) if blurred else 0.0
        if gap.distance < STEADY * blur:
            yield verdict.as_rounding(precision_loss=True, noise=ratio(blur, gap.reference_norm))
        else:
            yield verdict.as_fault(max(ratio(blur, gap.reference_norm), rolls[name].noise))


@dataclass
class _Rolls:
    """One parameter's errors under re-rolled rounding."""

    gaps: list[Gap] = field(default_factory=list)
    summed: Vector | None = None

    def add(self, observed: Vector | None, reference: Vector | None) -> None:
        self.gaps.append(Gap.between(observed, reference))
        if (error := difference(observed, reference)) is not None:
            self.summed = error if self.summed is None else self.summed + error

    def decide(self, least: float) -> bool | None:
        """True for a fault, False for rounding, None while more rolls are needed."""
        count, steadiness = len(self.gaps), self._steadiness
        if count < 3:
            return None
        if not (steadiness > STEADY / 2 and statistics.median(gap.error for gap in self.gaps) > least):
            return False
        if count == MOST_ROLLS:
            return steadiness > STEADY
        obvious = 10 if self.summed is not None and len(self.summed) >= 32 else 100  # few numbers agree by chance
        return True if count >= 4 and steadiness > obvious else None

    @property
    def typical_error(self) -> float:
        """Of the re-rolls alone: the first entry is the repeat."""
        return statistics.median(gap.error for gap in self.gaps[1:])

    @property
    def noise(self) -> float:
        error = self.typical_error
        return ratio(error, self._steadiness) if math.isfinite(error) else 0.0

    @property
    def _steadiness(self) -> float:
        """The mean error over its spread, or the same for the factor of a cleanly flipped or scaled gradient.

        In a deep 16-bit model the jitter turns the gradient itself, and with it the error; the factor stays.
        """
        count = len(self.gaps)
        if count < 2 or not all(math.isfinite(gap.distance) for gap in self.gaps):
            return 0.0
        mean = norm(self.summed) / count
        variance = (sum(gap.distance**2 for gap in self.gaps) - count * mean**2) / (count - 1)
        steadiness = ratio(mean, math.sqrt(max(variance, 0.0)))
        if {gap.kind for gap in self.gaps} in ({"zero"}, {"sign_flip"}, {"scale"}):
            offsets = [math.copysign(gap.scale, gap.cosine) - 1 for gap in self.gaps]
            steadiness = max(steadiness, ratio(abs(statistics.fmean(offsets)), statistics.stdev(offsets)))
        return steadiness
