import functools
import signal
import weakref

import pytest

from gradwatch import GradientError
from gradwatch._core.errors import NotCheckable, attempt, contained, describe_error, foreign


def notices_of(error):
    notices = []
    with contained("the check", notices.append):
        raise error
    return notices


def test_a_bug_is_raised_when_debugging_and_else_said_as_gradwatchs_own(monkeypatch):
    with pytest.raises(KeyError):
        notices_of(KeyError("slot"))
    monkeypatch.delenv("GRADWATCH_DEBUG")
    (notice,) = notices_of(KeyError("slot"))
    assert notice.code == "internal_error" and "KeyError: 'slot'. That is a bug in gradwatch" in notice


@pytest.mark.parametrize(
    ("error", "words"),
    [
        (NotCheckable("no kernel."), "the check was left out: no kernel."),
        (MemoryError(), "ran out of memory"),
        (RuntimeError("CUDA out of memory. Tried to allocate 2 GiB"), "ran out of memory"),
        (RuntimeError("DefaultCPUAllocator: can't allocate memory"), "ran out of memory"),
    ],
)
def test_a_gap_is_a_notice_even_when_debugging(error, words):
    (notice,) = notices_of(error)
    assert notice.code == "unchecked" and words in notice


@pytest.mark.parametrize("error", [GradientError([]), KeyboardInterrupt(), SystemExit()])
def test_what_is_meant_to_end_the_run_does(error, monkeypatch):
    monkeypatch.delenv("GRADWATCH_DEBUG")
    with pytest.raises(type(error)):
        notices_of(error)


def test_failed_work_is_freed_though_its_error_is_still_held():
    class Tensor:
        pass

    def work():
        references.append(weakref.ref(tensor := Tensor()))
        raise error if tensor else AssertionError

    references, error = [], MemoryError()
    with contained("the check", print):
        work()
    assert references[0]() is None


def test_other_peoples_errors_become_gaps_with_their_cause():
    with pytest.raises(NotCheckable, match=r"^fft failed with ValueError: no float64\.$") as raised, foreign("fft"):
        raise ValueError("no float64.\nmore")
    assert isinstance(raised.value.__cause__, ValueError)


@pytest.mark.parametrize("error", [MemoryError(), NotCheckable("as it was")])
def test_foreign_does_not_wrap_what_has_its_own_message(error):
    with pytest.raises(type(error)) as raised, foreign("fft"):
        raise error
    assert raised.value is error


def test_attempt_gives_none_for_a_gap_only():
    def refuse():
        raise NotCheckable

    assert attempt(refuse) is None and attempt(lambda: 3) == 3
    with pytest.raises(ZeroDivisionError):
        attempt(lambda: 1 / 0)


def plain(number, frame):
    raise TimeoutError


class Job:
    def method(self, number, frame):
        raise TimeoutError


def with_context(context, number, frame):
    raise TimeoutError


@pytest.mark.parametrize(
    "handler", [plain, Job().method, lambda *args: plain(0, None), functools.partial(with_context, "job")]
)
def test_a_signal_handlers_error_passes_both_boundaries(handler, monkeypatch):
    monkeypatch.delenv("GRADWATCH_DEBUG")
    before = signal.signal(signal.SIGTERM, handler)
    try:
        with pytest.raises(TimeoutError), contained("the check", pytest.fail), foreign("an operator"):
            signal.raise_signal(signal.SIGTERM)
    finally:
        signal.signal(signal.SIGTERM, before)


def test_the_same_function_called_in_the_ordinary_way_is_no_interruption():
    with pytest.raises(NotCheckable), foreign("an operator"):
        plain(0, None)


def test_an_error_is_described_in_one_short_line():
    assert describe_error(RuntimeError("Traceback:\n  frame\nshapes differ")) == "RuntimeError: shapes differ"
    assert describe_error(RuntimeError("Traceback:\n  frame\nno shape\ninputs:")) == "RuntimeError: no shape"
    assert len(describe_error(ValueError("x" * 5000))) < 320
