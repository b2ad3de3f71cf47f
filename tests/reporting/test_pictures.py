"""The heat map and the scatter plot: what they show, and when and where they are drawn."""

import math
import random
import subprocess
import sys
import threading
import warnings

import matplotlib
import numpy as np
import pytest
from staged_runs import AWKWARD_NAMES, alert, check, coloured, flipped, monitor_in, pictures, pixels, run, sentinel

from gradwatch.examination import Findings
from gradwatch._reporting import drawing, run_log
from gradwatch._reporting import pictures as timing
from gradwatch._reporting.heat_map import EXCUSED, MOST_COLUMNS, MOST_ROWS, NONFINITE, WRONG, HeatMap
from gradwatch._reporting.pictures import Pictures

LEGEND = 40  # pixels at the bottom, which show every colour


def test_a_cell_holds_its_worst_finding_and_nothing_until_checked():
    heat_map = HeatMap()
    heat_map.declare(["a.weight", "a.bias", "b.weight", "never.weight"])
    heat_map.mark(10, {"b.weight": 0.5})
    heat_map.mark(12, {"a.weight": WRONG, "a.bias": 0.25})
    heat_map.mark(12, {"a.weight": 0.25})
    heat_map.mark(11, {"b.weight": 0.125})
    grid, nan = heat_map.grid(), math.nan
    assert (grid.rows, grid.first_step) == ([("a", 0), ("b", 0), ("never", 0)], 10)
    np.testing.assert_array_equal(grid.cells, [[nan, nan, WRONG], [0.5, 0.125, nan], [nan, nan, nan]])


def test_one_fault_survives_a_million_steps_and_ten_thousand_layers():
    heat_map, healthy = HeatMap(), {f"layer{number}.weight": 0.5 for number in range(10_000)}
    heat_map.mark(0, healthy)
    heat_map.mark(123_456, {**healthy, "layer7777.weight": WRONG})
    heat_map.mark(999_999, healthy)
    grid = heat_map.grid()
    assert grid.cells.shape[0] == MOST_ROWS and grid.cells.shape[1] <= MOST_COLUMNS
    ((row, column),) = np.argwhere(grid.cells == WRONG)
    assert grid.rows[row] == ("layer7777", 312) and column == 123_456 // grid.steps_per_column
    assert np.isfinite(grid.cells).sum() == 3 * MOST_ROWS


def test_a_healthy_run_shows_no_warning_colour_and_no_scatter_plot(tmp_path):
    run(tmp_path)
    ((tag, [(step, image)]),) = pictures(tmp_path).items()
    assert (tag, step) == ("gradwatch/heat_map", 5)
    assert not any(coloured(image[:-LEGEND], colour).any() for colour in drawing.FAULT_COLOURS.values())
    checked = (image[:-LEGEND, :, 2].astype(int) - image[:-LEGEND, :, 0] > 30).any(axis=0)
    assert np.count_nonzero(np.diff(checked.astype(int)) == 1) == 3  # steps 0, 2 and 4, with gaps between


def test_each_finding_is_painted_at_its_layer_and_step(tmp_path):
    monitor = monitor_in(tmp_path)
    check(monitor, 0, wrong=["stem.bias"])
    monitor.settle([Findings(1, 1.0, [flipped("body.weight")], [], {})])
    sentinel(monitor, 2, nan_in=["head.weight"])
    monitor.close()
    image = pictures(tmp_path)["gradwatch/heat_map"][-1][1][:-LEGEND]
    places = [np.argwhere(coloured(image, drawing.FAULT_COLOURS[each])) for each in (WRONG, EXCUSED, NONFINITE)]
    assert (np.diff([np.median(place, axis=0) for place in places], axis=0) > 20).all()  # down and to the right


def slope_of_dots(image):
    rows, columns = np.nonzero((image[..., 0].astype(int) - image[..., 1]) > 80)
    return -np.polyfit(columns, rows, 1)[0]


def test_each_cause_gets_one_scatter_plot_of_its_nearest_parameter(tmp_path):
    run(tmp_path, wrong_from=2)
    found = pictures(tmp_path)
    assert set(found) == {"gradwatch/heat_map", "gradwatch/scatter/stem.weight"}
    ((step, image),) = found["gradwatch/scatter/stem.weight"]
    assert step == 2 and slope_of_dots(image) == pytest.approx(-1, abs=0.05)


@pytest.mark.parametrize(
    ("live", "reference", "slope"),
    [
        ([0.0, 0.0, 0.0], [1.0, -2.0, 3.0], 0),
        ([1e308, -1e308, math.nan, math.inf], [1e-308, -1e-308, 0.0, 0.0], 1),
    ],
)
def test_extreme_values_are_drawn(live, reference, slope):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        picture = drawing.scatter(flipped("weight", (live, reference)), 0)
    assert slope_of_dots(pixels(picture.png)) == pytest.approx(slope, abs=0.05)


def test_names_are_no_markup_whatever_the_users_matplotlib_settings(tmp_path):
    def drawn(directory):
        monitor = monitor_in(tmp_path / directory)
        sentinel(monitor, 0)
        alerts = [alert(0, name, operation=name) for name in AWKWARD_NAMES[2::2]]
        monitor.settle([Findings(0, 1.0, list(map(flipped, AWKWARD_NAMES)), alerts, {})])
        monitor.close()
        assert not monitor.notices
        return [image for series in pictures(tmp_path / directory).values() for _, image in series]

    streams = random.getstate(), np.random.get_state()[1].tolist()
    settings = {"text.usetex": True, "text.color": "white", "figure.facecolor": "black", "figure.autolayout": True}
    with warnings.catch_warnings():
        warnings.filterwarnings("error", module="matplotlib|gradwatch._reporting")
        plain = drawn("plain")
        with matplotlib.rc_context({**settings, "font.size": 30, "image.origin": "lower"}):
            styled = drawn("styled")
    assert len(plain) == 3 and all(np.array_equal(*pair) for pair in zip(plain, styled, strict=True))
    assert streams == (random.getstate(), np.random.get_state()[1].tolist())


def test_training_does_not_wait_for_a_picture_and_close_does(tmp_path, monkeypatch):
    release, threads, real = threading.Event(), [], drawing.heat_map

    def slow(grid):
        threads.append(threading.current_thread())
        assert release.wait(60)
        return real(grid)

    monkeypatch.setattr(drawing, "heat_map", slow)
    monkeypatch.setattr(timing, "ROUTINE_SECONDS", 0)
    monkeypatch.setattr(run_log, "TENDING_SECONDS", 0)
    monitor = monitor_in(tmp_path)
    monitor.declare(["stem.weight"])
    for step in range(50):
        check(monitor, step)
    assert not pictures(tmp_path)
    release.set()
    monitor.close()
    assert [step for step, _ in pictures(tmp_path)["gradwatch/heat_map"]] == [0, 49]
    assert threads[0] is not threading.current_thread() and not threads[0].is_alive()


def simulate(seconds, tick, cost, monkeypatch, new_cause_at=()):
    """When heat maps are written, and what is charged, on a made-up clock."""
    monkeypatch.setattr(timing, "_draw", lambda jobs: ([(step, tag, None) for step, tag, _ in jobs], cost))
    written, charged = [], []
    plots = Pictures(lambda step, tag, picture: written.append(step), charged.append, started=0)
    for now in range(0, seconds, tick):
        plots.mark(now, {"weight": 0.5})
        if now in new_cause_at:
            plots.show_soon(now, None)
        plots.tend(now)
        for thread in threading.enumerate():
            if thread.name.startswith("gradwatch-pictures"):
                thread.join()
    return written, charged


def test_drawing_takes_a_negligible_share_and_is_charged(monkeypatch):
    written, charged = simulate(20_000, 10, 0.25, monkeypatch)
    assert written[0] == 60 and charged == [0.25] * len(written)
    assert len(written) > 10 and sum(charged) <= 0.0006 * 20_000


def test_a_month_gives_few_pictures(monkeypatch):
    assert 50 < len(simulate(30 * 86_400, 600, 0.001, monkeypatch)[0]) < 250


def test_a_new_cause_is_drawn_soon_but_a_stream_of_them_is_not(monkeypatch):
    assert simulate(400, 1, 0.25, monkeypatch, new_cause_at=[200])[0] == [60, 200]
    assert len(simulate(400, 1, 0.25, monkeypatch, new_cause_at=range(0, 400, 15))[0]) == timing.MOST_URGENT


def test_a_failure_to_draw_is_a_notice_and_the_logs_still_close(tmp_path, monkeypatch):
    monkeypatch.setattr(drawing, "heat_map", lambda grid: 1 / 0)
    (notice,) = run(tmp_path).notices
    assert "drawing pictures failed" in notice
    assert '"finished": true' in (tmp_path / "gradwatch" / "run.json").read_text()


def test_what_is_imported_and_when(tmp_path):
    script = """
import sys, gradwatch, gradwatch._cli
assert not {"torch", "mxnet", "matplotlib", "apprise"} & set(sys.modules)
import gradwatch._reporting.drawing
assert "matplotlib.pyplot" not in sys.modules
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
