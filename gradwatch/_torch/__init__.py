"""The PyTorch backend."""

from gradwatch._torch.once import check

__all__ = ["check"]
