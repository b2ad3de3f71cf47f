"""Backward stability: a right kernel gives the exact result for inputs within a few roundings of those it got.

    exact = kernel(inputs in float64)
    noise = |kernel(inputs moved by one rounding, in float64) - exact| + unit * |exact|

The error is held against that noise over the whole tensor, and in each row and column, since a real bug often lives in
one tile. A tensor's columns are its last dimension. Saved tensors are inputs like any other, so saturation and
cancellation show up in the noise.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from gradwatch._numerics.gap import Gap
from gradwatch._numerics.tolerances import MARGIN, floor
from gradwatch._numerics.verdict import Compared, Fault, decide

LINE_MARGIN = 2  # for the floor and the noise of one line, as the worst of thousands is taken
LISTED_LINES = 4
Sums = NDArray[np.float64]


@dataclass(frozen=True)
class Profile:
    """The sums of a tensor's squares along each row and each column. A vector is one row and one column."""

    rows: Sums
    columns: Sums

    @classmethod
    def of(cls, squares: Sums) -> "Profile":
        matrix = squares.reshape(-1, squares.shape[-1]) if squares.ndim > 1 else squares.sum().reshape(1, 1)
        return cls(matrix.sum(1), matrix.sum(0))

    @property
    def norm(self) -> float:
        return math.sqrt(self.rows.sum())


@dataclass(frozen=True)
class Residual:
    """One result of a kernel against the exact one."""

    observed_norm: float
    exact: Profile
    error: Profile
    noise: Profile

    @property
    def gap(self) -> Gap:
        return Gap(self.observed_norm, self.exact.norm, self.error.norm)


def judge(name: str, path: str, residual: Residual, unit: float) -> Compared:
    verdict = decide(name, path, residual.gap, unit, residual.noise.norm)
    if verdict.gap.error <= floor(unit):  # however large the noise, so small an error has been ruled out
        verdict = replace(verdict, allowance=floor(unit))
    exact = residual.exact
    error = residual.error
    noise = residual.noise
    rows = _wrong_lines(exact.rows, error.rows, noise.rows, unit)
    columns = _wrong_lines(exact.columns, error.columns, noise.columns, unit)
    if not (verdict.kind or rows.any() or columns.any()):
        return verdict
    place = _place(rows, error.rows, noise.rows, "row") or _place(columns, error.columns, noise.columns, "column")
    kind = "diverged" if place else verdict.kind or "diverged"
    return Fault(name, path, verdict.gap, verdict.noise, verdict.allowance, unit, place, kind)


def _wrong_lines(exact: Sums, error: Sums, noise: Sums, unit: float) -> NDArray[np.bool_]:
    """Adding the mean keeps a line that is nearly zero from deciding."""
    allowed = np.maximum(floor(unit) ** 2 * (exact + exact.mean()), MARGIN**2 * (noise + noise.mean()))
    return np.asarray(error > LINE_MARGIN**2 * allowed)


def _place(wrong: NDArray[np.bool_], error: Sums, noise: Sums, noun: str) -> str:
    """Empty unless a minority of the lines holds nearly all the error."""
    if not wrong.any():
        return ""
    # A line with small values may be just as wrong and stay under its allowance.
    lines = np.flatnonzero(wrong | (error > np.maximum(100 * np.median(error), MARGIN**2 * noise)))
    count = len(lines)
    total = len(wrong)
    if 2 * count > total or error[lines].sum() < 0.9 * (error - noise).clip(min=0).sum():
        return ""
    first = int(lines[0])
    last = int(lines[-1])
    if count == 1:
        return f"{noun} {first} of {total}"
    if last - first + 1 == count:
        ends = {total - 1: f"the last {count} of {total} {noun}s", count - 1: f"the first {count} of {total} {noun}s"}
        return ends.get(last, f"{noun}s {first} to {last} of {total}")
    listed = ", ".join(map(str, lines[:LISTED_LINES])) + (", ..." if count > LISTED_LINES else "")
    return f"{count} of {total} {noun}s ({listed})"
