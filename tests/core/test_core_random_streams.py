import random
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from gradwatch._core.random_streams import RandomStreams

GENERATOR = np.random.default_rng()


class Augmenter:
    def __init__(self):
        self.settings = SimpleNamespace(rng=np.random.RandomState())

    def __call__(self):
        return self.settings.rng.rand()


def closure():
    generators = {"noise": random.Random()}
    return lambda: generators["noise"].random()


DRAWS = {
    "Python's": lambda: random.random(),
    "NumPy's": lambda: np.random.normal(),
    "a global": lambda: GENERATOR.random(),
    "an attribute": Augmenter(),
    "a closure": closure(),
}


@pytest.mark.parametrize("name", DRAWS)
def test_a_draw_is_taken_back_even_after_an_error(name):
    streams, profiler = RandomStreams(), sys.getprofile()
    with pytest.raises(KeyError), streams.following():
        first, second = DRAWS[name](), DRAWS[name]()
        raise KeyError
    assert sys.getprofile() is profiler
    assert (DRAWS[name](), DRAWS[name]()) == (first, second) and first != second


def test_rewinding_gives_a_second_run_the_same_draws():
    streams = RandomStreams()
    with streams.following():
        first = DRAWS["a global"]()
        streams.rewind()
        second = DRAWS["a global"]()
    assert first == second


def test_another_threads_draws_are_not_taken_back():
    streams = RandomStreams()
    with ThreadPoolExecutor() as pool, streams.following():
        drawn = pool.submit(DRAWS["NumPy's"]).result()
    assert DRAWS["NumPy's"]() != drawn


def test_a_generator_without_a_state_is_passed_over():
    streams, system = RandomStreams(), random.SystemRandom()
    with streams.following():
        (lambda: system.getrandbits(8))()
        assert not streams.moved()
