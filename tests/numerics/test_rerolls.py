"""A whole step against the sum of its operators, with simulated rounding."""

import numpy as np
import pytest

from gradwatch._numerics import rerolls
from gradwatch._numerics.tolerances import FLOAT16_UNIT

EXACT = np.linspace(1, 2, 50)


def draws(*seed, size=50):
    return np.random.default_rng(seed).standard_normal(size)


def verdict_of(observed, roll, exact=EXACT):
    def named(number):
        return tuple({"w": each} for each in roll(number))

    return rerolls.judge(["w"], "float64", FLOAT16_UNIT, {"w": observed}, {"w": exact}, named)["w"]


def test_agreement_costs_no_reroll():
    asked = []
    assert not verdict_of(EXACT, lambda number: asked.append(number) or (EXACT, EXACT)).kind
    assert asked == [0]


def test_a_steady_fault_shows_though_one_rounding_turns_the_gradient_far():
    def roll(number):
        turned = EXACT + 0.1 * draws(number) * bool(number)
        return 1.09 * turned, turned

    assert verdict_of(1.09 * EXACT, roll).kind == "scale"


def test_an_error_that_a_reroll_takes_away_is_rounding():
    """As when a ReLU's input is within a rounding of zero."""
    flipped = EXACT + (np.arange(50) == 3)

    def roll(number):
        return [(flipped, EXACT), (EXACT, EXACT), (flipped, flipped)][min(number, 2)]

    assert not verdict_of(flipped, roll).kind


def test_a_one_off_fault_is_found():
    assert verdict_of(-EXACT, lambda number: (EXACT, EXACT + 1e-3 * draws(number))).kind == "sign_flip"


@pytest.mark.parametrize("garbage", [0.5, 1e9, np.nan])
def test_garbage_that_changes_with_every_run_is_not_rounding(garbage):
    assert verdict_of(EXACT + draws(99), lambda number: (EXACT + garbage * draws(number), EXACT)).kind


def test_a_single_number_that_holds_only_rounding_passes():
    for seed in range(500):

        def roll(number, seed=seed):
            return draws(seed, number, 1, size=1), draws(seed, number, 2, size=1)

        verdict = verdict_of(roll(0)[0], roll, exact=np.zeros(1))
        assert not verdict.kind, seed
