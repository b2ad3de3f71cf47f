"""One watched run, whatever the framework: its schedule, alerts, notices and totals."""

import math
import sys
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, Protocol

from gradwatch._core import stages
from gradwatch._core.checks import RARE_CHECKS, Result
from gradwatch._core.coverage import Coverage, RunCoverage
from gradwatch._core.errors import NotCheckable, contain, foreign
from gradwatch._core.optimizer_log import OptimizerLog
from gradwatch._core.options import Options
from gradwatch._core.outcome import BundleWriter, Outcome, conclude
from gradwatch._core.policy import Action, KnownCauses, Policy, logger
from gradwatch._core.records import Alert, Notice
from gradwatch._core.schedule import Schedule
from gradwatch._core.summary import Summary, Uncovered
from gradwatch._core.trace import Trace
from gradwatch._numerics.verdict import Compared

MOST_NOTICES = 100
LISTED_PARAMETERS = 20
MOST_REASONS = 20
STATE_VERSION = 1
SYMPTOMS = ("no_gradient", "vanishing")  # no news for a parameter whose alert has named the cause


class Output(Protocol):
    """Where a run's findings are written. Its methods contain their own failures."""

    @property
    def location(self) -> str: ...

    def declare(self, parameters: Iterable[str]) -> None: ...

    def resumed(self) -> None: ...

    def sentinel(self, step: int, values: Mapping[str, float]) -> None: ...

    def suspicion(self, notice: Notice, is_new: bool) -> None:
        """Called each time that one arises, such as for every spike."""

    def alerts(self, step: int, found: Sequence[Alert], kept: Sequence[Alert], leads: Sequence[Alert]) -> None: ...

    def plot(
        self,
        step: int,
        verdicts: Sequence[Compared],
        alerts: Sequence[Alert],
        leads: Sequence[Alert],
        totals: Mapping[str, float] | None,
    ) -> None: ...

    def trace(self, trace: Trace) -> None: ...

    def finish_pictures(self) -> None: ...

    def close(self) -> None: ...


class Monitor:
    """A backend asks the `schedule` as a step begins, then calls `record_norm` and `settle` before its update.

    In a distributed run every rank has one, and only rank 0 writes and speaks.
    """

    def __init__(self, options: Options, rank: int | None = None) -> None:
        self.options = options
        self.rank = rank
        self.schedule = Schedule(options)
        self.schedule.follows_novelty = not rank  # ranks that each stopped for news of their own would hold up all
        self.coverage = RunCoverage(options)
        self.optimizers: dict[str, OptimizerLog] = {}
        self.after_update: Callable[[], None] | None = None
        """A backend calls it once an update has been applied and checked. It may end the run by raising."""
        self.is_thorough = False
        """Whether the rare checks run every time."""
        self.prints_summary = True
        self.crash: str | None = None
        self.output: Output | None = None
        self.bundles: BundleWriter | None = None
        self.notices: list[Notice] = []
        self._said: set[str] = set()
        self._suspicions: dict[str, Any] = {}
        self._backwards: dict[str, bool] = {}
        """For each hand-written one that has run, whether it did in a check."""
        self._checked_earlier: set[str] = set()
        """The optimizers that had an update checked before a resume."""
        self._smallest_errors: dict[str, float] = {}
        self._examined: dict[str, str] = {}
        self._policy = Policy(options, self.notice, speaks=not rank)
        self._causes = KnownCauses()
        self._steps = 0
        self._checked_steps = 0
        self._checks = 0
        self._checks_at_start = 0
        self._overflows = 0
        self._last_step: int | None = None
        self._last_checked: int | None = None
        self._coverage_sum = 0.0
        self._closed = False

    @property
    def alerts(self) -> list[Alert]:
        return self._policy.alerts

    @property
    def rare_checks_are_due(self) -> bool:
        return self.is_thorough or (self._checks - self._checks_at_start) % RARE_CHECKS == 0

    def declare(self, parameters: Sequence[str]) -> None:
        """Gives the heat map its rows in the model's order, with those that no check has reached yet."""
        if self.output:
            self.output.declare(parameters)

    def follow(self, label: str, parameters: Sequence[str]) -> OptimizerLog:
        """The log of an optimizer. Call it again when its parameters change."""
        log = self.optimizers.get(label) or OptimizerLog(label, self.coverage, self.schedule.novelty)
        log.hold(parameters)
        self.optimizers[label] = log
        return log

    def has_had_gradient(self, parameter: str) -> bool:
        """Under any optimizer."""
        return any(parameter in log.trained_names for log in self.optimizers.values())

    def note_backward(
        self, step: int, operations: Collection[str], hand_written: Collection[str], is_checked: bool
    ) -> None:
        """The kinds of operators in an update's backward passes, and the names of the Functions among them."""
        self.schedule.novelty.note(step, [*operations, *hand_written], is_checked)
        for name in hand_written:
            self._backwards[name] = is_checked or self._backwards.get(name, False)

    def note_examined(self, news: Mapping[str, str]) -> None:
        """As `Result.examined`."""
        stages.note_examined(self._examined, news)

    def record_norm(self, step: int, norm: float, nonfinite: int = 0, overflow: bool = False) -> None:
        """The sentinel's reading. `overflow` marks an update that the loss scaler skips."""
        if step != self._last_step:
            self._steps += 1
        self._last_step = step
        if overflow:
            self._overflows += 1
        scalars = {"grad_norm": norm} if math.isfinite(norm) else {}
        if self.output:
            self.output.sentinel(step, {**scalars, "nonfinite": nonfinite})

    def conclude(
        self, step: int, result: Result, trained: Sequence[str] | None = None, selected: Collection[str] | None = None
    ) -> Outcome:
        if any(notice.code in SYMPTOMS for notice in result.notices):
            alerted = {alert.parameter for alert in self.alerts}
            symptoms = [each for each in result.notices if each.code in SYMPTOMS and each.parameters]
            known = [each for each in symptoms if alerted.issuperset(each.parameters)]
            result = replace(result, notices=[each for each in result.notices if each not in known])
        return conclude(result, self.options, step, self.rank, self.bundles, trained, selected)

    def settle(self, outcomes: Sequence[Outcome]) -> Action:
        """Writes and says what was found, by any rank. Raises GradientError when `on_alert` asks for it."""
        # What comes up on every step, such as a suspicion, must not take the time that is meant for checks.
        account = "check" if any(each.coverage for each in outcomes) else "sentinel"
        with self.guard("writing a check's results", account):
            for step in sorted({each.step for each in outcomes}):
                self._record(step, [each for each in outcomes if each.step == step])
        suspicions = {notice.key: notice for each in outcomes for notice in each.notices if notice.is_suspicion}
        return self._policy.respond([alert for each in outcomes for alert in each.alerts], list(suspicions.values()))

    def _record(self, step: int, outcomes: Sequence[Outcome]) -> None:
        for notice in {notice.key: notice for each in reversed(outcomes) for notice in each.notices}.values():
            self.notice(notice)
        for gap in (gap for each in outcomes for gap in each.skipped):
            self.notice(Notice(str(gap), "unchecked", gap.parameters, step, f"{gap.path} {gap.reason[:40]}"))
        alerts = [alert for each in outcomes for alert in each.alerts]
        verdicts = [verdict for each in outcomes for verdict in each.verdicts]
        for each in outcomes:
            self.note_examined(each.examined)
        self.note_examined(stages.shown_by(verdicts, ranks=sum(each.coverage is not None for each in outcomes)))
        leads = self._causes.learn(alerts)
        kept = self._policy.keep(alerts, leads)
        totals = {tag: value for each in outcomes for tag, value in each.scalars.items()}
        if coverages := [each.coverage for each in outcomes if each.coverage and each.coverage.total]:
            totals |= {
                "coverage": self._count_check(step, coverages, bool(verdicts)),
                "overhead": self.schedule.overhead,
            }
        if self.output:
            self.output.alerts(step, alerts, kept, leads)
            self.output.plot(step, verdicts, alerts, leads, totals or None)

    def _count_check(self, step: int, coverages: Sequence[Coverage], compared: bool) -> float:
        share = sum(len(each.covered) for each in coverages) / sum(each.total for each in coverages)
        self._checks += 1
        if compared and step != self._last_checked:  # once, however many optimizers
            self._checked_steps += 1
            self._last_checked = step
        self._coverage_sum += share
        for precision, error in (pair for each in coverages for pair in each.smallest_errors.items()):
            self._smallest_errors[precision] = max(error, self._smallest_errors.get(precision, 0.0))
        self.coverage.add(coverages)
        return self.coverage.so_far().share

    def state_dict(self) -> dict[str, Any]:
        """Plain values only, so that a checkpoint loads without gradwatch. docs/formats.md describes them."""
        coverage = self.coverage.so_far()
        return {
            "version": STATE_VERSION,
            "steps": self._steps,
            "checked_steps": self._checked_steps,
            "checks": self._checks,
            "coverage_sum": self._coverage_sum,
            "overflows": self._overflows,
            "seconds": self.schedule.state_dict(),
            "alert_count": self._policy.count,
            "alerts": [dict(vars(alert)) for alert in self.alerts],
            "suspicions": {key: dict(each) for key, each in self._suspicions.items()},
            "uncovered": _listed(coverage),
            "covered": list(coverage.covered),
            "missing": {gap.reason: list(gap.parameters) for gap in coverage.uncovered},
            "backwards": dict(self._backwards),
            "checked_optimizers": sorted(self._checked_optimizers),
            "smallest_errors": dict(self._smallest_errors),
            "examined": dict(self._examined),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """A state that cannot be read costs the history, never the resume."""
        with self.guard("restoring gradwatch's state from the checkpoint"), foreign("reading it"):
            if state["version"] != STATE_VERSION:
                raise NotCheckable(f"it has format version {state['version']}; upgrade gradwatch to read it.")
            self._policy.restore([Alert(**alert) for alert in state["alerts"]], state["alert_count"])
            self.schedule.load_state_dict(state["seconds"])
            self._steps = state["steps"]
            self._checked_steps = state["checked_steps"]
            self._overflows = state["overflows"]
            self._coverage_sum = state["coverage_sum"]
            self._checks = self._checks_at_start = state["checks"]
            self._suspicions = {key: dict(each) for key, each in state.get("suspicions", {}).items()}
            listed = {each["reason"]: each["parameters"] for each in state.get("uncovered", ())}
            self.coverage.restore(state.get("covered", ()), state.get("missing", listed))
            self._backwards = dict(state.get("backwards", {}))
            self._checked_earlier = set(state.get("checked_optimizers", ()))
            self._smallest_errors = dict(state.get("smallest_errors", {}))
            self._examined = dict(state.get("examined", {}))
            if self.output:
                self.output.resumed()

    def notice(self, text: str, key: str = "") -> None:
        """Says a notice, once for each key. Plain text is a gap."""
        notice = text if isinstance(text, Notice) else Notice(text, step=self._last_step, key=key)
        is_new = notice.key not in self._said
        if is_new:
            # Suspicions have room of their own, so that gaps cannot crowd them out.
            if sum(each.is_suspicion == notice.is_suspicion for each in self.notices) >= MOST_NOTICES:
                return
            self._said.add(notice.key)
            self.notices.append(notice)
            if not self.rank:
                logger.warning("gradwatch: %s", notice)
        if notice.is_suspicion:
            names = list(notice.parameters[:LISTED_PARAMETERS])
            entry = {"code": notice.code, "message": str(notice), "parameters": names, "step": notice.step, "count": 0}
            self._suspicions.setdefault(notice.key, entry)["count"] += 1
            if self.output:
                self.output.suspicion(notice, is_new)

    def guard(self, doing: str, account: str = "sentinel") -> "_Guard":
        """Encloses gradwatch's work inside training: times it, and keeps its failures out of the run."""
        return _Guard(self, doing, account)

    def close(self) -> None:
        """Finishes the pictures and the notifications. No thread or process is left."""
        self._closed = True
        output = self.output
        self.output = None
        if output:
            with self.guard("drawing pictures", "check"):
                output.finish_pictures()
            with self.guard("closing the logs"):
                output.close()
        if output and self.prints_summary:
            summary = self.summary()
            lines = [f"gradwatch: {summary}; logs in {output.location}", *summary.sensitivity]
            lines += [f"not covered: {gap}" for gap in summary.gaps]
            if summary.verdict == "healthy" and not summary.doubts:
                lines += stages.in_words(summary.stages)
            with suppress(OSError, ValueError):  # stderr may be a closed pipe
                print("\n  ".join(lines), file=sys.stderr)

    @property
    def _checked_optimizers(self) -> set[str]:
        return self._checked_earlier | {label for label, log in self.optimizers.items() if log.checked_updates}

    def summary(self) -> Summary:
        coverage = self.coverage.so_far()
        # A state that does not name the covered parameters still has the mean of its checks.
        is_only_restored = self._checks == self._checks_at_start and not coverage.covered
        checked = self._checked_optimizers
        return Summary(
            finished=self._closed,
            last_step=self._last_step,
            steps=self._steps,
            checked_steps=self._checked_steps,
            coverage=self._coverage_sum / max(self._checks, 1) if is_only_restored else coverage.share,
            overhead=self.schedule.overhead,
            seconds=self.schedule.own_seconds,
            overflows=self._overflows,
            alert_count=self._policy.count,
            cause_count=len(self._policy.causes),
            notices=[str(notice) for notice in self.notices],
            suspicions=list(self._suspicions.values()),
            uncovered=_listed(coverage),
            every_n_steps=int(self.options.every_n_steps or 0) or None,  # NumPy's integers are not JSON
            smallest_errors=dict(self._smallest_errors),
            crash=self.crash,
            unchecked_optimizers=[
                label for label, log in self.optimizers.items() if log.has_trained and label not in checked
            ],
            unchecked_backwards=[name for name, is_checked in self._backwards.items() if not is_checked],
            examined=stages.without_silenced(self._examined, self.options),
        )


class _Guard:
    """A class, since several run on every step and a generator's context costs four times as much."""

    def __init__(self, monitor: Monitor, doing: str, account: str) -> None:
        self._monitor = monitor
        self._doing = doing
        self._account = account

    def __enter__(self) -> None:
        self._start = self._monitor.schedule.start_timing(self._account)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        self._monitor.schedule.stop_timing(self._start)
        if isinstance(error, Exception):
            contain(error, self._doing, self._monitor.notice)
        return isinstance(error, Exception)


def _listed(coverage: Coverage) -> list[Uncovered]:
    return [
        Uncovered(reason=gap.reason, parameters=list(gap.parameters[:LISTED_PARAMETERS]), count=len(gap.parameters))
        for gap in coverage.uncovered[:MOST_REASONS]
    ]
