"""The worst finding for each layer and range of steps, in a table whose size does not grow with the run."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from gradwatch._core.records import Alert
from gradwatch._numerics.update import PATH as UPDATE
from gradwatch._numerics.verdict import Compared

MOST_COLUMNS = 96

# A cell holds the highest of these levels. Those from 1 to 9 mean "right", and are ever nearer an alert.
UNCHECKED = 0
EXCUSED = 10
WRONG = 11
NONFINITE = 12
COLOURS = (
    "#ffffff",
    *("#b9dcea", "#a8d0e3", "#96c5dc", "#85b9d4", "#74aecd", "#63a2c6", "#5296be", "#408bb7", "#2f7fb0"),
    *("#f2c14e", "#d62728", "#3d0a4f"),
)
LEGEND = {
    "not checked": [UNCHECKED],
    "right (darker: nearer an alert)": [1, 5, 9],
    "differs, no alert": [EXCUSED],
    "wrong": [WRONG],
    "NaN or Inf": [NONFINITE],
}


def levels(verdicts: Iterable[Compared], alerts: Iterable[Alert]) -> dict[str, int]:
    """One step's level for each parameter."""
    found: dict[str, int] = {}
    for verdict in verdicts:
        if verdict.kind:
            found[verdict.parameter] = EXCUSED
        elif not verdict.blind and verdict.path != UPDATE:  # a right update says nothing about the gradient
            shade = 9 + round(2 * math.log10(max(1e-4, min(verdict.excess, 1.0))))
            found[verdict.parameter] = max(found.get(verdict.parameter, UNCHECKED), shade)
    for alert in alerts:
        level = NONFINITE if alert.kind == "nonfinite" else WRONG
        found[alert.parameter] = max(found.get(alert.parameter, UNCHECKED), level)
    return found


@dataclass(frozen=True)
class Grid:
    rows: list[tuple[str, int]]
    """The layer that names each row, and how many others share it."""
    first_step: int
    steps_per_column: int
    cells: NDArray[np.uint8]

    @property
    def steps(self) -> int:
        return int(self.cells.shape[1]) * self.steps_per_column

    def folded(self, most_rows: int) -> "Grid":
        """Neighbours share a row where there are too many. One with a finding bears the name of a layer that has it."""
        layers_per_row = math.ceil(len(self.rows) / most_rows)
        worst = self.cells.max(axis=1)
        starts = range(0, len(self.rows), layers_per_row)
        rows = []
        for start in starts:
            group = worst[start : start + layers_per_row]
            offset = int(group.argmax()) if group.max() >= EXCUSED else 0
            layer, _ = self.rows[start + offset]
            rows.append((layer, len(group) - 1))
        return replace(self, rows=rows, cells=np.maximum.reduceat(self.cells, starts, axis=0))

    def with_findings(self) -> "Grid":
        kept = np.flatnonzero(self.cells.max(axis=1) >= EXCUSED)
        return replace(self, rows=[self.rows[row] for row in kept], cells=self.cells[kept])


class HeatMap:
    def __init__(self) -> None:
        self._row_of_layer: dict[str, int] = {}
        self._row_of_parameter: dict[str, int] = {}
        self._cells = np.zeros((0, MOST_COLUMNS), np.uint8)
        self._first_step: int | None = None
        self._steps_per_column = 1
        self._columns = 0

    def declare(self, parameters: Iterable[str]) -> None:
        """Rows stand in the order in which they were first named."""
        new = [name for name in parameters if name not in self._row_of_parameter]
        rows = self._rows([name.rpartition(".")[0] or name for name in new])
        self._row_of_parameter.update(zip(new, rows, strict=True))

    def reach(self, step: int) -> int:
        """Widens the columns until `step` fits, and returns its column."""
        if self._first_step is None:
            self._first_step = step
        while (column := max(step - self._first_step, 0) // self._steps_per_column) >= MOST_COLUMNS:
            merged = np.maximum(self._cells[:, 0::2], self._cells[:, 1::2])
            self._cells = np.hstack([merged, np.zeros_like(merged)])
            self._steps_per_column *= 2
            self._columns = math.ceil(self._columns / 2)
        self._columns = max(self._columns, column + 1)
        return column

    def mark(self, step: int, by_parameter: Mapping[str, int]) -> None:
        self.declare(by_parameter)
        self._keep_highest(step, [self._row_of_parameter[name] for name in by_parameter], list(by_parameter.values()))

    def add(self, grid: Grid) -> None:
        """Takes in the map of another attempt."""
        rows = self._rows([layer for layer, _ in grid.rows])
        for number, column in enumerate(grid.cells.T):
            self._keep_highest(grid.first_step + number * grid.steps_per_column, rows, column)

    def grid(self) -> Grid | None:
        """A copy, with a row for each layer."""
        if self._first_step is None or not self._row_of_layer:
            return None
        cells = self._cells[: len(self._row_of_layer), : self._columns].copy()
        return Grid([(layer, 0) for layer in self._row_of_layer], self._first_step, self._steps_per_column, cells)

    def _rows(self, layers: Sequence[str]) -> list[int]:
        rows = [self._row_of_layer.setdefault(layer, len(self._row_of_layer)) for layer in layers]
        if len(self._row_of_layer) > len(self._cells):
            added = max(len(self._row_of_layer) - len(self._cells), len(self._cells) // 4)
            self._cells = np.pad(self._cells, ((0, added), (0, 0)))
        return rows

    def _keep_highest(self, step: int, rows: Sequence[int], found: Sequence[int]) -> None:
        column = self.reach(step)
        np.maximum.at(self._cells[:, column], np.array(rows, int), np.array(found, np.uint8))
