"""What happens when there are alerts: which are kept, which are said aloud, and what training does next."""

import enum
import logging
import warnings
from collections import Counter
from collections.abc import Callable, Sequence

from gradwatch.causes import describe_error
from gradwatch.options import Options
from gradwatch.records import Alert, GradientError, GradientWarning, first_of_each_cause

MOST_ALERTS = 10_000
REPEATS_KEPT = 20  # after these, a recurring alert is kept at its 32nd, 64th, 128th... occurrence

logger = logging.getLogger("gradwatch")


class Action(enum.Enum):
    """What the backend must do about the pending update. STOP also drops it."""

    CONTINUE = enum.auto()
    SKIP = enum.auto()
    STOP = enum.auto()


class Policy:
    def __init__(self, options: Options, notice: Callable[[str], None], speaks: bool = True) -> None:
        self.alerts: list[Alert] = []
        self.count = 0
        self._options, self._notice, self._speaks = options, notice, speaks
        self._occurrences: Counter[tuple[str, str, int]] = Counter()
        self._warned: set[object] = set()

    def keep(self, alerts: Sequence[Alert]) -> list[Alert]:
        """Adds to `.alerts`, within the caps, and returns what was added."""
        kept = []
        for alert in alerts:
            self._occurrences[key := (alert.parameter, alert.kind, alert.rank)] += 1
            seen = self._occurrences[key]
            if seen <= REPEATS_KEPT or seen.bit_count() == 1:
                kept.append(alert)
        kept = kept[: MOST_ALERTS - len(self.alerts)]
        self.alerts += kept
        self.count += len(alerts)
        return kept

    def restore(self, alerts: Sequence[Alert], count: int) -> None:
        """A cause that outlives a resume is still said aloud once more: the old warning is in another log."""
        self.alerts[:], self.count = alerts, count
        self._occurrences = Counter((alert.parameter, alert.kind, alert.rank) for alert in alerts)

    def respond(self, alerts: Sequence[Alert]) -> Action:
        responses = [self._options.response(alert.kind) for alert in alerts]
        for alert, response in zip(alerts, responses, strict=True):
            if callable(response):
                self._call(response, alert)
        if "raise" in responses:
            raise GradientError(alerts)
        if self._speaks:
            self._warn(alerts)
        return Action.STOP if "stop" in responses else Action.SKIP if "skip" in responses else Action.CONTINUE

    def _call(self, response: Callable[[Alert], object], alert: Alert) -> None:
        try:
            response(alert)
        except GradientError:
            raise
        except Exception as error:
            self._notice(
                f"the on_alert function failed with {describe_error(error)}. Training goes on; "
                "to end it from there, raise gradwatch.GradientError([alert])."
            )

    def _warn(self, alerts: Sequence[Alert]) -> None:
        """Once for each cause. A cause that was not found is new only if its parameter is."""
        for alert in first_of_each_cause(alerts):
            nonfinite = alert.kind == "nonfinite"
            cause = (alert.operation, alert.location, nonfinite) if alert.operation else (alert.parameter, nonfinite)
            # NaN weights follow from a NaN gradient, and make every later gradient NaN.
            if cause not in self._warned and not (nonfinite and not alert.operation and "NaN" in self._warned):
                try:
                    warnings.warn_explicit(alert.message, GradientWarning, "gradwatch", 0)
                except GradientWarning:  # a filter that turns warnings into errors must not end the run
                    logger.warning("gradwatch: %s", alert.message)
            self._warned.update([cause, "NaN"] if nonfinite else [cause])
        self._warned.update((alert.parameter, alert.kind == "nonfinite") for alert in alerts)
