"""The PyTorch backend: what `gradwatch.check`, `gradwatch.watch` and the integrations use."""

from gradwatch._torch.loop import TorchWatch, watch
from gradwatch._torch.model import Model
from gradwatch._torch.once import check

__all__ = ["Model", "TorchWatch", "check", "watch"]
