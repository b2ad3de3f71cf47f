"""The worst finding for each layer and range of steps, in a table whose size does not grow with the run."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

MOST_COLUMNS = 96
MOST_ROWS = 32

# A cell is NaN until it is checked. Then it holds an excess up to 1 or one of these, whichever is the largest.
EXCUSED, WRONG, NONFINITE = 2.0, 3.0, 4.0


@dataclass(frozen=True)
class Grid:
    """What is drawn: a copy, with neighbouring layers sharing a row where there are too many."""

    rows: list[tuple[str, int]]
    """The layer that names each row, and how many others share it."""
    first_step: int
    steps_per_column: int
    cells: NDArray[np.float32]


class HeatMap:
    def __init__(self) -> None:
        self._row_of_layer: dict[str, int] = {}
        self._row_of_parameter: dict[str, int] = {}
        self._cells = np.empty((0, MOST_COLUMNS), np.float32)
        self._first_step: int | None = None
        self._steps_per_column, self._columns = 1, 0

    def declare(self, parameters: Iterable[str]) -> None:
        """Rows stand in the order in which they were first named."""
        for name in parameters:
            if name not in self._row_of_parameter:
                layer = name.rpartition(".")[0] or name
                self._row_of_parameter[name] = self._row_of_layer.setdefault(layer, len(self._row_of_layer))
        if len(self._row_of_layer) > len(self._cells):
            added = max(len(self._row_of_layer) - len(self._cells), len(self._cells) // 4)
            self._cells = np.pad(self._cells, ((0, added), (0, 0)), constant_values=np.nan)

    def reach(self, step: int) -> int:
        """Widens the columns until `step` fits, and returns its column."""
        if self._first_step is None:
            self._first_step = step
        while (column := max(step - self._first_step, 0) // self._steps_per_column) >= MOST_COLUMNS:
            merged = np.fmax(self._cells[:, 0::2], self._cells[:, 1::2])
            self._cells = np.hstack([merged, np.full_like(merged, np.nan)])
            self._steps_per_column, self._columns = 2 * self._steps_per_column, math.ceil(self._columns / 2)
        self._columns = max(self._columns, column + 1)
        return column

    def mark(self, step: int, by_parameter: Mapping[str, float]) -> None:
        self.declare(by_parameter)
        column = self.reach(step)
        rows = np.array([self._row_of_parameter[name] for name in by_parameter], int)
        np.fmax.at(self._cells[:, column], rows, np.array(list(by_parameter.values()), np.float32))

    def grid(self) -> Grid | None:
        if self._first_step is None or not self._row_of_layer:
            return None
        layers = list(self._row_of_layer)
        cells = self._cells[: len(layers), : self._columns]
        share = math.ceil(len(layers) / MOST_ROWS)
        starts = range(0, len(layers), share)
        worst = np.nan_to_num(np.fmax.reduce(cells, axis=1))
        rows = []
        for start in starts:
            group = worst[start : start + share]
            # A shared row that is red bears the name of a layer that made it so.
            rows.append((layers[start + (int(group.argmax()) if group.max() > 1 else 0)], len(group) - 1))
        return Grid(rows, self._first_step, self._steps_per_column, np.fmax.reduceat(cells, starts, axis=0))
