"""What finite differences are taken of: a whole recording's loss, or one operator's share of it."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property

import numpy as np

from gradwatch._gluon import arrays
from gradwatch._gluon.capture.private import Array
from gradwatch._gluon.replay.engine import OperatorBackward, Replay, Values
from gradwatch._gluon.replay.kernel_slopes import SIZE_OF_ZEROS
from gradwatch._gluon.replay.kernels import FLOAT64, Kernels, Settings
from gradwatch._numerics import differences
from gradwatch._numerics.gap import Gap, Gradients, Vector
from gradwatch._numerics.tolerances import FLOAT32_UNIT

OFF_KINK = 1e-3  # how far from the real weights the slopes are taken, relative to their size


def _size(vector: Vector) -> float:
    return float(np.sqrt(vector @ vector / max(len(vector), 1))) or SIZE_OF_ZEROS


class LossObjective:
    """A `differences.Objective`: the float64 loss, weighted as the backward pass weighted it."""

    def __init__(self, replay: Replay) -> None:
        self._replay = replay
        weights = {leaf.parameter or "": arrays.flat(leaf.data) for leaf in replay.recording.leaves}
        self._shapes = {name: (len(vector), _size(vector)) for name, vector in weights.items()}
        self._shift = {name: OFF_KINK * self.direction(name, 2**31) for name in weights}
        self._seeds = [(head, arrays.flat(seed)) for head, seed in replay.seeds(replay.anchors)]
        self._centre = {
            leaf: arrays.shaped_like(arrays.flat(leaf.data) + self._shift[leaf.parameter or ""], leaf.data, np.float64)
            for leaf in replay.recording.leaves
        }
        self.values = replay.unanchored(lambda call: FLOAT64, self._centre)

    @cached_property
    def gradients(self) -> Gradients:
        return self._replay.gradients(self.values, lambda call: FLOAT64)

    @cached_property
    def _blurred(self) -> Gradients:
        return self._replay.gradients(self.values, lambda call: replace(FLOAT64, blur=FLOAT32_UNIT))

    def is_saturated(self, name: str) -> bool:
        """Whether a gradient is so far into a softmax's or tanh's flat part that the loss cannot show it."""
        blur = Gap.between(self._blurred[name], self.gradients[name])
        return blur.distance > blur.reference_norm

    def direction(self, name: str, seed: int) -> Vector:
        length, size = self._shapes[name]
        return size * arrays.generator(name, seed).standard_normal(length)

    def loss(self, offsets: Mapping[str, Vector]) -> float:
        moved: Values = {
            leaf: arrays.apply("elemwise_add", centre, arrays.shaped_like(offsets[leaf.parameter], centre))
            for leaf, centre in self._centre.items()
            if leaf.parameter is not None and leaf.parameter in offsets
        }
        values = self._replay.unanchored(lambda call: FLOAT64, moved, base=self.values)
        return sum(float(arrays.flat(values[head]) @ seed) for head, seed in self._seeds)


class _OperatorObjective:
    """Its "parameters" are the positions of the operator's inputs."""

    def __init__(self, kernels: Kernels, step: OperatorBackward, gradients: Mapping[int, Array]) -> None:
        self._kernels, self._step = kernels, step
        self.gradients = {str(position): arrays.flat(gradient) for position, gradient in gradients.items()}
        self._inputs = {str(position): arrays.flat(step.inputs[position]) for position in gradients}
        self._incoming = {position: arrays.flat(gradient) for position, gradient in step.incoming.items()}

    def direction(self, name: str, seed: int) -> Vector:
        """In proportion to each value, so that zeros stay on their kink and signs stay inside a domain."""
        values = self._inputs[name]
        return (values if values.any() else SIZE_OF_ZEROS) * arrays.generator(name, seed).standard_normal(len(values))

    def loss(self, offsets: Mapping[str, Vector]) -> float:
        inputs = list(self._step.inputs)
        for name, offset in offsets.items():
            inputs[int(name)] = arrays.shaped_like(self._inputs[name] + offset, inputs[int(name)], np.float64)
        outputs = self._kernels.forward(self._step.call, inputs, FLOAT64)
        return sum(float(arrays.flat(outputs[position]) @ seed) for position, seed in self._incoming.items())


def wrong_inputs(kernels: Kernels, step: OperatorBackward, settings: Settings | None = None) -> list[int] | None:
    """The inputs whose gradient, by default the step's own, is not the operator's derivative. None if unclear."""
    gradients = step.gradients
    if settings is not None:
        gradients = kernels.backward(step.call, step.inputs, step.incoming, list(gradients), settings)[1]
    objective = _OperatorObjective(kernels, step, gradients)
    outcomes = {int(name): differences.differentiate(objective, [name]) for name in objective.gradients}
    wrong = [position for position, outcome in outcomes.items() if any(each.kind for each in outcome.verdicts)]
    return None if not wrong and any(outcome.inconclusive for outcome in outcomes.values()) else wrong
