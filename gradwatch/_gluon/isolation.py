"""Keeps replays from touching training's random streams, weights, gradients and attributes."""

import copy
import ctypes
import os
import queue
import random
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any, TypeVar

import mxnet as mx
import numpy as np

from gradwatch._core import signals
from gradwatch._gluon import arrays, internals
from gradwatch._gluon.internals import Array, Block, Parameter
from gradwatch._core.replaying import replaying

Result = TypeVar("Result")

_THREAD = "gradwatch replays"


def aside(work: Callable[[], Result]) -> Result:
    """Runs `work` on gradwatch's thread, and waits for it.

    MXNet cannot save its random state, but it keeps a separate one for each thread that calls it.
    """
    if threading.current_thread().name == _THREAD:  # the user's loss function itself calls gradwatch.check
        return work()
    context, numpy_shapes, numpy_arrays = mx.current_context(), mx.is_np_shape(), mx.util.is_np_array()
    outcome: Future[Result] = Future()

    def job() -> None:
        try:
            with replaying(), _own_c_generator(), mx.Context(context), mx.autograd.pause():
                try:
                    with mx.np_shape(numpy_shapes), mx.util.np_array(numpy_arrays):
                        result = work()
                finally:
                    arrays.discard_pending_errors()
            outcome.set_result(result)
        except BaseException as error:
            outcome.set_exception(error)

    with signals.deferred():
        _jobs(os.getpid()).put(job)
        return outcome.result()


@cache
def _jobs(process: int) -> queue.SimpleQueue[Callable[[], None]]:
    """One thread for each process, since a fork copies none. It never ends: MXNet frees its resources unsafely."""
    jobs: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()

    def serve() -> None:
        while True:
            jobs.get()()

    threading.Thread(target=serve, name=_THREAD, daemon=True).start()
    return jobs


@contextmanager
def _own_c_generator() -> Iterator[None]:
    """MXNet 1.6's recurrent kernels seed their dropout from C's `rand()` on every call, even without dropout."""
    if os.name != "posix":
        yield
        return
    libc, state = ctypes.CDLL(None), ctypes.create_string_buffer(128)
    libc.initstate.restype = ctypes.c_void_p
    previous = libc.initstate(1, state, ctypes.c_size_t(len(state)))
    try:
        yield
    finally:
        libc.setstate(ctypes.c_void_p(previous))


def reseed() -> None:
    """Only inside `sandbox`, which gives NumPy and Python their states back."""
    mx.nd.waitall()
    mx.random.seed(0)
    np.random.seed(0)
    random.seed(0)


@contextmanager
def sandbox(net: Block | None = None) -> Iterator[None]:
    """For running the user's code: every parameter that it reads, in `net` or not, is a copy until the end."""
    with ExitStack() as undo:
        adopted: set[Parameter] = set()

        def adopt(parameter: Parameter) -> None:
            if parameter not in adopted:
                adopted.add(parameter)
                undo.enter_context(internals.standing_in(parameter, arrays.snapshot))

        def read(original: Any, parameter: Parameter, *arguments: Any) -> Any:
            adopt(parameter)
            return original(parameter, *arguments)

        undo.callback(np.random.set_state, np.random.get_state())
        undo.callback(random.setstate, random.getstate())
        for block in internals.blocks_in(net) if net is not None else []:
            undo.enter_context(internals.restoring(block))
            block.__dict__.update(_map_arrays(block.__dict__, _unless_attached))
            for parameter in block.params.values():
                adopt(parameter)
        try:
            with internals.patched(*internals.PARAMETER_READ, read):
                yield
        finally:
            arrays.discard_pending_errors()  # the user's kernels run late, on MXNet's threads


def copied(batch: Any) -> Any:
    """With new containers and arrays, so that the user's code may change it in place."""
    return _map_arrays(batch, _with_own_gradient)


def _with_own_gradient(array: Array) -> Array:
    duplicate = arrays.snapshot_like(array)
    if array.stype == "default" and array.grad is not None:
        duplicate.attach_grad()
    return duplicate


def _unless_attached(array: Array) -> Array:
    """An attribute that takes a gradient is most likely a parameter's own array."""
    return array if array.stype == "default" and array.grad is not None else arrays.snapshot_like(array)


def _map_arrays(value: Any, change: Callable[[Array], Array]) -> Any:
    if isinstance(value, mx.nd.NDArray):
        return change(value)
    if type(value) in (list, tuple, set):
        return type(value)(_map_arrays(item, change) for item in value)
    if isinstance(value, dict):
        duplicate = copy.copy(value)
        for key, item in value.items():
            duplicate[key] = _map_arrays(item, change)
        return duplicate
    return value
