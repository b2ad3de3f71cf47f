"""The heat map and the scatter plot: what they show, and when and where they are drawn."""

import math
import warnings
from dataclasses import replace

import numpy as np
import pytest
from core.staged import alert, check, flipped, right, sentinel, spike
from staged_runs import AWKWARD_NAMES, coloured, monitor_in, pictures, pixels, run

from gradwatch._core.coverage import Coverage
from gradwatch._core.outcome import Outcome
from gradwatch._reporting import drawing, drawing_times, run_log
from gradwatch._reporting.drawing import MOST_ROWS, TONES
from gradwatch._reporting.heat_map import COLOURS, EXCUSED, MOST_COLUMNS, NONFINITE, WRONG, HeatMap, levels

LEGEND = 40  # pixels at the bottom, which show every colour


def test_a_cell_holds_its_worst_finding_and_nothing_until_checked():
    heat_map = HeatMap()
    heat_map.declare(["a.weight", "a.bias", "b.weight", "never.weight"])
    heat_map.mark(10, {"b.weight": 5})
    heat_map.mark(12, {"a.weight": WRONG, "a.bias": 2})
    heat_map.mark(12, {"a.weight": 2})
    heat_map.mark(11, {"b.weight": 1})
    grid = heat_map.grid()
    assert (grid.rows, grid.first_step) == ([("a", 0), ("b", 0), ("never", 0)], 10)
    assert grid.cells.tolist() == [[0, 0, WRONG], [5, 1, 0], [0, 0, 0]]


def test_only_a_sharp_comparison_of_the_gradient_paints_a_layer_right():
    noisy = replace(right("noisy", 5.0), allowance=20.0)
    verdicts = [right("exact", 0.0), right("near", 0.0099), noisy, right("moved", path="update")]
    assert levels(verdicts, []) == {"exact": 1, "near": 9}


def test_one_fault_survives_a_million_steps_and_ten_thousand_layers():
    heat_map, healthy = HeatMap(), {f"layer{number}.weight": 5 for number in range(10_000)}
    heat_map.mark(0, healthy)
    heat_map.mark(123_456, {**healthy, "layer7777.weight": WRONG})
    heat_map.mark(999_999, healthy)
    grid = heat_map.grid().folded(MOST_ROWS)
    assert grid.cells.shape[0] == MOST_ROWS and grid.cells.shape[1] <= MOST_COLUMNS
    ((row, column),) = np.argwhere(grid.cells == WRONG)
    assert grid.rows[row] == ("layer7777", 312) and column == 123_456 // grid.steps_per_column
    assert np.count_nonzero(grid.cells) == 3 * MOST_ROWS


def test_a_healthy_run_shows_no_warning_colour_and_no_scatter_plot(tmp_path):
    run(tmp_path)
    found = pictures(tmp_path)
    ((step, image),) = found["gradwatch/heat_map"]
    assert step == 5 and set(found) == {"gradwatch/0_verdict", "gradwatch/heat_map"}
    assert not any(coloured(image[:-LEGEND], colour).any() for colour in COLOURS[EXCUSED:])
    checked = (image[:-LEGEND, :, 2].astype(int) - image[:-LEGEND, :, 0] > 30).any(axis=0)
    assert np.count_nonzero(np.diff(checked.astype(int)) == 1) == 3  # steps 0, 2 and 4, with gaps between


def test_each_finding_is_painted_at_its_layer_and_step(tmp_path):
    monitor = monitor_in(tmp_path)
    check(monitor, 0, wrong=["stem.bias"])
    monitor.settle([Outcome(1, Coverage(["covered.weight"], []), [flipped("body.weight")], [])])
    sentinel(monitor, 2, nan_in=["head.weight"])
    monitor.close()
    image = pictures(tmp_path)["gradwatch/heat_map"][-1][1][:-LEGEND]
    places = [np.argwhere(coloured(image, COLOURS[each])) for each in (WRONG, EXCUSED, NONFINITE)]
    assert (np.diff([np.median(place, axis=0) for place in places], axis=0) > 20).all()  # down and to the right


def slope_of_dots(image):
    rows, columns = np.nonzero((image[..., 0].astype(int) - image[..., 1]) > 80)
    return -np.polyfit(columns, rows, 1)[0]


def test_each_cause_gets_one_scatter_plot_of_its_nearest_parameter(tmp_path):
    run(tmp_path, wrong_from=2)
    found = pictures(tmp_path)
    assert set(found) == {"gradwatch/0_verdict", "gradwatch/heat_map", "gradwatch/scatter/stem.weight"}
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


def test_awkward_names_are_drawn(tmp_path):
    monitor = monitor_in(tmp_path)
    sentinel(monitor, 0)
    alerts = [alert(0, name, operation=name) for name in AWKWARD_NAMES]
    monitor.settle([Outcome(0, Coverage(["covered.weight"], []), list(map(flipped, AWKWARD_NAMES)), alerts)])
    monitor.close()
    assert not monitor.notices and len(pictures(tmp_path)) == 2 + len(AWKWARD_NAMES)


def test_the_verdict_card_follows_the_run_and_marks_a_lone_alert(tmp_path):
    monitor = monitor_in(tmp_path)
    for step in range(1000):
        check(monitor, step, wrong=["stem.bias"] if step == 750 else ())
        if step == 100:
            monitor.notice(spike(step))
    monitor.close()
    cards = dict(pictures(tmp_path)["gradwatch/0_verdict"])
    tones = {step: tone for step, card in cards.items() for tone in TONES if coloured(card, TONES[tone])[0, 0]}
    assert tones == {0: "good", 100: "doubtful", 750: "bad", 999: "bad"}
    right_at, wrong_at = (np.flatnonzero(coloured(cards[999], COLOURS[each]).any(axis=0)) for each in (1, WRONG))
    assert (wrong_at.mean() - right_at.min()) / np.ptp(right_at) == pytest.approx(0.75, abs=0.03)


def test_the_heat_map_is_drawn_while_the_run_goes_on(tmp_path, monkeypatch):
    monkeypatch.setattr(run_log, "TENDING_SECONDS", 0)
    monkeypatch.setattr(drawing_times, "URGENT_SECONDS", 0)
    monitor = monitor_in(tmp_path)
    for step in range(10):
        check(monitor, step, wrong=["stem.bias"] if step >= 4 else ())
    assert [step for step, _ in pictures(tmp_path)["gradwatch/heat_map"]] == [5]
    monitor.close()


def drawn_at(seconds, tick, cost, new_cause_at=()):
    """On a made-up clock."""
    times, drawn = drawing_times.DrawingTimes(started=0), []
    for now in range(0, seconds, tick):
        if now in new_cause_at:
            times.hurry()
        if times.take_turn(now):
            times.drawn(cost)
            drawn.append(now)
    return drawn


def test_drawing_takes_a_negligible_share():
    drawn = drawn_at(20_000, 10, 0.25)
    assert drawn[0] == 60 and len(drawn) > 10 and 0.25 * len(drawn) <= 0.0006 * 20_000


def test_a_month_gives_few_pictures():
    assert 50 < len(drawn_at(30 * 86_400, 600, 0.001)) < 250


def test_a_new_cause_is_drawn_soon_but_a_stream_of_them_is_not():
    assert drawn_at(400, 1, 0.25, new_cause_at=[200]) == [60, 200]
    assert len(drawn_at(400, 1, 0.25, new_cause_at=range(0, 400, 15))) == drawing_times.MOST_URGENT


def test_a_failure_to_draw_is_a_notice_and_the_logs_still_close(tmp_path, monkeypatch):
    monkeypatch.setattr(drawing, "heat_map", lambda grid: bytearray(2**62))
    (notice,) = run(tmp_path).notices
    assert "drawing a picture ran out of memory" in notice
    assert '"finished": true' in (tmp_path / "gradwatch" / "run.json").read_text()
