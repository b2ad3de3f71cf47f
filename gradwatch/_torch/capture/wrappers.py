"""Weights of a tensor subclass that holds one plain tensor and only changes how operators run, as torchao's do."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradwatch._torch import private
from gradwatch._torch.tensors import is_distributed, is_ordinary


def contents_of(tensor: Any) -> Tensor | None:
    """None unless it is such a weight."""
    if not (private.is_wrapper(tensor) and tensor.requires_grad and tensor.is_leaf) or is_distributed(tensor):
        return None
    names = tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else []
    inner = getattr(tensor, names[0]) if len(names) == 1 else None
    if inner is None or not is_ordinary(inner) or (inner.shape, inner.dtype) != (tensor.shape, tensor.dtype):
        return None
    return inner.detach()  # type: ignore[no-any-return]


def wrapping_like(weight: Any) -> Callable[[Tensor], Tensor]:
    """Puts other values into its class, differentiably."""
    (name,), settings = weight.__tensor_flatten__()
    rebuild = type(weight).__tensor_unflatten__
    return partial(_Wrap.apply, lambda values: rebuild({name: values}, settings, values.shape, values.stride()))


class _Wrap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rebuild: Callable[[Tensor], Tensor], values: Tensor) -> Tensor:
        return rebuild(values.detach())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, gradient
