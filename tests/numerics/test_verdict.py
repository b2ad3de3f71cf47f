"""The verdict on made-up gradients whose noise and faults are known exactly."""

from dataclasses import dataclass, field, replace

import numpy as np
import pytest

from gradwatch._numerics.gap import Gap
from gradwatch._numerics.tolerances import FLOAT32_UNIT, MOST_ROLLS
from gradwatch._numerics.verdict import REMEMBERED_CHECKS, Explained, judge, with_sample


@dataclass
class Simulated:
    truth: np.ndarray
    random: np.random.Generator
    noise: float = 1e-6
    fault: object = lambda gradient: gradient
    one_off: float = 1.0
    unit: float = FLOAT32_UNIT
    path: str = "float64"
    in_float32: dict | None = None
    """The options of the same trial, widened."""
    blur: float = 0.0
    rolls: list = field(default_factory=list)

    def __post_init__(self):
        self._repeat, self.reference = self._draw(), {"w": self.truth}
        self.observed = {"w": self._repeat["w"] * self.one_off}

    def _draw(self):
        size = np.linalg.norm(self.truth) / len(self.truth) ** 0.5
        return {"w": self.fault(self.truth) + self.noise * size * self.random.normal(size=len(self.truth))}

    def repeat(self):
        return self._repeat

    def reroll(self, roll):
        self.rolls.append(roll)
        return self._draw(), self.reference

    def widened(self):
        return None if self.in_float32 is None else Simulated(self.truth, self.random, **self.in_float32)

    def blurred(self):
        return {"w": self.truth * (1 + self.blur)} if self.blur else None


def verdict_on(seed=0, size=50, explained=None, **options):
    random = np.random.default_rng(seed)
    trial = Simulated(random.normal(size=size) * 10.0 ** random.integers(-15, 15), random, **options)
    return judge(trial, ["w"], explained or Explained())[0], trial


@pytest.mark.parametrize("size", [1, 2, 50])
@pytest.mark.parametrize("noise", [0.02, 0.3, 10])
def test_noise_of_any_size_is_no_fault(size, noise):
    for seed in range(300):
        verdict, _ = verdict_on(seed, size, noise=noise)
        assert verdict.kind is None and verdict.excess <= 1


@pytest.mark.parametrize(
    ("kind", "fault"),
    [
        ("sign_flip", np.negative),
        ("scale", lambda gradient: gradient * 1.03),
        ("scale", lambda gradient: gradient / 21977),
        ("diverged", lambda gradient: np.roll(gradient, 1)),
        ("nonfinite", lambda gradient: gradient * np.inf),
    ],
)
def test_a_fault_is_named_whatever_the_gradients_size(kind, fault):
    for seed in range(30):
        verdict, _ = verdict_on(seed, fault=fault, noise=1e-8)
        assert (verdict.kind, verdict.persistent) == (kind, True) and verdict.excess > 1


def test_a_fault_that_a_repeat_does_not_show_is_transient():
    verdict, _ = verdict_on(one_off=1.05)
    assert (verdict.kind, verdict.persistent) == ("scale", False)


def test_an_error_under_the_floor_costs_no_reroll():
    verdict, trial = verdict_on(fault=lambda gradient: gradient * 1.009)
    assert verdict.kind is None and not trial.rolls


def test_explained_noise_is_remembered_for_a_while_and_hides_no_flip():
    explained = Explained()
    paid = [bool(verdict_on(seed, 5000, explained, noise=0.05)[1].rolls) for seed in range(REMEMBERED_CHECKS + 2)]
    assert paid == [True, *[False] * REMEMBERED_CHECKS, True]
    assert verdict_on(0, 5000, explained, noise=0.05, fault=np.negative)[0].kind == "sign_flip"


def test_a_comparison_too_noisy_to_show_a_flip_is_blind():
    assert verdict_on(noise=2)[0].blind and not verdict_on(noise=0.1)[0].blind


def test_a_gap_matches_its_definition():
    random = np.random.default_rng(0)
    for one, other in random.normal(size=(50, 2, 7)) * 10.0 ** random.integers(-3, 3, (50, 2, 1)):
        gap, lengths = Gap.between(one, other), (np.linalg.norm(one), np.linalg.norm(other))
        assert gap.cosine == pytest.approx(one @ other / lengths[0] / lengths[1], abs=1e-6)
        assert gap.error == pytest.approx(np.linalg.norm(one - other) / lengths[1])
    assert Gap.between(None, np.ones(3)).kind == "zero"


def test_uninitialised_memory_is_a_fault_though_it_changes_with_every_reroll():
    assert verdict_on(noise=1e20)[0].kind == "diverged"


BFLOAT16_UNIT = 2.0**-8


def times(factor):
    return lambda gradient: gradient * factor


@pytest.mark.parametrize(
    ("factor", "in_float32", "kind", "precision_loss"),
    [
        (1.02, {"fault": times(1.02)}, None, False),
        (1.09, {"fault": times(1.09)}, "scale", False),
        (1.3, {}, None, True),
        (1.3, None, None, True),
        (1.3, {"fault": times(np.inf)}, None, True),
        (-1, {}, "sign_flip", False),
        (-1, {"noise": 5}, None, False),
    ],
    ids=["under the floor", "stays", "goes", "no float32", "float32 overflows", "goes but is large", "only noise"],
)
def test_in_16_bits_float32_tells_a_fault_from_lost_precision(factor, in_float32, kind, precision_loss):
    verdict, _ = verdict_on(fault=times(factor), unit=BFLOAT16_UNIT, in_float32=in_float32)
    assert (verdict.kind, verdict.precision_loss) == (kind, precision_loss)


def test_large_16_bit_noise_is_lost_precision():
    verdict, _ = verdict_on(noise=1, unit=BFLOAT16_UNIT, in_float32={})
    assert verdict.kind is None and verdict.precision_loss


@pytest.mark.parametrize(("blur", "kind"), [(0.05, None), (0.02, "scale")])
def test_a_steady_error_that_saturation_explains_is_lost_precision(blur, kind):
    verdict, _ = verdict_on(fault=times(1.1), blur=blur)
    assert (verdict.kind, verdict.precision_loss) == (kind, kind is None) and verdict.noise == pytest.approx(blur)


@pytest.mark.parametrize(
    ("steadiness", "is_fault", "rolls"), [(1, False, 2), (2.7, False, 11), (3.3, True, 11), (20, True, 3)]
)
def test_a_fault_is_an_error_three_times_its_spread_and_clear_cases_end_early(steadiness, is_fault, rolls):
    def bias(gradient):
        return gradient + 0.1 * np.roll(gradient, 1)

    verdict, trial = verdict_on(size=5000, fault=bias, noise=0.1 / steadiness)
    assert (bool(verdict.kind), len(trial.rolls)) == (is_fault, rolls) and (verdict.excess > 1) == is_fault
    assert not is_fault or verdict.noise == pytest.approx(0.1 / steadiness, rel=0.1)


def test_few_numbers_need_more_rolls_since_they_agree_by_chance():
    assert len(verdict_on(size=8, fault=lambda g: g + 0.1 * np.roll(g, 1), noise=0.003)[1].rolls) == MOST_ROLLS - 1


@pytest.mark.parametrize(
    ("error", "persistent", "rolls"), [(2, False, 3), (0.03, False, MOST_ROLLS), (0.03 / 5, None, 0)]
)
def test_a_one_off_error_is_decided_sooner_the_further_it_is_beyond_the_noise(error, persistent, rolls):
    verdict, trial = verdict_on(size=5000, one_off=1 + error, noise=0.001)
    assert (verdict.persistent, len(trial.rolls)) == (persistent, rolls)


@pytest.mark.parametrize(("error", "rolls"), [(0.2, 3 + 2), (0.6, MOST_ROLLS + 2)])
def test_a_one_off_error_within_ten_times_the_noise_is_no_fault(error, rolls):
    verdict, trial = verdict_on(size=5000, one_off=1 + error, noise=0.1)
    assert verdict.kind is None and len(trial.rolls) == rolls


def test_a_verdict_lies_on_its_own_side_of_the_threshold():
    verdict = verdict_on(fault=times(1.009))[0]
    assert verdict.as_rounding().excess == pytest.approx(1 / 3) and verdict.as_fault(noise=1.0).excess > 1
    assert verdict.as_rounding(noise=0.7).blind and verdict_on(fault=times(1.005))[0].excess == pytest.approx(0.5, 0.01)


class Fixed:
    """A step that gives the same gradients however it is computed again."""

    path = "float64"

    def __init__(self, observed, reference, unit=FLOAT32_UNIT):
        self.observed, self.reference = (
            {name: np.full(4, value) for name, value in side.items()} for side in (observed, reference)
        )
        self.unit, self.rolls = unit, 0

    def repeat(self):
        return self.observed

    def reroll(self, roll):
        self.rolls += 1
        return self.observed, self.reference

    def widened(self):
        return None

    blurred = widened


@pytest.mark.parametrize("size", [1e-9, 1, 1e9])
@pytest.mark.parametrize(
    ("observed", "reference", "negligible"), [(1e-7, 1e-16, True), (1e-4, 1e-16, False), (1e-7, -1e-7, False)]
)
def test_only_rounding_around_a_true_zero_is_negligible(size, observed, reference, negligible):
    trial = Fixed({"w": size, "b": size * observed}, {"w": size, "b": size * reference})
    weight, bias = judge(trial, ["w", "b"], Explained())
    assert (bias.negligible, bias.kind is None) == (negligible, negligible) and not weight.negligible


@pytest.mark.parametrize(("unit", "kind"), [(FLOAT32_UNIT, None), (2.0**-53, "zero")])
def test_a_gradient_that_underflows_float32_is_no_fault(unit, kind):
    assert judge(Fixed({"w": 0.0}, {"w": 1e-40}, unit), ["w"], Explained())[0].kind == kind


def test_a_gradient_on_one_side_only_is_a_fault_with_zeros_for_a_sample():
    trial = Fixed({"extra": 2.0, "lost reference": 1.0}, {"missing": 3.0, "lost reference": np.nan})
    missing, extra = judge(trial, ["missing", "extra", "neither", "lost reference"], Explained())
    assert (missing.kind, missing.gap.cosine, missing.sample) == ("zero", 0, ([0.0] * 4, [3.0] * 4))
    assert extra.kind and extra.sample == ([2.0] * 4, [0.0] * 4)


def test_a_sample_is_small_and_pairs_the_same_places():
    verdict, trial = verdict_on(size=100_000, fault=np.negative, noise=0)
    ours, theirs = with_sample(verdict, trial.observed, trial.reference).sample
    assert 128 < len(ours) <= 512 and ours == [-each for each in theirs]


@pytest.mark.parametrize(("growth", "paid"), [(2, False), (5, True)])
def test_remembered_noise_around_zero_is_judged_by_its_share_of_all_gradients(growth, paid):
    explained, (first, _) = Explained(), verdict_on(noise=2)
    explained.remember(first, total=100 * first.gap.distance)
    later = replace(first, gap=Gap(1.0, 1e-9, growth))
    assert (explained.recall(later, total=100) is None) == paid


def test_a_nan_is_a_fault_without_a_reroll():
    verdict, trial = verdict_on(fault=times(np.nan))
    assert (verdict.kind, verdict.persistent, trial.rolls) == ("nonfinite", True, [])


def test_a_16_bit_fault_is_named_as_float32_shows_it():
    verdict, _ = verdict_on(fault=times(1.09), noise=0.3, unit=BFLOAT16_UNIT, in_float32={"fault": times(1.09)})
    assert (verdict.gap.kind, verdict.kind) == ("diverged", "scale")


@pytest.mark.parametrize(("noise", "excess"), [(0.0, 200), (0.1, 2 / 0.3)])
def test_a_fault_is_plotted_against_the_floor_or_its_noise(noise, excess):
    assert verdict_on(fault=np.negative)[0].as_fault(noise).excess == pytest.approx(excess, 0.01)


def test_garbage_that_strikes_once_is_transient():
    assert verdict_on(one_off=1e20)[0].persistent is False
