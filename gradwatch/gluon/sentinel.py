"""The check of every step: the norm of all gradients, and which of them hold a NaN or Inf."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import mxnet as mx
import numpy as np

from gradwatch.gluon import arrays, internals
from gradwatch.gluon.internals import Array, Parameter


class Reading:
    """Started before the update. Nothing waits for the device until `wait`."""

    def __init__(self, parameters: Mapping[str, Parameter]) -> None:
        self._buffers: dict[tuple[Any, Any], list[tuple[str, Array]]] = defaultdict(list)
        squares: dict[tuple[Any, Any], list[Array]] = defaultdict(list)
        with mx.autograd.pause():
            for name, parameter in parameters.items():
                for buffer in internals.gradient_arrays(parameter):
                    square = arrays.squared_norm(buffer)
                    self._buffers[group := (square.context, square.dtype)].append((name, buffer))
                    squares[group].append(square)
            self._squares = {group: arrays.apply("Concat", *each, dim=0) for group, each in squares.items()}

    def wait(self) -> None:
        """Raises an error of the backward pass, if it had one."""
        arrays.settle(list(self._squares.values()))

    def result(self, buffers_unchanged: bool) -> tuple[float, list[str]]:
        """The norm and the broken parameters. A finite 1e30 overflows when squared, so those are looked at again."""
        total, broken = 0.0, []
        for group, array in self._squares.items():
            squares = array.asnumpy().astype(np.float64)
            for index in np.flatnonzero(~np.isfinite(squares)):
                name, buffer = self._buffers[group][index]
                if buffers_unchanged:
                    values = arrays.flat(buffer if buffer.stype == "default" else buffer.data)
                    squares[index] = values @ values
                if not math.isfinite(squares[index]):
                    broken.append(name)
            total += squares.sum()
        return math.sqrt(total), list(dict.fromkeys(broken))


class Statistics:
    """The running statistics as of the last good update. A skipped step must not leave a NaN in them."""

    def __init__(self, parameters: Mapping[str, Parameter]) -> None:
        self._parameters = [parameter for parameter in parameters.values() if internals.is_statistic(parameter)]
        self._saved: dict[Parameter, list[Array]] = {}
        self.save()

    def save(self) -> None:
        self._saved = {each: list(map(arrays.snapshot, internals.weight_arrays(each))) for each in self._parameters}

    def restore(self) -> None:
        with mx.autograd.pause():
            for parameter, saved in self._saved.items():
                for index, array in enumerate(map(arrays.legacy, internals.weight_arrays(parameter))):
                    if not arrays.is_finite(array):
                        (saved[index] if saved else _initial(parameter, array)).copyto(array)


def _initial(parameter: Parameter, like: Array) -> Array:
    """For the first step of a net whose initialization was deferred."""
    return mx.nd.full(like.shape, float(parameter.name.endswith("var")), like.context, like.dtype)
