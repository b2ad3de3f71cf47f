"""Keeps signal handlers from running while a replay has the model's state swapped out."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

# Ctrl-C, and the signals on which cluster jobs save a checkpoint.
_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2") if hasattr(signal, name)]


@contextmanager
def deferred() -> Iterator[None]:
    """Handlers run when the block ends. The same signal a second time is delivered at once, in case it hangs."""
    on_main_thread = threading.current_thread() is threading.main_thread()
    handlers = {n: handler for n in _SIGNALS if on_main_thread and callable(handler := signal.getsignal(n))}
    pending: list[int] = []

    def hold(number: int, frame: FrameType | None) -> None:
        if number in pending:
            pending.remove(number)
            handlers[number](number, frame)
        else:
            pending.append(number)

    try:
        for number in handlers:
            signal.signal(number, hold)
        yield
    finally:
        for number, handler in reversed(handlers.items()):
            signal.signal(number, handler)
        for number in pending:
            handlers[number](number, None)
