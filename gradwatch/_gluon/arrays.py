"""Small operations on MXNet arrays. They take `nd` and `np` arrays, and return `nd` ones."""

import math
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import mxnet as mx
import numpy as np

from gradwatch._core.errors import foreign
from gradwatch._gluon.capture.private import Array, fill, invoke
from gradwatch._numerics.gap import Vector
from gradwatch._numerics.slopes import typical_size
from gradwatch._numerics.tolerances import FLOAT16_UNIT, FLOAT32_UNIT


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


def rounding_unit(arrays: Iterable[Array]) -> float:
    return FLOAT16_UNIT if any(array.dtype == np.float16 for array in arrays) else FLOAT32_UNIT


def generator(name: str, seed: int) -> np.random.Generator:
    """The same numbers for a parameter in every context, from a stream that training does not use."""
    return np.random.default_rng([zlib.crc32(name.encode()), seed])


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


def random_like(array: Array, seed: int) -> Array:
    """Other values of the same typical size."""
    values = flat(array)
    return shaped_like(typical_size(values) * generator("like", seed).standard_normal(len(values)), array)


def stored_values(array: Array) -> Array:
    """The array itself, or the numbers that a sparse one holds."""
    return array if array.stype == "default" else array.data


def is_finite(array: Array) -> bool:
    with _shapes_of(array):
        return bool(np.isfinite(legacy(stored_values(array)).asnumpy()).all())


def squared_norm(array: Array) -> Array:
    """Not waited for. `dot` is several times faster than `norm` and `multi_sum_sq`."""
    with _shapes_of(array):
        values = legacy(stored_values(array))
        if not values.size:
            return mx.nd.zeros(1, array.context)
        values = (cast(values, np.float32) if values.dtype == np.float16 else values).reshape(-1)
        return apply("dot", values, values)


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
def kernel_errors(what: str) -> Iterator[None]:
    """Makes a kernel's error a gap. MXNet raises it late, at whichever line next waits for the result."""
    try:
        yield
    except mx.MXNetError:
        discard_pending_errors()
        with foreign(what):
            raise


@contextmanager
def _shapes_of(array: Array) -> Iterator[None]:
    """An `np` scalar has no shape outside NumPy semantics, and `@use_np` turns those on only inside a function."""
    if isinstance(array, mx.np.ndarray) and not mx.is_np_shape():
        with mx.np_shape(True):
            yield
    else:
        yield
