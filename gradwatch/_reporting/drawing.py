"""Draws the dashboard's pictures.

With Pillow, which takes milliseconds and has no global settings. Importing and using matplotlib resets Python's record
of the warnings that were already shown, and follows the user's rcParams.
"""

import io
import mmap
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageColor, ImageDraw, ImageFont

from gradwatch._numerics.verdict import Fault
from gradwatch._reporting.axes import step_ticks
from gradwatch._reporting.events import Picture
from gradwatch._reporting.heat_map import COLOURS, LEGEND, UNCHECKED, WRONG, Grid
from gradwatch._reporting.text import printable, row_label, shortened

INK = "#24292f"
RULE = "#8c959f"
FAINT = "#e4e7eb"
TONES = {"bad": "#c62828", "doubtful": "#9a6700", "good": "#1a7f37"}
MOST_ROWS = 32
HEADROOM_BYTES = 16 * 2**20  # more than the largest picture needs

_PALETTE = np.array([ImageColor.getrgb(colour) for colour in COLOURS], np.uint8)


def require_headroom() -> None:
    """Call before drawing. An allocation that fails while Pillow renders text can kill the process."""
    try:
        mmap.mmap(-1, HEADROOM_BYTES, access=mmap.ACCESS_COPY).close()
    except OSError as error:
        raise MemoryError from error


@cache
def _font(size: int) -> Any:
    return ImageFont.load_default(size)


def _spelled(text: str) -> str:
    """Pillow's own font has little beyond ASCII."""
    return printable(text).replace("…", "...").encode("ascii", "backslashreplace").decode()


def _width(text: str, size: int = 14) -> int:
    return int(_font(size).getlength(_spelled(text)))


class _Sheet:
    """Addressed in pixels from its upper left corner."""

    def __init__(self, width: int, height: int) -> None:
        self.image = Image.new("RGB", (width, height), "white")
        self.pen = ImageDraw.Draw(self.image)

    def text(self, x: float, y: float, text: str, anchor: str = "lm", size: int = 14, colour: str = INK) -> None:
        self.pen.text((round(x), round(y)), _spelled(text), colour, _font(size), anchor)

    def cells(self, x: int, y: int, cells: NDArray[np.uint8], width: int, height: int) -> None:
        spread = cells.repeat(height, 0).repeat(width, 1)
        pixels = _PALETTE[cells].repeat(height, 0).repeat(width, 1)
        for row in range(6):  # hatching
            pixels[row::6, 5 - row :: 6][spread[row::6, 5 - row :: 6] == UNCHECKED] = 226
        pixels[::height] = 255
        self.image.paste(Image.fromarray(pixels), (x, y))
        self.pen.rectangle((x, y, x + spread.shape[1], y + spread.shape[0]), outline=RULE)

    def picture(self) -> Picture:
        png = io.BytesIO()
        try:
            self.image.save(png, "PNG", compress_level=4)
        except OSError as error:  # how Pillow says that zlib got no memory: there is no file here
            raise MemoryError from error
        return Picture(png.getvalue(), *self.image.size)


def verdict_card(tone: str, title: str, facts: Sequence[str], grid: Grid | None, step: int) -> Picture:
    """Twice the size at which TensorBoard shows it."""
    sheet = _Sheet(620, 430)

    def bold(x: int, y: int, text: str, anchor: str = "lm", size: int = 24, colour: str = INK) -> None:
        for offset in (0, 1):  # TensorBoard drops every second pixel, and with them thin strokes
            sheet.text(x + offset, y, text, anchor, size, colour)
        sheet.text(x, y + 1, text, anchor, size, colour)

    lines = _wrapped(title, 32)[:3]
    top = 24 + 40 * len(lines)
    sheet.pen.rectangle((0, 0, 620, top), TONES[tone])
    for number, line in enumerate(lines):
        bold(20, 32 + 40 * number, line, size=32, colour="white")
    fact_lines = [line for fact in facts for line in _wrapped(fact, 24)]
    for number, line in enumerate(fact_lines[: (268 - top) // 32]):  # as many as fit above the strip
        bold(20, top + 28 + 32 * number, line)
    if grid:  # unlike a curve, it shows a lone alert whatever the smoothing
        columns = grid.cells.shape[1]
        sheet.cells(20, 284, grid.cells.max(axis=0, keepdims=True), 580 // columns, 32)
        bold(20, 334, f"step {grid.first_step:,}", size=22)
        bold(20 + 580 // columns * columns, 334, f"{step:,}", "rm", size=22)
    sheet.pen.rectangle((0, 354, 620, 430), "#f0f2f5")
    bold(20, 377, "Next: the Custom Scalars and Text tabs, or")
    bold(20, 407, "gradwatch report LOG_DIR --html run.html")
    return sheet.picture()


def _wrapped(text: str, size: int) -> list[str]:
    lines: list[str] = []
    for word in _spelled(text).split():
        if lines and _width(f"{lines[-1]} {word}", size) <= 580:
            lines[-1] += f" {word}"
        else:
            lines.append(shortened(word, 1000 // size))
    return lines


def heat_map(whole: Grid) -> Picture:
    grid = whole.folded(MOST_ROWS)
    rows, columns = grid.cells.shape
    labels = [row_label(*row) for row in grid.rows]
    row_height = 18 if rows > 12 else 26
    column_width = 640 // columns
    left = 24 + max(map(_width, labels))
    top = 40
    width = columns * column_width
    bottom = top + rows * row_height
    sheet = _Sheet(left + 700, bottom + 84)
    sheet.text(left, 20, "Worst finding in each layer", size=16)
    sheet.cells(left, top, grid.cells, column_width, row_height)
    for row, label in enumerate(labels):
        colour = COLOURS[WRONG] if grid.cells[row].max() >= WRONG else INK
        sheet.text(left - 8, top + (row + 0.5) * row_height, label, "rm", colour=colour)
    for step in step_ticks(grid.first_step, grid.first_step + grid.steps - 1):
        x = left + (step - grid.first_step + 0.5) / grid.steps * width
        sheet.pen.line((x, bottom, x, bottom + 4), RULE)
        sheet.text(x, bottom + 14, f"{step:,}", "mm")
    several = f" ({grid.steps_per_column:,} to a column)" if grid.steps_per_column > 1 else ""
    sheet.text(left + width / 2, bottom + 34, f"step{several}", "mm")
    x = left
    for label, levels in LEGEND.items():
        sheet.cells(x, bottom + 56, np.array([levels], np.uint8), 14, 14)
        x += 14 * len(levels) + 6
        sheet.text(x, bottom + 63, label, size=13)
        x += _width(label, 13) + 18
    return sheet.picture()


def scatter(verdict: Fault, step: int) -> Picture:
    assert verdict.sample is not None
    values = np.array(verdict.sample, float)
    finite = np.isfinite(values).all(axis=0)
    live, reference = values[:, finite]
    # Each axis has its own range, or a gradient that is 20,000 times too large would show as a vertical line.
    range_y, range_x = (float(np.abs(side).max(initial=0)) for side in (live, reference))
    range_y, range_x = range_y or range_x or 1.0, range_x or range_y or 1.0
    middle_x, middle_y = 290, 240
    half = 180  # of the frame's side
    span = 165  # from the middle to the largest value
    quantity = "update" if verdict.path == "update" else "gradient"
    sheet = _Sheet(520, 490)
    side = _Sheet(2 * half, 24)
    side.text(half, 12, f"{quantity} in training", "mm")
    sheet.image.paste(side.image.rotate(90, expand=True), (12, middle_y - half))
    sheet.text(260, 18, shortened(printable(verdict.parameter), 54), "mm", size=16)
    dropped = "" if finite.all() else f"; {np.count_nonzero(~finite)} of {finite.size} values are not finite"
    sheet.text(260, 42, f"{verdict.kind} at step {step:,}{dropped}", "mm")
    for sign in (-1, 0, 1):
        x, y = middle_x + sign * span, middle_y - sign * span
        sheet.pen.line((x, middle_y - half, x, middle_y + half), FAINT)
        sheet.pen.line((middle_x - half, y, middle_x + half, y), FAINT)
        sheet.text(x, middle_y + half + 12, f"{sign * range_x:.2g}", "mm")
        sheet.text(middle_x - half - 6, y, f"{sign * range_y:.2g}", "rm")
    sheet.pen.rectangle((middle_x - half, middle_y - half, middle_x + half, middle_y + half), outline=RULE)
    sheet.text(middle_x, 454, f"{quantity} by {'a float64 copy' if quantity == 'update' else verdict.path}", "mm")
    sheet.text(middle_x, 476, "right values lie on the dashed line", "mm", size=13, colour=RULE)
    end_x, end_y = (half * (min(range_x, range_y) / each) for each in (range_x, range_y))
    for start in np.arange(-1, 1, 0.05):
        dash = [(middle_x + share * end_x, middle_y - share * end_y) for share in (start, start + 0.03)]
        sheet.pen.line(dash, INK)
    for x, y in zip(middle_x + reference / range_x * span, middle_y - live / range_y * span, strict=True):
        sheet.pen.ellipse((x - 3, y - 3, x + 3, y + 3), COLOURS[WRONG])
    return sheet.picture()
