"""A disk, a server or a logger that fails is a gap in the logs, and no bug of gradwatch's."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from gradwatch._core.errors import NotCheckable, contained, foreign
from gradwatch._core.records import Notice

Notify = Callable[[Notice], object]


@contextmanager
def tolerated(doing: str, remedy: str, report: Notify) -> Iterator[None]:
    with contained(doing, report):
        try:
            with foreign(doing):
                yield
        except NotCheckable as error:
            report(Notice(f"{error} {remedy}", key=doing))
