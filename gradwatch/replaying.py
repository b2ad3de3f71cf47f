"""Tells user code that it is running inside a replay."""

from collections.abc import Iterator
from contextlib import contextmanager

# Not thread-local: frameworks run backward passes on threads of their own.
_replaying = False


def is_replaying() -> bool:
    """True while gradwatch runs your step again. Use it to guard side effects, never to change the loss."""
    return _replaying


@contextmanager
def replaying() -> Iterator[None]:
    global _replaying
    before = _replaying
    try:
        _replaying = True
        yield
    finally:
        _replaying = before
