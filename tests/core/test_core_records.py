import copy
import json
import pickle
import warnings
from dataclasses import replace

import pytest
from core.staged import alert, flipped, outcome, right, spike

from gradwatch import Comparison, GradientError, GradientWarning, Notice, Report, Skipped
from gradwatch._core.records import NOT_SELECTED

RIGHT = [Comparison.of(right("weight"))]


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_a_notice_keeps_its_fields_between_processes(protocol):
    for other in pickle.loads(pickle.dumps(spike(3), protocol)), copy.deepcopy(spike(3)):
        assert type(other) is Notice and other == spike(3) and vars(other) == vars(spike(3))


def test_a_notice_is_a_string_with_a_code():
    notice = Notice("no kernel")
    assert json.dumps(notice) == '"no kernel"' and (notice.code, notice.is_suspicion) == ("unchecked", False)
    assert notice.at(4).step == 4 and spike(3).at(4).step == 3 and spike(3).is_suspicion


def test_raise_for_alerts_raises_them():
    wrong = alert(0, "weight")
    with pytest.raises(GradientError, match="weight is wrong") as raised:
        Report([Comparison.of(flipped("weight"))], [wrong], [], []).raise_for_alerts()
    assert raised.value.alerts == [wrong]


def test_raise_for_alerts_does_not_pass_what_was_not_checked():
    with pytest.raises(RuntimeError, match=r"no gradient could be checked\n.*out of memory"):
        Report([], [], [], [Skipped("out of memory")]).raise_for_alerts()
    with pytest.raises(RuntimeError, match="too noisy"):
        Report([Comparison.of(replace(right("weight", 5.0), allowance=15.0))], [], [], []).raise_for_alerts()


def test_raise_for_alerts_warns_of_a_gap_that_the_user_did_not_ask_for():
    with pytest.warns(GradientWarning, match="coverage is 99%: bias not checked: no reference"):
        Report(RIGHT, [], [], [], 0.999, [Skipped("no reference", None, ("bias",))]).raise_for_alerts()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        Report(RIGHT, [], [], [], 0.5, [Skipped(NOT_SELECTED, None, ("bias",))]).raise_for_alerts()


def test_a_report_prints_as_a_table_with_no_figure_for_unmeasured_noise():
    lines = str(outcome(0, ["a", "b", "c"], wrong=["b"], uncovered=["c"]).report()).splitlines()
    assert lines[1].split() == ["a", "float64", "1.0e-06", "-", "1.0000", "1", "ok"]
    assert lines[2].endswith("sign_flip") and lines[3] == "step 0: b is wrong" and lines[-1].startswith("c not checked")
