"""Sends what a run finds to each output. One that fails takes neither the others nor training with it."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from gradwatch._core.errors import describe_error
from gradwatch._core.records import Alert, Comparison, Notice
from gradwatch._core.summary import Summary
from gradwatch._numerics.verdict import Verdict
from gradwatch._reporting import alert_log, heat_map, summary, tables
from gradwatch._reporting.curves import Curves
from gradwatch._reporting.events import EventFile, Picture, tagged
from gradwatch._reporting.grouping import cause_of
from gradwatch._reporting.layout import layout
from gradwatch._reporting.notifications import Notifier
from gradwatch._reporting.pictures import Pictures
from gradwatch._reporting.thinning import Thinning, Write

SUMMARY_SECONDS = 30.0
TENDING_SECONDS = 0.25
DENSE_ALERT_TABLES = 100
DENSE_STATUSES = 20


class RunLog:
    def __init__(
        self,
        directory: Path,
        summarise: Callable[[], Summary],
        kept_alerts: Sequence[Alert],
        notice: Callable[[str, str], None],
        charge: Callable[[float], None],
        mirror: Write | None,
        notify: object,
    ) -> None:
        """`kept_alerts` is the run's own list, which goes on growing."""
        self._directory, self._summarise, self._kept_alerts = directory, summarise, kept_alerts
        self._notice, self._mirror = notice, mirror
        self._events: EventFile | None = None
        self._curves = Curves(self._write_scalars, self._mirror_scalars)
        self._pictures = Pictures(self._write_picture, charge, time.monotonic())
        self._notifier = Notifier(notify, directory, notice)
        self._alert_tables, self._statuses = Thinning(DENSE_ALERT_TABLES), Thinning(DENSE_STATUSES)
        self._tabled_step, self._tabled = -1, list[Alert]()
        self._verdict: str | None = None
        self._tending_due = self._summary_due = -math.inf
        with self._writing():
            self._events = EventFile(directory)
        self._to_events(lambda events: events.layout(layout()))
        self._write_summary()

    @property
    def location(self) -> str:
        return str(self._directory)

    def suspicion(self, notice: Notice, is_new: bool) -> None:
        if is_new:
            self._write_summary()

    def declare(self, parameters: Iterable[str]) -> None:
        self._pictures.heat_map.declare(parameters)

    def resumed(self) -> None:
        """Steps may go back from here."""
        self._curves.flush()
        self._curves = Curves(self._write_scalars, self._mirror_scalars)
        self._tabled_step, self._tabled = -1, []
        self._write_summary()

    def sentinel(self, step: int, values: Mapping[str, float]) -> None:
        self._curves.sentinel(step, values)
        self._pictures.reach(step)
        if (now := time.monotonic()) >= self._tending_due:
            self._tending_due = now + TENDING_SECONDS
            if now >= self._summary_due:
                self._write_summary()
            with self._attempting("sending a notification"):
                self._notifier.tend(now)
            with self._attempting("drawing pictures"):
                self._pictures.tend(now)

    def alerts(self, step: int, found: Sequence[Alert], kept: Sequence[Alert], leads: Sequence[Alert]) -> None:
        """Of those `found` at this step, `kept` are within the caps, and `leads` are the first of each new cause."""
        if leads:
            with self._attempting("sending a notification"):
                self._notifier.announce(leads, time.monotonic())
            if self._verdict != "alerts":
                self._write_summary()  # first, so that it counts an alert whose line `kill -9` tears
        if kept:
            with self._writing():
                alert_log.append(self._directory, kept)
            if self._alert_tables.admits():
                self._write_alert_table(step, found)

    def plot(
        self,
        step: int,
        verdicts: Sequence[Verdict],
        alerts: Sequence[Alert],
        leads: Sequence[Alert],
        totals: Mapping[str, float] | None,
    ) -> None:
        """`totals` is None if this was no check, and the sentinel's alerts are all there is."""
        levels: dict[str, float] = {}
        alerted = dict.fromkeys(alert.parameter for alert in alerts)
        comparisons = []
        for verdict in verdicts:
            name = verdict.parameter
            if verdict.kind and name not in alerted:  # ignored or deliberate: the curves of such a run stay calm
                levels[name] = heat_map.EXCUSED
            elif not verdict.blind:
                comparisons.append(comparison := Comparison.of(verdict))
                levels[name] = max(levels.get(name, 0.0), min(comparison.excess, 1.0))
        for alert in alerts:
            level = heat_map.NONFINITE if alert.kind == "nonfinite" else heat_map.WRONG
            levels[alert.parameter] = max(levels.get(alert.parameter, 0.0), level)
        if totals is not None:
            self._curves.check(step, comparisons, alerted, totals)
        self.declare(verdict.parameter for verdict in verdicts)
        self._pictures.mark(step, levels)
        for lead in leads:
            self._pictures.show_soon(step, _sampled_fault(lead, alerts, verdicts))
        if (leads or self._summarise().verdict != self._verdict) and self._statuses.admits():
            self._write_summary()
            self._write_status(step)

    def finish_pictures(self) -> None:
        self._pictures.close()

    def close(self) -> None:
        try:
            self._curves.flush()
            final = self._summarise()
            if final.last_step is not None:
                self._write_scalars(final.last_step, {"overhead": final.overhead})
            self._write_summary()
            with self._attempting("sending a notification"):
                self._notifier.close()
            self._write_summary()  # again, for the notice of a failed delivery
            self._write_status(final.last_step or 0)
        finally:
            self._close_events()

    def _write_alert_table(self, step: int, alerts: Sequence[Alert]) -> None:
        # As for curves: a second table for a step would replace the first, and one for an earlier step all since.
        if step > self._tabled_step:
            self._tabled_step, self._tabled = step, []
        self._tabled += alerts
        self._to_events(lambda events: events.html(self._tabled_step, "alerts", tables.alerts(self._tabled)))

    def _write_status(self, step: int) -> None:
        current = self._summarise()
        self._verdict = current.verdict
        self._to_events(lambda events: events.html(step, "status", tables.status(current, self._kept_alerts)))

    def _write_summary(self) -> None:
        self._summary_due = time.monotonic() + SUMMARY_SECONDS
        with self._writing():
            summary.write(self._directory, self._summarise())

    def _write_scalars(self, step: int, values: Mapping[str, float]) -> None:
        self._to_events(lambda events: events.scalars(step, values))

    def _write_picture(self, step: int, tag: str, picture: Picture) -> None:
        self._to_events(lambda events: events.picture(step, tag, picture))

    def _mirror_scalars(self, step: int, values: Mapping[str, float]) -> None:
        if self._mirror:
            with self._attempting("passing scalars to the trainer's loggers"):
                self._mirror(step, tagged(values))

    def _to_events(self, write: Callable[[EventFile], None]) -> None:
        if self._events:
            with self._writing():
                try:
                    write(self._events)
                except OSError:
                    self._close_events()  # nothing after a torn record can be read
                    raise

    def _close_events(self) -> None:
        events, self._events = self._events, None
        if events:
            with suppress(OSError):
                events.close()

    @contextmanager
    def _attempting(self, doing: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._notice(f"{doing} failed with {describe_error(error)}. Training and checks go on.", doing)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._notice(
                f"cannot write to {self._directory} ({describe_error(error)}), so plots and alerts.jsonl are lost. "
                "Checks go on, and alerts still reach warnings and .alerts. Free some space or change log_dir.",
                "unwritable",
            )


def _sampled_fault(lead: Alert, alerts: Sequence[Alert], verdicts: Sequence[Verdict]) -> Verdict | None:
    """Of the faults that share the lead's cause, the nearest to it whose values were kept."""
    sampled = {(verdict.parameter, verdict.path): verdict for verdict in verdicts if verdict.sample}
    same_cause = ((alert.parameter, alert.path) for alert in alerts if cause_of(alert) == cause_of(lead))
    return next((sampled[key] for key in same_cause if key in sampled), None)
