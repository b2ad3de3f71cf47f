"""Draws the dashboard's pictures. This is the only module that imports matplotlib.

Labels are placed directly on the figure: ticks and layout engines would triple the time for which a picture holds
the GIL, and would follow the user's own rcParams.
"""

import io
from functools import cache
from typing import Any

import numpy as np
from matplotlib import font_manager
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import LinearSegmentedColormap, to_rgba
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator
from matplotlib.transforms import IdentityTransform
from numpy.typing import NDArray

from gradwatch._numerics.verdict import Verdict
from gradwatch._reporting.events import Picture
from gradwatch._reporting.heat_map import EXCUSED, NONFINITE, WRONG, Grid
from gradwatch._reporting.text import escaped, printable

INK, RULE, UNCHECKED = "#24292f", "#8c959f", "#ffffff"
FAULT_COLOURS = {EXCUSED: "#f2c14e", WRONG: "#d62728", NONFINITE: "#3d0a4f"}
LONGEST_LABEL = 40

_HEALTHY = LinearSegmentedColormap.from_list("healthy", ["#b9dcea", "#2f7fb0"])
_HEALTHY_DECADES = 4
_FONT = font_manager.findfont(font_manager.FontProperties(family=["DejaVu Sans"], style="normal", weight="normal"))
_GLYPHS = frozenset(font_manager.get_font(_FONT).get_charmap())


class _Sheet:
    """A figure that is addressed in pixels from its lower left corner."""

    def __init__(self, width: int, height: int) -> None:
        self._size = width, height
        self._figure = Figure((width / 64, height / 64), dpi=64, facecolor="white", frameon=True)
        self._figure.set_layout_engine("none")

    def text(self, x: float, y: float, text: str, align: str = "left", size: int = 13, **style: Any) -> None:
        # A missing glyph would be a box in the picture and a warning in the user's log.
        text = "".join(each if ord(each) in _GLYPHS else escaped(each) for each in printable(text))
        font = font_manager.FontProperties(fname=_FONT, size=size * 72 / 64)
        style = {"color": INK, "ha": align, "va": "center", "fontproperties": font, **style}
        self._figure.text(x, y, text, transform=IdentityTransform(), usetex=False, parse_math=False, **style)

    def box(self, x: float, y: float, width: float, height: float, colour: Any = "none") -> None:
        self._figure.add_artist(
            Rectangle((x, y), width, height, facecolor=colour, edgecolor=RULE, lw=1, transform=IdentityTransform())
        )

    def line(self, xs: Any, ys: Any, colour: str = RULE, **style: Any) -> None:
        style = {"linestyle": "-", "marker": "", "linewidth": 1, **style}
        self._figure.add_artist(Line2D(xs, ys, color=colour, transform=IdentityTransform(), **style))

    def pixels(self, x: int, y: int, colours: NDArray[np.uint8]) -> None:
        self._figure.figimage(colours, x, y, origin="upper", zorder=-1)

    def rendered(self) -> NDArray[np.uint8]:
        canvas: Any = FigureCanvasAgg(self._figure)
        canvas.draw()
        return np.array(canvas.buffer_rgba())

    def picture(self) -> Picture:
        png = io.BytesIO()
        canvas: Any = FigureCanvasAgg(self._figure)
        canvas.print_png(png, pil_kwargs={"compress_level": 3})
        return Picture(png.getvalue(), *self._size)


def heat_map(grid: Grid) -> Picture:
    rows, columns = grid.cells.shape
    labels = [_shortened(printable(layer)) + (f" +{others}" if others else "") for layer, others in grid.rows]
    row_height, column_width = 18 if rows > 12 else 26, 640 // columns
    left, bottom, width, height = 24 + 8 * max(map(len, labels)), 80, columns * column_width, rows * row_height
    sheet = _Sheet(left + 700, bottom + height + 40)
    sheet.text(left, bottom + height + 20, "Worst gradient of each layer", size=15)
    sheet.pixels(left, bottom, _painted(grid.cells, row_height, column_width))
    sheet.box(left, bottom, width, height)
    for row, label in enumerate(labels):
        colour = FAULT_COLOURS[WRONG] if (grid.cells[row] >= WRONG).any() else INK
        sheet.text(left - 8, bottom + height - (row + 0.5) * row_height, label, "right", color=colour)
    steps = columns * grid.steps_per_column
    ticks = MaxNLocator(7, steps=[1, 2, 5, 10], integer=True, min_n_ticks=1)
    for step in ticks.tick_values(grid.first_step, grid.first_step + steps):
        if 0 <= step - grid.first_step < steps:
            x = left + (step - grid.first_step + 0.5) / steps * width
            sheet.line([x, x], [bottom, bottom - 4])
            sheet.text(x, bottom - 14, f"{int(step):,}", "center")
    several = f" ({grid.steps_per_column:,} to a column)" if grid.steps_per_column > 1 else ""
    sheet.text(left + width / 2, bottom - 34, f"step{several}", "center")
    sheet.pixels(left - 4, 0, _legend())
    return sheet.picture()


def _painted(cells: NDArray[np.float32], height: int, width: int) -> NDArray[np.uint8]:
    depth = 1 + np.log10(np.nan_to_num(cells).clip(10.0**-_HEALTHY_DECADES, 1)) / _HEALTHY_DECADES
    colours = _HEALTHY(depth)
    colours[np.isnan(cells)] = to_rgba(UNCHECKED)
    for level, colour in FAULT_COLOURS.items():
        colours[cells == level] = to_rgba(colour)
    image: NDArray[np.uint8] = (255 * colours).round().astype(np.uint8).repeat(height, 0).repeat(width, 1)
    y, x = np.ogrid[: image.shape[0], : image.shape[1]]
    image[np.isnan(cells).repeat(height, 0).repeat(width, 1) & ((x + y) % 6 == 0), :3] = 226  # hatching
    image[::height] = 255
    return image


@cache  # it holds half of a small heat map's letters
def _legend() -> NDArray[np.uint8]:
    sheet, x = _Sheet(700, 32), 4
    entries = {
        "not checked": [np.nan],
        "right (darker: nearer an alert)": [1e-4, 1e-2, 1],
        "differs, no alert": [EXCUSED],
        "wrong": [WRONG],
        "NaN or Inf": [NONFINITE],
    }
    for label, levels in entries.items():
        sheet.pixels(x, 12, _painted(np.array([levels], np.float32), 14, 14))
        sheet.box(x, 12, 14 * len(levels), 14)
        x += 14 * len(levels) + 6
        sheet.text(x, 19, label, size=12)
        x += int(6 * len(label)) + 18
    return sheet.rendered()


def scatter(verdict: Verdict, step: int) -> Picture:
    assert verdict.sample is not None
    values = np.array(verdict.sample, float)
    finite = np.isfinite(values).all(axis=0)
    live, reference = values[:, finite]
    # Each axis has its own range, or a gradient that is 20,000 times too large would show as a vertical line.
    reach_y, reach_x = (float(np.abs(side).max(initial=0)) for side in (live, reference))
    reach_y, reach_x = reach_y or reach_x or 1.0, reach_x or reach_y or 1.0
    middle_x, middle_y, half, span = 290, 250, 180, 165
    sheet = _Sheet(520, 490)
    sheet.text(260, 472, _shortened(printable(verdict.parameter), 54), "center", size=15)
    dropped = "" if finite.all() else f"; {np.count_nonzero(~finite)} of {finite.size} values are not finite"
    sheet.text(260, 448, f"{verdict.kind} at step {step:,}{dropped}", "center")
    sheet.box(middle_x - half, middle_y - half, 2 * half, 2 * half)
    for sign in (-1, 0, 1):
        x, y = middle_x + sign * span, middle_y + sign * span
        sheet.line([x, x], [middle_y - half, middle_y + half], "#e4e7eb")
        sheet.line([middle_x - half, middle_x + half], [y, y], "#e4e7eb")
        sheet.text(x, middle_y - half - 12, f"{sign * reach_x:.2g}", "center")
        sheet.text(middle_x - half - 6, y, f"{sign * reach_y:.2g}", "right")
    sheet.text(middle_x, 36, f"gradient by {verdict.path}", "center")
    sheet.text(24, middle_y, "gradient in training", "center", rotation=90)
    sheet.text(middle_x, 14, "right values lie on the dashed line", "center", size=12, color=RULE)
    ends = np.array([-1, 1]) * min(reach_x, reach_y)
    sheet.line(middle_x + ends / reach_x * half, middle_y + ends / reach_y * half, INK, linestyle="--")
    xs, ys = middle_x + reference / reach_x * span, middle_y + live / reach_y * span
    sheet.line(xs, ys, FAULT_COLOURS[WRONG], linestyle="", marker="o", markersize=5, alpha=0.6)
    return sheet.picture()


def _shortened(name: str, most: int = LONGEST_LABEL) -> str:
    """The end of a name says most."""
    return name if len(name) <= most else f"{name[: most // 4]}…{name[-(most - most // 4 - 1) :]}"
