"""Chooses the scalars that stand for a check. docs/dashboard.md lists the tags."""

from collections.abc import Collection, Mapping, Sequence

from gradwatch._core.records import Comparison
from gradwatch._reporting.text import printable
from gradwatch._reporting.thinning import ThinnedCurve, Write

DENSE_POINTS = 1000
DENSE_PARAMETER_POINTS = 200
WATCHED_PARAMETERS = 16
ALERTED_PARAMETERS = 16
LARGEST_EXCESS = 1e6  # a NaN's is infinite, which no axis can show


class Curves:
    def __init__(self, write: Write, mirror: Write) -> None:
        """`mirror` gets no tag with a parameter's name in it: some loggers make file names of tags."""
        self._write, self._mirror = write, mirror
        self._readings = ThinnedCurve(write, DENSE_POINTS)
        self._checks = ThinnedCurve(self._write_check, DENSE_POINTS)
        self._parameters = ThinnedCurve(write, DENSE_PARAMETER_POINTS)
        self._reading_step: int | None = None
        self._latest_reading: Mapping[str, float] = {}
        self._watched: set[str] = set()
        self._alerted: set[str] = set()
        self._step: int | None = None
        self._worst_by_path: dict[str, Comparison] = {}
        self._error_by_parameter: dict[str, float] = {}

    def sentinel(self, step: int, values: Mapping[str, float]) -> None:
        if step == self._reading_step:  # another optimizer's, which would replace the first one's NaN
            values = {**values, "nonfinite": max(values["nonfinite"], self._latest_reading["nonfinite"])}
        self._reading_step, self._latest_reading = step, values
        self._readings.add(step, values, values["nonfinite"], faulty=values["nonfinite"] > 0)

    def check(
        self, step: int, comparisons: Sequence[Comparison], alerted: Collection[str], totals: Mapping[str, float]
    ) -> None:
        # TensorBoard drops a tag's points from a repeated step on, so a second or late check joins the latest point.
        if self._step is None or step > self._step:
            self._step, self._worst_by_path, self._error_by_parameter = step, {}, {}
        self._choose_parameters(comparisons, alerted)
        errors = self._error_by_parameter
        for each in comparisons:
            if each.excess >= self._worst_by_path.setdefault(each.path, each).excess:
                self._worst_by_path[each.path] = each
            if each.parameter in self._watched or each.parameter in self._alerted:
                errors[each.parameter] = max(each.relative_error, errors.get(each.parameter, 0.0))
        values = dict(totals)
        for path, worst in self._worst_by_path.items():
            values[f"relative_error/{path}"] = worst.relative_error
            values[f"cosine/{path}"] = worst.cosine
            values[f"excess/{path}"] = min(worst.excess, LARGEST_EXCESS)
        excess = max((worst.excess for worst in self._worst_by_path.values()), default=0.0)
        self._checks.add(self._step, values, excess, faulty=excess > 1)
        if errors:
            series = {f"parameter_error/{printable(name)}": error for name, error in errors.items()}
            self._parameters.add(self._step, series, excess, faulty=excess > 1)

    def flush(self) -> None:
        for curve in (self._readings, self._checks, self._parameters):
            curve.flush()

    def _write_check(self, step: int, values: Mapping[str, float]) -> None:
        self._write(step, {**values, "threshold": 1.0})
        self._mirror(step, {**self._latest_reading, **values})

    def _choose_parameters(self, comparisons: Sequence[Comparison], alerted: Collection[str]) -> None:
        """Parameters spread over the model's depth, and then those that go wrong, the nearest to the cause first."""
        if room := WATCHED_PARAMETERS - len(self._watched):
            names = list(dict.fromkeys(each.parameter for each in comparisons))
            self._watched.update(names[:: 1 + len(names) // (WATCHED_PARAMETERS + 1)][:room])
        for name in alerted:
            if len(self._alerted) == ALERTED_PARAMETERS:
                break
            self._alerted.add(name)
