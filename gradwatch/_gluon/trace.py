"""Shows the tracer a Gluon loop. Arrays are read on the host, so that no operator of gradwatch's runs in training."""

import math
import os
import threading
import weakref
import zlib
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, TypeVar

import mxnet as mx
import numpy as np

import gradwatch
from gradwatch._core import settings
from gradwatch._core.monitor import Monitor
from gradwatch._core.patch import patch
from gradwatch._core.replaying import is_replaying
from gradwatch._core.trace import HASH_RANGE, Rows, Settings, Trace
from gradwatch._core.tracer import Stepped, Tracer
from gradwatch._gluon import arrays
from gradwatch._gluon.capture import private
from gradwatch._gluon.capture.private import Array, Block, Parameter, Trainer
from gradwatch._numerics import sketch
from gradwatch._numerics.sketch import Floats, Sketch

Value = TypeVar("Value")
LARGEST_SPARSE = 2**26  # values, once dense
_LIBRARIES = (*(os.path.dirname(package.__file__ or "") + os.sep for package in (mx, gradwatch)), "<string>")


class _Ready(Generic[Value]):
    """Implements `tracer.Later`."""

    has_arrived = True

    def __init__(self, value: Value) -> None:
        self._value = value

    def wait(self) -> Value:
        return self._value


@dataclass(frozen=True)
class _Held:
    key: int
    array: Array = field(compare=False)


class _Values:
    """Implements `tracer.Values` for the sum of some arrays, such as a gradient's on each context."""

    share = 1.0
    is_shard = False

    def __init__(self, parts: list[Array]) -> None:
        self._parts = parts
        self.shape = list(parts[0].shape)
        self.unit = arrays.rounding_unit(parts)

    def _read(self) -> Floats:
        with mx.autograd.pause():
            total: Floats = sum(map(arrays.flat, self._parts[1:]), arrays.flat(self._parts[0]))
        return total

    def identity(self) -> Hashable:
        """It holds the array, so that no other gets its `id`. Under `record`, none is written to."""
        return _Held(id(self._parts[0]), self._parts[0])

    def sketch(self) -> _Ready[Sketch]:
        return _Ready(Sketch.of(self._read()))

    def pooled(self) -> _Ready[Sketch]:
        total = self._read().reshape(self.shape).sum(sketch.summed_axes(len(self.shape)))
        return _Ready(Sketch.of(total, whole=math.prod(self.shape)))

    def sample(self) -> _Ready[Floats]:
        return _Ready(self._read()[:: sketch.sample_stride(math.prod(self.shape))].copy())


class GluonTracer:
    def __init__(self, net: Block, trainer: Trainer, monitor: Monitor) -> None:
        self._net = net
        self._trainer = trainer
        self._monitor = monitor
        self._tracer = Tracer(monitor, _LIBRARIES, self._write, monitor.options.trace)
        self._patches = ExitStack()
        weakref.finalize(self, self._patches.close)
        self._thread = threading.get_ident()
        self._names: dict[int, str] = {}
        self._depth = 0
        self._calls = 0
        self._has_left_data = False
        """Whether a block with weights has run. Until then an output is the training data in another form."""
        self._random_state = 0
        """MXNet's cannot be read, so this is a hash of the outputs that were drawn."""

    def _write(self, trace: Trace) -> None:
        if self._monitor.output:
            self._monitor.output.trace(trace)

    def begin_step(self, step: int) -> None:
        self._patches.close()
        with self._monitor.guard("tracing an update"):
            self._tracer.begin_step(step)
        if self._tracer.is_listening:
            self._thread = threading.get_ident()
            self._names = private.block_names(self._net)
            weak = weakref.ref(self)
            self._patches.callback(patch(mx.gluon.Block, "__call__", partial(_on_call, weak)))
            for owner in (mx.nd.NDArray, mx.autograd):
                self._patches.callback(patch(owner, "backward", partial(_on_backward, weak)))

    def follows(self) -> bool:
        return threading.get_ident() == self._thread and not is_replaying() and self._tracer.is_listening

    def around_call(self, block: Block, inputs: Any, proceed: Callable[[], Any]) -> Any:
        name = self._names.get(id(block))
        given = _arrays_in(inputs)  # none while a hybridized block builds its graph
        if name is None or not given or not (self._depth or mx.autograd.is_recording()):
            return proceed()
        arrays.settle(given)  # unguarded: the time and any error are training's own
        with self._tracer.guard():
            if self._tracer.follows_calls():
                self._before_call(name, given)
        self._calls += 1
        calls = self._calls
        self._depth += 1
        try:
            result = proceed()
        finally:
            self._depth -= 1
        outputs = arrays.settle(_arrays_in(result))
        with self._tracer.guard():
            if self._tracer.follows_calls() and outputs:
                self._after_call(name, block, outputs, is_leaf=calls == self._calls)
        return result

    def _before_call(self, name: str, given: list[Array]) -> None:
        if not self._depth:
            self._tracer.begin_call(name, 0.0, self._random_state)
            for data in given:
                if not self._tracer.has_read(_Values([data])):
                    self._tracer.note_rows(name, partial(_rows_of, data))
                    self._has_left_data = False
        self._note(name, True, given, None)

    def _after_call(self, name: str, block: Block, outputs: list[Array], is_leaf: bool) -> None:
        if not self._has_left_data:
            self._has_left_data = bool(private.parameters_of(block))
        if is_leaf and mx.autograd.is_training() and any(map(private.dropout_rate, private.blocks_in(block))):
            self._random_state = zlib.crc32(arrays.flat(outputs[0]).tobytes(), self._random_state)
        method = "hybrid_forward" if isinstance(block, mx.gluon.HybridBlock) else "forward"
        self._note(name, False, outputs, self._tracer.definition_of(type(block), method))

    def _note(self, name: str, is_input: bool, given: list[Array], location: str | None) -> None:
        array = next((each for each in given if arrays.is_float(each) and each.shape), None)
        if array is not None and self._has_left_data:
            location = location or self._tracer.users_line()
            self._tracer.note_activation(name, is_input, _Values([array]), location, self._random_state)

    def before_backward(self, heads: Any) -> None:
        losses = arrays.settle(_arrays_in(heads))
        with self._tracer.guard():
            if self._tracer.follows_passes():
                totals = [_Ready(float(arrays.flat(each).sum())) for each in losses]
                self._tracer.note_backward(totals, self._random_state)

    def before_update(self, step: int) -> None:
        if not self._tracer.is_listening:
            return
        mx.nd.waitall()
        with self._tracer.guard():
            names = private.structural_names(self._net)
            trained = private.trained_by(self._trainer)
            weights = {}
            for parameter in (*names, *trained):
                held = _arrays_in(private.weight_arrays(parameter))
                if held and not private.is_statistic(parameter):
                    weights[parameter] = _Values(held[:1])
            if self._tracer.wants_weights:
                self._note_model({names.get(each, each.name): values for each, values in weights.items()})
            stepped = []
            for parameter in trained:
                gradients = _arrays_in(private.gradient_arrays(parameter))
                if gradients and parameter in weights:
                    name = names.get(parameter, parameter.name)
                    stepped.append(Stepped(name, self._settings_of(parameter), weights[parameter], _Values(gradients)))
            self._tracer.before_update(step, stepped, 0.0, has_kinks=True)  # its operators are not seen

    def _note_model(self, weights: dict[str, _Values]) -> None:
        contexts = [array.context for array in private.weight_arrays(private.trained_by(self._trainer)[0])]
        job: Settings = {
            **settings.of_process(),
            "device": contexts[0].device_type if contexts else None,
            "contexts": len(contexts),
            "mkldnn": mx.runtime.Features().is_enabled("MKLDNN"),
            "rank": private.distributed_rank(self._trainer),
        }
        blocks: dict[str, Settings] = {
            self._names[id(each)]: {"class": type(each).__name__, **settings.among(vars(each), settings.OF_MODULES)}
            for each in private.blocks_in(self._net)
            if id(each) in self._names
        }
        self._tracer.note_model(weights, job, blocks)

    def _settings_of(self, parameter: Parameter) -> Settings:
        """Of a scheduled rate only the base, since asking a scheduler for the current one may move it on."""
        optimizer = private.optimizer_of(self._trainer)
        rate = getattr(optimizer.lr_scheduler, "base_lr", optimizer.lr)
        own = {"lr": rate and rate * parameter.lr_mult, "weight_decay": optimizer.wd * parameter.wd_mult}
        known = settings.among({**vars(optimizer), **own}, settings.OF_OPTIMIZERS)
        return {"optimizer": type(optimizer).__name__, "grad_req": parameter.grad_req, **known}

    def after_update(self) -> None:
        if self._tracer.is_listening:
            mx.nd.waitall()
            with self._tracer.guard():
                factor = float(private.optimizer_of(self._trainer).rescale_grad)
                self._tracer.after_update(factor, factor)

    def close(self) -> None:
        self._patches.close()
        with self._monitor.guard("finishing the trace"):
            self._tracer.close()


def _on_call(weak: "weakref.ref[GluonTracer]", call: Callable[..., Any], block: Block, /, *inputs: Any) -> Any:
    tracer = weak()
    proceed = partial(call, block, *inputs)
    return tracer.around_call(block, inputs, proceed) if tracer and tracer.follows() else proceed()


def _on_backward(weak: "weakref.ref[GluonTracer]", run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if (tracer := weak()) and tracer.follows():
        tracer.before_backward(args[0] if args else kwargs.get("heads"))
    return run(*args, **kwargs)


def _arrays_in(value: Any) -> list[Array]:
    if isinstance(value, list | tuple):
        return [array for item in value for array in _arrays_in(item)]
    if not isinstance(value, mx.nd.NDArray) or not arrays.count(value):
        return []
    return [value] if value.stype == "default" or arrays.count(value) <= LARGEST_SPARSE else []


def _rows_of(data: Array) -> _Ready[Rows]:
    """As the PyTorch backend hashes them: floats count as in bfloat16."""
    rows = arrays.flat(data).reshape(data.shape[0] if data.shape else 1, -1)
    is_integer = not arrays.is_float(data)
    if not is_integer:
        bits = rows[:, :: rows.shape[1] // sketch.HASHED_COLUMNS | 1].astype(np.float32).view(np.int32)
        rows = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    total = sketch.hashed_rows(rows.astype(np.int64), np.arange(1, rows.shape[1] + 1, dtype=np.int64))
    return _Ready(Rows(list(data.shape[1:]), is_integer, len(rows), int(total) % HASH_RANGE))
