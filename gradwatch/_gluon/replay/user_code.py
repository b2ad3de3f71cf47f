"""Encloses the user's code while gradwatch runs it, so that it leaves training's generators and weights alone."""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import mxnet as mx
import numpy as np

from gradwatch._core.patch import patch
from gradwatch._core.random_streams import RandomStreams
from gradwatch._core.replaying import is_replaying, replaying
from gradwatch._gluon import arrays
from gradwatch._gluon.capture import private
from gradwatch._gluon.capture.private import Array, Block, Parameter
from gradwatch._gluon.replay import isolation

LARGEST_SEARCHED = 1000  # a longer list on a block is data, not state


class _Streams(RandomStreams):
    """Also tells whether a generator was drawn from, and not only named."""

    drew = False

    def rewind(self) -> None:
        self.drew |= self.moved()
        super().rewind()


class UserKernels:
    """While this is open, the kernels that gradwatch's thread calls count as replaying, on whichever thread they run.

    MXNet runs a CustomOp, and a Function's backward method, on threads of its own. Marking those calls, and not whole
    threads, leaves `is_replaying()` false for another net that trains beside this one.
    """

    def __init__(self, fill: float = 0.0) -> None:
        """`fill` is what `nd.empty` holds meanwhile, so that a kernel which reads it is repeatable."""
        self.streams = _Streams()
        self.source: str | None = None
        """The class, file and line of the last kernel's backward method."""
        self._fill = fill
        self._undo = ExitStack()

    def __enter__(self) -> "UserKernels":
        self._undo.callback(patch(*private.EMPTY_ARRAY, self._empty))
        for kind in _subclasses(mx.operator.CustomOpProp):
            if callable(vars(kind).get("create_operator")):
                self._undo.callback(patch(kind, "create_operator", self._create_operator))
        return self

    def __exit__(self, *_: object) -> None:
        arrays.discard_pending_errors()  # a kernel may still be running
        self._undo.close()

    def enclose(self, kernel: Any, methods: tuple[str, ...] = ("forward", "backward")) -> Any:
        if code := getattr(kernel.backward, "__code__", None):
            self.source = f"{type(kernel).__name__}, {code.co_filename}:{code.co_firstlineno}"
        for method in methods:
            self._undo.callback(patch(kernel, method, self._run))
        return kernel

    def _run(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with replaying(), self.streams.following():
            return method(*args, **kwargs)

    def _create_operator(self, create: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return self.enclose(self._run(create, *args, **kwargs)) if isolation.is_aside() else create(*args, **kwargs)

    def _empty(self, empty: Callable[..., Array], *args: Any, **kwargs: Any) -> Array:
        array = empty(*args, **kwargs)
        if is_replaying() and arrays.is_float(array):
            private.fill(array, np.full(array.shape, self._fill))
        return array


def _subclasses(kind: type[Any]) -> set[type]:
    return {each for child in kind.__subclasses__() for each in (child, *_subclasses(child))}


@contextmanager
def on_copies(net: Block | None = None) -> Iterator[None]:
    """Every parameter that the user's code reads is a copy until the end, and so is the state on `net`'s blocks."""
    with ExitStack() as undo:
        adopted: set[Parameter] = set()

        def adopt(parameter: Parameter) -> None:
            if parameter not in adopted:
                adopted.add(parameter)
                undo.enter_context(private.standing_in(parameter, arrays.snapshot))

        def read(original: Any, parameter: Parameter, *arguments: Any) -> Any:
            if is_replaying():  # not for a net that trains on another thread
                adopt(parameter)
            return original(parameter, *arguments)

        blocks = [] if net is None else private.blocks_in(net)
        for block in blocks:
            undo.enter_context(private.restoring(block))
            block.__dict__.update(_map_arrays(block.__dict__, _unless_attached))
            for parameter in block.params.values():
                adopt(parameter)
        undo.callback(patch(*private.PARAMETER_READ, read))
        try:
            yield
        finally:
            arrays.discard_pending_errors()  # the user's kernels run late, on MXNet's threads


def copied(batch: Any) -> Any:
    """With new containers and arrays, so that the user's code may change it in place."""
    return _map_arrays(batch, _with_own_gradient)


def arrays_in(batch: Any) -> list[Array]:
    found: list[Array] = []
    _map_arrays(batch, found.append)
    return found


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
    if type(value) not in (list, tuple, set) and not isinstance(value, dict):
        return value
    if len(value) > LARGEST_SEARCHED:
        return copy.copy(value)
    if not isinstance(value, dict):
        return type(value)(_map_arrays(item, change) for item in value)
    duplicate = copy.copy(value)
    for key, item in value.items():
        duplicate[key] = _map_arrays(item, change)
    return duplicate
