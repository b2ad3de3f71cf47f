"""Chooses the scalars that stand for a step. docs/dashboard.md lists the tags."""

import math
from collections import deque
from collections.abc import Mapping, Sequence

from gradwatch._core.causes import SENTINEL
from gradwatch._core.checks import unmeasured
from gradwatch._core.records import Alert
from gradwatch._numerics.update import PATH as UPDATE
from gradwatch._numerics.verdict import Compared
from gradwatch._reporting.thinning import ThinnedCurve, Thinning, Write

# TensorBoard opens on its cards in alphabetical order, so digits put these three first.
VERDICT = "0_verdict"
ALERTS = "1_alerts"
SUSPICIONS = "2_suspicions"

DENSE_POINTS = 1000
DENSE_PARAMETER_POINTS = 200
WATCHED_PARAMETERS = 16
ALERTED_PARAMETERS = 16
REMEMBERED_READINGS = 16  # a spike may be found some steps late
LARGEST_EXCESS = 1e6  # a NaN's is infinite, which no axis can show


class Curves:
    """TensorBoard drops a tag's points from a repeated step on, so a second or late value joins the latest point."""

    def __init__(self, write: Write, mirror: Write) -> None:
        """`mirror` gets no tag with a parameter's name in it: some loggers make file names of tags."""
        self._write = write
        self._mirror = mirror
        self._readings = ThinnedCurve(write, DENSE_POINTS)
        self._checks = ThinnedCurve(self._write_check, DENSE_POINTS)
        self._parameters = ThinnedCurve(write, DENSE_PARAMETER_POINTS)
        self._counts = ThinnedCurve(write, DENSE_POINTS)
        self._spikes = Thinning(DENSE_PARAMETER_POINTS)
        self._recent: deque[tuple[int, Mapping[str, float]]] = deque(maxlen=REMEMBERED_READINGS)
        self._unmarked_spike: int | None = None
        self._watched: set[str] = set()
        self._alerted: set[str] = set()
        self._step = self._counted_step = -1
        self._alerts: int | None = None
        self._totals: dict[str, float] = {}
        self._worst_by_path: dict[str, Compared] = {}
        self._error_by_parameter: dict[str, float] = {}

    def sentinel(self, step: int, values: Mapping[str, float]) -> None:
        if self._recent and self._recent[-1][0] == step:  # another optimizer's would replace the first one's NaN
            values = {**values, "nonfinite": max(values["nonfinite"], self._recent[-1][1]["nonfinite"])}
        self._recent.append((step, values))
        self._readings.add(step, values, values["nonfinite"], faulty=values["nonfinite"] > 0)
        if step == self._unmarked_spike:
            self.spike(step)

    def spike(self, step: int) -> None:
        """Marks it at the height of that step's norm, as soon as the norm is known."""
        norms = [values["grad_norm"] for at, values in self._recent if at == step and "grad_norm" in values]
        self._unmarked_spike = None if norms else step
        if norms and self._spikes.admits():
            self._write(step, {"spike": max(norms)})

    def count(self, step: int, alerts: int | None, suspicions: int) -> None:
        """The alerts of this step, and the suspicions so far. A step that was not checked has no count of alerts:
        a zero there would show a lasting fault as gone."""
        if step > self._counted_step:
            self._counted_step = step
            self._alerts = None
        if alerts is not None:
            self._alerts = (self._alerts or 0) + alerts
        values = {SUSPICIONS: suspicions} | ({} if self._alerts is None else {ALERTS: self._alerts})
        self._counts.add(self._counted_step, values, self._alerts or 0, faulty=bool(self._alerts))

    def check(
        self, step: int, verdicts: Sequence[Compared], alerts: Sequence[Alert], totals: Mapping[str, float]
    ) -> None:
        if step > self._step:
            self._step = step
            self._totals = {}
            self._worst_by_path = {}
            self._error_by_parameter = {}
        alerted = dict.fromkeys((alert.parameter, alert.path == UPDATE) for alert in alerts)
        # A difference that is ignored or deliberate leaves the curves calm.
        shown = [v for v in verdicts if ((v.parameter, v.path == UPDATE) in alerted if v.kind else not v.blind)]
        unmeasured_paths = {alert.path: alert for alert in alerts if alert.path != SENTINEL}
        for path in {verdict.path for verdict in shown if verdict.kind}:
            unmeasured_paths.pop(path, None)
        stand_ins = [unmeasured([each.parameter], each.kind, each.path)[0] for each in unmeasured_paths.values()]
        for verdict in [*shown, *stand_ins]:
            if _excess(verdict) >= _excess(self._worst_by_path.setdefault(verdict.path, verdict)):
                self._worst_by_path[verdict.path] = verdict
        self._totals.update(totals)
        values = dict(self._totals)
        for path, worst in self._worst_by_path.items():
            if worst.kind == "nonfinite" or not math.isnan(worst.gap.error):
                values[f"relative_error/{path}"] = worst.gap.error
                values[f"cosine/{path}"] = worst.gap.cosine
            values[f"excess/{path}"] = _excess(worst)
        excess = max(map(_excess, self._worst_by_path.values()), default=0.0)
        self._checks.add(self._step, values, excess, faulty=excess > 1)
        if gradients := [verdict for verdict in shown if verdict.path != UPDATE]:
            self._follow_parameters(gradients, [name for name, is_update in alerted if not is_update], excess)

    def flush(self) -> None:
        for curve in (self._readings, self._checks, self._parameters, self._counts):
            curve.flush()

    def _write_check(self, step: int, values: Mapping[str, float]) -> None:
        self._write(step, {**values, "threshold": 1.0})
        self._mirror(step, {**(self._recent[-1][1] if self._recent else {}), **values})

    def _follow_parameters(self, verdicts: Sequence[Compared], alerted: Sequence[str], excess: float) -> None:
        """Parameters spread over the model's depth, and then those that go wrong, the nearest to the cause first."""
        if room := WATCHED_PARAMETERS - len(self._watched):
            names = list(dict.fromkeys(each.parameter for each in verdicts))
            self._watched.update(names[:: 1 + len(names) // (WATCHED_PARAMETERS + 1)][:room])
        for name in alerted:
            if len(self._alerted) == ALERTED_PARAMETERS:
                break
            self._alerted.add(name)
        errors = self._error_by_parameter
        for each in verdicts:
            if each.parameter in self._watched or each.parameter in self._alerted:
                errors[each.parameter] = max(each.gap.error, errors.get(each.parameter, 0.0))
        if errors:
            series = {f"parameter_error/{name}": error for name, error in errors.items()}
            self._parameters.add(self._step, series, excess, faulty=excess > 1)


def _excess(verdict: Compared) -> float:
    """A fault that was found without a comparison has none of its own, and must still lie above the threshold."""
    excess = verdict.excess
    return (LARGEST_EXCESS if verdict.kind else 0.0) if math.isnan(excess) else min(excess, LARGEST_EXCESS)
