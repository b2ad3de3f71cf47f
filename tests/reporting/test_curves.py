"""The scalars and the text, read back from real event files."""

import math
import re
import signal
from dataclasses import replace
from html.parser import HTMLParser

import logs
import pytest
from core.staged import NAMES, NO_FLOAT64, check, flipped, outcome, right, sentinel, spike
from staged_runs import AWKWARD_NAMES, monitor_in, run
from tensorboard import plugin_util
from tensorboard.plugins.custom_scalar.layout_pb2 import Layout

from gradwatch._core.checks import unmeasured
from gradwatch._core.coverage import Coverage
from gradwatch._core.outcome import Outcome
from gradwatch._core.records import Alert
from gradwatch._reporting import tables
from gradwatch._reporting.layout import layout
from gradwatch._reporting.text import printable_lines
from gradwatch._reporting.thinning import ThinnedCurve


class Page(HTMLParser):
    """What TensorBoard's text plugin sends to the browser."""

    def __init__(self, source):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(plugin_util.markdown_to_safe_html(source))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)

    def handle_data(self, data):
        self.text += data


def test_the_layout_puts_excess_first_and_shows_every_total(tmp_path):
    monitor = monitor_in(tmp_path)
    check(monitor, 0)
    monitor.settle([Outcome(0, notices=[spike(0)], scalars={"update_ratio": 1e-3})])
    monitor.close()
    tags = {tag for tag in logs.scalars(tmp_path) if "parameter_error" not in tag}
    charts = [
        {tag for tag in tags for pattern in chart.multiline.tag if re.match(pattern, tag)}
        for category in Layout.FromString(layout()).category
        for chart in category.chart
    ]
    assert charts[0] == {"gradwatch/excess/float64", "gradwatch/threshold"}
    assert all(charts) and set().union(*charts) == tags


def test_curves_follow_the_worst_parameter_of_any_rank(tmp_path):
    monitor = monitor_in(tmp_path, rank=0)
    check(monitor, 0)
    monitor.settle([outcome(1), outcome(1, wrong=["body.weight"], rank=1), outcome(1, rank=2)])
    monitor.close()
    curves = logs.scalars(tmp_path)
    assert curves["gradwatch/excess/float64"] == pytest.approx({0: 1e-4, 1: 200})
    assert curves["gradwatch/cosine/float64"] == pytest.approx({0: 1, 1: -1})
    assert curves["gradwatch/parameter_error/body.weight"] == pytest.approx({0: 1e-6, 1: 2})


def test_a_second_or_late_check_does_not_replace_a_fault(tmp_path):
    monitor = monitor_in(tmp_path)
    sentinel(monitor, 5, nan_in=["head.weight"])
    check(monitor, 5, wrong=["stem.bias"])
    check(monitor, 5)
    monitor.settle([outcome(3, wrong=["body.weight"], operation="add")])
    monitor.close()
    curves = logs.scalars(tmp_path)
    assert curves["gradwatch/excess/float64"] == {5: 200} and curves["gradwatch/nonfinite"] == {5: 1}
    ((step, table),) = logs.texts(tmp_path).items()
    assert step == 5 and all(name in table for name in ("head.weight", "stem.bias", "step 3: body.weight"))


def test_a_difference_that_raised_no_alert_leaves_the_curves_calm(tmp_path):
    monitor = monitor_in(tmp_path)
    blind = replace(right("noisy.bias", 5.0), allowance=15.0)
    monitor.settle(
        [Outcome(0, Coverage(["covered.weight"], []), [flipped("reversed.weight"), blind, right("head.weight")], [])]
    )
    monitor.close()
    assert logs.scalars(tmp_path)["gradwatch/relative_error/float64"] == pytest.approx({0: 1e-6})


def test_few_parameters_get_a_curve_and_a_wrong_one_always_does(tmp_path):
    names = [f"layer{number}.weight" for number in range(1000)]
    monitor = monitor_in(tmp_path)
    check(monitor, 0, names)
    check(monitor, 1, names, wrong=["layer501.weight"])
    monitor.close()
    shown = {int(re.sub(r"\D", "", tag)) for tag in logs.scalars(tmp_path) if "parameter_error" in tag}
    assert len(shown) == 17 and 501 in shown and min(shown) < 100 and max(shown) > 800


def test_thinning_keeps_every_lone_fault_and_the_last_point():
    written = {}
    curve = ThinnedCurve(lambda step, values: written.update({step: values["value"]}), dense=10)
    faults = range(1000, 50_000, 7001)  # more than are written at once for being a change
    for step in range(50_000):
        curve.add(step, {"value": step in faults}, step in faults, faulty=step in faults)
    curve.flush()
    assert [step for step, value in written.items() if value] == list(faults)
    assert len(written) < 120 and list(written) == sorted(written) and max(written) == 49_999


def test_the_status_says_since_when_and_where(tmp_path):
    monitor = monitor_in(tmp_path)
    for step in range(5):
        check(monitor, step, wrong=NAMES[:2] if step >= 2 else ())
    monitor.notice("the head is frozen")
    monitor.close()
    statuses = {step: Page(text) for step, text in logs.texts(tmp_path, "gradwatch/status").items()}
    assert list(statuses) == [0, 2, 4]
    assert statuses[0].text.startswith("No alert, but the run has not closed") and "table" not in statuses[0].tags
    for words in ("Wrong gradients, first at step 2", "2 to 4", "stem.weight, stem.bias", "mul", "head is frozen"):
        assert words in statuses[4].text
    assert Page(logs.texts(tmp_path)[3]).tags.count("td") == 6  # one cause: five facts and a message


@pytest.mark.parametrize("name", AWKWARD_NAMES, ids=range(len(AWKWARD_NAMES)))
def test_a_name_stays_text(tmp_path, name):
    monitor = monitor_in(tmp_path)
    check(monitor, 0, [name], wrong=[name], operation=name)
    monitor.notice(f"{name} is frozen")
    monitor.close()
    assert len(monitor.notices) == 1 and logs.alert_lines(tmp_path)[0]["parameter"] == name
    assert {path.parent for path in tmp_path.rglob("*")} == {tmp_path, tmp_path / "gradwatch"}
    for tag in ("gradwatch/alerts", "gradwatch/status"):
        page = Page(logs.texts(tmp_path, tag)[0])
        assert set(page.tags) <= {"h3", "p", "table", "thead", "tbody", "tr", "th", "td", "br"}
        assert all(line in page.text for line in printable_lines(name))


def test_the_mirror_gets_checks_only_with_the_latest_reading(tmp_path):
    calls = []
    run(tmp_path, wrong_from=4, mirror=lambda step, values: calls.append((step, values)))
    assert [step for step, _ in calls] == [0, 2, 4]
    values = calls[-1][1]
    totals = "grad_norm", "nonfinite", "coverage", "overhead", "excess/float64", "cosine/float64"
    assert set(values) == {f"gradwatch/{tag}" for tag in (*totals, "relative_error/float64")}
    assert values["gradwatch/grad_norm"] == 5 and values["gradwatch/cosine/float64"] == -1
    assert all(type(value) is float and math.isfinite(value) for value in values.values())


def test_a_failing_mirror_is_one_notice_and_costs_nothing_else(tmp_path):
    monitor = run(tmp_path, wrong_from=4, mirror=lambda step, values: 1 / 0)
    (notice,) = monitor.notices
    assert "ZeroDivisionError" in notice and notice.code == "unchecked" and len(logs.alert_lines(tmp_path)) == 2
    assert set(logs.scalars(tmp_path)["gradwatch/coverage"]) == {0, 2, 4}


def test_an_unwritable_directory_is_one_notice_and_the_mirror_goes_on(tmp_path):
    (tmp_path / "file").touch()
    steps = []
    monitor = run(tmp_path / "file", wrong_from=4, mirror=lambda step, values: steps.append(step))
    (notice,) = monitor.notices
    assert "writing to" in notice and notice.code == "unchecked" and steps == [0, 2, 4] and len(monitor.alerts) == 2


def test_other_ranks_keep_alerts_and_write_nothing(tmp_path, capsys):
    steps = []
    monitor = run(tmp_path, wrong_from=4, rank=1, mirror=lambda step, values: steps.append(step))
    assert len(monitor.alerts) == 2 and not steps and not list(tmp_path.iterdir()) and not capsys.readouterr().err


def test_the_update_joins_its_steps_check_or_stands_alone(tmp_path):
    monitor = monitor_in(tmp_path)
    check(monitor, 0)
    monitor.settle([Outcome(0, None, [right("head.weight", 1e-3, "update")], scalars={"update_ratio": 0.25})])
    sentinel(monitor, 1)
    wrong = Alert("sign_flip", 1, "head.weight", "update", "moved the wrong way")
    monitor.settle([Outcome(1, None, [flipped("head.weight", path="update")], [wrong])])
    monitor.close()
    curves = logs.scalars(tmp_path)
    assert curves["gradwatch/relative_error/update"] == pytest.approx({0: 1e-3, 1: 2})
    assert curves["gradwatch/update_ratio"] == {0: 0.25} and curves["gradwatch/coverage"] == {0: 1}
    assert curves["gradwatch/parameter_error/head.weight"] == pytest.approx({0: 1e-6})
    assert Page(logs.texts(tmp_path, "gradwatch/status")[1]).text.startswith("Wrong updates, first at step 1")


@pytest.mark.parametrize("faults", [[], unmeasured(["head.weight"], "diverged", "reduction")])
def test_a_fault_without_a_measured_error_lies_above_the_threshold(tmp_path, faults):
    monitor = monitor_in(tmp_path)
    verdicts = [right("stem.bias", path="reduction"), *faults]
    monitor.settle([Outcome(0, None, verdicts, [Alert("diverged", 0, "head.weight", "reduction", "differs")])])
    monitor.close()
    assert logs.scalars(tmp_path)["gradwatch/excess/reduction"][0] > 1


@pytest.mark.parametrize("delay", [-1, 0, 1], ids=["before its norm", "at once", "a step late"])
def test_each_spike_is_marked_at_its_own_step_and_norm(tmp_path, delay):
    monitor = monitor_in(tmp_path)
    for step in range(10):
        sentinel(monitor, step)
        if step - delay in (3, 7):
            monitor.notice(spike(step - delay))
    monitor.close()
    assert logs.scalars(tmp_path)["gradwatch/spike"] == {3: 4, 7: 8}


def test_the_first_cards_count_alerts_and_suspicions(tmp_path):
    monitor = monitor_in(tmp_path)
    check(monitor, 0)
    check(monitor, 1, wrong=NAMES[:2])
    sentinel(monitor, 1, nan_in=NAMES[2:3])
    monitor.notice(spike(2))
    check(monitor, 3)
    monitor.close()
    curves = logs.scalars(tmp_path)
    assert sorted(curves)[:2] == ["gradwatch/1_alerts", "gradwatch/2_suspicions"]
    assert curves["gradwatch/1_alerts"] == {0: 0, 1: 3, 3: 0}  # step 2 was not checked
    assert curves["gradwatch/2_suspicions"] == {0: 0, 1: 0, 2: 1, 3: 1}


def test_a_suspicion_and_a_gap_reach_the_status_while_the_run_goes_on(tmp_path):
    monitor = monitor_in(tmp_path)
    names = [f"layer{number}.weight" for number in range(20)]
    check(monitor, 0, names, uncovered=names[:1])
    monitor.notice(spike(1))
    text = Page(logs.texts(tmp_path, "gradwatch/status")[1]).text
    monitor.close()
    assert text.startswith("No alert, but 1 suspicion (spike)") and "Healthy" not in text
    assert all(words in text for words in ("the norm jumps", "layer0.weight", NO_FLOAT64))


def test_gradwatchs_own_bug_is_said_as_its_own_or_raised(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "alerts", lambda found: 1 / 0)
    monitor = monitor_in(tmp_path)
    with pytest.raises(ZeroDivisionError):
        check(monitor, 0, wrong=NAMES[:1])
    monkeypatch.delenv("GRADWATCH_DEBUG")
    check(monitor, 1, wrong=NAMES[:1])
    monitor.close()
    assert [notice.code for notice in monitor.notices] == ["internal_error"]
    assert logs.scalars(tmp_path)["gradwatch/excess/float64"][1] == 200


def test_a_signal_handlers_error_gets_through_a_logger(tmp_path):
    def handler(number, frame):
        raise TimeoutError("the job's time is up")

    monitor = monitor_in(tmp_path, mirror=lambda step, values: signal.raise_signal(signal.SIGTERM))
    before = signal.signal(signal.SIGTERM, handler)
    try:
        with pytest.raises(TimeoutError, match="time is up"):
            check(monitor, 0)
    finally:
        signal.signal(signal.SIGTERM, before)
    monitor.close()
    assert not monitor.notices
