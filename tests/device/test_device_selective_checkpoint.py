"""Selective checkpointing raises if the recomputation runs an operator that the first run did not."""

from functools import partial

import pytest
import torch
from rig import DEVICE, Job
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(16, 16), nn.Dropout(0.1), nn.Linear(16, 16), nn.Tanh())

    def forward(self, x):
        contexts = partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
        return checkpoint(self.layers, x, use_reentrant=False, context_fn=contexts)


@pytest.mark.parametrize("scope", ["step", "operators"])
def test_dropout_under_selective_checkpointing(scope):
    job = Job(nn.Sequential(*(Block() for _ in range(12))).to(DEVICE), lambda model, x: model(x).square().mean())
    with job.watched(every_n_steps=1, scope=scope) as watch:
        for _ in range(4):
            job.step(torch.randn(1024, 16).to(DEVICE))
    # torch restores a device's generator only if its module has this attribute. MPS's lacks it, so its masks differ.
    restores_masks = hasattr(torch.get_device_module(DEVICE.type), "_initialized")
    assert {alert.operation for alert in watch.alerts} == (set() if restores_masks else {"checkpoint"})
