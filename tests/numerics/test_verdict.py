"""The verdict on made-up gradients whose noise and faults are known exactly."""

from dataclasses import dataclass, field

import numpy as np
import pytest

from gradwatch._numerics.gap import Gap
from gradwatch._numerics.tolerances import FLOAT32_UNIT
from gradwatch._numerics.verdict import REMEMBERED_CHECKS, Explained, judge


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
