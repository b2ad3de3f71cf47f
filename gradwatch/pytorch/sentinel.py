"""The norm of every gradient, on every step, without waiting for the device."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from gradwatch.pytorch import private


class Reading:
    def __init__(self, parameters: Sequence[Tensor], scale: Tensor | None = None) -> None:
        """`scale` is the loss scale that the gradients still carry, if any."""
        self._parameters = [parameter for parameter in parameters if parameter.grad is not None]
        self._norms = torch.zeros(0)
        self._copied: torch.Event | None = None
        if self._parameters:
            norms = _norms([_values(parameter) for parameter in self._parameters])
            if scale is not None:
                norms = norms / scale.to(norms.device)
            self._norms = norms.to("cpu", non_blocking=norms.is_cuda)
            if norms.is_cuda:
                self._copied = torch.cuda.current_stream(norms.device).record_event()

    @property
    def ready(self) -> bool:
        return self._copied is None or self._copied.query()

    def result(self) -> tuple[float, list[Tensor]]:
        """The total norm and the parameters whose gradients are not finite. Waits for the device if it must."""
        if self._copied is not None:
            self._copied.synchronize()
        norms = self._norms.tolist()
        total = math.hypot(*norms)
        if math.isfinite(total):
            return total, []
        return total, [each for each, norm in zip(self._parameters, norms, strict=True) if not math.isfinite(norm)]


def _values(parameter: Tensor) -> Tensor:
    gradient = parameter.grad
    assert gradient is not None
    return gradient if gradient.layout == torch.strided else private.sparse_values(gradient)


def _norms(gradients: list[Tensor]) -> Tensor:
    with torch.no_grad():
        if all(gradient.is_cpu for gradient in gradients):
            return torch.tensor([_host_norm(gradient) for gradient in gradients], dtype=torch.float64)
        norms = private.norms(gradients)
        return torch.stack([norm.to(norms[0].device) for norm in norms])


def _host_norm(gradient: Tensor) -> float:
    if gradient.dtype == torch.float32 and gradient.is_contiguous():
        flat = gradient.view(-1)
        norm = math.sqrt(flat.dot(flat))  # several times faster than torch's norm
    else:
        norm = float(torch.linalg.vector_norm(gradient))
    if math.isfinite(norm):
        return norm
    return float(torch.linalg.vector_norm(gradient.abs().double()))  # the squares of finite values can overflow
