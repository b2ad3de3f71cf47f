"""The one rule that tells a fault from rounding, and the three ways in which a piece of work can end."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar

from gradwatch._numerics.gap import Gap, Kind, Vector, ratio
from gradwatch._numerics.tolerances import COARSEST, FLOAT32_UNIT, MARGIN, floor

SAMPLED_VALUES = 256


@dataclass(frozen=True)
class _Measured:
    parameter: str
    """A parameter's name or, while one call is judged, the position of an input or an output."""
    path: str
    gap: Gap
    noise: float = math.nan
    """The relative error that rounding explains; NaN where that was not measured."""
    allowance: float = 0.0
    """The smallest relative error that would have been a fault."""
    unit: float = FLOAT32_UNIT
    """The rounding unit of what was judged."""
    detail: str = ""


@dataclass(frozen=True)
class Passed(_Measured):
    """Its `detail` names the operator that limits it, where that is known."""

    precision_loss: bool = False
    """The error is real, and no kernel's fault."""
    advisory: bool = False
    """It only gives figures, and does not limit coverage: other verdicts do, or the true value is zero."""

    kind: ClassVar[None] = None

    @property
    def blind(self) -> bool:
        return self.allowance > COARSEST

    @property
    def excess(self) -> float:
        """The error over its allowance: above 1 is a fault."""
        return 0.0 if self.blind else min(ratio(self.gap.error, self.allowance), 1.0)


@dataclass(frozen=True)
class Fault(_Measured):
    """Its `detail` says where in the tensor it lies, unless that is everywhere."""

    kind: Kind = "diverged"
    persistent: bool | None = None
    sample: tuple[list[float], list[float]] | None = None
    """Some of the gradient's values, and the reference's in the same places."""

    blind: ClassVar[bool] = False

    @property
    def excess(self) -> float:
        # A few wrong rows may leave the error of the whole tensor under its allowance.
        return math.inf if self.kind == "nonfinite" else max(ratio(self.gap.error, self.allowance), 1.01)

    def with_sample(self, observed: Vector | None, reference: Vector | None) -> "Fault":
        ours = _sample(observed)
        theirs = _sample(reference)
        return replace(self, sample=(ours or [0.0] * len(theirs), theirs or [0.0] * len(ours)))


@dataclass(frozen=True)
class Unchecked:
    reason: str
    """With the remedy."""
    parameters: tuple[str, ...] = ()
    """Those that it leaves uncovered. Without any, it explains whatever no verdict has reached."""
    path: str | None = None
    quiet: bool = False
    """It is listed with the coverage, and needs no notice of its own."""


Compared = Passed | Fault
Verdict = Passed | Fault | Unchecked


def decide(
    parameter: str, path: str, gap: Gap, unit: float, noise: float | None = None, least: float | None = None
) -> Compared:
    """A fault is an error above  max(floor, MARGIN * noise).

    `noise` is the distance that rounding explains. Measuring it is costly, so callers first decide without it.
    `least` replaces the precision's floor.
    """
    least = floor(unit) if least is None else least
    if not math.isfinite(gap.norm):
        return Fault(parameter, path, gap, math.nan, least, unit, kind="nonfinite")
    share = math.nan if noise is None else ratio(noise, gap.reference_norm or gap.norm)
    allowance = least if noise is None else max(least, MARGIN * share)
    if gap.distance > max(least * gap.reference_norm, MARGIN * (noise or 0.0)):
        return Fault(parameter, path, gap, share, allowance, unit, kind=gap.kind)
    return Passed(parameter, path, gap, share, allowance, unit)


def excused(verdict: Compared, allowance: float, precision_loss: bool = False, detail: str = "") -> Passed:
    """For a disagreement that a further experiment has explained, to within `allowance`."""
    name = verdict.parameter
    path = verdict.path
    gap = verdict.gap
    return Passed(name, path, gap, verdict.noise, allowance, verdict.unit, detail, precision_loss)


def _sample(vector: Vector | None) -> list[float]:
    return [] if vector is None else list(vector[:: len(vector) // SAMPLED_VALUES | 1].tolist())
