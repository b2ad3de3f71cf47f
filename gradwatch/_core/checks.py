"""The Check protocol. A backend lists its checks in one table, and a `Runner` runs those that are due."""

import enum
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Generic, Protocol, TypeVar

from gradwatch._core.causes import SENTINEL, Cause
from gradwatch._core.errors import contained
from gradwatch._core.options import Options
from gradwatch._core.records import Notice, Skipped
from gradwatch._numerics.gap import Gap, Kind
from gradwatch._numerics.verdict import Verdict

Recording = TypeVar("Recording")
Checked = TypeVar("Checked", contravariant=True)

RARE_CHECKS = 50  # a rare check runs at the first checked step, and then once in this many


@dataclass(frozen=True)
class Finding:
    """Wrong gradients with one cause, in the model's order."""

    faults: Sequence[Verdict]
    cause: Cause

    def with_detail(self, detail: str) -> "Finding":
        return replace(self, cause=replace(self.cause, details=(*self.cause.details, detail)))


@dataclass
class Result:
    """What a check returns. The results of several add up."""

    verdicts: list[Verdict] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    notices: list[Notice] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    """Gaps that the user is told of."""
    covered: set[str] = field(default_factory=set)
    """The parameters that were compared, from the loss on, with an independent reference."""
    uncovered: dict[str, str] = field(default_factory=dict)
    """By parameter, a reason for missing coverage that is listed, but is worth no notice."""
    scalars: dict[str, float] = field(default_factory=dict)
    """Further curves for the dashboard, by tag."""
    failed: bool = False
    """A check ended in an error, so what it would have left uncovered is not known."""

    def add(self, other: "Result") -> None:
        self.verdicts += other.verdicts
        self.findings += other.findings
        self.notices += other.notices
        self.skipped += other.skipped
        self.covered |= other.covered
        self.uncovered |= other.uncovered
        self.scalars |= other.scalars
        self.failed |= other.failed


def unmeasured(names: Iterable[str], kind: Kind = "nonfinite", path: str = SENTINEL) -> list[Verdict]:
    """Faults that were found without a comparison, by default the sentinel's."""
    return [Verdict(name, path, Gap(math.nan, math.nan, math.nan), math.nan, 0.0, kind) for name in names]


@dataclass(frozen=True)
class Request:
    options: Options
    names: Collection[str]
    """The parameters to compare, in the model's order."""
    thorough: bool = True
    """Whether rare work is due at this step."""


class Check(Protocol[Checked]):
    """One is made for each run. It may remember what it likes, and shares none of it."""

    def run(self, recording: Checked, request: Request) -> Result: ...


class Cadence(enum.Enum):
    """When a check runs under paths="auto"."""

    ALWAYS = enum.auto()
    RARE = enum.auto()
    """When the request is thorough, and at every checked step once it has found a fault."""
    ON_REQUEST = enum.auto()


@dataclass(frozen=True)
class Row(Generic[Recording]):
    name: str
    """The path that asks for it, or else a name for messages."""
    make: Callable[[], Check[Recording]]
    cadence: Cadence
    cost: float
    """Its time in training steps, until one has been measured."""
    is_path: bool = True
    """If not, it runs whichever paths are named."""


class Runner(Generic[Recording]):
    def __init__(self, table: Sequence[Row[Recording]]) -> None:
        self._checks = [(row, row.make()) for row in table]
        self._found_fault: set[str] = set()

    @property
    def checks(self) -> list[Check[Recording]]:
        return [check for _, check in self._checks]

    def cost(self, request: Request) -> float:
        return sum(row.cost for row, _ in self._checks if self._is_due(row, request))

    def run(self, recording: Recording, request: Request) -> Result:
        """A check that fails takes neither the others nor the training with it."""
        total = Result()
        for row, check in self._checks:
            if self._is_due(row, request):
                with contained(
                    f"the {row.name} check", lambda notice: total.add(Result(notices=[notice], failed=True))
                ):
                    result = check.run(recording, request)
                    total.add(result)
                    if any(not finding.cause.deliberate for finding in result.findings):
                        self._found_fault.add(row.name)
        return total

    def _is_due(self, row: Row[Recording], request: Request) -> bool:
        if not row.is_path or request.options.wants(row.name):
            return True
        rare_is_due = request.thorough or row.name in self._found_fault
        by_default = row.cadence is Cadence.ALWAYS or (row.cadence is Cadence.RARE and rare_is_due)
        return request.options.paths == "auto" and by_default
