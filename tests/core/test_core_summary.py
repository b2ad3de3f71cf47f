from dataclasses import replace

import pytest

from gradwatch._core.summary import Summary

HEALTHY = Summary(True, 99, 100, 10, 1.0, 0.004, 20.0, 0, 0, [])
SPIKE = {"code": "spike", "message": "it jumps", "parameters": [], "step": 3, "count": 2}


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({}, "10 of 100 steps checked, coverage 100%, 0 alerts, overhead 0.4% (20.0 s)"),
        ({"overhead": 0.3, "seconds": 2.0}, "overhead 30% (2.0 s, a start-up cost)"),
        ({"overhead": 7412861781.0, "seconds": 0.7}, "overhead 0.7 s, a start-up cost"),
        ({"overhead": 3.0, "seconds": 9.0}, "overhead 9.0 s"),
        ({"overhead": 3.0, "seconds": 900.0}, "overhead 300% (900.0 s)"),
        ({"overhead": 0.3, "seconds": 2.0, "every_n_steps": 5}, "overhead 30% (2.0 s, at every_n_steps=5)"),
        ({"every_n_steps": 500}, "overhead 0.4% (20.0 s)"),
        ({"coverage": 0.9999}, "coverage 99%"),
        ({"coverage": 0.8999}, "coverage 89%"),
        ({"suspicions": [SPIKE]}, "0 alerts but 1 suspicion (spike)"),
        ({"suspicions": [SPIKE] * 2, "alert_count": 1}, "1 alert and 2 suspicions (spike)"),
        ({"overflows": 2}, "2 loss-scale overflows"),
    ],
)
def test_the_line(changes, words):
    assert words in str(replace(HEALTHY, **changes))


@pytest.mark.parametrize(
    ("changes", "verdict", "doubts"),
    [
        ({"coverage": 0.9}, "healthy", []),
        ({"suspicions": [SPIKE]}, "healthy", ["1 suspicion (spike)"]),
        ({"unchecked_backwards": ["Penalty"]}, "healthy", ["the backward of Penalty was never checked"]),
        ({"coverage": 0.89}, "unchecked", []),
        ({"unchecked_optimizers": ["Adam of critic.weight"]}, "unchecked", []),
        ({"crash": "KeyError"}, "unchecked", []),
        ({"finished": False}, "unchecked", []),
        ({"coverage": 0.0}, "unchecked", []),
        ({"checked_steps": 0}, "unchecked", []),
        ({"checked_steps": 0, "alert_count": 1}, "alerts", []),
    ],
)
def test_the_verdict_and_the_doubts(changes, verdict, doubts):
    summary = replace(HEALTHY, **changes)
    assert (summary.verdict, summary.doubts) == (verdict, doubts)


def test_a_notice_is_not_repeated_beside_its_suspicion_or_gap():
    gap = {"reason": "no kernel.", "parameters": ["w"], "count": 1}
    notices = ["it jumps", "w not checked: no kernel.", "the disk is full."]
    assert replace(HEALTHY, notices=notices, suspicions=[SPIKE], uncovered=[gap]).other_notices == notices[2:]
