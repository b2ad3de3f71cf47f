"""layers.*.json: one attempt's heat map, with a row for every layer. docs/formats.md describes it."""

import re
from dataclasses import dataclass

import numpy as np

from gradwatch._reporting import stored
from gradwatch._reporting.folders import Folder
from gradwatch._reporting.heat_map import Grid

FILE_NAME = "layers.{}.json"

_SYMBOLS = b".123456789dwn"  # one for each level
_LEVELS = bytes(range(len(_SYMBOLS)))


@dataclass(frozen=True)
class _Stored:
    first_step: int
    steps_per_column: int
    layers: list[str]
    cells: list[str]


def encode(grid: Grid) -> bytes:
    text = grid.cells.tobytes().translate(bytes.maketrans(_LEVELS, _SYMBOLS)).decode()
    width = grid.cells.shape[1]
    cells = [text[start : start + width] for start in range(0, len(text), width)]
    return stored.encode(_Stored(grid.first_step, grid.steps_per_column, [layer for layer, _ in grid.rows], cells))


def read(folder: Folder) -> list[Grid]:
    """One for each attempt that drew a heat map."""
    return [_parse(folder.read(name) or b"", str(folder / name)) for name in folder.find(FILE_NAME.format("*"))]


def _parse(content: bytes, source: str) -> Grid:
    found = stored.parse(content, _Stored, source)
    symbols = "".join(found.cells).encode(errors="replace")
    is_table = len(found.cells) == len(found.layers) and len(set(map(len, found.cells))) == 1
    if not (is_table and found.steps_per_column > 0 and re.fullmatch(b"[%s]+" % _SYMBOLS, symbols)):
        raise stored.Damaged(f"{source} has no valid 'cells'")
    cells = np.frombuffer(symbols.translate(bytes.maketrans(_SYMBOLS, _LEVELS)), np.uint8)
    rows = [(layer, 0) for layer in found.layers]
    return Grid(rows, found.first_step, found.steps_per_column, cells.reshape(len(rows), -1))
