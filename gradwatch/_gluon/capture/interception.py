"""Shows MXNet's calls to listeners while a step is being checked. At all other times these patches are off."""

import copy
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import Any, Protocol

import mxnet as mx

from gradwatch._core.errors import contained
from gradwatch._core.patch import patch
from gradwatch._core.records import Notice
from gradwatch._gluon import operators
from gradwatch._gluon.capture import draws, private
from gradwatch._gluon.capture.graphs import HybridGraph
from gradwatch._gluon.capture.private import Array, Block, as_list
from gradwatch._gluon.capture.recording import FUNCTION, Site

_LIBRARIES = f"{Path(mx.__file__).parent}{os.sep}", f"{Path(__file__).parents[2]}{os.sep}", "<string>"
_BLOCK_CALL = mx.gluon.Block.__call__.__code__


@dataclass
class Event:
    """A call of an operator, of an autograd.Function or of a hybridized block, while autograd records."""

    operator: str
    inputs: Sequence[Array]
    site: Site
    attributes: Mapping[str, str] = field(default_factory=dict)
    function: Any = None
    graph: HybridGraph | None = None
    outputs: Sequence[Array] = ()
    drawn: Mapping[int, Array] = field(default_factory=dict)


class Listener(Protocol):
    def call(self, event: Event) -> Callable[[], None]:
        """Told before the call. What it returns is run after it, when the event has its outputs."""

    def backward(
        self, heads: list[Array], gradients: list[Array], retain_graph: bool, train_mode: bool
    ) -> Callable[[], None]: ...

    def overwritten(self, arrays: Sequence[Array]) -> None: ...

    def read_inside_function(self, arrays: Sequence[Array]) -> None: ...

    def unrecordable(self, reason: Notice) -> None: ...

    def drawn_in_kernel(self, operator: str) -> None: ...


@dataclass
class Rerun:
    """Set while gradwatch, not training, runs the user's step. It keeps off the compiled graphs that training uses."""

    enclose: Callable[[Any], None]
    """Is given each autograd.Function before it is called."""
    is_random: bool = False
    """Whether MXNet has drawn anything but dropout masks."""


class _Thread(threading.local):
    def __init__(self) -> None:
        self.listeners: weakref.WeakSet[Listener] = weakref.WeakSet()
        self.busy = False
        self.inside_function = False
        self.rerun: Rerun | None = None


_thread = _Thread()
_everyone: weakref.WeakSet[Listener] = weakref.WeakSet()


def listen(listener: Listener) -> Callable[[], object]:
    """Shows this thread's calls to `listener`, until the returned function is called or the listener is freed."""
    undo = ExitStack()
    reference = weakref.ref(listener)
    undo.callback(patch(*private.OPERATOR_CALL, _operator))
    undo.callback(patch(*private.HYBRID_CALL, _hybrid_block))
    undo.callback(patch(mx.autograd.Function, "__call__", _function))
    undo.callback(patch(mx.nd.NDArray, "backward", _array_backward))
    undo.callback(patch(mx.autograd, "backward", _backward))
    for listeners in _thread.listeners, _everyone:
        listeners.add(listener)
        undo.callback(_leave, listeners, reference)
    return weakref.finalize(listener, undo.close)


def _leave(listeners: weakref.WeakSet[Listener], reference: Callable[[], Listener | None]) -> None:
    if (listener := reference()) is not None:
        listeners.discard(listener)


@contextmanager
def listening_to_rerun(listener: Listener, rerun: Rerun) -> Iterator[None]:
    stop = listen(listener)
    outer = _thread.rerun
    _thread.rerun = rerun
    try:
        yield
    finally:
        _thread.rerun = outer
        stop()


@contextmanager
def _own_work() -> Iterator[None]:
    """Keeps gradwatch's calls from its listeners, and its failures from the user's step."""
    _thread.busy = True
    try:
        with contained("recording the step", _give_up):
            yield
    finally:
        _thread.busy = False


def _give_up(reason: Notice) -> None:
    for listener in _thread.listeners:
        listener.unrecordable(reason)


def _is_heard() -> bool:
    return bool(_thread.listeners) and not _thread.busy


def _is_recorded(inputs: Sequence[Array]) -> bool:
    if _thread.inside_function:
        with _own_work():
            for listener in _thread.listeners:
                listener.read_inside_function(inputs)
        return False
    return bool(mx.autograd.is_recording())


@contextmanager
def _announced(event: Event) -> Iterator[None]:
    endings = []
    with _own_work():
        endings = [listener.call(event) for listener in _thread.listeners]
    yield
    with _own_work():
        for ending in endings:
            ending()


def _operator(invoke: Any, handle: int, inputs: Any, keys: Any, values: Any, out: Any, *flags: Any) -> Any:
    if not _is_heard():
        _notice_draws_in_callbacks(handle)
        return invoke(handle, inputs, keys, values, out, *flags)
    if _thread.rerun and operators.is_random(private.operator_name(handle)):
        _thread.rerun.is_random = True
    if out is not None:
        with _own_work():
            for listener in _thread.listeners:
                listener.overwritten(as_list(out))
    if not inputs or not _is_recorded(inputs):
        return invoke(handle, inputs, keys, values, out, *flags)
    attributes = {key: str(value) for key, value in zip(keys, values, strict=True)}
    event = Event(private.operator_name(handle), inputs, _site(inputs[0]), attributes)
    with _announced(event):
        if out is None and draws.shows_mask(event.operator, attributes, event.site):
            both = [private.unallocated(inputs[0]) for _ in range(2)]
            result, mask = invoke(handle, inputs, keys, values, both, *flags)
            event.drawn = {0: mask}
        else:
            result = invoke(handle, inputs, keys, values, out, *flags)
        event.outputs = as_list(result)
    return result


def _notice_draws_in_callbacks(handle: int) -> None:
    """MXNet runs the user's kernels on threads of its own, whose generators a replay would advance."""
    in_callback = type(threading.current_thread()).__name__ == "_DummyThread"
    if in_callback and (name := private.operator_name(handle)) != "RNN" and operators.draws(name, {}, True):
        for listener in list(_everyone):
            listener.drawn_in_kernel(name)


def _hybrid_block(call: Any, block: Block, *arguments: Any) -> Any:
    if not _is_heard():
        return call(block, *arguments)
    if not (mx.autograd.is_recording() or _thread.inside_function or _thread.rerun):
        return call(block, *arguments)
    graph = HybridGraph(block, arguments)
    if _thread.rerun and graph.is_random:
        _thread.rerun.is_random = True

    def run(compiled: Any, *inputs: Array) -> Any:
        if not _is_recorded(inputs):
            return (graph.compile_showing({}) if _thread.rerun else compiled)(*inputs)
        event = Event("", inputs, _site(inputs[0]), graph=graph)
        shown = {}
        with _own_work():
            visible = graph.visible_draws(event.site)
            if _thread.rerun or (visible and graph.is_stateless):
                compiled = graph.compile_showing(visible)
                shown = visible
        with _announced(event):
            results = as_list(compiled(*inputs))
            own = len(results) - len(shown)
            event.outputs = results[:own]
            event.drawn = dict(zip(shown, results[own:], strict=True))
        return event.outputs

    with private.graph_calls_through(block, run):
        return call(block, *arguments)


def _function(call: Any, function: Any, *inputs: Array) -> Any:
    if not (_is_heard() and inputs and _is_recorded(inputs)):
        return call(function, *inputs)
    event = Event(FUNCTION, inputs, _site(inputs[0]))
    with _own_work():
        event.function = copy.copy(function)
    if _thread.rerun:
        _thread.rerun.enclose(function)
    with _announced(event):
        _thread.inside_function = True
        try:
            result = call(function, *inputs)
        finally:
            _thread.inside_function = False
        event.outputs = as_list(result)
    return result


def _array_backward(
    run: Any, head: Array, out_grad: Array = None, retain_graph: bool = False, train_mode: bool = True
) -> None:
    _backward(lambda *_: run(head, out_grad, retain_graph, train_mode), head, out_grad, retain_graph, train_mode)


def _backward(
    run: Any, heads: Any, head_grads: Any = None, retain_graph: bool = False, train_mode: bool = True
) -> None:
    endings = []
    if _is_heard() and not _thread.inside_function:
        with _own_work():
            gradients = [None] * len(as_list(heads)) if head_grads is None else as_list(head_grads)
            endings = [each.backward(as_list(heads), gradients, retain_graph, train_mode) for each in _thread.listeners]
    run(heads, head_grads, retain_graph, train_mode)
    if endings:
        mx.nd.waitall()  # an error that is pending now is training's own, and the user must get it
    for ending in endings:
        with _own_work():
            ending()


def _site(array: Array) -> Site:
    """The innermost block being called, and the innermost line of the user's code."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code is not _BLOCK_CALL:
        frame = frame.f_back
    block = (frame.f_locals["self"].name or type(frame.f_locals["self"]).__name__) if frame else None
    return Site(block, users_line(), mx.autograd.is_training(), array.context, isinstance(array, mx.np.ndarray))


def users_line() -> str | None:
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else None
