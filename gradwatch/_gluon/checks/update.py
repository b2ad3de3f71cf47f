"""Steps copies of some parameters with a copy of the optimizer, in float64, and compares the movement and the state."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from types import FunctionType
from typing import Any

import mxnet as mx
import numpy as np

from gradwatch._core import wiring
from gradwatch._core.causes import Cause
from gradwatch._core.checks import Finding, Request, Result
from gradwatch._core.errors import NotCheckable, foreign
from gradwatch._core.random_streams import RandomStreams
from gradwatch._gluon import arrays
from gradwatch._gluon.capture.private import Array
from gradwatch._gluon.capture.updates import Sample, Update, copy_optimizer, map_state
from gradwatch._gluon.checks.skipping import skipping
from gradwatch._numerics.gap import Vector, norm
from gradwatch._numerics.rerolls import MOST_ROLLS
from gradwatch._numerics.tolerances import FLOAT32_UNIT, PRECISION_LOSS_LIMIT, jitter
from gradwatch._numerics.update import PATH, judge_update
from gradwatch._numerics.verdict import Compared, Fault, Unchecked, excused

LOST_SHARE = 0.9  # of the values that should have moved
FEW_VALUES = 32  # the spread of fewer is a poor estimate, so it is widened
_WRONG_STATE = "the weights moved as they should, but the optimizer's new state is wrong"


class UpdateCheck:
    def __init__(self) -> None:
        self._lost_at: dict[str, float] = {}
        """The learning rate at which a parameter's last sampled update was lost."""

    def run(self, recording: Update, request: Request) -> Result:
        result = Result([Unchecked(recording.refusal, path=PATH)] if recording.refusal else [])
        moved = 0.0
        weights = 0.0
        lost = []
        with RandomStreams().following():
            for sample in recording.samples:
                before, after = arrays.flat(sample.weight), arrays.flat(sample.new_weight)
                if not (arrays.is_finite(sample.gradient) and np.isfinite(before).all()):
                    continue  # the sentinel has said so
                moved = math.hypot(moved, norm(after - before))
                weights = math.hypot(weights, norm(before))
                with skipping(PATH, result), np.errstate(all="ignore"):
                    comparison = _Comparison(_on_master_weights(sample))
                    result.add(comparison.judge())
                    if self._is_lost_again(sample, comparison.is_lost()):
                        lost.append(sample.name)
        if weights and math.isfinite(moved):
            result.scalars["update_ratio"] = moved / weights
        if lost:
            result.notices.append(wiring.lost_update(lost, "float16"))
        result.findings = _merged(result.findings)
        return result

    def _is_lost_again(self, sample: Sample, is_lost: bool) -> bool:
        """In a warm-up the rate still grows, and the updates with it."""
        earlier = self._lost_at.pop(sample.name, None)
        if not is_lost:
            return False
        rate = float(copy_optimizer(sample.optimizer).learning_rate)
        self._lost_at[sample.name] = rate
        return earlier is not None and rate <= earlier


class _Comparison:
    def __init__(self, sample: Sample) -> None:
        self._sample = sample
        self._before = _vectors(sample.weight, sample.state)
        self._after = _vectors(sample.new_weight, sample.new_state)
        self._dtypes = [array.dtype for array in _arrays(sample.weight, sample.state)]
        self._movement = cache(self._movement_of_roll)

    def judge(self) -> Result:
        """The first fault in the weight or the state, or else the weight's verdict."""
        of_weight = self._judge(0)
        if isinstance(of_weight, Fault):
            return Result([of_weight], [Finding([of_weight], _cause(self._sample.optimizer))])
        for index in range(1, len(self._dtypes)):
            # A state in 16 or 8 bits is off by design, and what matters of it shows in the weights.
            if self._dtypes[index] in (np.float32, np.float64):
                of_state = self._judge(index)
                if isinstance(of_state, Fault):
                    return Result([of_state], [Finding([of_state], _cause(self._sample.optimizer, _WRONG_STATE))])
        return Result([of_weight] if of_weight else [])

    def is_lost(self) -> bool:
        if self._dtypes[0] != np.float16:
            return False
        due = self._movement(0)[0] != 0
        return bool(due.any() and (self._after[0] == self._before[0])[due].mean() > LOST_SHARE)

    def _judge(self, index: int) -> Compared | None:
        """Of the weight, whose index is 0, or of an array in the state."""
        before = self._before[index]
        dtype = self._dtypes[index]
        expected = before + self._movement(0)[index]
        unit = max(float(np.finfo(dtype).eps) / 2, FLOAT32_UNIT)
        if not np.isfinite(expected.astype(dtype)).all():
            return None
        tiny = np.finfo(dtype).tiny  # below it, any value is right: some kernels flush to zero
        expected = np.where(abs(expected) < tiny, np.nan_to_num(self._after[index]).clip(-tiny, tiny), expected)
        spread = partial(self._spread, index, unit)
        verdict = judge_update(self._sample.name, before, self._after[index], expected, unit, spread)
        if verdict.kind and dtype == np.float16 and verdict.gap.error <= PRECISION_LOSS_LIMIT:
            return excused(verdict, PRECISION_LOSS_LIMIT, precision_loss=True)
        return verdict

    def _spread(self, index: int, unit: float) -> float:
        """How far re-rolled rounding and the optimizer's own draws take the movement, and a few more roundings."""
        movement = self._movement(0)[index]
        rolled = max(norm(self._movement(roll)[index] - movement) for roll in range(1, MOST_ROLLS + 1))
        return rolled * max(1.0, math.sqrt(FEW_VALUES / len(movement))) + unit * norm(self._before[index])

    def _movement_of_roll(self, roll: int) -> list[Vector]:
        """Of the weight and of each array in the state. Rolls after the first jitter the inputs, in opposite pairs."""
        sample = self._sample
        draws = arrays.generator(sample.name, (roll + 1) // 2)
        size = (-1) ** roll * jitter(arrays.rounding_unit([sample.weight])) if roll else 0.0
        widen = partial(_widened, lambda count: 1 + size * draws.uniform(-1, 1, count) if size else 1)
        weight = widen(sample.weight)
        gradient = widen(sample.gradient)
        state = map_state(sample.state, widen)
        before = _vectors(weight, state)
        arguments = [sample.index, weight, gradient, state]
        if sample.is_listed:
            arguments = [[each] for each in arguments]
        what = f"a float64 copy of {type(sample.optimizer).__name__}"
        with foreign(what), arrays.kernel_errors(what):
            optimizer = copy_optimizer(sample.optimizer)
            optimizer.update_multi_precision(*arguments)
            after = _vectors(weight, state)
        if list(map(len, after)) != list(map(len, before)) or len(after) != len(self._after):
            return [after[0] - before[0], *(np.full(len(each), np.nan) for each in before[1:])]  # a state that grows
        return [new - old for new, old in zip(after, before, strict=True)]


def _on_master_weights(sample: Sample) -> Sample:
    """With multi_precision, the update is that of a float32 copy, which is one half of the state."""
    if not (sample.optimizer.multi_precision and sample.weight.dtype == np.float16):
        return sample
    halves = sample.new_state if isinstance(sample.new_state, list | tuple) and len(sample.new_state) == 2 else ()
    for at, half in enumerate(halves):
        is_alike = isinstance(half, mx.nd.NDArray) and half.shape == sample.weight.shape
        if is_alike and np.allclose(arrays.flat(half), arrays.flat(sample.new_weight), 2**-10, 2**-24, equal_nan=True):
            weights = {"weight": sample.state[at], "new_weight": half}
            return replace(sample, state=sample.state[1 - at], new_state=halves[1 - at], **weights)
    raise NotCheckable("with multi_precision, the optimizer's state holds no float32 copy of the new weights.")


def _widened(factors: Callable[[int], Any], array: Array) -> Array:
    if not arrays.is_float(array):
        return arrays.snapshot(array)
    if array.stype == "default":
        return arrays.shaped_like(arrays.flat(array) * factors(arrays.count(array)), array, np.float64)
    if not array.indices.size:
        return mx.nd.zeros(array.shape, array.context, np.float64, array.stype)
    # It stays sparse, since a lazy update leaves the other rows alone.
    return mx.nd.sparse.row_sparse_array((_widened(factors, array.data), array.indices), array.shape, array.context)


def _arrays(weight: Array, state: Any) -> list[Array]:
    found = [weight]
    map_state(state, found.append)
    return found


def _vectors(weight: Array, state: Any) -> list[Vector]:
    return list(map(arrays.flat, _arrays(weight, state)))


def _cause(optimizer: Any, *details: str) -> Cause:
    methods = (
        vars(kind).get(name) for kind in type(optimizer).__mro__ for name in ("update", "update_multi_precision")
    )
    code = next(method.__code__ for method in methods if isinstance(method, FunctionType))
    return Cause(type(optimizer).__name__, None, f"{code.co_filename}:{code.co_firstlineno}", details)


def _merged(findings: Sequence[Finding]) -> list[Finding]:
    by_cause: dict[Cause, list[Fault]] = {}
    for finding in findings:
        by_cause.setdefault(finding.cause, []).extend(finding.faults)
    return [Finding(faults, cause) for cause, faults in by_cause.items()]
