"""The check of every step: the norm of all gradients, and which of them hold a NaN or Inf."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import mxnet as mx
import numpy as np

from gradwatch._gluon import arrays, internals
from gradwatch._gluon.internals import Array, Parameter


class Reading:
    """Started before the update. Nothing waits for the device until `wait`."""

    def __init__(self, parameters: Mapping[str, Parameter], before_update: bool) -> None:
        """With `before_update`, the caller takes the result while the buffers are still as they are now."""
        self._before_update = before_update
        self._on_host: list[tuple[str, Array]] = []
        self._on_device: dict[tuple[Any, Any], list[tuple[str, Array]]] = defaultdict(list)
        squares: dict[tuple[Any, Any], list[Array]] = defaultdict(list)
        with mx.autograd.pause():
            for name, parameter in parameters.items():
                for buffer in internals.gradient_arrays(parameter):
                    if before_update and _is_plain(buffer):  # NumPy reads it in under half of MXNet's time
                        self._on_host.append((name, buffer))
                        continue
                    square = arrays.squared_norm(buffer)
                    self._on_device[group := (square.context, square.dtype)].append((name, buffer))
                    squares[group].append(square)
            self._squares = {group: arrays.apply("Concat", *each, dim=0) for group, each in squares.items()}

    def wait(self) -> None:
        """Raises an error of the backward pass, if it had one."""
        arrays.settle([*(buffer for _, buffer in self._on_host), *self._squares.values()])

    def result(self) -> tuple[float, list[str]]:
        """The norm and the broken parameters. A finite 1e30 overflows when squared, so those are looked at again."""
        total, broken = 0.0, []
        with np.errstate(all="ignore"):
            for name, buffer, square in self._read():
                if not math.isfinite(square) and self._before_update:
                    values = arrays.flat(buffer if buffer.stype == "default" else buffer.data)
                    square = float(values @ values)
                if not math.isfinite(square):
                    broken.append(name)
                total += square
        return math.sqrt(total), list(dict.fromkeys(broken))

    def _read(self) -> Iterator[tuple[str, Array, float]]:
        for name, buffer in self._on_host:
            values = internals.host_view(buffer)
            yield name, buffer, float(values.dot(values))
        for group, squares in self._squares.items():
            for (name, buffer), square in zip(self._on_device[group], squares.asnumpy().tolist(), strict=True):
                yield name, buffer, square


def _is_plain(buffer: Array) -> bool:
    return type(buffer) is mx.nd.NDArray and buffer.dtype == np.float32 and buffer.context.device_type == "cpu"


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
