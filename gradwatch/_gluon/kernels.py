"""Runs one recorded call alone, forward or backward, as training did or in another way."""

import copy
import io
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import nullcontext, redirect_stdout
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import mxnet as mx
import numpy as np

from gradwatch._gluon import arrays, graphs, internals, isolation, operators
from gradwatch._gluon.internals import Array
from gradwatch._gluon.program import Call, Value
from gradwatch._gluon.unfused import UnfusedRNN

Result = TypeVar("Result")


@dataclass(frozen=True)
class Way:
    """How a call is run. The defaults are training's way."""

    dtype: Any = None
    native: bool = False
    unfused: bool = False
    on_cpu: bool = False
    every_input: bool = False
    """Asks for the gradient of every input: some kernels go wrong only when one is left out."""
    blur: float = 0.0


TRAINING = Way()
FLOAT64 = Way(np.float64, native=True, unfused=True, every_input=True)


def run(call: Call, inputs: Sequence[Array], way: Way = TRAINING) -> list[Array]:
    """Issues the call as it is, in whatever recording mode is on."""
    if call.seeded:
        isolation.reseed()
    with mx.autograd.train_mode() if call.site.training else mx.autograd.predict_mode():
        if call.function is not None:
            return _as_user(call, copy.copy(call.function), inputs)
        if call.operator == "RNN" and way.unfused:
            return UnfusedRNN(call.attributes, way.blur)(inputs)
        if call.operator == "_copyto":
            target = mx.Context(call.attributes["device"], int(call.attributes["id"]))
            source = inputs[0]
            if source.dtype != np.dtype(dtype := _attributes(call, way)["dtype"]):
                source = arrays.apply("Cast", source, dtype=dtype)
            return [source.copyto(mx.cpu() if way.on_cpu else target)]
        if call.subgraphs:
            alone = replace(call, inputs=[Value() for _ in inputs])
            return graphs.run_compiled([alone], call.outputs, dict(zip(alone.inputs, inputs, strict=True)).__getitem__)
        return internals.invoke(call.operator, inputs, _attributes(call, way))


def _as_user(call: Call, method: Callable[..., Any], inputs: Sequence[Array]) -> list[Array]:
    numpy_arrays = call.site.numpy_arrays
    with mx.util.np_array(True) if numpy_arrays else nullcontext():
        results = method(*(array.as_np_ndarray() if numpy_arrays else array for array in inputs))
    return [arrays.legacy(array) for array in internals.as_list(results)]


def _attributes(call: Call, way: Way) -> dict[str, str]:
    attributes = dict(call.attributes)
    if way.dtype and not call.is_users:
        if "float" in attributes.get("dtype", "") or call.operator == "Embedding":
            attributes["dtype"] = np.dtype(way.dtype).name
        if "sparse_grad" in attributes:
            attributes["sparse_grad"] = "False"
    if way.native and call.operator in operators.HAVE_CUDNN_SWITCH:
        attributes["cudnn_off"] = "True"
    if not call.inputs:
        attributes["ctx"] = str(call.site.context)
    return attributes


class Kernels:
    """Falls back towards training's way where an operator cannot take the one asked for, and remembers it."""

    def __init__(self, train_mode: bool) -> None:
        self.trusted: set[Call] = set()
        """Calls that finite differences showed to be right in training's way and wrong in float64."""
        self.without_float64: set[str] = set()
        self._train_mode = train_mode
        self._failed: set[tuple[Call, Way]] = set()
        self._dtypes: dict[Call, list[Any]] = {}

    def forward(self, call: Call, inputs: Sequence[Array], way: Way) -> list[Array]:
        """A call's first run must be in training's way, which it then stands for."""
        self._dtypes.setdefault(call, [array.dtype for array in inputs])

        def attempt(way: Way) -> list[Array]:
            return arrays.settle(run(call, self._prepare(call, inputs, way), way))

        return self._first_that_works(call, way, attempt)

    def backward(
        self, call: Call, inputs: Sequence[Array], incoming: Mapping[int, Array], wanted: Collection[int], way: Way
    ) -> tuple[list[Array], dict[int, Array]]:
        """The call's outputs, and the gradients of the `wanted` inputs. Both mappings go by position."""

        def attempt(way: Way) -> tuple[list[Array], dict[int, Array]]:
            prepared = self._prepare(call, inputs, way)
            if call.function is not None and way != TRAINING:
                outputs, gradients = _function_backward(call, prepared, incoming)
            else:
                outputs, gradients = self._autograd_backward(call, prepared, incoming, wanted, way)
            arrays.settle([*outputs, *gradients.values()])
            return outputs, {position: gradients[position] for position in wanted if position in gradients}

        return self._first_that_works(call, way, attempt)

    def _autograd_backward(
        self, call: Call, inputs: list[Array], incoming: Mapping[int, Array], wanted: Collection[int], way: Way
    ) -> tuple[list[Array], dict[int, Array]]:
        gradients, accumulating = {}, []
        for position, (array, value) in enumerate(zip(inputs, call.inputs, strict=True)):
            asked = way.every_input or position in wanted or value.grad_req != "null"
            if asked and arrays.is_float(array) and operators.takes_gradient(call.operator, position):
                sparse = value.parameter and not way.dtype and value.buffer.stype != "default"
                stype = value.buffer.stype if sparse else "default"
                gradients[position] = mx.nd.zeros(array.shape, array.context, array.dtype, stype)
                accumulating += [position] * (way == TRAINING and value.grad_req == "add")
                mx.autograd.mark_variables(array, gradients[position], _request(position in accumulating))
        if not gradients:
            return run(call, inputs, way), {}
        # An accumulating kernel shows whether it adds only the second time.
        for _ in range(2 if accumulating else 1):
            with mx.autograd.record():
                outputs = run(call, inputs, way)
            heads = [position for position in incoming if arrays.is_float(outputs[position])]
            seeds = [arrays.snapshot(conform(incoming[position], outputs[position])) for position in heads]
            train_mode = self._train_mode if way == TRAINING else call.site.training
            if heads:
                mx.autograd.backward([outputs[position] for position in heads], seeds, train_mode=train_mode)
        return outputs, {at: array / 2 if at in accumulating else array for at, array in gradients.items()}

    def _prepare(self, call: Call, inputs: Sequence[Array], way: Way) -> list[Array]:
        """Always copies: BatchNorm writes to its inputs, and autograd marks them."""
        prepared = []
        for array, dtype in zip(inputs, self._dtypes[call], strict=True):
            converted = arrays.cast(array, way.dtype or dtype) if way.dtype or array.dtype != dtype else array
            converted = arrays.moved(converted, mx.cpu()) if way.on_cpu else converted
            prepared.append(arrays.snapshot(array) if converted is array else converted)
        return prepared

    def _first_that_works(self, call: Call, way: Way, attempt: Callable[[Way], Result]) -> Result:
        ladder = [way]
        if way.dtype:
            narrower = replace(way, dtype=np.float32)
            ladder = [way, replace(way, every_input=False), narrower, replace(narrower, every_input=False)]
        *preferred, last = dict.fromkeys([*([] if call.seeded or call in self.trusted else ladder), TRAINING])
        for rung in preferred:
            if (call, rung) not in self._failed:
                try:
                    # MXNet prints a CustomOp's traceback, and a refusal of float64 is nothing to worry about.
                    with redirect_stdout(io.StringIO()) if call.operator == "Custom" else nullcontext():
                        result = attempt(rung)
                except Exception:
                    arrays.discard_pending_errors()
                    self._failed.add((call, rung))
                else:
                    self._note(call, way, rung)
                    return result
        self._note(call, way, last)
        return attempt(last)

    def _note(self, call: Call, asked: Way, taken: Way) -> None:
        if asked.dtype == np.float64 and taken.dtype != np.float64 and call not in self.trusted:
            self.without_float64.add(call.name)


def _request(accumulating: bool) -> str:
    return "add" if accumulating else "write"


def conform(array: Array, like: Array) -> Array:
    return arrays.moved(arrays.cast(array, like.dtype), like.context)


def _function_backward(
    call: Call, inputs: list[Array], incoming: Mapping[int, Array]
) -> tuple[list[Array], dict[int, Array]]:
    """Calls the user's two methods directly: MXNet's bridge to them drops gradients in some cases."""
    function = copy.copy(call.function)
    with mx.autograd.pause(call.site.training):
        outputs = _as_user(call, function.forward, inputs)
        seeds = [
            arrays.snapshot(conform(incoming[position], output)) if position in incoming else output * 0
            for position, output in enumerate(outputs)
        ]
        gradients = map(arrays.legacy, internals.as_list(function.backward(*seeds)))  # MXNet gives it `nd` arrays
        return outputs, {at: _spread(gradient, inputs[at]) for at, gradient in enumerate(gradients)}


def _spread(gradient: Array, like: Array) -> Array:
    """MXNet assigns what `backward` returns to a buffer, which broadcasts it."""
    return gradient if gradient.shape == like.shape else gradient.broadcast_to(like.shape)
