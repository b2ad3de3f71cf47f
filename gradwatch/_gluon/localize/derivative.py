"""Is one call's backward pass the derivative of its own forward pass? Verdicts are named by the input's position."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from gradwatch._core.causes import Cause
from gradwatch._core.errors import attempt
from gradwatch._gluon import arrays, operators
from gradwatch._gluon.capture.private import Array
from gradwatch._gluon.localize.causes import cause_in
from gradwatch._gluon.operators import Trait
from gradwatch._gluon.replay.engine import OperatorBackward
from gradwatch._gluon.replay.function import CallFunction
from gradwatch._gluon.replay.kernels import FLOAT64, TRAINING, Kernels
from gradwatch._numerics import slopes
from gradwatch._numerics.gap import norm
from gradwatch._numerics.intent import Line
from gradwatch._numerics.tolerances import FLOAT32_UNIT, MASKED
from gradwatch._numerics.verdict import Compared

SHIFT = 1e-4  # off the real values, which often sit exactly on a kink
LOST = 1e-14  # of the incoming gradient: float64 cannot show a smaller change, as that of a saturated softmax

PASSES_ON = "its forward pass is, piece by piece, the identity or a constant"
_JUMPS = "its forward pass jumps"
_LOSS_LAYER = "it ends the net and ignores the gradient that reaches it, as a loss layer does"
_DOCUMENTED = "MXNet documents it so"


@dataclass(frozen=True)
class Derivative:
    verdicts: Sequence[Compared]
    cause: Cause | None = None
    """Set if one of them is a fault."""
    intent: str | None = None
    """What shows that no derivative is wanted."""


def judge_formula(kernels: Kernels, step: OperatorBackward) -> Derivative:
    """In float64, so it finds what is wrong in every precision."""
    call = step.call
    inputs = [_shifted(each, at) if at in step.gradients else each for at, each in enumerate(step.inputs)]
    function = CallFunction(kernels, replace(step, inputs=inputs), FLOAT64)
    lost = LOST * norm(function.weights)
    verdicts = [each for each in slopes.judge(function) if not (each.kind and each.gap.distance < lost)]
    if any(each.kind or each.blind for each in verdicts):
        # In float64, GELU and its like are only as accurate as float32, so they need its longer paths.
        function.unit = FLOAT32_UNIT
        passes = {each.parameter: each for each in slopes.judge(function) if not (each.kind or each.blind)}
        verdicts = [passes.get(each.parameter, each) for each in verdicts]
    if not any(each.kind for each in verdicts):
        return Derivative(verdicts)
    details = ["its backward pass is not the derivative of its forward pass, in float64 too"]
    if operators.has(call.operator, Trait.LOSS_LAYER):
        details.append(f"{call.operator} ignores the gradient that reaches it: compute the loss with gluon.loss")
    is_documented = operators.has(call.operator, Trait.ALTERS_GRADIENT)
    return Derivative(verdicts, replace(cause_in(call, *details), deliberate=is_documented))


def judge_kernel(kernels: Kernels, step: OperatorBackward, ends_net: bool) -> Derivative:
    """At training's precision: for the gradient that reached it, and then for a random one."""
    incoming = {at: arrays.random_like(each, at) for at, each in step.incoming.items()}
    live = CallFunction(kernels, step, TRAINING)
    random = CallFunction(kernels, replace(step, incoming=incoming), TRAINING)
    verdicts = slopes.judge(live)
    details = []
    if not any(each.kind for each in verdicts):
        for_random = [] if ends_net and _ignores_incoming(live, random) else slopes.judge(random)
        if not any(each.kind for each in for_random):
            return Derivative(verdicts)
        verdicts = for_random
        details.append("it is right for the gradient that reached it in this step, and wrong for a random one")
    wrong = [each.parameter for each in verdicts if each.kind]
    intent = _LOSS_LAYER if ends_net and _ignores_incoming(live, random) else _intent(step, live, wrong)
    if intent:
        details.append(f"that may be meant, since {intent}")
    which = f"the gradient of its input {' and '.join(sorted(wrong))} (counting from 0)"
    cause = cause_in(step.call, f"{which} is not the derivative of its forward pass", *details)
    return Derivative(verdicts, replace(cause, deliberate=intent is not None), intent)


def _ignores_incoming(live: CallFunction, random: CallFunction) -> bool:
    ours, theirs = (each.backward({})[1] for each in (live, random))
    return all(np.array_equal(ours[name], theirs[name]) for name in ours)


def _intent(step: OperatorBackward, function: CallFunction, wrong: Sequence[str]) -> str | None:
    if not step.call.is_users:
        return _DOCUMENTED if operators.has(step.call.operator, Trait.ALTERS_GRADIENT) else None
    lines = [Line(function, name) for name in wrong]
    if any(attempt(line.jumps) for line in lines):
        return _JUMPS
    return PASSES_ON if all(attempt(line.is_identity_or_constant) for line in lines) else None


def _shifted(array: Array, position: int) -> Array:
    """Values shrink and zeros grow, which keeps a probability one. Masks stay."""
    values = arrays.flat(array)
    sizes = np.where(abs(values) < MASKED, abs(values), 0)
    sizes = np.where(values == 0, slopes.typical_size(sizes), -sizes * np.sign(values))
    draws = arrays.generator("shift", position).uniform(0.5, 1, len(values))
    return arrays.shaped_like(values + SHIFT * sizes * draws, array, np.float64)
