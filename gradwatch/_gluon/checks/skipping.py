"""Turns a path that cannot be taken into a gap."""

from collections.abc import Iterator
from contextlib import contextmanager

from gradwatch._core.checks import Result
from gradwatch._core.errors import NotCheckable
from gradwatch._core.records import Skipped
from gradwatch._gluon import arrays


@contextmanager
def skipping(path: str | None, result: Result) -> Iterator[None]:
    try:
        with arrays.kernel_errors("the replay"):
            yield
    except NotCheckable as reason:
        result.skipped.append(Skipped(str(reason), path))
