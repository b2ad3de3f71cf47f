"""The ways of computing a step, and what each does to an operator's arguments."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from gradwatch.pytorch import private

ATTENTION = frozenset({"scaled_dot_product_attention", "multi_head_attention_forward"})
FUSED_DROPOUT = ATTENTION | {"lstm", "gru", "rnn_tanh", "rnn_relu"}
ALL_DROPOUT = FUSED_DROPOUT | {"dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout"}
TF32_UNIT = 2.0**-11


@dataclass(frozen=True)
class Route:
    dtype: torch.dtype | None = None
    """Narrower floats are widened to this, and autocast and TF32 are off. None keeps training's precision."""
    native: bool = False
    cpu: bool = False
    muted: frozenset[str] = frozenset()
    """The functions whose dropout is turned off."""
    uncached: bool = False
    """Autocast casts a weight anew at each use."""

    def widen(self, dtype: torch.dtype) -> torch.dtype:
        if self.dtype is None or not (dtype.is_floating_point or dtype.is_complex):
            return dtype
        wide = self.dtype.to_complex() if dtype.is_complex else self.dtype
        return wide if wide.itemsize > dtype.itemsize else dtype

    def convert(self, tensor: Tensor, copy: bool = False) -> Tensor:
        return tensor.to("cpu" if self.cpu else tensor.device, self.widen(tensor.dtype), copy=copy)

    def suits(self, tensor: Tensor) -> bool:
        return self.widen(tensor.dtype) == tensor.dtype and (tensor.is_cpu or not self.cpu)

    @contextmanager
    def entered(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self.native:
                stack.enter_context(private.vendor_kernels_off())
                stack.enter_context(plain_attention())
            if self.native or self.dtype == torch.float32:
                for backend in _reduced_precision_backends():
                    stack.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
                    backend.fp32_precision = "ieee"
            yield


TRAINING = Route()
FLOAT64 = Route(torch.float64, native=True)
"""Differs from training in every affordable way at once."""


def plain_attention() -> Any:
    return sdpa_kernel(SDPBackend.MATH)


def _reduced_precision_backends(device_type: str | None = None) -> list[Any]:
    backends: Any = torch.backends
    candidates = []
    if device_type in (None, "cuda") and torch.cuda.is_initialized():
        candidates += [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn]
    if device_type in (None, "cpu"):
        candidates += [backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn]
    return [backend for backend in candidates if backend.fp32_precision in ("tf32", "bf16")]


def rounding_unit(dtype: torch.dtype, device: torch.device) -> float:
    """Half the gap between 1 and the next number, counting TF32 where it is allowed."""
    if dtype == torch.float32 and (backends := _reduced_precision_backends(device.type)):
        return max(2.0**-8 if backend.fp32_precision == "bf16" else TF32_UNIT for backend in backends)
    return torch.finfo(dtype).eps / 2
