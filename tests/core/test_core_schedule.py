import pytest

from gradwatch._core.options import Options
from gradwatch._core.schedule import STARTUP_SECONDS, Schedule


class Run:
    """Steps on a clock of its own."""

    def __init__(self, step=1.0, check=4.0, sentinel=0.0, **options):
        self.now, self.costs = 0.0, (step, check, sentinel)
        self.schedule = Schedule(Options(**options), lambda: self.now)

    def steps(self, steps, shapes=lambda step: None, agree=False):
        checked = []
        for step in steps:
            due = self.schedule.due(step, shapes(step))
            self.now += self.costs[0]
            with self.schedule.timing("sentinel"):
                self.now += self.costs[2]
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
    assert Run(step=0.01, check=0.5).steps(range(100)) == [0, 1, 2, 4, 8, 16, 32, 64]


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
