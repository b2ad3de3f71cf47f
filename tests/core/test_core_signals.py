import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from gradwatch._core.errors import contained
from gradwatch._core.signals import deferred


@pytest.fixture
def handled():
    numbers = []
    before = {
        n: signal.signal(n, lambda number, frame: numbers.append(number)) for n in (signal.SIGTERM, signal.SIGINT)
    }
    yield numbers
    for number, handler in before.items():
        signal.signal(number, handler)


def test_handlers_run_in_order_after_the_block_and_are_put_back(handled):
    handler = signal.getsignal(signal.SIGTERM)
    with deferred():
        signal.raise_signal(signal.SIGTERM)
        signal.raise_signal(signal.SIGINT)
        assert not handled
    assert handled == [signal.SIGTERM, signal.SIGINT] and signal.getsignal(signal.SIGTERM) is handler


def test_a_second_signal_is_not_held_back(handled):
    with deferred():
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)
        assert handled == [signal.SIGINT]


def test_a_handlers_error_gets_through_and_the_other_handler_still_runs(handled, monkeypatch):
    monkeypatch.delenv("GRADWATCH_DEBUG")
    signal.signal(signal.SIGTERM, lambda number, frame: 1 / 0)
    with pytest.raises(ZeroDivisionError), contained("a replay", pytest.fail), deferred():
        signal.raise_signal(signal.SIGTERM)
        signal.raise_signal(signal.SIGINT)
    assert handled == [signal.SIGINT]


def test_another_thread_leaves_the_handlers_alone(handled):
    def handler_inside():
        with deferred():
            return signal.getsignal(signal.SIGTERM)

    with ThreadPoolExecutor() as pool:
        assert pool.submit(handler_inside).result() is signal.getsignal(signal.SIGTERM)
