"""Drawn loops: training is unchanged, a healthy one is quiet and within its budget, and a wrong backward is an alert.

GRADWATCH_TEST_SEEDS=100:2000 runs those seeds.
"""

import os

import pytest
import torch
from drawn_loops import STEPS, Training, draw

import gradwatch
from gradwatch._core.schedule import STARTUP_SECONDS, Schedule
from gradwatch._reporting.folders import open_folder
from gradwatch._reporting.run_report import RunReport

ONCE_FAILED = {
    35: "an overflow on a new line",
    92: "a task whose period varies",
    483: "an overflow is thrown away before its optimizer is known",
    582: "a branch comes one step late",
    596: "an optimizer is checked only before the resume",
    2152: "branches that were checked already use up the budget of a rare task",
}
SEEDS = {*range(*map(int, os.environ.get("GRADWATCH_TEST_SEEDS", "0:6").split(":"))), *ONCE_FAILED}
STEP_SECONDS = 1.0
CHECK_SECONDS = 0.25
MOST_CHECKS = (STARTUP_SECONDS + 0.01 * STEPS * STEP_SECONDS) / CHECK_SECONDS + 1


@pytest.fixture
def tick(monkeypatch):
    """Steps and checks take fixed times, so that the schedule is the same on any machine."""
    now, checked, charge = [0.0], Schedule.checked, Schedule.charge

    def checked_at_a_fixed_cost(schedule, step):
        if step != schedule._last_checked:
            now[0] += CHECK_SECONDS
            charge(schedule, CHECK_SECONDS)
        checked(schedule, step)

    monkeypatch.setattr(Schedule.__init__, "__defaults__", (lambda: now[0],))
    monkeypatch.setattr(Schedule, "checked", checked_at_a_fixed_cost)
    monkeypatch.setattr(Schedule, "charge", lambda *_: None)
    return lambda: now.append(now.pop() + STEP_SECONDS)


def state_of(training):
    moments = [value for each in training.optimizers for state in each.state.values() for value in state.values()]
    return [*training.model.parameters(), *moments, torch.get_rng_state()]


@pytest.mark.parametrize("seed", sorted(SEEDS))
def test_a_healthy_loop_is_unchanged_quiet_and_cheap(seed, tick, tmp_path):
    plan = draw(seed)
    expected = state_of(Training(plan).run())
    watched = Training(plan, tick=tick).run(log_dir=tmp_path)
    assert all(torch.equal(a, b) for a, b in zip(state_of(watched), expected, strict=True)), plan
    assert [[*watch.alerts, *watch.notices] for watch in watched.watches] == [[]] * len(watched.watches), plan
    totals = RunReport.read(open_folder(tmp_path / "gradwatch")).totals
    assert totals.checked_steps <= MOST_CHECKS * len(watched.watches), plan
    assert (totals.verdict, totals.coverage) == ("healthy", 1), (totals, plan)
    assert not torch.overrides.has_torch_function((torch.zeros(1),))


@pytest.mark.parametrize("seed", sorted(SEEDS))
def test_a_wrong_backward_anywhere_is_an_alert(seed, tick, tmp_path):
    plan = draw(seed)
    with pytest.raises(gradwatch.GradientError) as raised:
        Training(plan, is_faulty=True, tick=tick).run(log_dir=tmp_path, on_alert="raise", repro_bundles=False)
    alerts = raised.value.alerts
    assert {alert.operation for alert in alerts} == {"Reversed"}, plan
    assert {alert.parameter.partition(".")[0] for alert in alerts} == {f"net{plan.fault[0]}"}, plan
