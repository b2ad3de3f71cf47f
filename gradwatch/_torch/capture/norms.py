"""The norm of every gradient, on every step: no Python loop over parameters, and no wait for the device."""

import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, compress, count
from operator import attrgetter, is_not, sub
from typing import Any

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
_plainness = attrgetter("is_cpu", "layout", "dtype")
_PLAIN = True, torch.strided, torch.float32
_is_present = partial(is_not, None)


@dataclass(frozen=True)
class Reading:
    present: list[bool]
    """For each parameter, whether it has a gradient."""
    transfer: devices.Transfer
    order: list[int] | None = None
    """Where each gradient's norm is, if clipping computed them."""

    def norms(self) -> NDArray[np.float64]:
        """With zero for an absent gradient."""
        values = np.array(self.transfer.wait().tolist())
        if self.order is None and len(values) == len(self.present):
            return values
        norms = np.zeros(len(self.present))
        norms[self.present] = values if self.order is None else values[self.order]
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
        given, thread = list[Tensor](), threading.get_ident()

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
        present = list(map(_is_present, gradients))
        gradients = list(compress(gradients, present))
        if not gradients:
            return Reading(present, devices.Transfer(torch.zeros(0, device="cpu")))
        if self._clipped and not scale and (order := self._order_in_clipping(gradients)):
            return Reading(present, devices.Transfer(self._clipped[2]), order)
        if not scale and (norms := _norms_of_small(gradients)) is not None:
            return Reading(present, devices.Transfer(norms))
        device = gradients[0].device
        stream = self._streams.get(device) or self._streams.setdefault(device, devices.SideStream(device))
        # An optimizer that is given scaled gradients unscales them in place. Another device's are not on this stream.
        beside = not (scale or self._is_overwritten or gradients[0].is_cpu) and len(set(map(_device, gradients))) == 1
        self._read_beside = (gradients, list(map(private.version_of, gradients))) if beside else None
        with torch.no_grad(), stream.reading(gradients, beside):
            norms = _norms(gradients)
            norms = norms / scale(torch.ones((), device=norms.device)) if scale else norms
            return Reading(present, devices.Transfer(norms))

    def _order_in_clipping(self, gradients: list[Tensor]) -> list[int] | None:
        """None unless these were all clipped, and clipping was the only write to them."""
        assert self._clipped is not None
        positions, versions, _ = self._clipped
        order: list[Any] = list(map(positions.get, map(id, gradients)))
        if None in order or set(map(sub, map(private.version_of, gradients), map(versions.__getitem__, order))) - {
            0,
            1,
        }:
            return None
        return order

    def join(self) -> float:
        """Call it after the update. Returns the seconds for which earlier readings have held the device up."""
        if self._read_beside:
            (gradients, versions), self._read_beside = self._read_beside, None
            self._is_overwritten = list(map(private.version_of, gradients)) != versions
        for stream in self._streams.values():
            stream.join()
        return math.fsum(stream.delay() for stream in self._streams.values())


def _norms_of_small(gradients: list[Tensor]) -> Tensor | None:
    """None unless they are few numbers, and plain ones on the CPU."""
    if set(map(type, gradients)) != {Tensor} or set(map(_plainness, gradients)) != {_PLAIN}:
        return None
    sizes = list(map(Tensor.numel, gradients))
    if sum(sizes) > SMALL_TOTAL or not all(sizes):
        return None
    squares = np.square(private.concatenated(gradients).numpy(force=True), dtype=np.float64)
    return torch.from_numpy(np.sqrt(np.add.reduceat(squares, [0, *accumulate(sizes[:-1])])))


def _norms(gradients: list[Tensor]) -> Tensor:
    if set(map(type, gradients)) != {Tensor} or set(map(attrgetter("layout"), gradients)) != {torch.strided}:
        gradients = list(map(local_part, gradients))
    formats = set(map(_format, gradients))
    if formats == {(devices.CPU, torch.float32)} and all(map(Tensor.is_contiguous, gradients)):
        flat = list(map(torch.ravel, gradients))
        return torch.stack(list(map(torch.dot, flat, flat))).sqrt()  # several times faster than the CPU's norm
    # Half-precision norms overflow long before the gradients do.
    narrow = {dtype for _, dtype in formats} <= {torch.float16, torch.bfloat16, torch.float32}
    norms = private.norms(gradients, torch.float32 if narrow and not gradients[0].is_cpu else None)
    return torch.stack(list(norms) if len(formats) == 1 else [norm.to(norms[0].device).float() for norm in norms])
