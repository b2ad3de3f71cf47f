"""Moves the outputs of saturating functions as far as rounding may, to show what that does to a gradient.

Their backward passes subtract nearly equal numbers once the output saturates. That is rounding, though it is steady.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from gradwatch._numerics.tolerances import FLOAT32_UNIT, OPERATOR_ERROR
from gradwatch._torch import private
from gradwatch._torch.replay.paths import Path
from gradwatch._torch.tensors import laid_out_as, uniform


def blurring(path: Path) -> AbstractContextManager[object]:
    return _Blur(path.blur) if path.blur and not private.in_dispatch_mode(_Blur) else nullcontext()


def with_operator_error(gradient: Tensor, seed: int) -> Tensor:
    """It shows where gradients cancel. Its mean is zero, so it does not pile up in a deep model."""
    if gradient.layout != torch.strided:
        return gradient
    return laid_out_as(gradient, gradient + gradient * (OPERATOR_ERROR * uniform(gradient, seed)))


class _Blur(private.TorchDispatchMode):
    def __init__(self, amount: float) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._amount = amount

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:
        result, name = func(*args, **kwargs or {}), func.overloadpacket.__name__
        if name in ("tanh", "tanh_", "sigmoid", "sigmoid_"):
            result.mul_(1 - self._amount)
        elif name in ("_softmax", "_safe_softmax"):
            result.mul_(1 - self._amount - _lost_in_sum(result, args[1]))
        elif name == "_log_softmax":
            result.sub_(self._amount + _lost_in_sum(result.exp(), args[1]))
        elif name == "gelu_backward":
            result.add_(args[0], alpha=self._amount)
        elif name == "_ctc_loss_backward":  # each probability minus its posterior, which is rounded once a frame
            incoming, probabilities = args[0].reshape(-1, 1), args[1].exp()
            error = self._amount * len(probabilities) ** 0.5 * (1 + uniform(result) / 2)
            result.add_(incoming * probabilities * error)
        return result


def _lost_in_sum(probabilities: Tensor, dim: int) -> Tensor:
    """Once a float32 sum holds a softmax's largest term, it loses up to a rounding unit of each later one.

    Along the last dim that is one of about eight vector lanes. Along another it is one sum, and half of it comes later.
    """
    share = 1 / 8 if dim in (-1, probabilities.dim() - 1) else 1 / 2
    return share * probabilities.clamp(max=FLOAT32_UNIT).sum(dim, keepdim=True)
