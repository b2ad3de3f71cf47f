"""Turns the checks' results for one step into alerts, notices and coverage."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol, TypeVar

from gradwatch._core.causes import Cause, explanation, headline, percent, source_at
from gradwatch._core.checks import Result
from gradwatch._core.coverage import Coverage, coverage_of
from gradwatch._core.options import Options
from gradwatch._core.records import Alert, Comparison, Notice, Report, Skipped
from gradwatch._core.stages import caveats_in
from gradwatch._numerics.tolerances import NOTEWORTHY_PRECISION_LOSS, ONLY_ROUNDING
from gradwatch._numerics.verdict import Compared, Fault, Passed, Unchecked

Judged = TypeVar("Judged", bound=Compared)


class BundleWriter(Protocol):
    def write(self, cause: Cause, step: int, rank: int | None) -> list[str]:
        """Returns the line, if any, that tells the user how to reproduce this cause."""


@dataclass(frozen=True)
class Outcome:
    """In a distributed run it travels between ranks."""

    step: int
    coverage: Coverage | None = None
    """None if no gradient was to be compared, as when the sentinel's finding is all there is."""
    verdicts: list[Compared] = field(default_factory=list)
    alerts: list[Alert] = field(default_factory=list)
    notices: list[Notice] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    scalars: dict[str, float] = field(default_factory=dict)
    examined: dict[str, str] = field(default_factory=dict)

    def report(self, full_names: Mapping[str, str] | None = None) -> Report:
        """`full_names` gives comparisons the names that a wrapped model's `named_parameters()` has."""
        names = full_names or {}
        coverage = self.coverage or Coverage([], [])
        comparisons = [Comparison.of(replace(v, parameter=names.get(v.parameter, v.parameter))) for v in self.verdicts]
        return Report(
            comparisons,
            self.alerts,
            self.notices,
            self.skipped,
            coverage.share,
            coverage.uncovered,
            coverage.smallest_errors,
            caveats_in(self.examined),
        )


def conclude(
    result: Result,
    options: Options,
    step: int,
    rank: int | None = None,
    bundles: BundleWriter | None = None,
    trained: Sequence[str] | None = None,
    selected: Collection[str] | None = None,
) -> Outcome:
    """Coverage is counted over `trained`, the parameters that have a gradient. `params=` has `selected` some."""
    compared = [each for each in result.verdicts if not isinstance(each, Unchecked)]
    alerts: list[Alert] = []
    # Beside a finding, a parameter's overall error is that finding's effect.
    lossy = [each for each in compared if each.detail or not result.findings]
    notices = [*result.notices, *_precision_loss(lossy, step)]
    alerted: set[tuple[str, bool]] = set()
    for finding in sorted(result.findings, key=lambda finding: finding.cause.deliberate):
        cause = finding.cause
        faults = [
            fault
            for fault in _worst_of_each(finding.faults)
            if (fault.parameter, fault.path == "update") not in alerted
            and not options.ignores(fault.parameter, cause.operation)
        ]
        if not faults:
            continue
        faults = _nearest_first(faults, cause)
        footer = bundles.write(cause, step, rank) if bundles else []
        messages = [
            "\n  ".join([headline(step, rank, fault), *explanation(cause, fault, len(faults) - 1), *footer])
            for fault in faults
        ]
        if cause.deliberate and not options.strict:
            notices.append(_altered_gradient(cause, faults, messages[0]))
            continue
        for fault, message in zip(faults, messages, strict=True):
            alerted.add((fault.parameter, fault.path == "update"))
            place = cause.operation, cause.module, cause.location
            alert = Alert(fault.kind, step, fault.parameter, fault.path, message, *place, rank or 0, fault.persistent)
            alerts.append(replace(alert, source=source_at(cause.location)))
    said = {notice.key: notice.at(step) for notice in notices if not _is_ignored(notice, options)}
    coverage = None if trained is None else coverage_of(result.verdicts, options, trained, selected)
    unchecked = dict.fromkeys(each for each in result.verdicts if isinstance(each, Unchecked) and not each.quiet)
    skipped = [Skipped(each.reason, each.path, each.parameters) for each in unchecked]
    verdicts = _worst_of_each(compared)
    return Outcome(step, coverage, verdicts, alerts, list(said.values()), skipped, result.scalars, result.examined)


def _altered_gradient(cause: Cause, faults: Sequence[Fault], message: str) -> Notice:
    silencer = cause.operation or faults[0].parameter
    advice = f'If that is intended, pass ignore={silencer!r}. To make it an alert, pass paths="all".'
    names = [fault.parameter for fault in faults]
    return Notice(f"{message}\n  {advice}", "altered_gradient", names, key=f"deliberate {silencer} {cause.location}")


def _is_ignored(notice: Notice, options: Options) -> bool:
    by_parameters = bool(notice.parameters) and all(map(options.ignores, notice.parameters))
    return notice.is_suspicion and (by_parameters or options.ignores(notice.code))


def _worst_of_each(verdicts: Iterable[Judged]) -> list[Judged]:
    """One verdict for each parameter and path, however many operators or backward passes gave one."""
    worst: dict[tuple[str, str], Judged] = {}
    for verdict in verdicts:
        other = worst.setdefault((verdict.parameter, verdict.path), verdict)
        if other is not verdict and _severity(verdict) > _severity(other):
            worst[verdict.parameter, verdict.path] = verdict
    return list(worst.values())


def _severity(verdict: Compared) -> tuple[int, bool, float]:
    if isinstance(verdict, Fault):
        return 3, bool(verdict.sample), verdict.excess
    if verdict.blind:
        is_shown = not verdict.advisory or (verdict.precision_loss and verdict.gap.error < ONLY_ROUNDING)
        return 2 if is_shown else 0, False, 0.0
    return 1, verdict.advisory, verdict.excess


def _precision_loss(verdicts: Iterable[Compared], step: int) -> Iterator[Notice]:
    """One notice for each operator that is known to lose the digits, and one for the rest.

    A place may be empty, name an operator, or go on to say why. Of those, a parameter needs only the closest.
    """
    by_place: dict[str, list[Passed]] = {}
    for each in verdicts:
        is_noteworthy = NOTEWORTHY_PRECISION_LOSS < each.gap.error < ONLY_ROUNDING
        if isinstance(each, Passed) and each.precision_loss and is_noteworthy:
            by_place.setdefault(each.detail, []).append(each)
    for place, lossy in by_place.items():
        names = list(dict.fromkeys(each.parameter for each in lossy))
        closer = (other for other in by_place if other != place and other.startswith(place))
        if {each.parameter for other in closer for each in by_place[other]}.issuperset(names):
            continue
        worst = max(lossy, key=lambda verdict: verdict.gap.error)
        origin = f"in {place}" if place else "from 16 bits or a saturated sigmoid, tanh or softmax"
        text = (
            f"step {step}: rounding moves the gradient of {worst.parameter} by {percent(worst.gap.error)}, "
            f"and {len(names)} in all by over {percent(NOTEWORTHY_PRECISION_LOSS)}. "
            f"This is precision loss, {origin}. If training suffers, compute that part in a wider dtype."
        )
        yield Notice(text, "precision_loss", names, key=f"precision loss {place}")


def _nearest_first(faults: list[Fault], cause: Cause) -> list[Fault]:
    """Faults come in the model's order, and a wrong gradient spreads towards the input: the last layer leads."""
    owners = [fault.parameter.rpartition(".")[0] for fault in faults]
    nearest = cause.module if cause.module in owners else next(reversed(owners), None)
    return [fault for _, fault in sorted(zip(owners, faults, strict=True), key=lambda pair: pair[0] != nearest)]
