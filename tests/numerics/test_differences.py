"""Finite differences on losses with known derivatives."""

import numpy as np
import pytest

from gradwatch._numerics.differences import differentiate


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
