"""Turns a path that cannot be taken into a gap."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from gradwatch._core.checks import Result
from gradwatch._core.errors import NotCheckable
from gradwatch._gluon import arrays
from gradwatch._numerics.verdict import Unchecked


@contextmanager
def skipping(path: str | None, result: Result, names: Iterable[str] = ()) -> Iterator[None]:
    """`names` are the parameters whose coverage depends on the work."""
    try:
        with arrays.kernel_errors("the replay"):
            yield
    except NotCheckable as reason:
        result.verdicts.append(Unchecked(str(reason), tuple(names), path))
