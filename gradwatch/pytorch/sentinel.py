"""The norm of every gradient, on every step: no Python loop over parameters, and no wait for the device."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress
from operator import attrgetter, is_not, sub
from typing import Any

import torch
from torch import Tensor

from gradwatch.pytorch import parallel, private
from gradwatch.replaying import is_replaying

_gradient = attrgetter("grad")
_is_present = partial(is_not, None)


def local_part(tensor: Any) -> Tensor:
    """This rank's shard, or the stored values of a sparse tensor."""
    tensor = tensor.to_local() if parallel.is_sharded(tensor) else tensor
    part: Tensor = tensor if tensor.layout == torch.strided else private.sparse_values(tensor)
    return part


class Reading:
    def __init__(self, parameters: Sequence[Tensor], norms: Tensor) -> None:
        """`norms` has one value for each parameter, or one for all."""
        self._parameters = parameters
        self._norms = norms.to("cpu", non_blocking=norms.is_cuda)
        self._copied = torch.cuda.current_stream(norms.device).record_event() if norms.is_cuda else None
        self.immediate = self._copied is None
        """Whether it can be read now without waiting. If not, it can one step later."""

    def result(self, current: bool) -> tuple[float, list[Tensor]]:
        """The total norm, and the parameters whose gradients are not finite. `current` ones can be looked at again."""
        if self._copied is not None:
            self._copied.synchronize()
        norms = self._norms.reshape(-1).tolist()
        total = math.hypot(*norms)
        if math.isfinite(total):
            return total, []
        if current:  # the squares of finite values can overflow
            norms = [float(local_part(each.grad).abs().cpu().double().norm()) for each in self._parameters]
        norms *= len(self._parameters) // len(norms)
        spoiled = [each for each, norm in zip(self._parameters, norms, strict=True) if not math.isfinite(norm)]
        return math.hypot(*norms), spoiled


class Sentinel:
    """Where the loop clips by norm, that norm is used and nothing is computed."""

    def __init__(self) -> None:
        self._clipped: tuple[dict[int, int], Tensor] | None = None
        private.total_norms.add(self._on_total_norm)

    def close(self) -> None:
        private.total_norms.remove(self._on_total_norm)

    def _on_total_norm(self, proceed: Callable[..., Any], tensors: Any, *args: Any, **kwargs: Any) -> Any:
        total = proceed(tensors, *args, **kwargs)
        if torch.compiler.is_compiling() or is_replaying():
            return total
        if type(total) is Tensor and type(tensors) is list and args[:1] == (2,):
            self._clipped = _versions(tensors), total
        return total

    def read(self, parameters: Sequence[Tensor], scaler: torch.GradScaler | None) -> Reading:
        """With `scaler`, the gradients still carry its scale."""
        gradients = list(map(_gradient, parameters))
        present = list(map(_is_present, gradients))
        parameters, gradients = list(compress(parameters, present)), list(compress(gradients, present))
        clipped, self._clipped = self._clipped, None
        if not gradients:
            return Reading([], torch.zeros(0))
        with torch.no_grad():
            norms = clipped[1] if clipped and _only_clipped(clipped[0], _versions(gradients)) else _norms(gradients)
            return Reading(parameters, norms / scaler.scale(torch.ones((), device=norms.device)) if scaler else norms)


def _versions(tensors: Sequence[Tensor]) -> dict[int, int]:
    return dict(zip(map(id, tensors), map(private.version_of, tensors), strict=True))


def _only_clipped(before: dict[int, int], now: dict[int, int]) -> bool:
    """Whether these are the gradients that were clipped, and clipping was the only write to them."""
    return before.keys() == now.keys() and max(map(sub, now.values(), map(before.get, now))) <= 1


def _norms(gradients: list[Tensor]) -> Tensor:
    if set(map(type, gradients)) != {Tensor} or set(map(attrgetter("layout"), gradients)) != {torch.strided}:
        gradients = list(map(local_part, gradients))
    kinds = set(map(attrgetter("device", "dtype"), gradients))
    if kinds == {(torch.device("cpu"), torch.float32)} and all(map(Tensor.is_contiguous, gradients)):
        flat = list(map(torch.ravel, gradients))
        return torch.stack(list(map(torch.dot, flat, flat))).sqrt()  # several times faster than the CPU's norm
    # Half-precision norms overflow long before the gradients do.
    narrow = {dtype for _, dtype in kinds} <= {torch.float16, torch.bfloat16, torch.float32}
    norms = private.norms(gradients, torch.float32 if narrow and not gradients[0].is_cpu else None)
    return torch.stack(list(norms) if len(kinds) == 1 else [norm.to(norms[0].device).float() for norm in norms])
