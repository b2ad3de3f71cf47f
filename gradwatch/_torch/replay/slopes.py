"""Tests a backward pass against its own forward pass, at training's precision.

For a direction v and an incoming gradient g,  <backward(g), v>  must equal  <g, f(x + v/2) - f(x - v/2)>.
v is taken as it was rounded, and the sums are in float64.
"""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count

import numpy as np
import torch
from torch import Tensor

from gradwatch._core.errors import NotCheckable, attempt
from gradwatch._numerics.differences import PATH
from gradwatch._numerics.gap import Gap, ratio
from gradwatch._numerics.tolerances import BLIND_NOISE, STEADY, half_steps, kernel_floor
from gradwatch._numerics.verdict import Verdict
from gradwatch._torch.recording import Gradients
from gradwatch._torch.tensors import flatten, is_inexact, laid_out_as, uniform

Forward = Callable[[Sequence[Tensor]], Sequence[Tensor | None]]

SCREENING_DIRECTIONS = 3
MEASURING_DIRECTIONS = 8
POOLED_DIRECTIONS = 8  # summed into one measurement, where a single one is mostly rounding
MOST_GROUPS = 6  # a compiled graph has hundreds of inputs, so they are tested in groups, and split on a disagreement
MOST_SPLITS = 6
MOST_SECONDS = 60  # well under the time for which other ranks wait


@dataclass(frozen=True)
class Claim:
    """A backward pass's answer to one incoming gradient."""

    incoming: Gradients
    gradients: Gradients


class Slopes:
    def __init__(self, forward: Forward, values: Sequence[Tensor], unit: float) -> None:
        self._forward, self._values, self._unit, self._seeds = forward, list(values), unit, count()

    def judge(self, claim: Claim, inputs: Sequence[int]) -> list[Verdict]:
        """A verdict for each input, named by its position."""
        self._splits, self._deadline = MOST_SPLITS, time.monotonic() + MOST_SECONDS
        dense = [
            index for index in inputs if self._values[index].layout == torch.strided and self._values[index].numel()
        ]
        with np.errstate(all="ignore"):  # a slope may be infinite, and then says nothing
            return list(self._judge_groups(claim, dense))

    def _judge_groups(self, claim: Claim, inputs: list[int]) -> Iterator[Verdict]:
        size = math.ceil(len(inputs) / MOST_GROUPS)
        for start in reversed(range(0, len(inputs), size or 1)):
            group = inputs[start : start + size]
            verdict = self._judge(claim, group)
            if verdict.kind and len(group) > 1 and self._splits:
                self._splits -= 1
                singles = list(self._judge_groups(claim, group))
                if any(each.kind for each in singles):
                    yield from singles
                    continue
            for index in group:
                yield Verdict(
                    str(index), PATH, verdict.gap, verdict.noise, verdict.allowance, verdict.kind, verdict.persistent
                )

    def _judge(self, claim: Claim, group: list[int]) -> Verdict:
        floor, best = kernel_floor(self._unit), Verdict("", PATH, Gap(0.0, 0.0, 0.0), math.inf, math.inf)
        best_aligned_step = None
        # A scalar loss hardly moves along a random direction, so the second kind follows the claimed gradient.
        for aligned in (False, True):
            for step in half_steps(self._unit):
                claimed, measured, rounding = self._measure(
                    claim, group, step, aligned, self._take(SCREENING_DIRECTIONS)
                )
                gap = Gap.between(claimed, measured)
                if gap.error < floor / 2 and (STEADY * rounding <= floor * gap.reference_norm or not gap.norm):
                    return Verdict("", PATH, gap, math.nan, floor)
                verdict = self._compare(claim, group, step, aligned)
                # Eight directions can pass the test of two step sizes by chance once in a thousand times.
                if verdict.kind and self._compare(claim, group, step, aligned).kind:
                    return verdict
                if not verdict.kind and verdict.noise < best.noise:
                    best, best_aligned_step = verdict, step if aligned else None
                if best.gap.error <= floor and best.noise <= floor:
                    return best
        if best_aligned_step and abs(best.gap.scale - 1) > floor:
            return attempt(lambda: self._pooled_fault(claim, group, best_aligned_step)) or best
        return best

    def _pooled_fault(self, claim: Claim, group: list[int], step: float) -> Verdict | None:
        """A 16-bit loss has too few digits for one slope, but its rounding averages out over many."""
        verdict = self._compare(claim, group, step, True, POOLED_DIRECTIONS)
        return verdict if verdict.kind and self._compare(claim, group, step, True, POOLED_DIRECTIONS).kind else None

    def _compare(self, claim: Claim, group: list[int], step: float, aligned: bool, pool: int = 1) -> Verdict:
        """A fault is the same at half the step, where curvature, kinks and rounding are not."""
        seeds, floor = self._take(MEASURING_DIRECTIONS * pool), kernel_floor(self._unit)
        measure = self._measure if pool == 1 else self._measure_pooled
        claimed, measured, rounding = measure(claim, group, step, aligned, seeds)
        claimed_half, measured_half, _ = measure(claim, group, step / 2, aligned, seeds)
        gap = Gap.between(claimed, measured)
        drift = float(np.linalg.norm((claimed - measured) - 2 * (claimed_half - measured_half)))
        if not math.isfinite(gap.distance + drift):
            return Verdict("", PATH, Gap(0.0, 0.0, 0.0), math.inf, math.inf)
        noise = ratio(max(drift / 2, rounding), max(gap.norm, gap.reference_norm))
        verdict = Verdict("", PATH, gap, noise, floor)
        is_linear = drift <= 0.3 * gap.reference_norm or not gap.reference_norm
        if gap.error > floor and gap.distance > max(2.5 * drift, STEADY * rounding) and is_linear:
            return verdict.as_fault(noise)
        # A slope that could not be measured to within a third says nothing.
        return (
            verdict.as_rounding(noise=noise if noise < BLIND_NOISE / 2 else math.inf)
            if gap.error > floor or noise > floor
            else verdict
        )

    def _take(self, number: int) -> list[int]:
        return [next(self._seeds) for _ in range(number)]

    def _measure_pooled(
        self, claim: Claim, group: list[int], step: float, aligned: bool, seeds: list[int]
    ) -> tuple[np.ndarray, np.ndarray, float]:
        """The steps differ, or a loss over many elements would round alike in every direction."""
        steps = step * np.linspace(0.5, 1.5, len(seeds))
        parts = [self._measure(claim, group, float(s), aligned, [seed]) for s, seed in zip(steps, seeds, strict=True)]
        claimed, measured, roundings = (np.ravel(each) for each in zip(*parts, strict=True))
        rounding = float(np.linalg.norm(roundings))
        # Where a slope spans only a few of the output's units, a bias of about this share stays in the mean.
        bias = 2 * ratio(rounding, float(np.linalg.norm(claimed))) ** 2
        claimed, measured = (each.reshape(-1, MEASURING_DIRECTIONS).sum(0) for each in (claimed, measured))
        return claimed, measured, max(rounding, bias * float(np.linalg.norm(claimed)))

    def _measure(
        self, claim: Claim, group: list[int], step: float, aligned: bool, seeds: list[int]
    ) -> tuple[np.ndarray, np.ndarray, float]:
        """For each direction the claimed and the measured change, and the size of the outputs' rounding in those."""
        claimed, measured, rounding = [], [], 0.0
        for seed in seeds:
            if time.monotonic() > self._deadline:
                raise NotCheckable(f"its finite differences take over {MOST_SECONDS} s. Try it on a smaller input.")
            directions = {
                i: step * _direction(self._values[i], claim.gradients.get(i) if aligned else None, i, seed)
                for i in group
            }
            changes, above, below = secant(self._forward, self._values, directions)
            claimed.append(sum(_dot(claim.gradients[i], changes[i]) for i in group if i in claim.gradients))
            total = 0.0
            for index, gradient in claim.incoming.items():
                high, low = (flatten(side[index]) for side in (above, below))  # type: ignore[arg-type]
                weights = flatten(gradient, high.device)
                counts = (weights != 0) & (high.isfinite() | (high != low))  # masks hold equal infinities
                total += float(torch.where(counts, weights * (high - low), 0).sum())
                rounding += float(torch.where(counts, weights * high, 0).square().sum())
            measured.append(total)
        return np.array(claimed), np.array(measured), 0.6 * self._unit * math.sqrt(rounding)


def secant(
    forward: Forward, values: Sequence[Tensor], directions: dict[int, Tensor]
) -> tuple[dict[int, Tensor], Sequence[Tensor | None], Sequence[Tensor | None]]:
    """The inputs' changes as they were rounded, and the outputs at both ends."""
    ends = [
        [laid_out_as(each, each + sign * directions[i]) if i in directions else each for i, each in enumerate(values)]
        for sign in (1, -1)
    ]
    changes = {index: (flatten(ends[0][index]) - flatten(ends[1][index])).nan_to_num(0) for index in directions}
    return changes, forward(ends[0]), forward(ends[1])


def typical_size(value: Tensor) -> Tensor:
    """The RMS, without masks and infinities."""
    sizes = value.abs().float()
    usable = sizes < 1e4
    rms = (torch.where(usable, sizes, 0).square().sum() / usable.sum().clamp(min=1)).sqrt()
    return torch.where(rms > 0, rms, 0.01)


def _direction(value: Tensor, gradient: Tensor | None, *seed: object) -> Tensor:
    """Each number moves in proportion to its own size, so none changes its sign or leaves its domain."""
    assert is_inexact(value)
    typical, sizes, draws = typical_size(value), value.abs().float(), uniform(value, *seed)
    sizes = torch.where(sizes < 1e30, sizes.minimum(2 * typical), 0) if bool(sizes.any()) else typical.expand_as(sizes)
    if gradient is None:
        return sizes * (draws + draws.sign()) / 2
    return sizes * (draws + 1) / 2 * gradient.to_dense().sgn().to(value.dtype).to(value.device)


def _dot(gradient: Tensor, change: Tensor) -> float:
    return float(flatten(gradient, change.device) @ change)
