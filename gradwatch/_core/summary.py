"""A run's totals: its last line, and the content of run.json."""

from dataclasses import dataclass, field
from typing import Any, Literal

from gradwatch._core.causes import percent
from gradwatch._core.records import list_names
from gradwatch._core.schedule import STARTUP_SECONDS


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
    suspicions: list[dict[str, Any]] = field(default_factory=list)
    """Each has `code`, `message`, `parameters`, `step` (the first) and `count` (how often it arose)."""
    uncovered: list[dict[str, Any]] = field(default_factory=list)
    """What is missing from full coverage. Each has `reason`, `parameters` (the first few) and their `count`."""

    @property
    def verdict(self) -> Literal["alerts", "healthy", "unchecked"]:
        return "alerts" if self.alert_count else "healthy" if self.checked_steps and self.coverage else "unchecked"

    @property
    def gaps(self) -> list[str]:
        """`uncovered`, in words."""
        lines = []
        for gap in self.uncovered:
            more = gap["count"] - len(gap["parameters"][:3])
            lines.append(f"{list_names(gap['parameters'][:3])}{f' and {more} more' * (more > 0)}: {gap['reason']}")
        return lines

    @property
    def _cost(self) -> str:
        if self.overhead > 1:  # a share says nothing about a run this short
            return f"overhead {self.seconds:.1f} s{', a start-up cost' * (self.seconds <= 1.5 * STARTUP_SECONDS)}"
        start_up = self.overhead > 0.01 and self.seconds <= 1.5 * STARTUP_SECONDS
        return f"overhead {percent(self.overhead)} ({self.seconds:.1f} s{', a start-up cost' * start_up})"

    def __str__(self) -> str:
        verdict = counted(self.alert_count, "alert")
        if codes := list(dict.fromkeys(each["code"] for each in self.suspicions)):
            joint = "and" if self.alert_count else "but"
            verdict += f" {joint} {counted(len(self.suspicions), 'suspicion')} ({', '.join(codes)})"
        coverage = min(self.coverage, 0.99) if self.coverage < 1 else 1  # never rounded up to 100%
        parts = [f"{self.checked_steps} of {self.steps} steps checked", f"coverage {coverage:.0%}", verdict, self._cost]
        if self.overflows:
            parts.append(counted(self.overflows, "loss-scale overflow"))
        return ", ".join(parts)


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
