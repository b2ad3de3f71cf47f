import random
from itertools import pairwise

import pytest

from gradwatch._core.novelty import READY_CHECKS
from gradwatch._core.options import Options
from gradwatch._core.schedule import STARTUP_SECONDS, Schedule


class Run:
    """Steps on a clock of its own."""

    def __init__(self, step=1.0, check=4.0, sentinel=0.0, **options):
        self.now, self.costs = 0.0, (step, check, sentinel)
        self.schedule = Schedule(Options(**options), lambda: self.now)

    def steps(self, steps, shapes=lambda step: None, agree=False, news=()):
        checked = []
        for step in steps:
            due = self.schedule.due(step, shapes(step))
            self.now += self.costs[0]
            with self.schedule.timing("sentinel"):
                self.now += self.costs[2]
            self.schedule.novelty.note(step, ["branch"] if step in news else [], due)
            if due:
                with self.schedule.timing("check"):
                    self.now += self.costs[1]
                self.schedule.checked(step)
                checked.append(step)
                self.schedule.agreed_step = self.schedule.forecast(step) if agree else None
        return checked


def test_a_fixed_interval_also_checks_the_first_step_after_a_resume():
    assert Run(every_n_steps=5, check=1e6).steps(range(7, 21)) == [7, 10, 15, 20]


@pytest.mark.parametrize("agree", [False, True])
@pytest.mark.parametrize(("budget", "sentinel"), [(0.01, 0), (0.01, 0.004), (0.2, 0)])
def test_the_budget_is_used_and_kept(budget, sentinel, agree):
    run = Run(budget=budget, sentinel=sentinel)
    run.steps(range(20_000), agree=agree)
    beyond_start_up = (run.schedule.own_seconds - STARTUP_SECONDS) / run.schedule.training_seconds
    assert 0.65 * budget < beyond_start_up <= budget


def test_early_checks_thin_out():
    checked = Run(step=0.01, check=0.1).steps(range(1000))
    assert checked[:4] == [0, 1, 2, 4] and all(1.6 * a < b <= 2 * a for a, b in pairwise(checked[2:]))


def test_a_run_that_resumes_late_is_checked_like_a_fresh_one():
    resumed = Run(step=0.01, check=0.1)
    resumed.schedule.due(0)  # the watch begins before its state is loaded
    assert [step - 50_000 for step in resumed.steps(range(50_000, 50_100))] == Run(0.01, 0.1).steps(range(100))


@pytest.mark.parametrize("period", [2, 3, 4, 5])
def test_checks_do_not_fall_in_with_a_rhythm(period):
    assert len({step % period for step in Run(check=2.8).steps(range(20_000))}) == period


@pytest.mark.parametrize("check", [0.05, 4.0, 60.0])
@pytest.mark.parametrize("period", [3, 16, 250, None])
def test_what_is_new_gets_a_check_within_the_budget(period, check):
    draws = random.Random(1)
    steps = {step for step in range(100, 80_000) if (step % period == 1 if period else draws.random() < 0.3)}
    run = Run(check=check)
    assert steps & set(run.steps(range(80_000), news=steps))
    assert run.schedule.own_seconds <= STARTUP_SECONDS + check + 0.01 * run.schedule.training_seconds


def test_a_known_period_is_aimed_at():
    checked = Run(step=0.001, check=0.5).steps(range(1000), news={300, 500, 700, 900})
    assert [step for step in checked if step > 500] == [700]


def test_a_period_that_varies_is_aimed_at():
    news = {step for start in range(300, 2000, 201) for step in (start, start + 100)}
    assert news & set(Run(step=0.001, check=0.5).steps(range(2000), news=news))


def test_what_never_comes_back_is_not_awaited_for_ever():
    extra = set(Run(0.001, 0.001).steps(range(100), news={20})) - set(Run(0.001, 0.001).steps(range(100)))
    assert 21 in extra and len(extra) <= READY_CHECKS + 2


def test_a_costly_sentinel_does_not_starve_the_checks():
    assert Run(sentinel=0.5).steps(range(20_000))[-1] > 15_000


def test_a_new_shape_is_checked_sooner():
    assert 300 not in Run().steps(range(400))
    assert 300 in Run().steps(range(400), shapes=lambda step: step == 300)


def test_a_check_stays_due_until_it_is_made():
    schedule = Schedule(Options(every_n_steps=10))
    assert [schedule.due(step) for step in range(3)] == [True] * 3
    schedule.checked(2)
    assert not schedule.due(3)
