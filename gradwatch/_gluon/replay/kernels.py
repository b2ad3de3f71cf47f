"""Runs one recorded call alone, forward or backward, with training's settings or with others."""

import copy
import io
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, redirect_stdout
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import mxnet as mx
import numpy as np

from gradwatch._core.errors import attempt, foreign
from gradwatch._gluon import arrays, operators
from gradwatch._gluon.capture import graphs, private
from gradwatch._gluon.capture.private import Array
from gradwatch._gluon.capture.recording import Call, Value
from gradwatch._gluon.operators import Trait
from gradwatch._gluon.replay import isolation
from gradwatch._gluon.replay.unfused import UnfusedRNN
from gradwatch._gluon.replay.user_code import UserKernels

Result = TypeVar("Result")


@dataclass(frozen=True)
class Settings:
    """How a call is run. The defaults are training's."""

    dtype: Any = None
    native: bool = False
    unfused: bool = False
    on_cpu: bool = False
    every_input: bool = False
    """Asks for the gradient of every input: some kernels go wrong only when one is left out."""
    fill: float = 0.0
    """What the buffers hold that the kernel is to overwrite."""

    @property
    def is_trainings(self) -> bool:
        return self == Settings(fill=self.fill)


TRAINING = Settings()
FLOAT64 = Settings(np.float64, native=True, unfused=True, every_input=True)


def run(call: Call, inputs: Sequence[Array], settings: Settings, users: UserKernels) -> list[Array]:
    """Issues the call as it is, in whatever recording mode is on."""
    if call.seeded:
        isolation.reseed()
    with mx.autograd.train_mode() if call.site.training else mx.autograd.predict_mode():
        if call.function is not None:
            return _as_user(call, users.enclose(copy.copy(call.function)), inputs)
        if call.operator == "Custom":
            return private.invoke(call.operator, inputs, call.attributes, _filled_outputs(call, inputs, settings.fill))
        if call.operator == "RNN" and settings.unfused:
            return UnfusedRNN(call.attributes)(inputs)
        if call.operator == "_copyto":
            target = mx.Context(call.attributes["device"], int(call.attributes["id"]))
            source = inputs[0]
            dtype = _attributes(call, settings)["dtype"]
            if source.dtype != np.dtype(dtype):
                source = arrays.apply("Cast", source, dtype=dtype)
            return [source.copyto(mx.cpu() if settings.on_cpu else target)]
        if call.subgraphs:
            alone = replace(call, inputs=[Value() for _ in inputs])
            return graphs.run_compiled([alone], call.outputs, dict(zip(alone.inputs, inputs, strict=True)).__getitem__)
        return private.invoke(call.operator, inputs, _attributes(call, settings))


def _filled_outputs(call: Call, inputs: Sequence[Array], fill: float) -> list[Array]:
    """MXNet would hand a CustomOp whatever memory is free, and one that reads it would differ from run to run."""
    key = tuple((array.context, array.dtype) for array in inputs)
    with mx.autograd.pause(call.site.training):
        if key not in call.layouts:
            outputs = arrays.settle(private.invoke(call.operator, list(map(arrays.snapshot, inputs)), call.attributes))
            call.layouts[key] = [(array.shape, array.context, array.dtype, array.stype) for array in outputs]
        blanks = [mx.nd.zeros(*layout) for layout in call.layouts[key]]
        return [_filled(blank, fill) for blank in blanks]


def _filled(zeros: Array, fill: float) -> Array:
    if fill and zeros.stype == "default" and arrays.is_float(zeros):
        private.fill(zeros, np.full(zeros.shape, fill))
    return zeros


def _as_user(call: Call, method: Callable[..., Any], inputs: Sequence[Array]) -> list[Array]:
    numpy_arrays = call.site.numpy_arrays
    with mx.util.np_array(True) if numpy_arrays else nullcontext():
        results = method(*(array.as_np_ndarray() if numpy_arrays else array for array in inputs))
    return [arrays.legacy(array) for array in private.as_list(results)]


def _attributes(call: Call, settings: Settings) -> dict[str, str]:
    attributes = dict(call.attributes)
    if settings.dtype:
        if "float" in attributes.get("dtype", "") or call.operator == "Embedding":
            attributes["dtype"] = np.dtype(settings.dtype).name
        if "sparse_grad" in attributes:
            attributes["sparse_grad"] = "False"
    if settings.native and operators.has(call.operator, Trait.CUDNN_SWITCH):
        attributes["cudnn_off"] = "True"
    if not call.inputs:
        attributes["ctx"] = str(call.site.context)
    return attributes


@contextmanager
def running(calls: Sequence[Call], what: str, fill: float = 0.0) -> Iterator[UserKernels]:
    """Around `run`. A call may well refuse, which raises NotCheckable. Wait for the results inside."""
    users = UserKernels(fill)
    with foreign(what), ExitStack() as stack:
        stack.enter_context(arrays.kernel_errors(what))
        if any(call.is_users or call.subgraphs for call in calls):
            stack.enter_context(users)
        yield users


class Kernels:
    """Falls back towards training's settings where an operator cannot take those asked for, and remembers it."""

    def __init__(self, train_mode: bool) -> None:
        self.trusted: set[Call] = set()
        """Calls that finite differences showed to be right with training's settings and wrong in float64."""
        self.suspected: set[Call] = set()
        """The user's kernels that may be given other settings. One that is right never sees a float64 value."""
        self.without_float64: set[Call] = set()
        self._train_mode = train_mode
        self._failed: set[tuple[Call, Settings]] = set()
        self._dtypes: dict[Call, list[Any]] = {}

    def forward(self, call: Call, inputs: Sequence[Array], settings: Settings) -> list[Array]:
        """A call's first run must have training's settings, which it then stands for."""
        self._dtypes.setdefault(call, [array.dtype for array in inputs])

        def compute(settings: Settings, users: UserKernels) -> list[Array]:
            return arrays.settle(run(call, self.prepare(call, inputs, settings), settings, users))

        return self._first_that_works(call, settings, compute)

    def backward(
        self,
        call: Call,
        inputs: Sequence[Array],
        incoming: Mapping[int, Array],
        wanted: Collection[int],
        settings: Settings,
    ) -> tuple[list[Array], dict[int, Array]]:
        """The call's outputs, and the gradients of the `wanted` inputs. Both mappings go by position."""

        def compute(settings: Settings, users: UserKernels) -> tuple[list[Array], dict[int, Array]]:
            prepared = self.prepare(call, inputs, settings)
            if call.function is not None and not settings.is_trainings:
                outputs, gradients = _function_backward(call, prepared, incoming, users)
            else:
                outputs, gradients = self._autograd_backward(call, prepared, incoming, wanted, settings, users)
            arrays.settle([*outputs, *gradients.values()])
            return outputs, {position: gradients[position] for position in wanted if position in gradients}

        return self._first_that_works(call, settings, compute)

    def _autograd_backward(
        self,
        call: Call,
        inputs: list[Array],
        incoming: Mapping[int, Array],
        wanted: Collection[int],
        settings: Settings,
        users: UserKernels,
    ) -> tuple[list[Array], dict[int, Array]]:
        gradients = {}
        accumulating = []
        for position, (array, value) in enumerate(zip(inputs, call.inputs, strict=True)):
            asked = settings.every_input or position in wanted or value.grad_req != "null"
            if asked and arrays.is_float(array) and operators.takes_gradient(call.operator, position):
                sparse = value.parameter and not settings.dtype and value.buffer.stype != "default"
                stype = value.buffer.stype if sparse else "default"
                adds = settings.is_trainings and value.grad_req == "add"
                buffer = mx.nd.zeros(array.shape, array.context, array.dtype, stype)
                gradients[position] = buffer if adds else _filled(buffer, settings.fill)
                if adds:
                    accumulating.append(position)
                mx.autograd.mark_variables(array, gradients[position], "add" if adds else "write")
        if not gradients:
            return run(call, inputs, settings, users), {}
        # An accumulating kernel shows whether it adds only the second time.
        for _ in range(2 if accumulating else 1):
            with mx.autograd.record():
                outputs = run(call, inputs, settings, users)
            heads = [position for position in incoming if arrays.is_float(outputs[position])]
            seeds = [arrays.snapshot(conform(incoming[position], outputs[position])) for position in heads]
            train_mode = self._train_mode if settings.is_trainings else call.site.training
            if heads:
                mx.autograd.backward([outputs[position] for position in heads], seeds, train_mode=train_mode)
        return outputs, {at: array / 2 if at in accumulating else array for at, array in gradients.items()}

    def prepare(self, call: Call, inputs: Sequence[Array], settings: Settings = TRAINING) -> list[Array]:
        """Always copies: BatchNorm writes to its inputs, and autograd marks them."""
        prepared = []
        for array, dtype in zip(inputs, self._dtypes[call], strict=True):
            converted = arrays.cast(array, settings.dtype or dtype) if settings.dtype or array.dtype != dtype else array
            converted = arrays.moved(converted, mx.cpu() if settings.on_cpu else array.context)
            prepared.append(arrays.snapshot(array) if converted is array else converted)
        return prepared

    def _first_that_works(
        self, call: Call, settings: Settings, compute: Callable[[Settings, UserKernels], Result]
    ) -> Result:
        *preferred, last = self._fallbacks(call, settings)
        for each in preferred:
            if (call, each) not in self._failed:
                # MXNet prints a CustomOp's traceback, and a refusal of float64 is nothing to worry about.
                with redirect_stdout(io.StringIO()) if call.operator == "Custom" else nullcontext():
                    result = attempt(partial(self._run, call, settings, each, compute))
                if result is not None:
                    return result
                self._failed.add((call, each))
        return self._run(call, settings, last, compute)

    def _fallbacks(self, call: Call, settings: Settings) -> list[Settings]:
        """The settings to try in turn. The last are training's."""
        trainings = Settings(fill=settings.fill)
        if call.seeded or call in self.trusted or (call.is_users and call not in self.suspected):
            return [trainings]
        choices = [settings]
        if settings.dtype:
            narrower = replace(settings, dtype=np.float32)
            choices += [replace(settings, every_input=False), narrower, replace(narrower, every_input=False)]
        return list(dict.fromkeys([*choices, trainings]))

    def _run(
        self, call: Call, asked: Settings, taken: Settings, compute: Callable[[Settings, UserKernels], Result]
    ) -> Result:
        with running([call], f"a replay of {call.name}", taken.fill) as users:
            result = compute(taken, users)
        call.source = call.source or users.source
        call.seeded |= users.streams.drew  # training's draws cannot be had again
        if asked.dtype == np.float64 and taken.dtype != np.float64:
            self.without_float64.add(call)
        return result


def conform(array: Array, like: Array) -> Array:
    return arrays.moved(arrays.cast(array, like.dtype), like.context)


def _function_backward(
    call: Call, inputs: list[Array], incoming: Mapping[int, Array], users: UserKernels
) -> tuple[list[Array], dict[int, Array]]:
    """Calls the user's two methods directly: MXNet's bridge to them drops gradients in some cases."""
    function = users.enclose(copy.copy(call.function))
    with mx.autograd.pause(call.site.training):
        outputs = _as_user(call, function.forward, inputs)
        seeds = [
            arrays.snapshot(conform(incoming[position], output)) if position in incoming else output * 0
            for position, output in enumerate(outputs)
        ]
        gradients = map(arrays.legacy, private.as_list(function.backward(*seeds)))  # MXNet gives it `nd` arrays
        return outputs, {at: _spread(gradient, inputs[at]) for at, gradient in enumerate(gradients)}


def _spread(gradient: Array, like: Array) -> Array:
    """MXNet assigns what `backward` returns to a buffer, which broadcasts it."""
    return gradient if gradient.shape == like.shape else gradient.broadcast_to(like.shape)
