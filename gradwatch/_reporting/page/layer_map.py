"""The layer by step map, as SVG."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from gradwatch._core.records import Alert
from gradwatch._reporting.axes import step_ticks
from gradwatch._reporting.heat_map import COLOURS, LEGEND, UNCHECKED, WRONG, Grid, HeatMap, levels
from gradwatch._reporting.page.markup import Markup, tag
from gradwatch._reporting.text import row_label

MOST_ROWS = 40
WIDTH, ROW_HEIGHT, LETTER_WIDTH = 1000, 17, 7.3

_UNCHECKED_COLOUR = "#eff1f4"
_MEANINGS = {level: label for label, shown in LEGEND.items() for level in shown if len(shown) == 1}


def combined(attempts: Sequence[Grid], alerts: Sequence[Alert]) -> Grid | None:
    """With the alerts too: a run that was killed has some that are later than its last map."""
    whole = HeatMap()
    whole.reach(min([*(grid.first_step for grid in attempts), *(alert.step for alert in alerts)], default=0))
    for grid in attempts:
        whole.add(grid)
    for step, found in groupby(alerts, lambda alert: alert.step):
        whole.mark(step, levels((), found))
    return whole.grid()


def figures(grid: Grid) -> Iterator[Markup]:
    count, caption = len(grid.rows), "The worst finding in each layer, in the model's order."
    if count > MOST_ROWS:
        caption += f" The {count:,} layers share rows: +N counts the neighbours in one."
    yield tag("figure", tag("figcaption", caption), _drawn(grid.folded(MOST_ROWS)), _legend())
    found = grid.with_findings()
    if count > MOST_ROWS and 0 < len(found.rows) <= count / 2:
        caption = f"Only the layers with a finding: {len(found.rows):,} of {count:,}."
        yield tag("figure", tag("figcaption", caption), _drawn(found.folded(MOST_ROWS)))


def _drawn(grid: Grid) -> Markup:
    labels = [row_label(*row) for row in grid.rows]
    left, bottom = 12 + LETTER_WIDTH * max(map(len, labels)), ROW_HEIGHT * len(labels)
    width, parts = WIDTH - left - 24, []
    for row, label in enumerate(labels):
        style = "layer wrong" if grid.cells[row].max() >= WRONG else "layer"
        name = tag("title", grid.rows[row][0])
        parts.append(tag("text", label, name, x=left - 8, y=ROW_HEIGHT * row + 12, text_anchor="end", class_=style))
        parts += _row(grid, row, left, width / grid.cells.shape[1])
    for step in step_ticks(grid.first_step, grid.first_step + grid.steps - 1, 10):
        x = left + (step - grid.first_step + 0.5) / grid.steps * width
        parts.append(tag("line", x1=x, x2=x, y1=bottom, y2=bottom + 4, class_="axis"))
        parts.append(tag("text", f"{step:,}", x=x, y=bottom + 17, text_anchor="middle"))
    several = f" ({grid.steps_per_column:,} to a column)" if grid.steps_per_column > 1 else ""
    parts.append(tag("text", f"step{several}", x=left + width / 2, y=bottom + 34, text_anchor="middle"))
    return tag("svg", parts, viewBox=f"0 0 {WIDTH} {bottom + 40}", role="img", class_="map")


def _row(grid: Grid, row: int, left: float, column_width: float) -> Iterator[Markup]:
    column = 0
    for level, run in groupby(grid.cells[row].tolist()):
        count, first = len(list(run)), grid.first_step + column * grid.steps_per_column
        last = first + count * grid.steps_per_column - 1
        hint = f"step {first:,}{f' to {last:,}' * (last > first)}: {_MEANINGS.get(level, 'right')}"
        box = {"x": left + column * column_width, "y": ROW_HEIGHT * row, "width": count * column_width + 0.1}
        yield tag("rect", tag("title", hint), **box, height=ROW_HEIGHT - 1, fill=_colour(level))
        column += count


def _legend() -> Markup:
    entries = [
        tag("span", [tag("i", style=f"background: {_colour(level)}") for level in shown], f" {label}")
        for label, shown in LEGEND.items()
    ]
    return tag("p", entries, class_="legend")


def _colour(level: int) -> str:
    return _UNCHECKED_COLOUR if level == UNCHECKED else COLOURS[level]
