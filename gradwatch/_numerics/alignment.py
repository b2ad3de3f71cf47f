"""Whether a loss's targets are a model's input tokens at an offset, and where position ids start a new document."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]
LEAST_AGREEMENT = 0.9  # a few inputs may be replaced, as by word dropout
LEAST_BITS = 20  # of evidence, so that chance does not pass for an offset
MOST_OFFSETS = 32


@dataclass(frozen=True)
class Alignment:
    """`targets[row, column]` is `tokens[row, column + offset]`. A negative target is one that the loss ignores."""

    tokens: Integers
    targets: Integers
    offsets: list[int]
    """The nearest to 1 comes first. Periodic data has several."""

    def candidates(self, is_active: NDArray[np.bool_]) -> list[tuple[int, int]]:
        """The rows and columns of the targets that have tokens other than padding before them and after them."""
        rows, columns = np.nonzero(is_active)
        places = columns + self.offsets[0]
        inside = (places >= 2) & (places < self.tokens.shape[1] - 2)
        rows = rows[inside]
        columns = columns[inside]
        places = places[inside]
        own, following, after = (self.tokens[rows, places + ahead] for ahead in range(3))
        usable = (own == self.targets[rows, columns]) & (own != following) & (following != after)
        return list(zip(rows[usable].tolist(), columns[usable].tolist(), strict=True))


def align(tokens: Integers, targets: Integers) -> Alignment | None:
    """Both have a sequence in each row. Only targets that differ from the one before count, so padding does not."""
    counts = targets >= 0
    counts[:, 1:] &= targets[:, 1:] != targets[:, :-1]
    rows, columns = np.nonzero(counts)
    if len(rows) < 3:
        return None
    values = targets[rows, columns]
    bits = math.log2(len(np.unique(values)))
    offsets: set[int] = set()
    for anchor in (len(rows) // 3, len(rows) // 2, 2 * len(rows) // 3):
        offsets.update((np.flatnonzero(tokens[rows[anchor]] == values[anchor]) - columns[anchor]).tolist())
    agreements = {}
    for offset in sorted(offsets, key=lambda each: (abs(each - 1), each))[:MOST_OFFSETS]:
        inside = (columns + offset >= 0) & (columns + offset < tokens.shape[1])
        if inside.sum() * bits >= LEAST_BITS and inside.mean() >= 0.5:
            agreements[offset] = np.mean(tokens[rows[inside], columns[inside] + offset] == values[inside])
    least = max([LEAST_AGREEMENT, *agreements.values()])
    best = [offset for offset, agreement in agreements.items() if agreement >= least]
    return Alignment(tokens, targets, best) if best else None


def document_starts(positions: Integers) -> NDArray[np.bool_]:
    """Where position ids that count up fall back, and count up again. Padding does not count up."""
    steps = np.diff(positions)
    restarts = (positions[:, 1:] == positions.min(1, keepdims=True)) | (positions[:, 1:] == positions[:, :1])
    starts = np.zeros(positions.shape, bool)
    counts_up = (steps == 1).sum() > 2 * (steps < 0).sum() and np.ptp(positions) >= 3
    if counts_up and ((steps == 1) | (steps == 0) | restarts).all():
        starts[:, 2:-1] = (steps[:, :-2] == 1) & (steps[:, 1:-1] < 0) & (steps[:, 2:] == 1)
    return starts
