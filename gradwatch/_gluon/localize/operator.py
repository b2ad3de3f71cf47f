"""Judges one call, forward and backward, at training's precision against float64 on the same inputs.

A verdict is named by the position of the input whose gradient it judges, or as "output 0".
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from gradwatch._core.errors import NotCheckable
from gradwatch._gluon import arrays, operators
from gradwatch._gluon.capture.private import Array
from gradwatch._gluon.operators import Trait
from gradwatch._gluon.replay.engine import OperatorBackward
from gradwatch._gluon.replay.kernels import FLOAT64, TRAINING, Kernels, Settings, conform
from gradwatch._numerics import stability
from gradwatch._numerics.gap import Gap, norm
from gradwatch._numerics.slopes import SATURATED
from gradwatch._numerics.stability import Profile, Residual
from gradwatch._numerics.tolerances import FLOAT16_UNIT, MASKED, PRECISION_LOSS_LIMIT, UNDERFLOW, floor, jitter
from gradwatch._numerics.verdict import Compared, Fault, decide, excused

PATH = "float64"
OUTPUT = "output"
NARROW_SUM = "a sum that is kept in 16 bits"
SHRINKINGS = (2**-1, 2**-3, 2**-6, 2**-12)  # of the inputs, to leave a function's flat part
PARTS = 8  # the terms of a sum are thinned out by so much

Results = dict[str, Array]


def judge_operator(kernels: Kernels, step: OperatorBackward, settings: Settings = TRAINING) -> list[Compared]:
    """`step` was computed in float64. Only a disagreement with it costs more than one run with `settings`."""
    observed = _results(kernels, step, settings)
    unit = arrays.rounding_unit([*step.inputs, *observed.values()])
    verdicts = _judged(observed, [_named(step, step.outputs, step.gradients)], unit)
    if any(each.kind or each.blind for each in verdicts.values()):
        run = _Run(kernels, step, settings, unit)
        verdicts = run.verdicts()
        for name, verdict in verdicts.items():
            if verdict.kind or verdict.blind:
                with suppress(NotCheckable):  # the kernel may refuse other values
                    verdicts[name] = _where_larger(run, verdict) or _as_narrow_sum(run, verdict)
    return list(verdicts.values())


@dataclass(frozen=True)
class _Run:
    kernels: Kernels
    step: OperatorBackward
    settings: Settings
    unit: float

    def verdicts(self) -> dict[str, Compared]:
        exact = [_results(self.kernels, self._jittered(sign).step, FLOAT64) for sign in (0, 1, -1)]
        return _judged(_results(self.kernels, self.step, self.settings), exact, self.unit)

    def at(self, inputs: Mapping[int, Array], incoming: Mapping[int, Array]) -> "_Run":
        """With some of the inputs and of the incoming gradients replaced."""
        all_inputs = [inputs.get(position, each) for position, each in enumerate(self.step.inputs)]
        return replace(self, step=replace(self.step, inputs=all_inputs, incoming={**self.step.incoming, **incoming}))

    def _jittered(self, sign: int) -> "_Run":
        """The values as training's kernel gets them, each moved by up to one rounding."""
        call = self.step.call
        size = sign * jitter(self.unit)
        inputs = self.kernels.prepare(call, self.step.inputs)
        outputs = self.kernels.forward(call, inputs, TRAINING)
        return self.at(
            {at: _moved(inputs[at], size, f"input {at}") for at in self.step.gradients},
            {at: _moved(conform(each, outputs[at]), size, f"incoming {at}") for at, each in self.step.incoming.items()},
        )


def _results(kernels: Kernels, step: OperatorBackward, settings: Settings) -> Results:
    return _named(step, *kernels.backward(step.call, step.inputs, step.incoming, list(step.gradients), settings))


def _named(step: OperatorBackward, outputs: Sequence[Array], gradients: Mapping[int, Array]) -> Results:
    results = {f"{OUTPUT} {at}": outputs[at] for at in step.incoming}
    results |= {str(at): each for at, each in gradients.items()}
    return {name: each for name, each in results.items() if arrays.is_float(each) and arrays.count(each)}


def _moved(array: Array, size: float, name: str) -> Array:
    """Masks stay as they are, and a probability stays one."""
    values = arrays.flat(array)
    moved = values * (1 + size * arrays.generator(name, 0).uniform(-1, 1, len(values)))
    stays = (abs(values) > MASKED) | ((abs(values) <= 1) & (abs(moved) > 1))
    return arrays.shaped_like(np.where(stays, values, moved), array, np.float64)


def _judged(observed: Results, exact: Sequence[Results], unit: float) -> dict[str, Compared]:
    """`exact` holds the float64 results, and then those for each jitter."""
    return {name: _verdict(name, observed[name], [each[name] for each in exact], unit) for name in exact[0]}


def _verdict(name: str, result: Array, references: Sequence[Array], unit: float) -> Compared:
    observed = arrays.flat(result)
    exact, *moved = map(arrays.flat, references)
    gap = Gap.between(observed, exact)
    # So small an error could not reach the floor even if one line held it all.
    if gap.error * len(exact) ** 0.5 <= floor(unit):
        return decide(name, PATH, gap, unit)
    limits = np.finfo(result.dtype)
    is_representable = abs(exact) < limits.max
    exact = np.where(is_representable, exact, 0)
    observed = np.where(is_representable & np.isfinite(observed), observed, 0)
    noise = (unit * exact) ** 2 + max(float(limits.smallest_subnormal), UNDERFLOW) ** 2 * (exact != 0)
    error = (observed - exact) ** 2
    if shifts := [np.nan_to_num(each - exact, posinf=0, neginf=0) ** 2 * is_representable for each in moved]:
        # At a tie only one of the two jitters moves the result. That explains an error in that place, and no other.
        noise += error.clip(np.minimum(*shifts), np.maximum(*shifts))
    squares = exact**2, error, noise
    profiles = (Profile.of(each.reshape(result.shape)) for each in squares)
    return stability.judge(name, PATH, Residual(norm(observed), *profiles), unit)


def _where_larger(run: _Run, verdict: Compared) -> Compared | None:
    """A result that is nearly zero has lost its digits: by cancellation, in a flat tanh or softmax, or by underflow.

    So the kernel is judged where the result is far larger than this error. A fault is still there.
    """
    for other in _with_larger_results(run):
        there = other.verdicts()[verdict.parameter]
        if not (there.kind or there.blind) and there.gap.reference_norm > SATURATED * verdict.gap.distance:
            return there
    return None


def _with_larger_results(run: _Run) -> Iterator[_Run]:
    step = run.step
    yield run.at({}, {at: arrays.random_like(each, at) for at, each in step.incoming.items()})
    for factor in SHRINKINGS:
        yield run.at({at: step.inputs[at] * factor for at in step.gradients}, {})
    largest = max(abs(arrays.flat(each)).max(initial=0) for each in step.incoming.values())
    if 0 < largest < 1 / SATURATED:
        yield run.at({}, {at: each / largest for at, each in step.incoming.items()})


def _as_narrow_sum(run: _Run, fault: Compared) -> Compared:
    """An error that goes when only a few of the terms are summed is the accumulator's."""
    if not isinstance(fault, Fault) or run.unit != FLOAT16_UNIT or run.step.call.is_users:
        return fault
    is_alert = fault.gap.error > PRECISION_LOSS_LIMIT
    # A sum that has stopped growing may be far off in its parts too.
    count = PARTS**2 if is_alert else PARTS
    rest = max(_thinned(run, count, part).verdicts()[fault.parameter].gap.error for part in range(PARTS))
    if rest > fault.gap.error / 2:
        return fault
    if is_alert:
        return replace(fault, detail=NARROW_SUM)
    return excused(fault, max(floor(run.unit), 2 * rest), precision_loss=True, detail=NARROW_SUM)


def _thinned(run: _Run, count: int, part: int) -> _Run:
    """All terms but one in `count` add nothing to a sum. No shape or index changes."""

    def thin(array: Array, nothing: float) -> Array:
        owners = arrays.generator("parts", count).integers(count, size=arrays.count(array))
        return arrays.shaped_like(np.where(owners == part, arrays.flat(array), nothing), array)

    step = run.step
    inputs = {}
    if operators.has(step.call.operator, Trait.SUMS):
        inputs[0] = thin(step.inputs[0], 0)
    if operators.has(step.call.operator, Trait.SUMS_EXPONENTIALS):
        inputs[0] = thin(step.inputs[0], -np.inf)
    return run.at(inputs, {at: thin(each, 0) for at, each in step.incoming.items()})
