"""The two boundaries at which errors stop: `contained` around gradwatch's own work, `foreign` around other people's."""

import os
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import TypeVar

from gradwatch._core.records import GradientError, Notice

Value = TypeVar("Value")


class NotCheckable(Exception):
    """Something cannot be checked. The text gives the reason and the remedy."""


@contextmanager
def contained(doing: str, report: Callable[[Notice], object]) -> Iterator[None]:
    """Keeps a failure out of the training, and reports it: as a gap, or else as gradwatch's own bug."""
    try:
        yield
    except Exception as error:
        contain(error, doing, report)


def contain(error: Exception, doing: str, report: Callable[[Notice], object]) -> None:
    """`contained`, for the `except` clause of code that runs once for each operator."""
    if isinstance(error, GradientError) or is_interruption(error):
        raise error
    if isinstance(error, NotCheckable):
        notice = Notice(f"{doing} was left out: {error}", key=f"{doing} {str(error)[:30]}")
    elif is_out_of_memory(error):
        notice = Notice(f"{doing} ran out of memory, and was given up. Free some memory, or use a smaller batch.")
    elif os.environ.get("GRADWATCH_DEBUG") == "1":
        raise error
    else:
        text = (
            f"{doing} failed with {describe_error(error)}. That is a bug in gradwatch, not in your code, and training "
            "goes on. GRADWATCH_DEBUG=1 gives the traceback for a bug report."
        )
        notice = Notice(text, "internal_error", key=doing)
    traceback.clear_frames(error.__traceback__)  # they hold the failed work's tensors
    for frame, _line in traceback.walk_tb(error.__traceback__):
        _ = frame.f_locals  # before Python 3.13, this empties the copy that `is_interruption` left on the frame
    report(notice)


@contextmanager
def foreign(what: str) -> Iterator[None]:
    """Around an operator or user code that runs on another path. It may well refuse, and that is a gap."""
    try:
        yield
    except Exception as error:
        if isinstance(error, NotCheckable) or is_interruption(error) or is_out_of_memory(error):
            raise
        raise NotCheckable(f"{what} failed with {describe_error(error)}.") from error


def attempt(work: Callable[[], Value]) -> Value | None:
    """None if `work` cannot be done, for callers that have another way."""
    try:
        return work()
    except NotCheckable:
        return None


def within_memory(work: Callable[[], Value]) -> Value | None:
    """None if `work` runs out of memory, for callers that have a smaller way."""
    try:
        return work()
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        return None


def is_out_of_memory(error: BaseException) -> bool:
    words = ("out of memory", "allocate memory", "bad_alloc")
    return isinstance(error, MemoryError) or any(each in str(error) for each in words)


def is_interruption(error: BaseException) -> bool:
    """Whether a signal handler raised it. Python calls one with the frame that it interrupts."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        code = frame.f_code
        if frame.f_back is not None and not frame.f_globals.get("__name__", "").startswith("gradwatch."):
            given = [frame.f_locals.get(name) for name in code.co_varnames[: code.co_argcount + 1]]
            given += [item for each in given if type(each) is tuple for item in each]
            if any(type(each) is FrameType and each is frame.f_back for each in given):
                return True
    return False


def describe_error(error: BaseException) -> str:
    lines = str(error).strip().splitlines() or [""]
    # MXNet starts with its C++ stack, whose lines are indented.
    gist = next((line for line in lines if not line.startswith(("Traceback", " "))), lines[-1])
    return f"{type(error).__name__}: {gist[:300].rstrip('.')}"
