"""Finds objects that nothing hands to gradwatch, such as schedulers and data loaders."""

import gc
from collections.abc import Iterator, Sized
from contextlib import suppress
from typing import TypeVar

from gradwatch._core.errors import NotCheckable, foreign

Kind = TypeVar("Kind")


def instances_of(kind: type[Kind]) -> list[Kind]:
    """It goes through the whole heap, so it is for rare use."""
    return [each for each in gc.get_objects() if issubclass(type(each), kind)]


def lengths_of(kind: type[Sized]) -> Iterator[int]:
    for each in instances_of(kind):
        with suppress(NotCheckable), foreign("its length"):  # a stream has none
            yield len(each)
