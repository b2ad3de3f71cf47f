"""Optimizers that step inside the backward pass, usually one for each parameter. Together they make one update."""

import weakref

import torch
from torch import Tensor
from torch.optim import Optimizer

from gradwatch._torch.engines.layout import Part, Share
from gradwatch._torch.model import Model, parameters_of
from gradwatch._torch.tensors import local_part


class EarlyUpdates:
    def __init__(self) -> None:
        self.optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self.share: Share | None = None
        self._weights: dict[int, Tensor] = {}
        self._norms: dict[int, Tensor] = {}

    def note(self, optimizer: Optimizer) -> None:
        """Before it steps. The gradients are freed right after, so only their norms are kept."""
        self.optimizers.add(optimizer)
        for weight in parameters_of(optimizer):
            if weight.grad is not None:
                gradient = local_part(weight.grad.detach())
                wide = torch.promote_types(gradient.dtype, torch.float32)
                self._weights[id(weight)] = weight
                self._norms[id(weight)] = torch.linalg.vector_norm(gradient, dtype=wide).reshape(1)

    def take(self, model: Model) -> Share | None:
        """After the pass, what stands for all the optimizers that have stepped in it."""
        norms = self._norms
        self._norms = {}
        if not norms:
            return None
        if self.share is None or len(self.share.parts) < len(self._weights):
            positions = {id(each): index for index, each in enumerate(model.parameters().values())}
            weights = sorted(self._weights.values(), key=lambda each: positions.get(id(each), -1))
            self.share = Share.named_after(next(iter(self.optimizers)), [Part(each, each) for each in weights])
            model.add_share(self.share)
            model.updates_in_backward = True
        self.share.show_norms([norms.get(id(part.weight)) for part in self.share.parts])
        return self.share
