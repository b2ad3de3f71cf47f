"""One watched run, whatever the framework: its schedule, alerts, notices and outputs."""

import math
import os
import statistics
import sys
import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from gradwatch.causes import describe_error
from gradwatch.examination import Examination, Findings, History
from gradwatch.options import Options
from gradwatch.outputs.bundles import Bundles
from gradwatch.outputs.run_log import RunLog
from gradwatch.outputs.summary import Summary
from gradwatch.policy import Action, KnownCauses, Policy, logger
from gradwatch.records import Alert, GradientError, Notice
from gradwatch.schedule import Schedule

MOST_NOTICES = 100
STATE_VERSION = 1


def new_run_directory(root: str | os.PathLike[str] = ".") -> Path:
    return Path(root, "runs", f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}")


class Monitor:
    """A backend calls `due` as a step begins, then `record_norm` and `conclude` before its update.

    In a distributed run every rank has one, and only rank 0 writes and speaks.
    """

    def __init__(
        self,
        options: Options,
        default_log_dir: str | os.PathLike[str] | None = None,
        rank: int | None = None,
        *,
        mirror: Callable[[int, Mapping[str, float]], None] | None = None,
    ) -> None:
        """`mirror` receives each check's step and scalars, with the sentinel's latest, for the trainer's loggers."""
        self.options, self.rank = options, rank
        self.schedule = Schedule(options)
        self.notices: list[Notice] = []
        self._said: set[str] = set()
        self._policy = Policy(options, self.notice, speaks=not rank)
        directory = Path(options.log_dir or default_log_dir or new_run_directory()).expanduser().absolute()
        # A second event file beside the trainer's own would make a live TensorBoard abandon the first.
        self.directory = directory / "gradwatch"
        self.history = History(bundles=Bundles(self.directory) if options.repro_bundles else None)
        self._steps = self._checked_steps = self._overflows = 0
        self._last_step: int | None = None
        self._last_checked: int | None = None
        self._coverage_sum = self._coverage = 0.0
        self.coverage_accumulates = False
        """Whether each check's coverage already counts the earlier ones, as in a rotation of operators."""
        self._causes = KnownCauses()
        self._closed = False
        self._log: RunLog | None = None
        if not rank:
            charge = self.schedule.charge
            self._log = RunLog(self.directory, self._summary, self.alerts, self.notice, charge, mirror, options.notify)

    @property
    def alerts(self) -> list[Alert]:
        return self._policy.alerts

    def declare(self, parameters: Iterable[str]) -> None:
        """Gives the heat map its rows in the model's order, with those that no check has reached yet."""
        if self._log:
            self._log.declare(parameters)

    def due(self, step: int, shapes: Hashable = None) -> bool:
        return self.schedule.due(step, shapes)

    def examination(self, step: int, names: Sequence[str] = ()) -> Examination:
        """Without `names`, it only explains what the sentinel found, and does not count as a check."""
        return Examination(self.options, self.history, step, names, self.rank)

    def record_norm(self, step: int, norm: float, nonfinite: int = 0, overflow: bool = False) -> None:
        """The sentinel's reading. `overflow` marks an update that the loss scaler skips."""
        self._steps += step != self._last_step
        self._last_step = step
        self._overflows += bool(overflow)
        scalars = {"grad_norm": norm} if math.isfinite(norm) else {}
        if self._log:
            self._log.sentinel(step, {**scalars, "nonfinite": nonfinite})

    def conclude(self, examination: Examination) -> Action:
        """Writes and says what was found. Raises GradientError when `on_alert` asks for it."""
        if examination.names:
            self.schedule.checked(examination.step)
            self.declare(examination.names)
        return self.settle([examination.findings()])

    def settle(self, findings: Sequence[Findings]) -> Action:
        """The same for findings of several ranks or steps. The caller keeps the schedule."""
        alerts = [alert for each in findings for alert in each.alerts]
        with self.guard("writing a check's results", "check"):
            for step in sorted({each.step for each in findings}):
                self._record(step, [each for each in findings if each.step == step])
        return self._policy.respond(alerts)

    def _record(self, step: int, findings: Sequence[Findings]) -> None:
        for each in findings:
            for key, notice in each.notices.items():
                self.notice(notice, key)
        alerts = [alert for each in findings for alert in each.alerts]
        verdicts = [verdict for each in findings for verdict in each.verdicts]
        leads = self._causes.learn(alerts)
        kept = self._policy.keep(alerts, leads)
        totals = None
        if coverages := [each.coverage for each in findings if each.coverage is not None]:
            totals = {"coverage": statistics.fmean(coverages), "overhead": self.schedule.overhead}
            self._count_check(step, totals["coverage"], compared=bool(verdicts))
        if self._log:
            self._log.alerts(step, alerts, kept, leads)
            self._log.plot(step, verdicts, alerts, leads, totals)

    def _count_check(self, step: int, coverage: float, compared: bool) -> None:
        self.history.checks += 1
        if compared and step != self._last_checked:  # once, however many optimizers
            self._checked_steps, self._last_checked = self._checked_steps + 1, step
        self._coverage_sum += coverage
        self._coverage = coverage if self.coverage_accumulates else self._coverage_sum / self.history.checks

    def state_dict(self) -> dict[str, Any]:
        """Plain values only, so that a checkpoint loads without gradwatch. docs/formats.md describes them."""
        return {
            "version": STATE_VERSION,
            "steps": self._steps,
            "checked_steps": self._checked_steps,
            "checks": self.history.checks,
            "coverage_sum": self._coverage_sum,
            "overflows": self._overflows,
            "seconds": self.schedule.state_dict(),
            "alert_count": self._policy.count,
            "alerts": [dict(vars(alert)) for alert in self.alerts],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """A state that cannot be read costs the history, never the resume."""
        with self.guard("restoring gradwatch's state from the checkpoint"):
            if state["version"] != STATE_VERSION:
                raise ValueError(f"it has format version {state['version']}; upgrade gradwatch to read it")
            self._policy.restore([Alert(**alert) for alert in state["alerts"]], state["alert_count"])
            self.schedule.load_state_dict(state["seconds"])
            self._steps, self._checked_steps, self._overflows = (
                state["steps"],
                state["checked_steps"],
                state["overflows"],
            )
            self.history.checks, self._coverage_sum = state["checks"], state["coverage_sum"]
            self._coverage = self._coverage_sum / max(self.history.checks, 1)
            if self._log:
                self._log.resumed()

    def notice(self, text: str, key: str | None = None) -> None:
        if (key or text) not in self._said and len(self.notices) < MOST_NOTICES:
            self._said.add(key or text)
            self.notices.append(Notice(text))
            if not self.rank:
                logger.warning("gradwatch: %s", text)

    @contextmanager
    def guard(self, doing: str, account: str = "sentinel") -> Iterator[None]:
        """Encloses all of gradwatch's work inside training: times it, and keeps its failures out of the run."""
        try:
            with self.schedule.timing(account):
                yield
        except GradientError:
            raise
        except Exception as error:
            self.notice(f"{doing} failed with {describe_error(error)}. Training goes on without it.", key=doing)

    def close(self) -> None:
        """Finishes the pictures and the notifications. No thread or process is left."""
        self._closed = True
        log, self._log = self._log, None
        if log:
            with self.guard("drawing pictures", "check"):
                log.finish_pictures()
            with self.guard("closing the logs"):
                log.close()
        if not self.rank:
            print(self.summary(), file=sys.stderr)

    def summary(self) -> str:
        return f"gradwatch: {self._summary()}; logs in {self.directory}"

    def _summary(self) -> Summary:
        return Summary(
            finished=self._closed,
            last_step=self._last_step,
            steps=self._steps,
            checked_steps=self._checked_steps,
            coverage=self._coverage,
            overhead=self.schedule.overhead,
            seconds=self.schedule.own_seconds,
            overflows=self._overflows,
            alert_count=self._policy.count,
            notices=[str(notice) for notice in self.notices],
        )
