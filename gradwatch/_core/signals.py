"""Holds signals back while user code runs again, since what a handler changed then would be put back."""

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any


@contextmanager
def deferred() -> Iterator[None]:
    """Handlers run when the block ends. The same signal a second time is delivered at once, in case it hangs."""
    numbers = signal.valid_signals() if threading.current_thread() is threading.main_thread() else set()
    handlers: dict[int, Callable[..., Any]] = {
        number: handler for number in numbers if callable(handler := signal.getsignal(number))
    }
    pending: list[int] = []

    def hold(number: int, frame: FrameType | None) -> None:
        if number in pending:
            pending.remove(number)
            _deliver(handlers[number], number)
        else:
            pending.append(number)

    try:
        for number in handlers:
            signal.signal(number, hold)
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        with ExitStack() as each_even_if_one_raises:
            for number in reversed(pending):
                each_even_if_one_raises.callback(_deliver, handlers[number], number)


def _deliver(handler: Callable[..., Any], number: int) -> None:
    handler(number, sys._getframe())  # `errors.is_interruption` knows a handler by this argument
