"""Finite differences on losses with known derivatives."""

import numpy as np
import pytest

from gradwatch._numerics import differences
from gradwatch._numerics.differences import differentiate, measure_slope


class Known:
    def __init__(self, function, derivative, count=12, wrong=(), factor=1.09):
        random = np.random.default_rng(0)
        self.function, self.calls = function, 0
        self.point = {str(i): random.normal(size=200) for i in range(count)}
        self.gradients = {n: derivative(x) * (factor if n in wrong else 1) for n, x in self.point.items()}

    def direction(self, name, seed):
        return np.random.default_rng([int(name), seed]).uniform(-1, 1, 200)

    def loss(self, offsets):
        self.calls += 1
        return float(sum(self.function(x + offsets.get(name, 0)).sum() for name, x in self.point.items()))


FUNCTIONS = {
    "smooth": (np.sin, np.cos),
    "kinked": (np.abs, np.sign),
    "only as exact as float32": (lambda x: np.sin(x.astype("float32")).astype("float64"), np.cos),
}


def faults(objective):
    return {(v.parameter, v.kind) for v in differentiate(objective, list(objective.point)).verdicts if v.kind}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_only_the_wrong_parameters_are_named(name):
    assert faults(Known(*FUNCTIONS[name])) == set()
    assert faults(Known(*FUNCTIONS[name], wrong=("3", "8"), factor=-1)) == {("3", "sign_flip"), ("8", "sign_flip")}


def test_one_slightly_wrong_parameter_shows_among_many():
    assert faults(Known(np.sin, np.cos, count=150, wrong=("77",))) == {("77", "scale")}


def test_agreement_takes_five_passes_however_many_parameters():
    objective = Known(np.sin, np.cos, count=150)
    assert differentiate(objective, list(objective.point)).agrees and objective.calls == 5


def test_a_loss_that_is_all_noise_is_inconclusive():
    random = np.random.default_rng(1)
    outcome = differentiate(Known(lambda x: np.sin(x) + random.normal(), np.cos), ["0", "1"])
    assert outcome.inconclusive and not outcome.verdicts


@pytest.mark.parametrize(
    "objective",
    [Known(lambda x: x * np.nan, np.cos), Known(np.sin, np.cos, wrong=("1",), factor=np.nan)],
    ids=["loss", "gradient"],
)
def test_a_nan_is_inconclusive_at_once(objective):
    assert differentiate(objective, ["0", "1"]).inconclusive and objective.calls == 1


def test_narrowing_that_runs_out_of_time_gives_the_fault_nearest_the_loss(monkeypatch):
    monkeypatch.setattr(differences, "NARROWING_SECONDS", -1)
    objective = Known(np.sin, np.cos, wrong=("3", "8"), factor=-1)
    outcome = differentiate(objective, list(objective.point))
    assert outcome.truncated and [verdict.parameter for verdict in outcome.verdicts] == ["8"]


@pytest.mark.parametrize(("claimed", "disagrees"), [(1.0, True), (1e-15, False)])
def test_a_flat_loss_refutes_only_a_slope_that_rounding_could_not_swallow(claimed, disagrees):
    assert measure_slope(lambda step: 1e-20, 1e-20, claimed, tolerance=0).disagrees(0) == disagrees


def test_a_loss_that_moves_only_at_the_largest_step_refutes_nothing():
    assert measure_slope(lambda step: round(step, 2), 0.0, claimed=5.0, tolerance=0.01).uncertainty == np.inf


def test_the_uncertainty_of_a_slope_is_its_spread_over_the_three_closest_steps():
    slope = measure_slope(lambda step: step * (1 + abs(step) ** 0.5), 0.0, claimed=2.0, tolerance=0.01)
    assert slope.step == 1e-7 and slope.uncertainty == pytest.approx(1e-3 - 1e-4)
