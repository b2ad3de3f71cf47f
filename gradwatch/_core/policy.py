"""What happens when there are alerts: which are kept, which are said aloud, and what training does next."""

import enum
import logging
import warnings
from collections import Counter
from collections.abc import Callable, Sequence

from gradwatch._core.errors import describe_error, is_interruption
from gradwatch._core.options import Options, Response
from gradwatch._core.records import Alert, GradientError, GradientWarning, Notice, cause_of, first_of_each_cause

MOST_ALERTS = 10_000
MOST_LATE_CAUSES = 100  # beyond MOST_ALERTS, which one NaN in a large model can use up, a new cause still gets one
REPEATS_KEPT = 20  # after these, a recurring alert is kept at its 32nd, 64th, 128th... occurrence

COLLAPSED_SCALE = 1.0  # gradients that overflow without any scaling are no matter for the loss scaler
EXPLAINED_NANS = 8

logger = logging.getLogger("gradwatch")


def worth_explaining(nan_count: int) -> bool:
    """Explaining a NaN takes a replay, so after the first few only the 16th, 32nd, 64th... gets one."""
    return nan_count <= EXPLAINED_NANS or nan_count.bit_count() == 1


class Action(enum.Enum):
    """What the backend must do about the pending update. STOP also drops it."""

    CONTINUE = enum.auto()
    SKIP = enum.auto()
    STOP = enum.auto()


class KnownCauses:
    """Tells a new cause from one that goes on. A cause that was not found is new only if its parameter is."""

    def __init__(self) -> None:
        self._known: set[object] = set()

    def learn(self, alerts: Sequence[Alert]) -> list[Alert]:
        """Returns the first alert of each new cause."""
        leads = []
        for alert in first_of_each_cause(alerts):
            nonfinite = alert.kind == "nonfinite"
            cause = (alert.operation, alert.location, nonfinite) if alert.operation else (alert.parameter, nonfinite)
            # NaN weights follow from a NaN gradient, and make every later gradient NaN.
            if cause not in self._known and not (nonfinite and not alert.operation and "NaN" in self._known):
                leads.append(alert)
            self._known.add(cause)
            if nonfinite:
                self._known.add("NaN")
        self._known.update((alert.parameter, alert.kind == "nonfinite") for alert in alerts)
        return leads


class Policy:
    def __init__(self, options: Options, notice: Callable[[str], None], speaks: bool = True) -> None:
        self.alerts: list[Alert] = []
        self.count = 0
        self.causes: set[object] = set()
        self._options = options
        self._notice = notice
        self._speaks = speaks
        self._occurrences: Counter[tuple[str, str, int]] = Counter()
        self._warned = KnownCauses()

    def keep(self, alerts: Sequence[Alert], leads: Sequence[Alert] = ()) -> list[Alert]:
        """Adds to `.alerts`, within the caps, and returns what was added. `leads` are those with a new cause."""
        kept: list[Alert] = []
        room = MOST_ALERTS - len(self.alerts)
        for alert in alerts:
            if len(kept) >= room:
                self._notice(
                    f"{MOST_ALERTS} alerts are on record. Further ones are counted and acted on, "
                    "but only the first of each new cause is kept."
                )
                kept += [lead for lead in leads if lead not in kept][: max(room + MOST_LATE_CAUSES - len(kept), 0)]
                break
            key = (alert.parameter, alert.kind, alert.rank)
            self._occurrences[key] += 1
            seen = self._occurrences[key]
            if seen <= REPEATS_KEPT or seen.bit_count() == 1:
                kept.append(alert)
        self.alerts += kept
        self.count += len(alerts)
        self.causes.update(map(cause_of, kept))
        return kept

    def restore(self, alerts: Sequence[Alert], count: int) -> None:
        """A cause that outlives a resume is still said aloud once more: the old warning is in another log."""
        self.alerts[:] = alerts
        self.count = count
        self.causes = set(map(cause_of, alerts))
        self._occurrences = Counter((alert.parameter, alert.kind, alert.rank) for alert in alerts)

    def respond(self, alerts: Sequence[Alert], suspicions: Sequence[Notice] = ()) -> Action:
        responses: list[tuple[Response, Alert | Notice]] = [(self._options.response(a.kind), a) for a in alerts]
        responses += [(self._options.response(each.code), each) for each in suspicions]
        for response, subject in responses:
            if callable(response):
                self._call(response, subject)
        actions = [response for response, _ in responses]
        if "raise" in actions:
            raise GradientError(alerts, [each for each in suspicions if self._options.response(each.code) == "raise"])
        if self._speaks:
            self._warn(alerts)
        if "stop" in actions:
            return Action.STOP
        return Action.SKIP if "skip" in actions else Action.CONTINUE

    def _call(self, response: Callable[[Alert | Notice], object], subject: Alert | Notice) -> None:
        try:
            response(subject)
        except GradientError:
            raise
        except Exception as error:
            if is_interruption(error):
                raise
            self._notice(
                f"the on_alert function failed with {describe_error(error)}. Training goes on; "
                "to end it from there, raise gradwatch.GradientError([alert])."
            )

    def _warn(self, alerts: Sequence[Alert]) -> None:
        for alert in self._warned.learn(alerts):
            try:
                warnings.warn_explicit(alert.message, GradientWarning, "gradwatch", 0)
            except GradientWarning:  # a filter that turns warnings into errors must not end the run
                logger.warning("gradwatch: %s", alert.message)
