"""Options, the alert policy, the checkpoint state and reports, without a framework."""

import json
import pickle
import warnings
from dataclasses import replace

import pytest
from staged_runs import alert, check, flipped, monitor_in, right, run

from gradwatch import GradientError, GradientWarning, Report, Skipped
from gradwatch._core.monitor import MOST_NOTICES
from gradwatch._core.options import Options
from gradwatch._core.policy import Action, Policy

pytestmark = pytest.mark.usefixtures("no_pictures")


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"every_n_step": 1}, "unknown option 'every_n_step'; choose from every_n_steps"),
        ({"every_n_steps": 0}, "from 1 up"),
        ({"every_n_steps": True}, "from 1 up"),
        ({"budget": 5}, "at most 1"),
        ({"params": 3}, "glob"),
        ({"paths": ["float65"]}, "unknown path 'float65'"),
        ({"paths": "reference"}, "needs reference="),
        ({"scope": "layers"}, "unknown scope"),
        ({"on_alert": {"nan": "skip"}}, "unknown alert kind 'nan'"),
        ({"on_alert": "abort"}, "unknown on_alert action"),
        ({"log_dir": 3}, "must be a path"),
    ],
)
def test_a_bad_option_is_named(given, words):
    with pytest.raises((TypeError, ValueError), match=words):
        Options.parse(given)


def test_params_select_in_the_models_order():
    names = ["a.weight", "a.bias", "b[0].weight"]
    assert Options(params=["b[0].weight", "*.bias"]).select(names) == names[1:]
    assert Options(params=lambda name: "weight" in name).select(names) == names[::2]
    with pytest.raises(ValueError, match=r"'c\*' matches no parameter; the names are a.weight"):
        Options(params=["a*", "c*"]).select(names)


def test_the_strongest_action_wins():
    policy = Policy(Options(on_alert={"nonfinite": "skip", "zero": "stop", "scale": "raise"}), pytest.fail)
    flip, nan, zero, scale = (alert(0, "weight", kind) for kind in ("sign_flip", "nonfinite", "zero", "scale"))
    assert [policy.respond(each) for each in ([flip], [flip, nan], [nan, zero])] == list(Action)
    with pytest.raises(GradientError) as raised:
        policy.respond([zero, scale])
    assert pickle.loads(pickle.dumps(raised.value)).alerts == [zero, scale]


def test_each_cause_warns_once():
    policy = Policy(Options(), pytest.fail)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", GradientWarning)
        for step, operation in enumerate(["mul", "mul", None, "add"]):
            policy.respond([alert(step, name, operation=operation) for name in ("weight", "bias")])
    assert [str(each.message)[:14] for each in caught] == ["step 0: weight", "step 3: weight"]


def test_a_recurring_alert_is_kept_ever_more_rarely():
    policy = Policy(Options(), pytest.fail)
    for step in range(1, 200):
        policy.keep([alert(step, "weight")])
    assert [each.step for each in policy.alerts] == [*range(1, 21), 32, 64, 128] and policy.count == 199


def test_the_state_is_plain_and_restores_the_history(tmp_path):
    first = run(tmp_path / "first", wrong_from=2)
    second = monitor_in(tmp_path / "second")
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert second.alerts == first.alerts and "3 of 6 steps checked, coverage 100%, 4 alerts" in second.summary()
    second.close()


@pytest.mark.parametrize(("state", "words"), [({"version": 2}, "upgrade gradwatch"), ({}, "KeyError")])
def test_an_unreadable_state_does_not_end_the_resume(tmp_path, state, words):
    monitor = monitor_in(tmp_path)
    monitor.load_state_dict(state)
    assert check(monitor, 0) is Action.CONTINUE and words in monitor.notices[0]
    monitor.close()


def test_notices_are_said_once_and_bounded(tmp_path):
    monitor = monitor_in(tmp_path)
    for number in range(500):
        monitor.notice(f"notice {number // 2}")
    monitor.close()
    assert monitor.notices == [f"notice {number}" for number in range(MOST_NOTICES)]


def test_raise_for_alerts():
    Report([right("weight").comparison], [], [], [Skipped("no kernel", "cpu")]).raise_for_alerts()
    wrong = alert(0, "weight")
    with pytest.raises(GradientError, match="weight is wrong") as raised:
        Report([flipped("weight").comparison], [wrong], [], []).raise_for_alerts()
    assert raised.value.alerts == [wrong]


def test_raise_for_alerts_does_not_pass_what_was_not_checked():
    with pytest.raises(RuntimeError, match=r"no gradient could be checked\n.*out of memory"):
        Report([], [], [], [Skipped("out of memory")]).raise_for_alerts()
    with pytest.raises(RuntimeError, match="too noisy"):
        Report([replace(right("weight"), noise=5.0).comparison], [], [], []).raise_for_alerts()
