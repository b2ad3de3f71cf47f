"""Reads the norm of each gradient, at every step."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import mxnet as mx
import numpy as np
from numpy.typing import NDArray

from gradwatch._core.causes import Cause
from gradwatch._gluon import arrays, devices
from gradwatch._gluon.capture import private
from gradwatch._gluon.capture.batches import Batches
from gradwatch._gluon.capture.private import Array, Block, HostView, Parameter, Trainer


@dataclass(frozen=True)
class Norms:
    """One step's gradients, as the checks of every step get them. The arrays follow `parameters`."""

    step: int
    net: Block
    trainer: Trainer
    parameters: Mapping[str, Parameter]
    norms: NDArray[np.float64]
    """Zero where the gradient is not `present`."""
    present: NDArray[np.bool_]
    """Whether a backward pass wrote the gradient in this step."""
    scale: float
    """What the optimizer multiplies a gradient by: one over the batch size and the loss scale."""
    total: float
    broken: list[str]
    """Those with a NaN or Inf."""
    batches: Batches | None
    """None where the step must not be run again."""
    known_cause: Cause | None


class Reading:
    """Started before the update. Nothing waits for the device until `wait`."""

    def __init__(self, parameters: Mapping[str, Parameter], scale: float, views: dict[int, HostView] | None) -> None:
        """With `views`, the caller waits before the update, and passes the last reading's `views` for speed."""
        self.views: dict[int, HostView] = {}
        self.present = np.array([private.has_fresh_gradient(parameter) for parameter in parameters.values()], bool)
        self.scale = scale
        self.is_current = views is not None
        self._parameters = list(parameters.values())
        self._squares = [0.0] * len(parameters)
        self._on_host: list[tuple[int, HostView]] = []
        groups: dict[tuple[Any, Any], dict[Array, int]] = defaultdict(dict)
        for index, parameter in enumerate(self._parameters):
            if not self.present[index]:
                continue
            for buffer in private.gradient_arrays(parameter):
                if views is not None and (view := views.get(id(buffer)) or _host_view(buffer)):
                    self.views[id(buffer)] = view  # NumPy reads it in under half of MXNet's time
                    self._on_host.append((index, view))
                else:
                    with mx.autograd.pause():
                        square = arrays.squared_norm(buffer)
                    groups[square.context, square.dtype][square] = index
        self._on_device = [(list(group.values()), _concatenated(list(group))) for group in groups.values()]

    def wait(self, timed: Callable[[], AbstractContextManager[None]]) -> None:
        """Raises an error of the backward pass, if it had one. The waiting is training's time, and the rest `timed`.

        The last layers' gradients are ready first, so they are read while MXNet still computes the others.
        """
        with np.errstate(all="ignore"):
            for index, view in reversed(self._on_host):
                view.array.wait_to_read()
                with timed():
                    values = view.read()
                    self._squares[index] += float(values.dot(values))
        for indices, squares in self._on_device:
            for index, square in zip(indices, squares.asnumpy().tolist(), strict=True):
                self._squares[index] += square

    def norms(self) -> NDArray[np.float64]:
        """A finite 1e30 overflows when squared in float32, so those are looked at again."""
        if self.is_current and not math.isfinite(sum(self._squares)):
            for index, parameter in enumerate(self._parameters):
                if not math.isfinite(self._squares[index]):
                    parts = [arrays.flat(arrays.stored_values(each)) for each in private.gradient_arrays(parameter)]
                    with np.errstate(all="ignore"):
                        self._squares[index] = sum(float(part @ part) for part in parts)
        return np.asarray(np.sqrt(self._squares), np.float64)


def _host_view(buffer: Array) -> HostView | None:
    is_plain = type(buffer) is mx.nd.NDArray and buffer.dtype == np.float32 and buffer.size
    return HostView(buffer) if is_plain and not devices.is_accelerator(buffer.context) else None


def _concatenated(squares: list[Array]) -> Array:
    with mx.autograd.pause():
        return arrays.apply("Concat", *squares, dim=0)
