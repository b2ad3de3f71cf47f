"""Any loop trains the same when watched, is quiet and within its budget when right, and alerts when wrong.

GRADWATCH_SEEDS=100:1100 runs those seeds in place of the first few.
"""

import os
from functools import partial

import pytest
from drawn_loops import STEP_SECONDS, STEPS, Clock, Job, draw

from gradwatch._core import monitor
from gradwatch._core.schedule import STARTUP_SECONDS, Schedule
from gradwatch._gluon.recorded import RecordedStep
from gradwatch._reporting.folders import open_folder
from gradwatch._reporting.run_report import RunReport, find_runs

SEEDS = range(*map(int, os.environ.get("GRADWATCH_SEEDS", "4").split(":")))
CHECK_SECONDS = 0.25


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    outcome = RecordedStep.outcome

    def at_a_cost(*arguments):
        clock.now += CHECK_SECONDS
        return outcome(*arguments)

    monkeypatch.setattr(RecordedStep, "outcome", at_a_cost)
    monkeypatch.setattr(monitor, "Schedule", partial(Schedule, clock=clock))
    return clock


@pytest.mark.parametrize("seed", SEEDS)
def test_a_right_loop_is_unchanged_quiet_and_within_its_budget(seed, clock):
    loop = draw(seed)
    job = Job(loop, clock=clock)
    assert job.train() == Job(loop).train(), loop
    attempts = 2 if loop.resume else 1
    for folder in find_runs(open_folder("log")):
        run = RunReport.read(folder)
        assert (run.headline, run.totals.coverage, run.totals.notices) == ("Healthy", 1, []), loop
        allowed = attempts * (STARTUP_SECONDS + CHECK_SECONDS) + 0.01 * STEPS * STEP_SECONDS
        assert 0 < run.totals.seconds <= allowed, loop


@pytest.mark.parametrize("seed", SEEDS)
def test_a_wrong_backward_anywhere_is_an_alert(seed, clock):
    loop = draw(seed)
    job = Job(loop, is_wrong=True, clock=clock)
    job.train()
    assert {alert.operation for alert in job.alerts} == {"Sine"}, loop
