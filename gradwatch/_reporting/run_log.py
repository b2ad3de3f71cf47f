"""Sends what a run finds to each output. One that fails takes neither the others nor training with it."""

import math
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from gradwatch._core.errors import contained
from gradwatch._core.records import Alert, Notice, cause_of
from gradwatch._core.summary import Summary
from gradwatch._core.trace import Trace
from gradwatch._numerics.verdict import Compared, Fault
from gradwatch._reporting import alert_log, drawing, events, heat_map, layer_log, summary, tables, traces, wording
from gradwatch._reporting.curves import VERDICT, Curves
from gradwatch._reporting.drawing_times import DrawingTimes
from gradwatch._reporting.failures import Notify, tolerated
from gradwatch._reporting.files import open_files
from gradwatch._reporting.folders import Folder
from gradwatch._reporting.grouping import group_by_cause
from gradwatch._reporting.layout import layout
from gradwatch._reporting.notifications import Notifier
from gradwatch._reporting.thinning import Thinning, Write
from gradwatch._reporting.trackers import Trackers

SUMMARY_SECONDS = 30.0
TENDING_SECONDS = 0.25
DENSE_ALERT_TABLES = 100
DENSE_STATUSES = 20


class RunLog:
    def __init__(
        self,
        folder: Folder,
        summarise: Callable[[], Summary],
        kept_alerts: Sequence[Alert],
        report: Notify,
        mirror: Write | None,
        notify: object,
    ) -> None:
        """`kept_alerts` is the run's own list, which goes on growing."""
        self.location = str(folder)
        self._summary = summarise
        self._kept_alerts = kept_alerts
        self._report = report
        self._mirror = mirror
        self._is_resumed = False
        self._attempt = f"{time.time():.6f}.{os.getpid()}"
        self._files = open_files(folder, report)
        self._events = events.EventFile(partial(self._files.append, events.FILE_NAME.format(self._attempt)))
        self._curves = Curves(self._events.scalars, self._mirror_scalars)
        self._heat_map = heat_map.HeatMap()
        self._drawing_times = DrawingTimes(time.monotonic())
        self._notifier = Notifier(notify, self.location, report)
        self._trackers = Trackers(self._summarise, kept_alerts, report)
        self._alert_tables = Thinning(DENSE_ALERT_TABLES)
        self._statuses = Thinning(DENSE_STATUSES)
        self._tabled_step = -1
        self._tabled: list[Alert] = []
        """Those in the last table of alerts."""
        self._step: int | None = None
        self._readings: list[tuple[int, Mapping[str, float]]] = []
        self._shown: tuple[str, int, int] | None = None
        self._tending_due = -math.inf
        self._summary_due = -math.inf
        with self._contained():
            self._events.layout(layout())
            self._write_summary()

    def declare(self, parameters: Iterable[str]) -> None:
        with self._contained():
            self._heat_map.declare(parameters)

    def resumed(self) -> None:
        """Steps may go back from here."""
        self._is_resumed = True
        with self._contained():
            self._curves.flush()
            self._curves = Curves(self._events.scalars, self._mirror_scalars)
            self._tabled_step = -1
            self._tabled = []
            self._step = None
            self._write_summary()

    def sentinel(self, step: int, values: Mapping[str, float]) -> None:
        """Readings of fast steps wait, since one written alone costs several times as much as one among others."""
        self._readings.append((step, values))
        if (now := time.monotonic()) >= self._tending_due or values["nonfinite"]:
            with self._contained():
                if now >= self._tending_due:
                    self._tend(now)

    def suspicion(self, notice: Notice, is_new: bool) -> None:
        with self._contained():
            step = notice.step if notice.step is not None else (self._step or 0)
            if notice.code == "spike":
                self._curves.spike(step)
            if is_new:
                self._curves.count(step, None, len(self._summarise().suspicions))
                self._write_summary()
                if self._statuses.admits():
                    self._write_status(step)

    def alerts(self, step: int, found: Sequence[Alert], kept: Sequence[Alert], leads: Sequence[Alert]) -> None:
        """Of those `found` at this step, `kept` are within the caps, and `leads` are the first of each new cause."""
        with self._contained():
            if leads:
                self._notifier.announce(leads, time.monotonic())
                self._trackers.announce(leads)
                if not self._shown or self._shown[0] != "alerts":
                    self._write_summary()  # first, so that it counts an alert whose line `kill -9` tears
            if kept:
                self._files.append(alert_log.FILE_NAME, alert_log.encode(kept))
                if self._alert_tables.admits():
                    self._write_alert_table(step, found)

    def plot(
        self,
        step: int,
        verdicts: Sequence[Compared],
        alerts: Sequence[Alert],
        leads: Sequence[Alert],
        totals: Mapping[str, float] | None,
    ) -> None:
        """Without verdicts and totals this was no check, and the sentinel's alerts are all there is."""
        if not (verdicts or alerts or totals):
            return
        with self._contained():
            self._reach(step)
            current = self._summarise()
            if verdicts or totals:
                self._curves.check(step, verdicts, alerts, totals or {})
            self._curves.count(step, len(alerts), len(current.suspicions))
            self._heat_map.declare(verdict.parameter for verdict in verdicts)
            self._heat_map.mark(step, heat_map.levels(verdicts, alerts))
            for lead in leads:
                if self._drawing_times.hurry() and (fault := _sampled_fault(lead, alerts, verdicts)):
                    self._draw(step, events.scatter_tag(fault.parameter), partial(drawing.scatter, fault, step))
            if (leads or _standing(current) != self._shown) and self._statuses.admits():
                self._write_summary()
                self._write_status(step)

    def trace(self, trace: Trace) -> None:
        with self._contained():
            self._files.replace(traces.FILE_NAME.format(trace.first_step), traces.encode(trace))

    def finish_pictures(self) -> None:
        with self._contained():
            self._write_heat_map()

    def close(self) -> None:
        try:
            with self._contained():
                self._curves.flush()
                final = self._summarise()
                if final.last_step is not None:
                    self._events.scalars(final.last_step, {"overhead": final.overhead})
                self._write_summary()
                if (written := self._summarise()).verdict == "unchecked":
                    self._notifier.announce_unchecked(wording.headline(written, []), [str(written), *written.gaps])
                self._notifier.close()
                self._write_summary()  # again, for the notice of a failed delivery
                self._write_status(final.last_step or 0)
        finally:
            self._files.close()
            self._trackers.close()

    def _summarise(self) -> summary.Totals:
        known = {**vars(self._summary()), "write_failure": self._files.failure}
        return summary.Totals(**known, attempt=self._attempt, resumed=self._is_resumed)

    def _reach(self, step: int) -> None:
        if self._step is None:
            self._heat_map.reach(step)
        self._step = max(step, self._step or 0)

    def _tend(self, now: float) -> None:
        self._tending_due = now + TENDING_SECONDS
        if now >= self._summary_due:
            self._write_summary()
        self._notifier.tend(now)
        self._trackers.look()
        if self._drawing_times.take_turn(now):
            self._write_heat_map()
            self._write_card(self._step or 0)
            self._drawing_times.drawn(time.monotonic() - now)

    def _write_alert_table(self, step: int, alerts: Sequence[Alert]) -> None:
        # As for curves: a second table for a step would replace the first, and one for an earlier step all since.
        if step > self._tabled_step:
            self._tabled_step = step
            self._tabled = []
        self._tabled += alerts
        self._events.html(self._tabled_step, "alerts", tables.alerts(self._tabled))

    def _write_status(self, step: int) -> None:
        step = max(step, self._step or 0)
        current = self._summarise()
        self._events.html(step, "status", tables.status(current, self._kept_alerts))
        if current.finished or _standing(current) != self._shown:  # lesser news waits for the next heat map
            self._write_card(step)
        self._shown = _standing(current)
        self._trackers.status()
        self._files.publish()

    def _write_card(self, step: int) -> None:
        current = self._summarise()
        causes = group_by_cause(self._kept_alerts)
        tone = wording.tone(replace(current, finished=True))  # or a suspicion would not stand out while the run lasts
        words = tone, wording.headline(current, causes), wording.key_facts(current, causes)
        if self._step is not None:
            self._heat_map.reach(self._step)
        self._draw(step, VERDICT, partial(drawing.verdict_card, *words, self._heat_map.grid(), step))

    def _write_heat_map(self) -> None:
        if self._step is not None:
            self._heat_map.reach(self._step)
            if grid := self._heat_map.grid():
                self._files.replace(layer_log.FILE_NAME.format(self._attempt), layer_log.encode(grid))
                self._draw(self._step, "heat_map", partial(drawing.heat_map, grid))

    def _write_summary(self) -> None:
        self._summary_due = time.monotonic() + SUMMARY_SECONDS
        for name in summary.ATTEMPT_FILE_NAME.format(self._attempt), summary.FILE_NAME:
            self._files.replace(name, summary.encode(self._summarise()))
        self._files.publish()

    def _draw(self, step: int, tag: str, draw: Callable[[], events.Picture]) -> None:
        with contained("drawing a picture", self._report):
            drawing.require_headroom()
            self._events.picture(step, tag, draw())

    def _mirror_scalars(self, step: int, values: Mapping[str, float]) -> None:
        self._trackers.scalars(step, values)
        if self._mirror:
            with tolerated("passing scalars to the trainer's loggers", "Training and checks go on.", self._report):
                self._mirror(step, events.tagged(values))

    @contextmanager
    def _contained(self) -> Iterator[None]:
        """Whatever is written comes after the readings that have waited."""
        readings = self._readings
        self._readings = []
        with contained("writing the gradient norms", self._report):
            for step, values in readings:
                self._reach(step)
                self._curves.sentinel(step, values)
        with contained("writing the logs", self._report):
            yield


def _standing(current: Summary) -> tuple[str, int, int]:
    """When this changes, the status is out of date."""
    return current.verdict, len(current.reservations), len(current.doubts)


def _sampled_fault(lead: Alert, alerts: Sequence[Alert], verdicts: Sequence[Compared]) -> Fault | None:
    """Of the faults that share the lead's cause, the nearest to it whose values were kept."""
    sampled = {(each.parameter, each.path): each for each in verdicts if isinstance(each, Fault) and each.sample}
    same_cause = ((alert.parameter, alert.path) for alert in alerts if cause_of(alert) == cause_of(lead))
    return next((sampled[key] for key in same_cause if key in sampled), None)
