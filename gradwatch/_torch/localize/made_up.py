"""Stands in for training's values in a repro bundle. Of a tensor it keeps the layout, and rough figures of scale."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradwatch._core.errors import NotCheckable
from gradwatch._numerics.tolerances import MASKED

LONGEST_SHAPE = 8  # a longer sequence of numbers is data
LONGEST_NAME = 32
_BOUNDS = (-1.0, 0.0, 1.0)  # where the domains of logarithms, roots and probabilities end


def arguments(value: Any, takes_data: bool) -> Any:
    """With floats rounded to two digits. Sizes, dimensions and flags stay. Raises NotCheckable for any other data.

    An operator that `takes_data`, as indexing and hand-written kernels do, may get it in a short list or a string.
    """
    if isinstance(value, np.generic):
        return arguments(value.item(), takes_data)
    if isinstance(value, float):
        return float(f"{value:.2g}")
    if isinstance(value, complex):
        return complex(arguments(value.real, takes_data), arguments(value.imag, takes_data))
    if _is_data(value, takes_data):
        raise NotCheckable(f"an argument of type {type(value).__name__} may hold training data")
    if isinstance(value, dict):
        return {key: arguments(each, takes_data) for key, each in value.items()}
    if isinstance(value, tuple | list):
        items = [arguments(each, takes_data) for each in value]
        return items if isinstance(value, list) else tuple(items)
    return value


def _is_data(value: Any, takes_data: bool) -> bool:
    if isinstance(value, str):
        return takes_data and not (value.isidentifier() and len(value) <= LONGEST_NAME)
    if isinstance(value, tuple | list) and value and all(isinstance(each, int | float | np.generic) for each in value):
        return len(value) > LONGEST_SHAPE or (takes_data and isinstance(value, list))
    return isinstance(value, np.ndarray)


def may_hold_indices(tensor: Tensor) -> bool:
    """Floats count if a column has only whole numbers, as the one that names the image of each box does."""
    if tensor.dtype == torch.bool or tensor.is_complex() or tensor.layout != torch.strided or not tensor.numel():
        return False
    rows = torch.atleast_2d(tensor.cpu()).flatten(0, -2).double()
    return bool((rows == rows.round()).all(0).any())


class Inventor:
    """Draws from a generator of its own. With `in_runs`, zeros and masked values lie together, as padding does."""

    def __init__(self, seed: int, in_runs: bool) -> None:
        self._random = np.random.default_rng(seed)
        self._in_runs = in_runs

    def like(self, real: Tensor, is_trainable: bool = False) -> Tensor:
        """With the same shape, strides, dtype and device. The memory between its elements holds zeros."""
        if real.layout != torch.strided:
            raise NotCheckable("a sparse tensor cannot be made up")
        if not real.numel():
            return real.new_empty(real.shape)
        stored = real.detach()[tuple(slice(None if stride else 1) for stride in real.stride())]
        values = torch.from_numpy(self._values(stored.cpu(), is_trainable)).reshape(stored.shape)
        extent = 1 + sum((size - 1) * stride for size, stride in zip(real.shape, real.stride(), strict=True))
        memory = torch.zeros(extent, dtype=real.dtype, device="cpu")
        memory.as_strided(stored.shape, stored.stride()).copy_(values)
        return memory.to(real.device).as_strided(real.shape, real.stride())

    def _values(self, real: Tensor, is_trainable: bool) -> np.ndarray:
        if real.is_complex():
            return np.asarray(self._values(real.real, True) + 1j * self._values(real.imag, True))
        if real.dtype == torch.bool:
            return np.asarray(self._places(real.numel()) < int(real.sum()))
        if not real.is_floating_point():
            return self._integers(real.long().numpy().ravel(), is_vector=real.dim() == 1)
        return self._floats(real.double().resolve_neg().numpy().ravel(), is_trainable)

    def _places(self, count: int) -> np.ndarray:
        return np.arange(count) if self._in_runs else self._random.permutation(count)

    def _floats(self, real: np.ndarray, is_trainable: bool) -> np.ndarray:
        """Zeros, NaN, and the values that stand for infinities keep their share, but not their places."""
        kinds = [real <= -MASKED, real >= MASKED, np.isnan(real), real == 0]
        ordinary = real[~np.any(kinds, axis=0)]
        if not len(ordinary):
            values = np.zeros(len(real))
        elif not is_trainable and np.array_equal(ordinary, ordinary.round()):
            values = self._in_range(ordinary.astype(np.int64), len(real)).astype(np.float64)
        else:
            values = self._at_scale(ordinary, len(real))
        places = self._places(len(real))
        start = 0
        for kind in kinds:
            if count := int(kind.sum()):
                values[places[start : start + count]] = _power_of_two(real[kind][0])
                start += count
        return values

    def _at_scale(self, real: np.ndarray, count: int) -> np.ndarray:
        """Normal, and folded back at those bounds that no real value crosses."""
        spread = _power_of_two(max(1.4 * real.std(), abs(real.mean()) / 8))
        values: np.ndarray = spread * (round(real.mean() / spread) + self._random.standard_normal(count))
        low = max((bound for bound in _BOUNDS if bound <= real.min()), default=-math.inf)
        high = min((bound for bound in _BOUNDS if bound >= real.max()), default=math.inf)
        if low == high:
            return values
        values = np.where(values < low, 2 * low - values, values)
        return np.asarray(np.where(values > high, 2 * high - values, values).clip(low, high))

    def _integers(self, real: np.ndarray, is_vector: bool) -> np.ndarray:
        """Offsets stay in order and span the same range, and indices without repeats get none."""
        if is_vector and len(real) > 2 and real[0] == 0 and (np.diff(real) >= 0).all():
            return np.linspace(0, real[-1], len(real)).round().astype(np.int64)
        if len(real) > 1 and real.min() >= 0 and len(np.unique(real)) == len(real):
            low = min(int(real.min()), 1)
            choices = max(int(_power_of_two(real.max())) + 1 - low, len(real))
            return np.asarray(low + self._random.choice(choices, len(real), replace=False))
        return self._in_range(real, len(real))

    def _in_range(self, real: np.ndarray, count: int) -> np.ndarray:
        """No larger than the real ones, so valid as indices. A lone negative value is a marker, such as -100."""
        negative = real[real < 0]
        others = real[real >= 0]
        values = np.zeros(count, np.int64)
        if len(others):
            values = self._random.integers(min(others.min(), 1), int(_power_of_two(others.max())), count, endpoint=True)
        if len(negative):
            places = self._places(count)[: math.ceil(count * len(negative) / len(real))]
            if negative.min() == negative.max() and negative[0] in (-1, -100):
                values[places] = negative[0]
            else:
                values[places] = self._random.integers(int(_power_of_two(negative.min())), 0, len(places))
        return values


def _power_of_two(value: float) -> float:
    """The next one towards zero."""
    if not value or not math.isfinite(value):
        return float(value)
    return math.copysign(2.0 ** (math.frexp(value)[1] - 1), value)
