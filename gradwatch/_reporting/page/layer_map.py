"""The layer by step map: the dashboard's picture, drawn for all attempts together."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from gradwatch._core.records import Alert
from gradwatch._reporting import drawing
from gradwatch._reporting.heat_map import EXCUSED, LEGEND, Grid, HeatMap, levels
from gradwatch._reporting.page.markup import Markup, image, tag

_MEANINGS = {level: label for label, shown in LEGEND.items() for level in shown}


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
    count = len(grid.rows)
    if count <= drawing.MOST_ROWS:
        yield _figure(grid, "The layers are in the model's order.")
        return
    yield _figure(grid, f"The {count:,} layers share rows, in the model's order: +N counts the neighbours in one.")
    found = grid.with_findings()
    if 0 < len(found.rows) <= count / 2:
        yield _figure(found, f"Only the layers with a finding: {len(found.rows):,} of {count:,}.")


def _figure(grid: Grid, caption: str) -> Markup:
    findings = "; ".join(_findings(grid.folded(drawing.MOST_ROWS)))
    return tag("figure", tag("figcaption", caption), image(drawing.heat_map(grid).png, findings or "No finding"))


def _findings(grid: Grid) -> Iterator[str]:
    """In words, for a reader who cannot see the picture."""
    for (layer, _), cells in zip(grid.rows, grid.cells.tolist(), strict=True):
        first = grid.first_step
        for level, same in groupby(cells):
            last = first + len(list(same)) * grid.steps_per_column - 1
            if level >= EXCUSED:
                steps = f"{first:,} to {last:,}" if last > first else f"{first:,}"
                yield f"{layer}, step {steps}: {_MEANINGS[level]}"
            first = last + 1
