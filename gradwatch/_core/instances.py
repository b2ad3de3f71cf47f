"""Finds objects that nothing hands to gradwatch, such as schedulers and data loaders."""

import gc
from collections.abc import Sized
from contextlib import suppress
from typing import TypeVar

from gradwatch._core.errors import NotCheckable, foreign

Kind = TypeVar("Kind")


def instances_of(kind: type[Kind]) -> list[Kind]:
    """It goes through the whole heap, so it is for rare use."""
    return [each for each in gc.get_objects() if issubclass(type(each), kind)]


def length_of(loader: Sized) -> int:
    """Zero for a stream, which has none."""
    with suppress(NotCheckable), foreign("its length"):
        return len(loader)
    return 0
