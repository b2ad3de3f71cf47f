"""Finds the means that a loss is made of, and their weights in it."""

import numpy as np

from gradwatch._gluon import arrays, operators
from gradwatch._gluon.capture.window import Mean
from gradwatch._gluon.operators import Trait
from gradwatch._gluon.replay.engine import Replay
from gradwatch._gluon.replay.kernels import TRAINING


def main_means(replay: Replay) -> list[Mean]:
    """The heaviest mean on each context. Only the scalars between the means and the loss are differentiated."""
    values = replay.anchors
    weights = {head: float(arrays.flat(seed)[0]) for head, seed in replay.seeds(values) if arrays.count(seed) == 1}
    heaviest: dict[object, Mean] = {}
    for call in reversed(replay.recording.calls):
        output = call.outputs[0]
        if output not in weights or call.held or call.is_users:
            continue
        inputs = [values[value] for value in call.inputs]
        # With `exclude` it is gluon.loss's mean over one sample, which a large batch would take too.
        if operators.has(call.operator, Trait.MEAN) and not operators.is_set(call.attributes, "exclude"):
            mean = Mean(abs(weights[output]), arrays.count(inputs[0]), call.site.location)
            if mean.weight >= heaviest.get(call.site.context, mean).weight:
                heaviest[call.site.context] = mean
        elif all(arrays.count(array) == 1 for array in inputs):
            incoming = {0: arrays.shaped_like(np.array([weights[output]]), values[output])}
            gradients = replay.kernels.backward(call, inputs, incoming, replay.wanted(call), TRAINING)[1]
            for position, gradient in gradients.items():
                value = call.inputs[position]
                weights[value] = weights.get(value, 0.0) + float(arrays.flat(gradient)[0])
    return list(heaviest.values())
