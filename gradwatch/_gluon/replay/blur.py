"""The steady errors that rounding may leave in a gradient: where a function saturates, or two gradients cancel."""

import numpy as np

from gradwatch._gluon import arrays
from gradwatch._gluon.capture.private import Array
from gradwatch._gluon.capture.recording import Call
from gradwatch._gluon.operators import is_set
from gradwatch._gluon.replay.kernels import conform
from gradwatch._numerics.tolerances import FLOAT32_UNIT, OPERATOR_ERROR


def operator_error(gradient: Array, seed: int) -> Array:
    gradient = arrays.cast(gradient, np.float64)
    draws = arrays.generator("", seed).uniform(-OPERATOR_ERROR, OPERATOR_ERROR, arrays.count(gradient))
    return arrays.shaped_like(arrays.flat(gradient) * draws, gradient)


def saturation_error(call: Call, logits: Array, output: Array, incoming: Array, unit: float) -> Array:
    """How far the rounding of the output moves the input's gradient."""
    incoming, logits = conform(incoming, output), conform(logits, output)
    if call.operator == "SoftmaxOutput":  # a loss layer, which ignores the incoming gradient
        return output * unit + _lost_in_sum(output, 1 if is_set(call.attributes, "multi_output") else -1)
    axis = int(call.attributes.get("axis", -1))
    if call.operator in ("softmax", "softmin"):
        error = output * unit + _lost_in_sum(output, axis)
    elif call.operator in ("log_softmax", "softmax_cross_entropy"):  # they round at the size of the logits
        probabilities = arrays.apply("softmax", logits, axis=axis)
        error = (1 + arrays.apply("abs", logits)) * unit + _lost_in_sum(probabilities, axis)
    else:
        error = output * unit
    return arrays.apply("broadcast_mul", error, incoming)


def _lost_in_sum(probabilities: Array, axis: int) -> Array:
    """Once a float32 sum holds a softmax's largest term, it loses up to a rounding unit of each later one."""
    small = arrays.apply("clip", probabilities, a_min=0, a_max=FLOAT32_UNIT)
    return arrays.apply("broadcast_mul", probabilities, arrays.apply("sum", small, axis=axis, keepdims=True) / 2)
