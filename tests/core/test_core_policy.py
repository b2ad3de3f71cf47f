import pickle
import warnings

import pytest
from core.staged import alert, spike

from gradwatch import GradientError, GradientWarning, Notice
from gradwatch._core.options import Options
from gradwatch._core.policy import Action, Policy


def policy_for(on_alert="warn", notice=pytest.fail):
    return Policy(Options(on_alert=on_alert), notice)


def test_the_strongest_action_wins():
    policy = policy_for({"nonfinite": "skip", "zero": "stop", "scale": "raise"})
    flip, nan, zero, scale = (alert(0, "weight", kind) for kind in ("sign_flip", "nonfinite", "zero", "scale"))
    assert [policy.respond(each) for each in ([flip], [flip, nan], [nan, zero])] == list(Action)
    with pytest.raises(GradientError) as raised:
        policy.respond([zero, scale])
    assert pickle.loads(pickle.dumps(raised.value)).alerts == [zero, scale]


@pytest.mark.parametrize("on_alert", ["raise", "stop", "skip", pytest.fail, {"clipping": "raise", "scale": "stop"}])
def test_a_suspicion_that_is_not_named_gets_no_action(on_alert):
    assert policy_for(on_alert).respond([], [spike(0)]) is Action.CONTINUE


def test_a_suspicion_that_is_named_gets_its_action():
    seen, clipping = [], Notice("scaled", "clipping")
    assert policy_for({"spike": "skip", "clipping": seen.append}).respond([], [clipping, spike(0)]) is Action.SKIP
    assert seen == [clipping]
    with pytest.raises(GradientError) as raised:
        policy_for({"spike": "raise"}).respond([], [clipping, spike(0)])
    copy = pickle.loads(pickle.dumps(raised.value))
    assert str(copy) == spike(0) and copy.suspicions[0].code == "spike"


def test_a_function_ends_the_run_only_on_purpose():
    def end(found):
        raise GradientError([found])

    notices = []
    assert policy_for(lambda found: 1 / 0, notices.append).respond([alert(0, "w")]) is Action.CONTINUE
    assert "ZeroDivisionError" in notices[0]
    with pytest.raises(GradientError):
        policy_for(end).respond([alert(0, "w")])


def test_each_cause_warns_once():
    policy = policy_for()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", GradientWarning)
        for step, operation in enumerate(["mul", "mul", None, "add"]):
            policy.respond([alert(step, name, operation=operation) for name in ("weight", "bias")])
    assert [str(each.message)[:14] for each in caught] == ["step 0: weight", "step 3: weight"]


@pytest.mark.filterwarnings("error")
def test_a_filter_that_makes_warnings_errors_does_not_end_the_run(caplog):
    assert policy_for().respond([alert(0, "w")]) is Action.CONTINUE and "w is wrong" in caplog.text


def test_a_recurring_alert_is_kept_ever_more_rarely():
    policy = policy_for()
    for step in range(1, 200):
        policy.keep([alert(step, "weight")])
    assert [each.step for each in policy.alerts] == [*range(1, 21), 32, 64, 128] and policy.count == 199
