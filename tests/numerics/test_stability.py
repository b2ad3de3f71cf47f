import numpy as np
import pytest

from gradwatch._numerics.stability import Profile, Residual, judge
from gradwatch._numerics.tolerances import BFLOAT16_UNIT, FLOAT32_UNIT

EXACT = np.random.default_rng(0).normal(size=(4096, 32))
ROUNDING = BFLOAT16_UNIT * EXACT * np.random.default_rng(1).uniform(-1, 1, EXACT.shape)


def verdict_on(observed, noise=BFLOAT16_UNIT * EXACT, unit=BFLOAT16_UNIT, exact=EXACT):
    profiles = (Profile.of(each**2) for each in (exact, observed - exact, noise))
    return judge("0", "float64", Residual(np.linalg.norm(observed), *profiles), unit)


def with_factor(index, factor):
    observed = EXACT + ROUNDING
    observed[index] *= factor
    return observed


@pytest.mark.parametrize(
    ("factor", "kind"), [(1, None), (1.015, None), (1.03, "scale"), (-1, "sign_flip"), (0, "zero")]
)
def test_an_error_everywhere_is_named_by_its_kind_and_no_place(factor, kind):
    verdict = verdict_on(with_factor(np.s_[:], factor))
    assert (verdict.kind, verdict.detail) == (kind, "")


@pytest.mark.parametrize(
    ("index", "place"),
    [
        (np.s_[77], "row 77 of 4096"),
        (np.s_[:3], "the first 3 of 4096 rows"),
        (np.s_[-8:], "the last 8 of 4096 rows"),
        (np.s_[64:128], "rows 64 to 127 of 4096"),
        (np.s_[:, 3::16], "2 of 32 columns (3, 19)"),
    ],
)
def test_a_few_wrong_lines_are_found_and_placed(index, place):
    verdict = verdict_on(with_factor(index, 0.7))
    assert (verdict.kind, verdict.detail) == ("diverged", place) and verdict.excess > 1


def test_an_error_that_the_inputs_rounding_explains_passes_without_coverage():
    verdict = verdict_on(1.2 * EXACT, noise=0.1 * EXACT)
    assert not verdict.kind and verdict.blind
    assert verdict_on(1.5 * EXACT, noise=0.1 * EXACT).kind


def test_a_result_that_is_right_in_spite_of_large_noise_is_covered():
    verdict = verdict_on(EXACT, noise=EXACT, unit=FLOAT32_UNIT)
    assert not (verdict.kind or verdict.blind) and verdict.allowance == 0.01


def test_a_row_that_is_nearly_zero_does_not_decide():
    exact = EXACT.copy()
    exact[5] *= 1e-6
    observed = exact.copy()
    observed[5] *= -3
    assert not verdict_on(observed, BFLOAT16_UNIT * exact, exact=exact).kind
