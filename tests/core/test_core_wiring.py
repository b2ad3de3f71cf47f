import numpy as np
import pytest

from gradwatch._core.records import SUSPICIONS
from gradwatch._core.wiring import Weight, Wiring, lost_update, not_optimized, stepped_twice

HEAD, MATRIX, BIAS = Weight("head.weight", 100, True), Weight("stem.weight", 100, True), Weight("stem.bias", 10, False)


def first_notices(norm_at, weight=MATRIX, updates=100, beside=HEAD, trainable=True):
    """{code: the update at which it first arose}. `norm_at` gives None where `weight` has no gradient."""
    wiring, found = Wiring([weight, beside], lambda index: trainable), {}
    for update in range(1, updates + 1):
        norm = norm_at(update)
        for notice in wiring.observe(np.array([norm or 0.0, 1.0]), np.array([norm is not None, True])):
            assert notice.parameters == (weight.name,)
            found.setdefault(notice.code, update)
    return found


def test_an_absent_gradient_is_suspected_sooner_than_a_zero_one():
    assert first_notices(lambda update: None) == {"no_gradient": 6}
    assert first_notices(lambda update: 0.0) == {"no_gradient": 20}


def test_a_bias_that_cancels_is_quiet_while_its_layer_trains():
    assert not first_notices(lambda update: 0.0, BIAS, beside=MATRIX, updates=600)
    assert first_notices(lambda update: None, BIAS, beside=MATRIX) == {"no_gradient": 6}
    assert first_notices(lambda update: 0.0, BIAS) == {"no_gradient": 20}


def test_a_gradient_that_stops_is_suspected_after_a_long_wait():
    found = first_notices(lambda update: 1.0 if update <= 60 else None, updates=700)
    assert 560 <= found["no_gradient"] < 570


@pytest.mark.parametrize(
    "norm_at",
    [
        lambda update: 0.0 if update < 10 else 1.0,
        lambda update: 1.0 if update % 5 == 0 else None,
        lambda update: min(1.0, 1e-20 * 2.0**update),
        lambda update: 1e-6,
    ],
    ids=["a zero start", "alternating steps", "a warm-up", "LayerScale"],
)
def test_healthy_patterns_are_quiet(norm_at):
    assert not first_notices(norm_at, updates=600)


def test_a_frozen_parameter_is_quiet():
    assert not first_notices(lambda update: None, trainable=False, updates=600)


def test_an_expert_may_wait_while_its_siblings_work_but_not_for_ever():
    experts = [Weight(f"experts.{number}.weight", 100, True, "experts.weight") for number in range(2)]
    assert first_notices(lambda update: None, experts[0], 600, experts[1]) == {"no_gradient": 504}


def test_a_matrix_vanishes_and_a_bias_does_not():
    assert first_notices(lambda update: 1e-10) == {"vanishing": 12}
    assert not first_notices(lambda update: 1e-10, BIAS)


def test_vanishing_is_judged_for_each_value_and_not_by_the_norm():
    assert not first_notices(lambda update: 1e-10, beside=Weight("embedding.weight", 10**10, True))


def test_the_backends_notices_are_suspicions_that_name_their_parameters():
    notices = not_optimized(["w"], 6), stepped_twice(["w"], "two groups hold them"), lost_update(["w"], "bfloat16")
    assert [notice.code for notice in notices] == ["not_optimized", "stepped_twice", "lost_update"]
    assert all(notice.code in SUSPICIONS and notice.parameters == ("w",) for notice in notices)
