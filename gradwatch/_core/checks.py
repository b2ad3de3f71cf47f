"""The Check protocol. A backend lists its checks in one table, and a `Runner` runs those that are due."""

import enum
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Generic, Protocol, TypeVar

from gradwatch._core.causes import SENTINEL, Cause
from gradwatch._core.errors import contained
from gradwatch._core.options import Options
from gradwatch._core.records import Notice
from gradwatch._core.stages import note_examined
from gradwatch._numerics.gap import Gap, Kind
from gradwatch._numerics.verdict import Fault, Unchecked, Verdict

Recording = TypeVar("Recording")
Checked = TypeVar("Checked", contravariant=True)

RARE_CHECKS = 50  # a rare check runs at the first checked step, and then once in this many


@dataclass(frozen=True)
class Finding:
    """Wrong gradients with one cause, in the model's order."""

    faults: Sequence[Fault]
    cause: Cause

    def with_detail(self, detail: str) -> "Finding":
        return replace(self, cause=replace(self.cause, details=(*self.cause.details, detail)))


@dataclass
class Result:
    """What a check returns. The results of several add up."""

    verdicts: list[Verdict] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    notices: list[Notice] = field(default_factory=list)
    scalars: dict[str, float] = field(default_factory=dict)
    """Further curves for the dashboard, by tag."""
    examined: dict[str, str] = field(default_factory=dict)
    """By a key of `stages.STAGES`: `RULED_OUT`, or why that fault could not be looked for."""

    def add(self, other: "Result") -> None:
        self.verdicts += other.verdicts
        self.findings += other.findings
        self.notices += other.notices
        self.scalars |= other.scalars
        note_examined(self.examined, other.examined)


def unmeasured(names: Iterable[str], kind: Kind = "nonfinite", path: str = SENTINEL) -> list[Fault]:
    """Faults that were found without a comparison, by default the sentinel's."""
    return [Fault(name, path, Gap(math.nan, math.nan, math.nan), kind=kind) for name in names]


def failure(notice: Notice, names: Iterable[str]) -> Result:
    """For work that ended in an error, so that what it would have said of these parameters is not known."""
    return Result([Unchecked(str(notice), tuple(names), quiet=True)], notices=[notice])


@dataclass(frozen=True)
class Request:
    options: Options
    names: Collection[str]
    """The parameters to compare, in the model's order."""
    thorough: bool = True
    """Whether rare work is due at this step."""
    is_budgeted: bool = False
    """Whether training waits for it, and the user has not asked for checks at any cost."""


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
    is_alias: bool = False
    """It is another name for a row, so "all" leaves it out."""


class Runner(Generic[Recording]):
    def __init__(self, table: Sequence[Row[Recording]], gives_coverage: bool = False) -> None:
        """If the table `gives_coverage`, a check that fails leaves every parameter uncovered."""
        self._gives_coverage = gives_coverage
        self._checks = [(row, row.make()) for row in table]
        self._found_fault: set[str] = set()

    def cost(self, request: Request) -> float:
        return sum(row.cost for row, _ in self._checks if self._is_due(row, request))

    def run(self, recording: Recording, request: Request) -> Result:
        """A check that fails takes neither the others nor the training with it."""
        total = Result()

        def note_failure(notice: Notice) -> None:
            total.add(failure(notice, request.names if self._gives_coverage else ()))

        for row, check in self._checks:
            if self._is_due(row, request):
                with contained(f"the {row.name} check", note_failure):
                    result = check.run(recording, request)
                    total.add(result)
                    if any(not finding.cause.deliberate for finding in result.findings):
                        self._found_fault.add(row.name)
        return total

    def _is_due(self, row: Row[Recording], request: Request) -> bool:
        if row.is_alias:
            return row.name in request.options.named_paths
        if not row.is_path or request.options.wants(row.name):
            return True
        rare_is_due = request.thorough or row.name in self._found_fault
        by_default = row.cadence is Cadence.ALWAYS or (row.cadence is Cadence.RARE and rare_is_due)
        return request.options.paths == "auto" and by_default
