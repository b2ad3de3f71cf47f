"""Chooses what a run writes, and survives a directory that cannot be written."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from gradwatch.causes import describe_error
from gradwatch.outputs import alert_log
from gradwatch.outputs.events import EventFile
from gradwatch.records import Alert, first_of_each_cause
from gradwatch.verdict import Verdict

DENSE_READINGS = 1000  # the sentinel's are all written at first, then about this many for each doubling of the run
WATCHED_PARAMETERS = 16
ALERTED_PARAMETERS = 16


class RunLog:
    def __init__(self, directory: Path, notice: Callable[[str, str], None], writes: bool = True) -> None:
        self._directory, self._notice, self._writes = directory, notice, writes
        self._events: EventFile | None = None
        self._readings = 0
        self._was_finite = True
        self._series: set[str] = set()
        with self._writing():
            self._events = EventFile(directory) if writes else None

    def sentinel(self, step: int, values: Mapping[str, float]) -> None:
        finite = not values["nonfinite"]
        if self._readings % (1 + self._readings // DENSE_READINGS) == 0 or finite != self._was_finite:
            self.scalars(step, values)
        self._readings += 1
        self._was_finite = finite

    def check(self, step: int, verdicts: Sequence[Verdict], totals: Mapping[str, float]) -> None:
        values = dict(totals)
        comparisons = [verdict.comparison for verdict in verdicts if not verdict.blind]
        for each in sorted(comparisons, key=lambda comparison: comparison.excess):  # the worst is written last
            values[f"relative_error/{each.path}"] = each.relative_error
            values[f"cosine/{each.path}"] = each.cosine
            values[f"excess/{each.path}"] = each.excess
        self._choose_series(verdicts)
        for each in sorted(comparisons, key=lambda comparison: comparison.relative_error):
            if each.parameter in self._series:
                values[f"parameter_error/{each.parameter}"] = each.relative_error
        self.scalars(step, values)

    def _choose_series(self, verdicts: Sequence[Verdict]) -> None:
        """Parameters spread over the model's depth, and then those that go wrong."""
        if not self._series:
            names = list(dict.fromkeys(verdict.parameter for verdict in verdicts if not verdict.blind))
            self._series.update(names[:: 1 + len(names) // WATCHED_PARAMETERS])
        for verdict in reversed(verdicts):
            if verdict.kind and len(self._series) < WATCHED_PARAMETERS + ALERTED_PARAMETERS:
                self._series.add(verdict.parameter)

    def alerts(self, alerts: Sequence[Alert]) -> None:
        if not (alerts and self._writes):
            return
        with self._writing():
            alert_log.append(self._directory, alerts)
        text = "\n".join(alert.message for alert in first_of_each_cause(alerts))
        self._to_events(lambda events: events.text(alerts[0].step, "alerts", text))

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        self._to_events(lambda events: events.scalars(step, values))

    def close(self) -> None:
        events, self._events = self._events, None
        if events:
            with suppress(OSError):
                events.close()

    def _to_events(self, write: Callable[[EventFile], None]) -> None:
        if self._events:
            with self._writing():
                try:
                    write(self._events)
                except OSError:
                    self.close()  # nothing after a torn record can be read
                    raise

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
