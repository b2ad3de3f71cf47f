"""The gradient theorem on plain numpy functions, which round as a kernel of each precision would."""

import numpy as np
import pytest

from gradwatch._numerics.intent import Line
from gradwatch._numerics.slopes import judge, within_domain

precisions = pytest.mark.parametrize("bits", [8, 11, 24, 53], ids=["bfloat16", "float16", "float32", "float64"])


class Elementwise:
    def __init__(self, function, derivative, bits, point=None):
        draws = np.random.default_rng(0).normal(size=(2, 2048))
        self._function, self._derivative, self.unit, self.seen = function, derivative, 2.0**-bits, []
        self.point, self.weights = {"x": self.rounded("x", draws[0] if point is None else point)}, draws[1]

    def input_unit(self, name):
        return self.unit

    def uniform(self, name, seed):
        return np.random.default_rng(seed + 1).uniform(-1, 1, len(self.point[name]))

    def rounded(self, name, values):
        mantissas, exponents = np.frexp(values)
        return np.ldexp(np.round(mantissas / self.unit) * self.unit, exponents)

    def forward(self, moved):
        self.seen.append({**self.point, **moved}["x"])
        return self.rounded("", self._function(self.seen[-1]))

    def backward(self, moved):
        return self.forward(moved), {"x": self.rounded("", self.weights * self._derivative(self.seen[-1]))}


FUNCTIONS = {
    "tanh": (np.tanh, lambda x: 1 - np.tanh(x) ** 2),
    "cube": (lambda x: x**3, lambda x: 3 * x**2),
    "relu": (lambda x: x.clip(min=0), lambda x: 1.0 * (x > 0)),
    "wave": (lambda x: np.sin(5 * x), lambda x: 5 * np.cos(5 * x)),
}


@precisions
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_right_derivative_passes_and_one_that_is_9_percent_off_does_not(name, bits):
    function, derivative = FUNCTIONS[name]
    (right,) = judge(Elementwise(function, derivative, bits))
    assert not (right.kind or right.blind)
    (wrong,) = judge(Elementwise(function, lambda x: 1.09 * derivative(x), bits))
    assert wrong.kind and wrong.gap.error == pytest.approx(0.09, abs=0.03)


@precisions
def test_an_unwritten_tail_is_found(bits):
    (verdict,) = judge(Elementwise(np.sin, lambda x: np.cos(x) * (np.arange(len(x)) < 1920), bits))
    assert verdict.kind


@pytest.mark.parametrize("spread", [0.45, 0.6, 1])
@pytest.mark.parametrize("seed", range(4))
def test_an_error_that_cancels_along_the_gradients_sign_is_found_in_16_bits(spread, seed):
    def sigmoid(x):
        return 1 / (1 + np.exp(-x))

    def swish(share):
        """With only this share of its derivative's second term, which is odd."""
        point = spread * np.random.default_rng(seed + 1).normal(size=2048)
        return Elementwise(lambda x: x * sigmoid(x), lambda x: sigmoid(x) * (1 + share * x * sigmoid(-x)), 8, point)

    assert judge(swish(0.5))[0].kind
    (right,) = judge(swish(1))
    assert not (right.kind or right.blind)


@pytest.mark.parametrize("offset", [1, 20, 100])
@pytest.mark.parametrize(("mean", "spread"), [(0, 0), (0, 0.01), (1, 0), (1, 0.01), (1, 0.1), (-2, 0.02)])
@pytest.mark.parametrize("is_summed", [False, True])
def test_outputs_that_round_alike_are_no_fault_and_hide_none(offset, mean, spread, is_summed):
    """As behind a gate that starts at zero. Summed, the gradient has one sign, in which zeros or ones may not move."""

    def verdict(factor):
        point = mean + spread * np.random.default_rng(3).normal(size=2048)
        function = Elementwise(lambda x: offset + np.tanh(x), lambda x: factor / np.cosh(x) ** 2, 8, point)
        if is_summed:
            function.weights = np.ones(2048)
        return judge(function)[0]

    assert not verdict(1).kind
    assert all(each.kind or each.blind for each in map(verdict, (1.2, -1)))


def test_a_slope_that_rounding_hides_is_neither_a_fault_nor_covered():
    (verdict,) = judge(Elementwise(lambda x: 1e6 + np.sin(x), lambda x: 2 * np.cos(x), 8))
    assert not verdict.kind and verdict.blind


@precisions
def test_probabilities_stay_probabilities_on_every_path(bits):
    function = Elementwise(np.log, lambda x: 2 / x, bits, np.random.default_rng(2).uniform(1e-4, 1, 2048))
    assert judge(function)[0].kind
    assert np.min(function.seen) > 0 and np.max(function.seen) <= 1


@pytest.mark.parametrize("seed", range(5))
def test_no_move_changes_the_sign_of_an_input_that_has_one(seed):
    sizes, moves = np.exp(np.random.default_rng(seed).normal(size=(2, 100)))
    assert (sizes + within_domain(sizes, -9 * moves) > 0).all() and (within_domain(-sizes, 9 * moves) < sizes).all()


def test_a_scalar_loss_that_a_short_random_move_leaves_unchanged_is_not_a_constant():
    """Along the gradient's sign the same move adds up to many roundings at once."""
    loss = Elementwise(lambda x: (x**4).mean(keepdims=True), lambda x: 4 * x**3, 8)
    loss.weights = np.ones(1)
    assert not any(Line(loss, "x", seed).is_identity_or_constant() for seed in range(8))


@pytest.mark.parametrize("bits", [8, 24, 53])
@pytest.mark.parametrize("seed", range(4))
def test_a_step_is_a_jump_and_a_pole_or_a_steep_slope_is_none(bits, seed):
    def jumps(function):
        return Line(Elementwise(function, np.ones_like, bits), "x", seed).jumps()

    assert all(map(jumps, (np.sign, np.round, lambda x: np.exp2(np.round(4 * x)))))
    assert not any(map(jumps, (np.reciprocal, np.cbrt, lambda x: x**-3)))


@pytest.mark.parametrize(("start", "weight"), [(1, 1), (0, -1)])
def test_ones_or_zeros_whose_gradient_points_out_of_their_domain_still_show_a_slope(start, weight):
    function = Elementwise(lambda x: (100 if start else 0.5) + np.tanh(x), np.ones_like, 8, np.full(2048, float(start)))
    function.weights = np.full(2048, float(weight))
    assert not Line(function, "x").is_identity_or_constant()


@pytest.mark.parametrize("seed", range(4))
def test_a_product_with_finely_quantized_values_jumps(seed):
    """Each output has millions of jumps along the line."""
    draws = np.random.default_rng(seed)
    weights = draws.normal(size=(16384, 4))
    function = Elementwise(lambda x: np.round(512 * x) @ weights, np.ones_like, 53, draws.normal(size=16384))
    assert Line(function, "x", seed).jumps()
