"""`gradwatch compare --html`: each stage in the order of its computation, with a bar for each distance."""

import math
from itertools import groupby

from gradwatch._compare.judge import Place
from gradwatch._compare.result import RunComparison, describe_distance, label
from gradwatch._reporting.page.markup import Markup, document, section, tag

SMALLEST = 1e-8
_TONES = {"same": "good", "differs": "bad", "incomparable": "doubtful"}
_LEGEND = (
    "Each bar is a distance, on a logarithmic scale from 1e-8 to 200%. The grey behind it is what rounding explains. "
    "Gradients stand in the order of the backward pass."
)
_STYLE = """
details { margin-top: 8px; }
summary { font-weight: 600; }
.places :is(th, td) { padding: 1px 12px 1px 0; border: none; font-size: 13px; vertical-align: middle; }
.places :is(th, td):nth-last-child(2) { width: 90px; text-align: right; }
.places :is(th, td):last-child { width: 34%; }
.bar { position: relative; height: 14px; }
.bar i { position: absolute; left: 0; height: 14px; background: #e4e7eb; }
.bar b { position: absolute; left: 0; top: 3px; height: 8px; background: #2f7fb0; }
.differs b { background: #c62828; }
.harmless b { background: #9a6700; }
#first { background: var(--tint); color: var(--tone); font-weight: 700; }
.settings :is(th, td):first-child { width: 56%; }
.stages :is(th, td):not(:last-child) { width: 13%; }
"""


def render(result: RunComparison) -> str:
    runs = [tag("p", f"{side}: {run}", class_="note") for side, run in zip("AB", result.runs, strict=True)]
    jump = tag("p", tag("a", "Go to the first difference", href="#first")) if result.first else None
    stages = [_stage(list(group), result) for _, group in groupby(result.places, lambda each: (each.step, each.stage))]
    body = [
        tag("header", runs, tag("h1", result.headline), [tag("p", line) for line in result.explanation], jump),
        section("Settings that differ, likeliest cause first", _table(result.setting_rows(), "settings")),
        section("Notes", tag("ul", [tag("li", each) for each in result.remarks]) if result.remarks else None),
        section("Stages", _table(result.stage_rows(), "stages")),
        section("Distances", stages, _LEGEND),
    ]
    return document(result.headline, tag("body", body, class_=_TONES[result.verdict]), _STYLE)


def _table(rows: list[list[str]], kind: str) -> Markup | None:
    lines = [tag("tr", [tag("td" if number else "th", cell) for cell in row]) for number, row in enumerate(rows)]
    return tag("table", lines, class_=kind) if rows else None


def _stage(places: list[Place], result: RunComparison) -> Markup:
    """Open are the stage of the first difference, and the forward pass that led to it."""
    start = places[0]
    shown = result.first or result.places[0]
    is_open = start.step == shown.step and (start.stage == "forward" or (result.first and start.stage == shown.stage))
    names = ["in A", "in B"] if any(label(each, 0) != label(each, 1) for each in places) else ["in both"]
    heading = tag("tr", [tag("th", each) for each in (*names, "distance", "")])
    rows = [_row(each, len(names), each is result.first) for each in places]
    summary = tag("summary", f"Step {start.step}: {start.stage}")
    return tag("details", summary, tag("table", heading, rows, class_="places"), open="" if is_open else None)


def _row(place: Place, sides: int, is_first: bool) -> Markup:
    bar = tag("div", tag("i", style=_width(place.explained)), tag("b", style=_width(place.distance)), class_="bar")
    names = [tag("td", label(place, side), title=place.locations[side] or "") for side in range(sides)]
    cells = [*names, tag("td", describe_distance(place.distance)), tag("td", bar)]
    return tag("tr", cells, class_=_css_class(place), id="first" if is_first else None)


def _css_class(place: Place) -> str:
    if place.is_harmless:
        return "harmless"
    return "differs" if place.differs else "rounding"


def _width(distance: float) -> str:
    return f"width: {math.log(min(max(distance, SMALLEST), 2) / SMALLEST, 2 / SMALLEST):.1%}"
