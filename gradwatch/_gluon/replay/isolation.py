"""The thread on which replays run, away from training's random streams."""

import ctypes
import os
import queue
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import cache
from typing import TypeVar

import mxnet as mx

from gradwatch._core import signals
from gradwatch._core.errors import foreign
from gradwatch._core.replaying import replaying
from gradwatch._gluon import arrays

Result = TypeVar("Result")

_THREAD = "gradwatch replays"
_starting = threading.Lock()


def is_aside() -> bool:
    return threading.current_thread().name == _THREAD


def aside(work: Callable[[], Result]) -> Result:
    """Runs `work` on gradwatch's thread, and waits for it.

    MXNet cannot save its random state, but it keeps a separate one for each thread that calls it.
    """
    if is_aside():  # the user's loss function itself calls gradwatch.check
        return work()
    context = mx.current_context()
    numpy_shapes = mx.is_np_shape()
    numpy_arrays = mx.util.is_np_array()
    future: Future[Result] = Future()

    def job() -> None:
        try:
            with replaying(), _own_c_generator(), mx.Context(context), mx.autograd.pause():
                try:
                    with mx.np_shape(numpy_shapes), mx.util.np_array(numpy_arrays):
                        result = work()
                finally:
                    arrays.discard_pending_errors()
            future.set_result(result)
        except BaseException as error:  # only to carry it to the thread that waits
            future.set_exception(error)

    with signals.deferred():
        with _starting:
            _jobs(os.getpid()).put(job)
        return future.result()


@cache
def _jobs(process: int) -> queue.SimpleQueue[Callable[[], None]]:
    """One thread for each process, since a fork copies none. It never ends: MXNet frees its resources unsafely."""
    jobs: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()

    def serve() -> None:
        while True:
            jobs.get()()

    with foreign("starting a thread for replays"):
        threading.Thread(target=serve, name=_THREAD, daemon=True).start()
    return jobs


@contextmanager
def _own_c_generator() -> Iterator[None]:
    """MXNet 1.6's recurrent kernels seed their dropout from C's `rand()` on every call, even without dropout."""
    if os.name != "posix":
        yield
        return
    libc = ctypes.CDLL(None)
    state = ctypes.create_string_buffer(128)
    libc.initstate.restype = ctypes.c_void_p
    previous = libc.initstate(1, state, ctypes.c_size_t(len(state)))
    try:
        yield
    finally:
        libc.setstate(ctypes.c_void_p(previous))


def reseed(seed: int = 0) -> None:
    """Seeds the generators that MXNet keeps for this thread, which must be gradwatch's."""
    mx.nd.waitall()
    mx.random.seed(seed)
