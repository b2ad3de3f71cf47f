"""The curves, as SVG."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle

from gradwatch._core.records import Alert
from gradwatch._reporting.axes import step_ticks, ticks
from gradwatch._reporting.curves import ALERTS
from gradwatch._reporting.heat_map import COLOURS, WRONG
from gradwatch._reporting.page.markup import Markup, tag

WIDTH, HEIGHT = 490, 210
LEFT, RIGHT = 52, 470
TOP, BOTTOM = 16, 184
DOTTED_POINTS = 80
DECADES = 14  # an exact zero has no place on a logarithmic axis, and is drawn at its foot
SERIES_COLOURS = ("#2f7fb0", "#2a9d8f", "#7b5ea7", "#57606a", "#b5651d", "#c25b9e", "#6b8e23")
SPIKE_COLOUR = "#e09b00"

Curve = Mapping[int, float]


@dataclass(frozen=True)
class Chart:
    tag: str
    """One that ends in a slash stands for a curve for each path."""
    title: str
    limits: tuple[float, float] | None = None
    """Without them, the axis is logarithmic."""
    is_share: bool = False


CHARTS = (
    Chart("excess/", "Error over its allowance: above 1 is an alert"),
    Chart("relative_error/", "Relative error of the worst parameter"),
    Chart("grad_norm", "Gradient norm"),
    Chart("update_ratio", "Size of the update over that of the weights"),
    Chart("cosine/", "Cosine of the worst parameter: -1 is a flipped sign", (-1, 1)),
    Chart("coverage", "Coverage", (0, 1), is_share=True),
)


def figures(curves: Mapping[str, Curve], alerts: Sequence[Alert]) -> Iterator[Markup]:
    # The curve knows of the repeats that the record leaves out.
    alerted = {alert.step for alert in alerts} | {step for step, count in curves.get(ALERTS, {}).items() if count}
    steps = [*alerted, *(step for curve in curves.values() for step in curve)]
    for chart in CHARTS:
        series = {
            name.partition("/")[2]: finite
            for name, curve in curves.items()
            if name.startswith(chart.tag) and (finite := _finite(curve))
        }
        if series:
            spikes = _finite(curves.get("spike", {})) if chart.tag == "grad_norm" else {}
            yield _figure(chart, series, spikes, alerted, (min(steps), max(steps)))


def _finite(curve: Curve) -> Curve:
    return {step: value for step, value in sorted(curve.items()) if math.isfinite(value)}


class _Axes:
    def __init__(self, chart: Chart, values: Sequence[float], steps: tuple[int, int]) -> None:
        self._chart = chart
        self._first = steps[0]
        self._last = max(steps[1], steps[0] + 1)
        decades = [math.log10(value) for value in values if value > 0] or [0.0]
        high = math.floor(max(decades)) + 1
        limits: tuple[float, float] = chart.limits or (max(math.floor(min(decades)), high - DECADES), high)
        self._low, self._high = limits

    def x(self, step: int) -> float:
        return LEFT + (step - self._first) / (self._last - self._first) * (RIGHT - LEFT)

    def y(self, value: float) -> float:
        if self._chart.limits:
            return self._height(value)
        return self._height(math.log10(value) if value > 0 else self._low)

    def drawn(self) -> Iterator[Markup]:
        for tick in ticks(self._low, self._high, 5, least_gap=0 if self._chart.limits else 1):
            y = self._height(tick)
            value = tick if self._chart.limits else 10.0**tick
            label = f"{value:.0%}" if self._chart.is_share else f"{value:g}"
            yield tag("line", x1=LEFT, x2=RIGHT, y1=y, y2=y, class_="grid")
            yield tag("text", label, x=LEFT - 6, y=y + 4, text_anchor="end")
        for step in step_ticks(self._first, self._last, 6):
            yield tag("line", x1=self.x(step), x2=self.x(step), y1=TOP, y2=BOTTOM, class_="grid")
            yield tag("text", f"{step:,}", x=self.x(step), y=BOTTOM + 18, text_anchor="middle")

    def _height(self, position: float) -> float:
        return BOTTOM - max(position - self._low, 0.0) / (self._high - self._low) * (BOTTOM - TOP)


def _figure(
    chart: Chart, series: Mapping[str, Curve], spikes: Curve, alerted: set[int], steps: tuple[int, int]
) -> Markup:
    has_threshold = chart.tag == "excess/"
    values = [value for curve in (*series.values(), spikes) for value in curve.values()]
    axes = _Axes(chart, [1.0, *values] if has_threshold else values, steps)
    parts = [*axes.drawn()]
    if has_threshold:
        parts.append(tag("line", x1=LEFT, x2=RIGHT, y1=axes.y(1.0), y2=axes.y(1.0), class_="threshold"))
    keys = dict(zip(series, cycle(SERIES_COLOURS)))
    for name, curve in series.items():
        points = dict.fromkeys(f"{axes.x(step):.1f},{axes.y(value):.1f}" for step, value in curve.items())
        parts.append(tag("polyline", points=" ".join(points), stroke=keys[name]))
        if len(curve) <= DOTTED_POINTS:
            parts += _dots(axes, curve, keys[name], 2)
    parts += _dots(axes, spikes, SPIKE_COLOUR, 4)
    marks = sorted({round(axes.x(step)) for step in alerted})
    parts += [tag("line", x1=x, x2=x, y1=2, y2=TOP - 5, stroke=COLOURS[WRONG], class_="alert") for x in marks]
    if spikes:
        keys["spike"] = SPIKE_COLOUR
    if marks:
        keys["alert"] = COLOURS[WRONG]
    legend = [tag("span", tag("i", style=f"background: {colour}"), f" {name}") for name, colour in keys.items() if name]
    picture = tag("svg", parts, viewBox=f"0 0 {WIDTH} {HEIGHT}", role="img", aria_label=chart.title)
    return tag("figure", tag("figcaption", chart.title), picture, tag("p", legend, class_="legend"))


def _dots(axes: _Axes, curve: Curve, colour: str, radius: int) -> Iterator[Markup]:
    for step, value in curve.items():
        hint = tag("title", f"step {step:,}: {value:.3g}")
        yield tag("circle", hint, cx=axes.x(step), cy=axes.y(value), r=radius, fill=colour)
