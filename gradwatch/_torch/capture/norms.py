"""The norm of every gradient, on every step: no Python loop over parameters, and no wait for the device."""

import math
import threading
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import compress, count
from operator import attrgetter, is_not, sub
from types import NoneType
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gradwatch._core.patch import patch, patched
from gradwatch._core.replaying import is_replaying
from gradwatch._torch import devices, private
from gradwatch._torch.tensors import local_part

SMALL_TOTAL = 2**16  # numbers in all gradients; up to here a call of torch for each costs more than a copy of all
_gradient = attrgetter("grad")
_device = attrgetter("device")
_format = attrgetter("device", "dtype")
_layout = attrgetter("layout")
_is_present = partial(is_not, None)


class Reading(NamedTuple):
    present: list[bool] | None
    """For each parameter, whether it has a gradient. None if all have."""
    values: NDArray[np.float64] | devices.Transfer
    """The norms of those that have. They may be on their way from an accelerator."""
    order: list[int] | None = None
    """Where each gradient's norm is, if clipping computed them."""

    @property
    def transfer(self) -> devices.Transfer | None:
        return self.values if isinstance(self.values, devices.Transfer) else None

    def norms(self) -> NDArray[np.float64]:
        """With zero for an absent gradient."""
        values = _as_array(self.values.wait()) if isinstance(self.values, devices.Transfer) else self.values
        if self.order is not None:
            values = values[self.order]
        if self.present is None:
            return values
        norms = np.zeros(len(self.present))
        norms[self.present] = values
        return norms


class Norms:
    """Where the loop clips by norm, those norms are used and nothing is computed."""

    def __init__(self) -> None:
        self._clipped: tuple[dict[int, int], list[int], Tensor] | None = None
        self._streams: dict[torch.device, devices.SideStream] = {}
        self._read_beside: tuple[list[Tensor], list[int]] | None = None
        """The gradients that a side stream is reading, and their versions."""
        self._is_overwritten = False
        """An optimizer writes to its gradients, as SGD does for Nesterov momentum, so nothing may read beside it."""
        place = private.locate(private.TOTAL_NORM)
        self.close = patch(*place, self._on_total_norm) if place else lambda: None

    def _on_total_norm(self, proceed: Callable[..., Any], tensors: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or is_replaying() or type(tensors) is not list or args[:1] != (2,):
            return proceed(tensors, *args, **kwargs)
        given = list[Tensor]()
        thread = threading.get_ident()

        def note(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() == thread:  # the patch also reaches other threads
                given[:] = args[:1]  # the last call combines the tensors' norms
            return original(*args, **kwargs)

        with patched(torch.linalg, "vector_norm", note):
            total = proceed(tensors, *args, **kwargs)
        # torch groups them by device and dtype, which would change their order.
        if (
            type(total) is Tensor
            and given
            and given[0].shape == (len(tensors),)
            and len(set(map(_format, tensors))) == 1
        ):
            self._clipped = dict(zip(map(id, tensors), count())), list(map(private.version_of, tensors)), given[0]
        return total

    def forget_clipping(self) -> None:
        self._clipped = None

    def read(self, parameters: Sequence[Tensor], scale: Callable[[Tensor], Tensor] | None) -> Reading:
        """With `scale`, the gradients still carry the factor that it multiplies by."""
        gradients = list(map(_gradient, parameters))
        kinds = set(map(type, gradients))
        present = None
        if NoneType in kinds:
            kinds.remove(NoneType)
            present = list(map(_is_present, gradients))
            gradients = list(compress(gradients, present))
        if not gradients:
            return Reading(present, np.zeros(0))
        if self._clipped and not scale and (order := self._order_in_clipping(gradients)):
            return Reading(present, _to_host(self._clipped[2]), order)
        if not scale and kinds == {Tensor} and (norms := _small_norms(gradients)) is not None:
            return Reading(present, norms)
        return Reading(present, self._read_on_device(gradients, scale))

    def _read_on_device(
        self, gradients: list[Tensor], scale: Callable[[Tensor], Tensor] | None
    ) -> NDArray[np.float64] | devices.Transfer:
        device = gradients[0].device
        if device not in self._streams:
            self._streams[device] = devices.SideStream(device)
        # An optimizer that is given scaled gradients unscales them in place. Another device's are not on this stream.
        beside = not (scale or self._is_overwritten or gradients[0].is_cpu) and len(set(map(_device, gradients))) == 1
        self._read_beside = (gradients, list(map(private.version_of, gradients))) if beside else None
        with torch.no_grad(), self._streams[device].reading(gradients, beside):
            norms = _norms(gradients)
            if scale:
                norms = norms / scale(torch.ones((), device=norms.device))
            return _to_host(norms)

    def _order_in_clipping(self, gradients: list[Tensor]) -> list[int] | None:
        """None unless these were all clipped, and clipping was the only write to them."""
        assert self._clipped is not None
        positions, versions, _ = self._clipped
        order: list[Any] = list(map(positions.get, map(id, gradients)))
        if None in order:
            return None
        writes = set(map(sub, map(private.version_of, gradients), map(versions.__getitem__, order)))
        return order if writes <= {0, 1} else None

    def join(self) -> float:
        """Call it after the update. Returns the seconds for which earlier readings have held the device up."""
        if self._read_beside:
            (gradients, versions) = self._read_beside
            self._read_beside = None
            self._is_overwritten = list(map(private.version_of, gradients)) != versions
        if not self._streams:
            return 0.0
        for stream in self._streams.values():
            stream.join()
        return math.fsum(stream.delay() for stream in self._streams.values())


def _as_array(norms: Tensor) -> NDArray[np.float64]:
    return np.array(norms.tolist())


def _to_host(norms: Tensor) -> NDArray[np.float64] | devices.Transfer:
    return _as_array(norms) if norms.is_cpu else devices.Transfer(norms)


def _small_norms(gradients: list[Tensor]) -> NDArray[np.float64] | None:
    """From one copy of them all. None unless they are few numbers, and dense real ones on the CPU."""
    starts = _starts(tuple(map(Tensor.numel, gradients))) if gradients[0].is_cpu else None
    if starts is None:
        return None
    with private.without_autograd():
        try:
            flat = private.concatenated(gradients)
        except RuntimeError:  # one is sparse or on another device, and asking each first would double the cost
            return None
        if flat.is_complex():
            return None
        squares = flat.double().square().numpy()
    norms: NDArray[np.float64] = np.sqrt(np.add.reduceat(squares, starts))
    return norms


@lru_cache(16)
def _starts(sizes: tuple[int, ...]) -> NDArray[np.int64] | None:
    return np.cumsum([0, *sizes[:-1]]) if all(sizes) and sum(sizes) <= SMALL_TOTAL else None


def _norms(gradients: list[Tensor]) -> Tensor:
    if set(map(type, gradients)) != {Tensor} or set(map(_layout, gradients)) != {torch.strided}:
        gradients = list(map(local_part, gradients))
    formats = set(map(_format, gradients))
    if formats == {(devices.CPU, torch.float32)} and all(map(Tensor.is_contiguous, gradients)):
        flat = list(map(torch.ravel, gradients))
        return torch.stack(list(map(torch.dot, flat, flat))).sqrt()  # several times faster than the CPU's norm
    # Half-precision norms overflow long before the gradients do.
    narrow = {dtype for _, dtype in formats} <= {torch.float16, torch.bfloat16, torch.float32}
    norms = private.norms(gradients, torch.float32 if narrow and not gradients[0].is_cpu else None)
    return torch.stack(list(norms) if len(formats) == 1 else [norm.to(norms[0].device).float() for norm in norms])
