"""One recorded call, as the gradient theorem needs it."""

from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np

from gradwatch._gluon import arrays, operators
from gradwatch._gluon.capture.private import Array
from gradwatch._gluon.operators import Trait
from gradwatch._gluon.replay.engine import OperatorBackward
from gradwatch._gluon.replay.kernels import Kernels, Settings
from gradwatch._numerics.gap import Gradients, Vector
from gradwatch._numerics.tolerances import FLOAT64_UNIT, MASKED


class CallFunction:
    """Implements `slopes.Function`. Its inputs are named by their position."""

    def __init__(self, kernels: Kernels, step: OperatorBackward, settings: Settings) -> None:
        self._kernels = kernels
        self._call = step.call
        self._settings = settings
        self._inputs = kernels.prepare(step.call, step.inputs, settings)
        outputs = kernels.forward(step.call, self._inputs, settings)
        self.unit = FLOAT64_UNIT if settings.dtype == np.float64 else arrays.rounding_unit([*self._inputs, *outputs])
        self._incoming = {at: each for at, each in step.incoming.items() if arrays.is_float(outputs[at])}
        self._is_unmasked = abs(self._joined(outputs)) < MASKED
        self.weights = np.where(self._is_unmasked, self._joined(self._incoming), 0)
        values = {str(at): arrays.flat(self._inputs[at]) for at in step.gradients}
        self._masks = {name: each for name, each in values.items() if not (abs(each) < MASKED).all()}
        self.point = {name: self.rounded(name, each) for name, each in values.items()}

    def input_unit(self, name: str) -> float:
        return float(np.finfo(self._inputs[int(name)].dtype).eps) / 2

    def uniform(self, name: str, seed: int) -> Vector:
        return arrays.generator(name, seed).uniform(-1, 1, len(self.point[name]))

    def rounded(self, name: str, values: Vector) -> Vector:
        if operators.has(self._call.operator, Trait.SYMMETRIC):
            matrices = values.reshape(self._inputs[0].shape)
            values = (matrices + matrices.swapaxes(-1, -2)).ravel() / 2
        values = values.astype(self._inputs[int(name)].dtype, copy=False).astype(np.float64, copy=False)
        return np.where(abs(self._masks[name]) < MASKED, values, 0) if name in self._masks else values

    def forward(self, moved: Mapping[str, Vector]) -> Vector:
        outputs = self._kernels.forward(self._call, self._with(moved), self._settings)
        return self._unmasked(outputs)

    def backward(self, moved: Mapping[str, Vector]) -> tuple[Vector, Gradients]:
        if self.unit == FLOAT64_UNIT:
            return self.forward(moved), self._gradients
        return self._backward(moved)

    @cached_property
    def _gradients(self) -> Gradients:
        return self._backward({})[1]

    def _backward(self, moved: Mapping[str, Vector]) -> tuple[Vector, Gradients]:
        wanted = list(map(int, self.point))
        outputs, found = self._kernels.backward(self._call, self._with(moved), self._incoming, wanted, self._settings)
        return self._unmasked(outputs), {str(at): arrays.flat(each) for at, each in found.items()}

    def _with(self, moved: Mapping[str, Vector]) -> list[Array]:
        inputs = list(self._inputs)
        for name, values in moved.items():
            if name in self._masks:
                values = np.where(abs(self._masks[name]) < MASKED, values, self._masks[name])
            inputs[int(name)] = arrays.shaped_like(values, inputs[int(name)])
        return inputs

    def _unmasked(self, outputs: Sequence[Array]) -> Vector:
        values = self._joined(outputs)
        if len(values) != len(self.weights):  # its shapes depend on its values
            return np.full_like(self.weights, np.nan)
        return np.where(self._is_unmasked, values, 0)

    def _joined(self, parts: Sequence[Array] | Mapping[int, Array]) -> Vector:
        return np.concatenate([np.zeros(0), *(arrays.flat(parts[at]) for at in self._incoming)])
