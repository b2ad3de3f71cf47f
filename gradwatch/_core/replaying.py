"""Tells user code that gradwatch, not training, is running it."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

_threads: list[int | None] = []


def is_replaying() -> bool:
    """True while gradwatch runs some of your code again. Use it to guard side effects, never to change the loss."""
    return bool(_threads) and (threading.get_ident() in _threads or None in _threads)


@contextmanager
def replaying(all_threads: bool = False) -> Iterator[None]:
    """`all_threads` is for a framework that runs user code on threads of its own."""
    entry = None if all_threads else threading.get_ident()
    _threads.append(entry)
    try:
        yield
    finally:
        _threads.remove(entry)
