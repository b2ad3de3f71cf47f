import math

import numpy as np
import pytest

from gradwatch._core.spikes import LEAST_HISTORY, Spikes, spike_notice


def spikes_in(norms):
    spikes = Spikes()
    return {step: factor for step, norm in enumerate(norms) if (factor := spikes.factor(norm))}


def noisy(count, spread=0.2):
    return np.exp(spread * np.random.default_rng(0).normal(size=count))


@pytest.mark.parametrize("spread", [0.1, 0.5, 1.5])
@pytest.mark.parametrize("trend", [-0.002, 0, 0.002])
def test_noise_and_drift_are_no_spike(spread, trend):
    assert not spikes_in(noisy(10_000, spread) * np.exp(trend * np.arange(10_000)))


@pytest.mark.parametrize("level", [1e-12, 1, 1e9])
def test_a_jump_is_found_at_any_level_and_so_is_the_next(level):
    norms = level * noisy(300)
    norms[[100, 105, 200, 250]] = level * np.array([1000, 30, 7, 1e-6])
    assert spikes_in(norms) == pytest.approx({100: 1000, 105: 30}, rel=0.1)


def test_the_first_steps_have_no_level():
    assert not spikes_in([1.0] * (LEAST_HISTORY - 1) + [100.0]) and spikes_in([1.0] * LEAST_HISTORY + [100.0])


def test_a_lasting_rise_soon_becomes_the_level():
    assert list(spikes_in(noisy(400) * np.repeat([1, 100], 200))) == [200, 201, 202]


def test_norms_without_a_logarithm_are_passed_over():
    assert list(spikes_in([1.0] * 30 + [0.0, math.nan, math.inf] * 30 + [1.0, 50.0])) == [121]


def test_the_notice_names_what_carries_the_spike_without_overflow():
    notice = spike_notice(9, 40.0, ["a", "b", "c"], np.array([3e200, 1e199, 4e200]))
    assert (notice.code, notice.step, notice.parameters) == ("spike", 9, ("c", "a"))
    assert "40 times" in notice and "c (64%), a (36%)" in notice
