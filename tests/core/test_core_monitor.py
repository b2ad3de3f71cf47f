import json
import pickle
from dataclasses import replace

import numpy as np
import pytest
from core.staged import NAMES, NO_FLOAT64, check, outcome, spike

from gradwatch._core.monitor import MOST_NOTICES, Monitor
from gradwatch._core.options import Options
from gradwatch._core.outcome import Outcome
from gradwatch._core.policy import Action


def test_the_state_is_plain_and_restores_the_history():
    first, second = Monitor(Options()), Monitor(Options())
    check(first, 0, uncovered=NAMES[:2])
    check(first, 1, wrong=NAMES[2:], uncovered=NAMES[:2])
    first.notice(spike(1))
    state = first.state_dict()
    assert b"gradwatch" not in pickle.dumps(state)
    second.load_state_dict(json.loads(json.dumps(state)))
    assert second.alerts == first.alerts and second.summary().gaps == [f"stem.weight, stem.bias: {NO_FLOAT64}"]
    assert "2 of 2 steps checked, coverage 50%, 1 cause behind 2 alerts and 1 suspicion (spike)" in str(
        second.summary()
    )


@pytest.mark.parametrize(("state", "words"), [({"version": 2}, "upgrade gradwatch"), ({}, "KeyError")])
def test_an_unreadable_state_does_not_end_the_resume(state, words):
    monitor = Monitor(Options())
    monitor.load_state_dict(state)
    assert check(monitor, 0) is Action.CONTINUE and words in monitor.notices[0]


def test_notices_are_said_once_and_gaps_do_not_crowd_out_a_suspicion():
    monitor = Monitor(Options())
    for number in range(500):
        monitor.notice(f"notice {number // 2}")
    monitor.notice(spike(0))
    assert monitor.notices == [*(f"notice {number}" for number in range(MOST_NOTICES)), spike(0)]


def test_a_suspicion_is_said_once_but_acted_on_and_counted_at_each_step_on_any_rank():
    monitor = Monitor(Options(on_alert={"spike": "skip"}), rank=0)
    actions = [monitor.settle([Outcome(step), *[Outcome(step, notices=[spike(step)])] * 2]) for step in (3, 9)]
    (suspicion,) = monitor.summary().suspicions
    assert actions == [Action.SKIP] * 2 and len(monitor.notices) == 1
    assert (suspicion["step"], suspicion["count"]) == (3, 2)


def test_two_optimizers_make_one_step():
    monitor = Monitor(Options())
    check(monitor, 0, NAMES[:2])
    check(monitor, 0, NAMES[2:])
    assert str(monitor.summary()).startswith("1 of 1 steps checked")


def test_coverage_counts_what_trained_between_checks():
    monitor = Monitor(Options())
    log = monitor.follow("SGD", NAMES)
    log.note(0, np.array([1.0, 1.0, 0.0, 0.0]), is_checked=True)
    check(monitor, 0, NAMES[:2])
    assert monitor.summary().coverage == 1
    log.note(1, np.array([1.0, 1.0, 0.0, 1.0]), is_checked=False)
    assert monitor.summary().coverage == 2 / 3 and monitor.schedule.expects_news(2)
    assert monitor.summary().gaps[0].startswith("head.weight: they trained only on steps that were not checked")


@pytest.mark.parametrize(("graph", "share"), [(None, 1), ("another", 0.5)])
def test_a_gap_is_mended_only_by_a_check_of_the_same_graph(graph, share):
    monitor = Monitor(Options())
    partly = outcome(0, uncovered=NAMES[:2])
    monitor.settle([replace(partly, coverage=replace(partly.coverage, graph=graph))])
    check(monitor, 1)
    assert monitor.summary().coverage == share
