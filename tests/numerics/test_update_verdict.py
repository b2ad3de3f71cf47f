import math

import numpy as np
import pytest

from gradwatch._numerics.tolerances import FLOAT32_UNIT, MARGIN
from gradwatch._numerics.update import judge_update

WEIGHTS, DIRECTION, NOISE = np.random.default_rng(0).normal(size=(3, 500))


def verdict_on(moved, rate=1e-3, dtype="float32", spread=lambda: 0.0):
    """`moved` maps the right movement to the one that the optimizer made."""
    before = WEIGHTS.astype(dtype).astype(float)
    after = (before + moved(rate * DIRECTION)).astype(dtype).astype(float)
    return judge_update("w", before, after, before + rate * DIRECTION, float(np.finfo(dtype).eps) / 2, spread)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("rate", [1, 1e-3, 1e-7, 1e-12, 0])
def test_storing_the_weight_is_no_fault_and_costs_no_second_step(dtype, rate):
    verdict = verdict_on(lambda right: right, rate, dtype, pytest.fail)
    assert verdict.kind is None and verdict.excess < 1 and math.isnan(verdict.noise)


@pytest.mark.parametrize(
    ("kind", "moved"),
    [
        ("sign_flip", np.negative),
        ("scale", lambda right: 1.02 * right),
        ("zero", np.zeros_like),
        ("diverged", lambda right: np.roll(right, 1)),
        ("nonfinite", lambda right: right * math.nan),
    ],
)
def test_a_wrong_movement_is_named_though_the_weights_hardly_differ(kind, moved):
    verdict = verdict_on(moved, rate=1e-4)
    assert (verdict.kind, verdict.path, verdict.persistent) == (kind, "update", None) and verdict.excess > 1


def test_a_weight_that_should_stay_and_moves_is_a_fault():
    verdict = judge_update("w", WEIGHTS, WEIGHTS * 0.99, WEIGHTS, FLOAT32_UNIT, lambda: 0.0)
    assert verdict.kind and verdict.gap.error == math.inf


@pytest.mark.parametrize(("times", "is_fault"), [(1, False), (MARGIN - 0.5, False), (MARGIN + 0.5, True)])
def test_a_random_optimizer_is_judged_by_its_spread(times, is_fault):
    verdict = verdict_on(lambda right: right + times * 1e-4 * NOISE, spread=lambda: 1e-4 * np.linalg.norm(NOISE))
    assert bool(verdict.kind) == (verdict.excess > 1) == is_fault and verdict.noise == pytest.approx(0.1, rel=0.1)
