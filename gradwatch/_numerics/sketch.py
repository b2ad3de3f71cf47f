"""A few numbers that stand for a tensor, so that two tensors can be compared though neither was kept.

A count sketch adds each element, with a sign, into one of a few buckets, both chosen by its index. It is linear, so
shards add up, and the distance of two sketches estimates that of their tensors. It is made in two stages: the flat
tensor is cut into rows of `WIDTH` that are added with signs, where the tensor lives, and the host does the rest.
"""

import math
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]

# Both are primes, so that the rows of no weight fall in with them.
WIDTH = 1021
PERIOD = 4093  # rows, after which the signs repeat
MOST_BUCKETS = 64  # a distance is then estimated within about a fifth
VALUES_PER_BUCKET = 16  # at least, or the sketch of a small tensor would give it away
SAMPLE = 1024
HASHED_COLUMNS = 1024  # of a row of floats; a row of integers is hashed whole


def mixed(numbers: Any) -> Any:
    """Scrambles int64 values, alike in NumPy and in torch."""
    numbers = (numbers ^ (numbers >> 31)) * 0x2545F4914F6CDD1D
    numbers = (numbers ^ (numbers >> 29)) * 0x5851F42D4C957F2D
    return numbers ^ (numbers >> 32)


@cache
def signs(count: int) -> NDArray[np.int8]:
    return np.where(mixed(np.arange(count, dtype=np.int64) + count * count) & 1, -1, 1).astype(np.int8)


def hashed_rows(bits: Any, columns: Any) -> Any:
    """The sum of a hash of each row. `bits` is an int64 matrix, and `columns` counts from 1 along its rows."""
    return mixed(mixed(bits + mixed(columns)).sum(1)).sum()


def sample_stride(count: int) -> int:
    return count // SAMPLE | 1


def summed_axes(rank: int) -> tuple[int, ...]:
    """Those that a split of the batch may change. Below four dimensions, the batch may be any but the last."""
    return (0,) if rank in (1, 4, 5) else tuple(range(rank - 1))


@dataclass(frozen=True, eq=False)
class Sketch:
    count: float
    """The values that went in. Sums are compared as means, so a tensor that every rank holds may go in many times."""
    squares: float
    sums: Floats

    @classmethod
    def of_folded(cls, folded: Floats, squares: float, count: float, whole: int) -> "Sketch":
        """From the first stage's sum, for `count` values of a tensor that has `whole`."""
        buckets = min(MOST_BUCKETS, 2 ** (max(whole // VALUES_PER_BUCKET, 1).bit_length() - 1))
        sums = np.bincount(np.arange(len(folded)) % buckets, folded * signs(WIDTH)[: len(folded)], buckets)
        return cls(count, squares, sums.astype(np.float64))

    @classmethod
    def of(cls, values: Floats, share: float = 1.0, whole: int = 0) -> "Sketch":
        """`share` of the values are this shard's, and the others are zero. `whole` counts those that were summed."""
        flat = values.astype(np.float64).ravel()
        return cls.of_folded(_fold(flat), float(np.einsum("i,i", flat, flat)), share * flat.size, whole or flat.size)

    def __add__(self, other: "Sketch") -> "Sketch":
        buckets = min(len(self.sums), len(other.sums))
        return Sketch(self.count + other.count, self.squares + other.squares, self._in(buckets) + other._in(buckets))

    def times(self, factor: float) -> "Sketch":
        return Sketch(self.count, self.squares * factor * factor, self.sums * factor)

    def in_at_most(self, buckets: int) -> "Sketch":
        """With none, it can still be compared with a tensor whose values are in another order."""
        return Sketch(self.count, self.squares, self._in(min(buckets, len(self.sums))))

    def _in(self, buckets: int) -> Floats:
        return self.sums.reshape(-1, buckets).sum(0) if buckets else self.sums[:0]

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.squares + self.sums.sum())

    @property
    def mean(self) -> float:
        return float(self.sums.sum() / (self.count or 1))

    @property
    def size(self) -> float:
        """The root of the mean square."""
        return math.sqrt(self.squares / self.count) if self.count else 0.0

    def distance(self, other: "Sketch", least_size: float = 0.0) -> float:
        """Over the larger one's size, so at most 2. It is 1 if just one has a NaN or an Inf, and 0 if both have."""
        if not (self.is_finite and other.is_finite):
            return float(self.is_finite or other.is_finite)
        buckets = min(len(self.sums), len(other.sums))
        root = math.sqrt(min(self.count, other.count))
        ours, theirs = (each._in(buckets) * root / (each.count or 1) for each in (self, other))
        size = max(self.size, other.size, least_size, math.hypot(*ours), math.hypot(*theirs))
        return max(math.hypot(*(ours - theirs)), abs(self.size - other.size)) / size if size else 0.0


def _fold(flat: Floats) -> Floats:
    """The first stage, on the host."""
    rows = len(flat) // WIDTH
    if not rows:
        return flat if signs(PERIOD)[0] > 0 else -flat
    row_signs = signs(PERIOD)[np.arange(rows + 1) % PERIOD]
    folded: Floats = np.einsum("r,rc->c", row_signs[:rows], flat[: rows * WIDTH].reshape(rows, WIDTH), dtype=np.float64)
    folded[: len(flat) % WIDTH] += row_signs[rows] * flat[rows * WIDTH :]
    return folded
