"""For on_alert="skip": a NaN in the forward pass also reaches running statistics."""

import torch
from torch import nn

from gradwatch._torch.capture.intercept import unheard
from gradwatch._torch.model import Model
from gradwatch._torch.tensors import is_finite


class BufferBackup:
    def __init__(self, model: Model) -> None:
        self._places = [
            (module, name)
            for module in model.modules()
            for name, buffer in module.named_buffers(recurse=False)
            if buffer.is_floating_point()
        ]
        self._saved: list[tuple[nn.Module, str, torch.Tensor]] = []

    def save(self) -> None:
        self._saved = []
        with unheard():
            for module, name in self._places:
                buffer = getattr(module, name, None)
                if buffer is not None and not nn.parameter.is_lazy(buffer):
                    self._saved.append((module, name, buffer.detach().clone()))

    def repair(self) -> None:
        with unheard(), torch.no_grad():
            for module, name, saved in self._saved:
                buffer = getattr(module, name)
                if buffer.shape == saved.shape and not is_finite([buffer]):
                    buffer.copy_(saved)
