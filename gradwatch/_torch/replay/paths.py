"""The ways in which an operator can be computed. A path is chosen for each call, and touches no backend flag."""

from dataclasses import dataclass

import torch
from torch import Tensor

from gradwatch._torch import devices
from gradwatch._torch.tensors import copy_of, is_inexact


@dataclass(frozen=True)
class Path:
    dtype: torch.dtype | None = None
    """Narrower floats are widened to this, and autocast is off. None keeps training's precision."""
    native: bool = False
    """Fused and vendor kernels give way to plain ones."""
    cpu: bool = False

    def widen(self, dtype: torch.dtype) -> torch.dtype:
        if self.dtype is None or not (dtype.is_floating_point or dtype.is_complex):
            return dtype
        wide = self.dtype.to_complex() if dtype.is_complex else self.dtype
        return wide if wide.itemsize > dtype.itemsize else dtype

    def device(self, home: torch.device) -> torch.device:
        if self.cpu:
            return devices.CPU
        return devices.for_float64(home) if self.dtype == torch.float64 else home

    def convert(self, tensor: Tensor, home: torch.device) -> Tensor:
        """Floats are always copied, since an operator may write to them. `home` is where training had the tensor."""
        device = self.device(home)
        dtype = self.widen(tensor.dtype)
        if dtype == tensor.dtype and is_inexact(tensor):
            return copy_of(tensor, device)
        return tensor.detach().to(device).to(dtype)  # in two steps: MPS cannot move and widen at once


TRAINING = Path()
FLOAT64 = Path(torch.float64, native=True)
"""Differs from training in every affordable way at once."""
CPU = Path(torch.float64, native=True, cpu=True)
NATIVE = Path(native=True)
