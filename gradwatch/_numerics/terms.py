"""Adds up the ranks' terms of a slope.

Where several ranks compute the same loss, programs follow one of two conventions. In Megatron and DTensor each copy
of a tensor carries the whole gradient, so equal terms count once. Under DDP each carries that of its own rank's loss.
"""

import enum
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

DIRECTIONS = 4
ALIKE = 0.01  # copies differ by rounding on a GPU, whose sums come in any order


class Counting(enum.Enum):
    ONCE = enum.auto()
    EVERY_RANK = enum.auto()


class Term(NamedTuple):
    """One rank's part of <gradient, direction>."""

    slopes: tuple[float, ...]
    size: float
    """What an unrelated gradient of the same norm would give."""
    marks: tuple[tuple[float, ...], tuple[float, ...]]
    """Digests of the gradient and of the direction, by which copies are known."""
    place: Hashable = ()
    """Terms in different places are no copies of each other."""

    def is_copy_of(self, other: "Term") -> bool:
        if math.dist(self.slopes, other.slopes) > ALIKE * max(self.size, math.hypot(*self.slopes)):
            return False
        return all(map(are_alike, self.marks, other.marks))


def are_alike(one: tuple[float, ...], other: tuple[float, ...]) -> bool:
    return math.dist(one, other) <= ALIKE * math.hypot(*one)


def counted(terms: Iterable[Term], counting: Counting) -> list[Term]:
    if counting is Counting.EVERY_RANK:
        return list(terms)
    by_place = defaultdict[Hashable, list[Term]](list)
    for term in dict.fromkeys(terms):
        by_place[term.place].append(term)
    return [term for group in by_place.values() for term in _without_copies(group)]


def _without_copies(terms: list[Term]) -> list[Term]:
    kept: list[Term] = []
    for term in sorted(terms):
        if not any(map(term.is_copy_of, _near(term, kept))):
            kept.append(term)
    return kept


def _near(term: Term, ascending: list[Term]) -> Iterator[Term]:
    """So that a thousand ranks are not compared pair by pair."""
    least = term.slopes[0] - ALIKE * max(term.size, math.hypot(*term.slopes))
    for other in reversed(ascending):
        if other.slopes[0] < least:
            return
        yield other


def total(terms: list[Term]) -> tuple[NDArray[np.float64], float]:
    """The slopes, and the size against which to measure their error."""
    slopes = np.sum([term.slopes for term in terms], axis=0)
    return slopes, max(math.hypot(*(term.size for term in terms)), root_mean_square(slopes))


def root_mean_square(slopes: NDArray[np.float64]) -> float:
    return math.sqrt(float(np.mean(np.square(slopes))))
