"""A run's totals: its last line, and the content of run.json."""

from dataclasses import dataclass, field
from typing import Literal, TypedDict

from gradwatch._core.causes import percent
from gradwatch._core.records import describe_sensitivity, list_names
from gradwatch._core.schedule import LARGEST_OVERHEAD, STARTUP_SECONDS
from gradwatch._core.stages import Stage, stages_of

LEAST_COVERAGE = 0.9  # below this, a run without alerts is not called healthy
_RAN_UNCHECKED = "it ran only on steps that were not checked. Raise budget=, or set every_n_steps=1 for a while."


class Suspicion(TypedDict):
    code: str
    message: str
    parameters: list[str]
    """The first few."""
    step: int | None
    """When it first arose."""
    count: int
    """How often it arose."""


class Uncovered(TypedDict):
    reason: str
    parameters: list[str]
    """The first few of `count`."""
    count: int


@dataclass(frozen=True)
class Summary:
    finished: bool
    last_step: int | None
    steps: int
    checked_steps: int
    coverage: float
    overhead: float
    seconds: float
    overflows: int
    alert_count: int
    notices: list[str]
    suspicions: list[Suspicion] = field(default_factory=list)
    uncovered: list[Uncovered] = field(default_factory=list)
    """What is missing from full coverage."""
    every_n_steps: int | None = None
    smallest_errors: dict[str, float] = field(default_factory=dict)
    """By precision, the smallest relative error that every check would have seen in what it covered."""
    crash: str | None = None
    """The type of the exception that ended the run."""
    write_failure: str | None = None
    """Why some findings could not be written."""
    unchecked_optimizers: list[str] = field(default_factory=list)
    """Those that stepped, and had no update checked."""
    unchecked_backwards: list[str] = field(default_factory=list)
    """The hand-written ones that ran, and only on steps that were not checked."""
    examined: dict[str, str] = field(default_factory=dict)
    """As `Result.examined`, over the whole run."""
    cause_count: int = 0
    """Of the alerts on record."""

    @property
    def verdict(self) -> Literal["alerts", "healthy", "unchecked"]:
        if self.alert_count:
            return "alerts"
        return "unchecked" if self.reservations else "healthy"

    @property
    def reservations(self) -> list[str]:
        """Why a run without alerts cannot be called healthy."""
        reasons = []
        if self.crash:
            reasons.append(f"the run ended with {self.crash}")
        if self.write_failure:
            reasons.append("some findings could not be written")
        if not self.finished:
            reasons.append("the run has not closed")
        if not self.checked_steps:
            return [*reasons, "no gradient was compared"]
        if self.coverage < LEAST_COVERAGE:
            reasons.append(f"coverage is only {self.coverage_text}")
        if self.unchecked_optimizers:
            reasons.append(f"no update of {list_names(self.unchecked_optimizers)} was checked")
        return reasons

    @property
    def doubts(self) -> list[str]:
        """What keeps a run from being an all-clear, other than its verdict."""
        doubts = self._suspected
        if self.unchecked_backwards:
            doubts.append(f"the backward of {list_names(self.unchecked_backwards)} was never checked")
        return doubts

    @property
    def gaps(self) -> list[str]:
        """All that was not covered, in words."""
        gaps = [f"{some_of(gap['parameters'][:3], gap['count'])}: {gap['reason']}" for gap in self.uncovered]
        if self.unchecked_backwards:
            gaps.append(f"the hand-written backward of {list_names(self.unchecked_backwards)}: {_RAN_UNCHECKED}")
        return gaps

    @property
    def stages(self) -> list[Stage]:
        """Empty if there are alerts, which come first, or if there is no record of what was examined."""
        if self.alert_count or not self.examined:
            return []
        return stages_of(self.examined, {each["code"] for each in self.suspicions})

    @property
    def sensitivity(self) -> list[str]:
        return describe_sensitivity(self.smallest_errors)

    @property
    def other_notices(self) -> list[str]:
        """Those that say what neither `suspicions` nor `uncovered` does."""
        suspected = {each["message"] for each in self.suspicions}
        reasons = tuple(gap["reason"] for gap in self.uncovered)
        return [notice for notice in self.notices if notice not in suspected and not notice.endswith(reasons)]

    @property
    def coverage_text(self) -> str:
        """Never rounded up to 100%, nor to the least that passes."""
        ceiling = next((limit - 0.01 for limit in (LEAST_COVERAGE, 1) if self.coverage < limit), 1)
        return f"{min(self.coverage, ceiling):.0%}"

    @property
    def overhead_text(self) -> str:
        why = ""
        if self.overhead > 0.01 and self.every_n_steps:
            why = f", at every_n_steps={self.every_n_steps}"
        elif self.overhead > 0.01 and self.seconds <= 1.5 * STARTUP_SECONDS:
            why = ", a start-up cost"
        too_short = self.overhead > 1 and self.seconds < self.overhead * STARTUP_SECONDS
        if too_short or self.overhead >= LARGEST_OVERHEAD:  # a share would say nothing
            return f"{self.seconds:.1f} s{why}"
        return f"{percent(self.overhead)} ({self.seconds:.1f} s{why})"

    @property
    def _suspected(self) -> list[str]:
        codes = ", ".join(dict.fromkeys(each["code"] for each in self.suspicions))
        return [f"{counted(len(self.suspicions), 'suspicion')} ({codes})"] if codes else []

    @property
    def _alerts_text(self) -> str:
        alerts = counted(self.alert_count, "alert")
        return f"{counted(self.cause_count, 'cause')} behind {alerts}" if self.cause_count else alerts

    def __str__(self) -> str:
        parts = [
            f"{self.checked_steps} of {self.steps} steps checked",
            f"coverage {self.coverage_text}",
            (" and " if self.alert_count else " but ").join([self._alerts_text, *self._suspected]),
            f"overhead {self.overhead_text}",
        ]
        if self.overflows:
            parts.append(counted(self.overflows, "loss-scale overflow"))
        return ", ".join(parts)


def counted(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number} {noun}s"


def some_of(names: list[str], count: int) -> str:
    more = f" and {count - len(names)} more" if count > len(names) else ""
    return ", ".join(names) + more
