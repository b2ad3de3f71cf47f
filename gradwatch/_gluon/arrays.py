"""Small operations on MXNet arrays. They take `nd` and `np` arrays, and return `nd` ones."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import mxnet as mx
import numpy as np

from gradwatch._core import memory
from gradwatch._numerics.gap import Vector
from gradwatch._gluon.internals import Array, fill, invoke


def apply(operator: str, *inputs: Array, **attributes: object) -> Array:
    return invoke(operator, inputs, attributes)[0]


def legacy(array: Array) -> Array:
    return array.as_nd_ndarray() if isinstance(array, mx.np.ndarray) else array


def snapshot(array: Array) -> Array:
    """A copy that autograd knows nothing about."""
    with mx.autograd.pause(), _shapes_of(array):
        return legacy(array).copy()


def snapshot_like(array: Array) -> Array:
    """The same, but an `np` array stays one."""
    return snapshot(array).as_np_ndarray() if isinstance(array, mx.np.ndarray) else snapshot(array)


def count(array: Array) -> int:
    """`size`, which a sparse array refuses."""
    return math.prod(array.shape)


def is_float(array: Array) -> bool:
    return bool(np.dtype(array.dtype).kind == "f")


def dense(array: Array) -> Array:
    return array if array.stype == "default" else array.tostype("default")


def cast(array: Array, dtype: Any) -> Array:
    """Dense, and in `dtype` if it holds floats. Not a copy where nothing changes."""
    array = dense(array)
    return apply("Cast", array, dtype=np.dtype(dtype).name) if is_float(array) and array.dtype != dtype else array


def moved(array: Array, context: Any) -> Array:
    return array if array.context == context else array.copyto(context)


def flat(array: Array) -> Vector:
    with _shapes_of(array):
        return legacy(array).asnumpy().astype(np.float64, copy=False).ravel()


def shaped_like(vector: Vector, like: Array, dtype: Any = None) -> Array:
    array = mx.nd.empty(like.shape, like.context, dtype or like.dtype)
    fill(array, np.reshape(vector, like.shape))
    return array


def is_finite(array: Array) -> bool:
    with _shapes_of(array):
        return bool(np.isfinite(legacy(array if array.stype == "default" else array.data).asnumpy()).all())


def squared_norm(array: Array) -> Array:
    """Not waited for. `dot` is several times faster than `norm` and `multi_sum_sq`."""
    with _shapes_of(array):
        values = legacy(array if array.stype == "default" else array.data)
        if not values.size:
            return mx.nd.zeros(1, array.context)
        values = (cast(values, np.float32) if values.dtype == np.float16 else values).reshape(-1)
        return apply("dot", values, values)


def free_bytes(context: Any) -> float:
    if context.device_type == "gpu":
        return float(mx.context.gpu_memory_info(context.device_id)[0])
    return memory.free_host_bytes()


def settle(arrays: list[Array]) -> list[Array]:
    """Waits for the arrays, so that a kernel's error is raised here."""
    for array in arrays:
        array.wait_to_read()
    return arrays


def discard_pending_errors() -> None:
    """MXNet raises a kernel's error at some later wait, which must not be the user's."""
    with suppress(mx.MXNetError):
        mx.nd.waitall()


@contextmanager
def _shapes_of(array: Array) -> Iterator[None]:
    """An `np` scalar has no shape outside NumPy semantics, and `@use_np` turns those on only inside a function."""
    if isinstance(array, mx.np.ndarray) and not mx.is_np_shape():
        with mx.np_shape(True):
            yield
    else:
        yield
