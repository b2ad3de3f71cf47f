"""Compares an optimizer's step with those of its copies, and tells a fault from the algorithm's own rounding."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import count
from typing import Any

import torch
from torch import Tensor

from gradwatch._core.errors import attempt
from gradwatch._numerics.gap import norm
from gradwatch._numerics.tolerances import FLOAT32_UNIT, MARGIN, jitter
from gradwatch._numerics.update import judge_update
from gradwatch._numerics.verdict import Compared
from gradwatch._torch.replay.calls import Roll
from gradwatch._torch.replay.optimizer import OptimizerCopy, Sample
from gradwatch._torch.replay.paths import FLOAT64, TRAINING
from gradwatch._torch.tensors import flatten, is_finite, map_tensors

LARGE_GRADIENT = 64.0  # its square, averaged over many steps, is still above bfloat16's epsilon
OWN_ROLLS = 6
Samples = Mapping[str, Sample]
Part = str | None
"""A key of the optimizer's state, or None for the weight."""


class OptimizerTrial:
    def __init__(self, twin: OptimizerCopy, before: Samples, after: Samples) -> None:
        self._twin = twin
        self._before = before
        self._after = after
        self._jitter = 2 * jitter(max(each.unit for each in before.values()))
        self._own_rolls: dict[int, tuple[Samples, Samples]] = {}
        self.expected = twin.step(before, FLOAT64)

    def verdicts(self, name: str) -> dict[Part, Compared]:
        return dict(self._compare(name, self._after, self.expected, lambda: self._rerolled))

    def is_own_rounding(self, name: str, verdicts: Mapping[Part, Compared]) -> bool:
        """Whether plain copies in training's dtype show that its rounding explains the distance to float64."""
        # Float16's range is so narrow that ordinary gradients underflow, which is a fault of the setup.
        if self._before[name].weight.dtype == torch.float16 or not self._plain:
            return False
        is_reproduced = not any(verdict.kind for _, verdict in self._compare(name, self._after, self._plain))
        return all(
            (is_reproduced and self._needs_small_gradients(name, part, verdict.gap.distance))
            or self._is_unsteady(name, part, verdict.gap.distance)
            for part, verdict in verdicts.items()
            if verdict.kind
        )

    def _needs_small_gradients(self, name: str, part: Part, distance: float) -> bool:
        """Those may underflow, or meet an epsilon that is taken from the dtype."""
        if not self._on_large_gradients:
            return False
        left = dict(self._compare(name, *self._on_large_gradients)).get(part)
        return left is not None and not left.kind and MARGIN * left.gap.distance < distance

    def _is_unsteady(self, name: str, part: Part, distance: float) -> bool:
        """As are the sign of a difference that is zero in truth, and the eigenvectors of a singular matrix."""
        usual = _movement(self._before[name], (self._plain or {})[name], part)
        rolls = filter(None, (attempt(partial(self._roll_in_own_dtype, roll)) for roll in range(1, OWN_ROLLS + 1)))
        movements = (_movement(start[name], end[name], part) for start, end in rolls)
        return any(MARGIN * norm(each - usual) > distance for each in movements)

    @cached_property
    def _rerolled(self) -> list[Samples]:
        return [self._twin.step(self._before, FLOAT64, Roll(roll, self._jitter)) for roll in (1, 2, 3)]

    @cached_property
    def _plain(self) -> Samples | None:
        return attempt(partial(self._twin.step, self._before, TRAINING))

    @cached_property
    def _on_large_gradients(self) -> tuple[Samples, Samples] | None:
        def enlarged(sample: Sample) -> Sample:
            return replace(sample, gradient=torch.full_like(sample.gradient, LARGE_GRADIENT).copysign(sample.gradient))

        def steps() -> tuple[Samples, Samples]:
            large = {name: enlarged(each) for name, each in self._before.items()}
            return self._twin.step(large, TRAINING), self._twin.step(large, FLOAT64)

        return attempt(steps)

    def _roll_in_own_dtype(self, roll: int) -> tuple[Samples, Samples]:
        """Before and after a step from jittered weights and state."""
        if roll in self._own_rolls:  # caching the bound method would make a cycle, which keeps device memory
            return self._own_rolls[roll]
        seeds = count(roll << 16)

        def moved(tensor: Tensor) -> Tensor:  # a single number may count the steps
            return Roll(next(seeds), self._jitter).moved(tensor) if tensor.numel() > 1 else tensor

        start = {
            name: replace(each, weight=moved(each.weight), state=map_tensors(moved, dict(each.state)))
            for name, each in self._before.items()
        }
        return self._own_rolls.setdefault(roll, (start, self._twin.step(start, TRAINING, Roll(roll, self._jitter))))

    def _compare(
        self, name: str, observed: Samples, expected: Samples, rerolled: Callable[[], Sequence[Samples]] = tuple
    ) -> Iterator[tuple[Part, Compared]]:
        """The weight, and each tensor of the state. 16-bit weights often have state of their own."""
        before = self._before[name]
        after = observed[name]

        def spread(part: Part) -> float:
            center = flatten(_value(expected[name], part))
            rolled = max((norm(flatten(_value(each[name], part)) - center) for each in rerolled()), default=0.0)
            # A step may round a value several times. In 16 bits, allowing for that would hide whole updates.
            return rolled + min(after.unit, FLOAT32_UNIT) * norm(center)

        parts: list[Part] = [None]
        if after.unit <= FLOAT32_UNIT and not self._twin.drew:
            parts += after.state
        for part in parts:
            ours = _value(after, part)
            theirs = _value(expected[name], part)
            if not (isinstance(ours, Tensor) and isinstance(theirs, Tensor) and ours.shape == theirs.shape):
                continue
            if part is None or (ours.dtype == after.weight.dtype and ours.numel() > 1 and is_finite([theirs])):
                flat = flatten(ours)
                if part is None or float(flat.abs().max()) > 1e-30:  # a second moment may underflow
                    origin = _origin(before, part, ours)
                    yield part, judge_update(name, origin, flat, flatten(theirs), after.unit, partial(spread, part))


def _value(sample: Sample, part: Part) -> Any:
    return sample.weight if part is None else sample.state.get(part)


def _origin(before: Sample, part: Part, like: Tensor) -> Tensor:
    """Zeros for state that the step creates."""
    start = _value(before, part)
    return flatten(start if isinstance(start, Tensor) and start.shape == like.shape else torch.zeros_like(like))


def _movement(before: Sample, after: Sample, part: Part) -> Tensor:
    end = _value(after, part)
    return flatten(end) - _origin(before, part, end)
