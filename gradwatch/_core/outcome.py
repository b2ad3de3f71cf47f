"""Turns the checks' results for one step into alerts, notices and coverage."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

from gradwatch._core.causes import Cause, explanation, headline, percent
from gradwatch._core.checks import Result
from gradwatch._core.options import Options
from gradwatch._core.records import NOT_SELECTED, Alert, Comparison, Notice, Report, Skipped
from gradwatch._numerics.tolerances import NOTEWORTHY_PRECISION_LOSS, ONLY_ROUNDING
from gradwatch._numerics.verdict import Verdict

_TOO_NOISY = "their gradients are mostly rounding, so a fault would not show. Try them in float32."
_NOT_INDEPENDENT = 'the chosen paths share kernels with training. Add "float64" to paths=, or use the default.'
_NOT_REACHED = "no check reached them; the notices say why."


class BundleWriter(Protocol):
    def write(self, cause: Cause, step: int, rank: int | None) -> list[str]:
        """Returns the line, if any, that tells the user how to reproduce this cause."""


@dataclass(frozen=True)
class Coverage:
    covered: int
    uncovered: list[Skipped]
    cumulative: bool = False
    """It already counts the earlier checks, as in a rotation of operators."""

    @property
    def total(self) -> int:
        return self.covered + sum(len(each.parameters) for each in self.uncovered)

    @property
    def share(self) -> float:
        return self.covered / max(self.total, 1)


@dataclass(frozen=True)
class Outcome:
    """In a distributed run it travels between ranks."""

    step: int
    coverage: Coverage | None = None
    """None if no gradient was to be compared, as when the sentinel's finding is all there is."""
    verdicts: list[Verdict] = field(default_factory=list)
    alerts: list[Alert] = field(default_factory=list)
    notices: list[Notice] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    scalars: dict[str, float] = field(default_factory=dict)

    def report(self, full_names: Mapping[str, str] | None = None) -> Report:
        """`full_names` gives comparisons the names that a wrapped model's `named_parameters()` has."""
        names, coverage = full_names or {}, self.coverage or Coverage(0, [])
        comparisons = [Comparison.of(replace(v, parameter=names.get(v.parameter, v.parameter))) for v in self.verdicts]
        return Report(comparisons, self.alerts, self.notices, self.skipped, coverage.share, coverage.uncovered)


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
    verdicts = _worst_of_each(result.verdicts)
    alerts: list[Alert] = []
    notices = [*result.notices, *_precision_loss(verdicts, step)]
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
            silencer = cause.operation or faults[0].parameter
            advice = f'If that is intended, pass ignore={silencer!r}. To make it an alert, pass paths="all".'
            names, key = [fault.parameter for fault in faults], f"deliberate {silencer} {cause.location}"
            notices.append(Notice(f"{messages[0]}\n  {advice}", "altered_gradient", names, key=key))
            continue
        for fault, message in zip(faults, messages, strict=True):
            assert fault.kind is not None
            alerted.add((fault.parameter, fault.path == "update"))
            place = cause.operation, cause.module, cause.location
            alerts.append(
                Alert(fault.kind, step, fault.parameter, fault.path, message, *place, rank or 0, fault.persistent)
            )
    said = {notice.key: notice.at(step) for notice in notices if not _is_ignored(notice, options)}
    coverage = None if trained is None else _coverage(result, options, trained, selected)
    return Outcome(
        step, coverage, verdicts, alerts, list(said.values()), list(dict.fromkeys(result.skipped)), result.scalars
    )


def _is_ignored(notice: Notice, options: Options) -> bool:
    return notice.is_suspicion and bool(notice.parameters) and all(map(options.ignores, notice.parameters))


def _coverage(result: Result, options: Options, trained: Sequence[str], selected: Collection[str] | None) -> Coverage:
    reasons = {**result.uncovered, **{name: each.reason for each in result.skipped for name in each.parameters}}
    sharp = {verdict.parameter for verdict in result.verdicts if not verdict.blind or verdict.negligible}
    blind = {verdict.parameter for verdict in result.verdicts} - sharp
    general = next((each.reason for each in result.skipped if not each.parameters), _NOT_REACHED)
    chosen = set(trained if selected is None else selected)
    missing: dict[str, list[str]] = {}
    for name in trained:
        if name not in chosen:
            missing.setdefault(NOT_SELECTED, []).append(name)
        elif name in blind:
            missing.setdefault(_TOO_NOISY, []).append(name)
        elif name not in result.covered:
            missing.setdefault(
                reasons.get(name, general) if options.has_independent_path else _NOT_INDEPENDENT, []
            ).append(name)
    uncovered = [Skipped(reason, None, tuple(names)) for reason, names in missing.items()]
    return Coverage(len(trained) - sum(map(len, missing.values())), uncovered)


def _worst_of_each(verdicts: Sequence[Verdict]) -> list[Verdict]:
    """One verdict for each parameter and path, however many operators or backward passes gave one."""
    worst: dict[tuple[str, str], Verdict] = {}
    for verdict in verdicts:
        other = worst.setdefault((verdict.parameter, verdict.path), verdict)
        if other is not verdict and _severity(verdict) > _severity(other):
            worst[verdict.parameter, verdict.path] = verdict
    return list(worst.values())


def _severity(verdict: Verdict) -> tuple[bool, bool, bool, float]:
    return bool(verdict.kind), bool(verdict.sample), not verdict.blind, verdict.excess


def _precision_loss(verdicts: Sequence[Verdict], step: int) -> Iterator[Notice]:
    if lossy := [v for v in verdicts if v.precision_loss and NOTEWORTHY_PRECISION_LOSS < v.gap.error < ONLY_ROUNDING]:
        worst = max(lossy, key=lambda verdict: verdict.gap.error)
        text = (
            f"step {step}: rounding moves the gradient of {worst.parameter} by {percent(worst.gap.error)}, "
            f"and {len(lossy)} in all by over {percent(NOTEWORTHY_PRECISION_LOSS)}. "
            "This is precision loss, from 16 bits or a saturated sigmoid, tanh or softmax. If training suffers, "
            "widen those layers or use a loss that takes logits."
        )
        yield Notice(text, "precision_loss", [verdict.parameter for verdict in lossy], key="precision loss")


def _nearest_first(faults: list[Verdict], cause: Cause) -> list[Verdict]:
    """Faults come in the model's order, and a wrong gradient spreads towards the input: the last layer leads."""
    owners = [fault.parameter.rpartition(".")[0] for fault in faults]
    nearest = cause.module if cause.module in owners else next(reversed(owners), None)
    return [fault for _, fault in sorted(zip(owners, faults, strict=True), key=lambda pair: pair[0] != nearest)]
