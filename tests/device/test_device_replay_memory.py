"""A recording that fits may still be too large in float64. More free memory must not mean less coverage."""

import gc

import pytest
import torch
from rig import DEVICE, STATE, Job
from torch import nn

pytestmark = pytest.mark.simulated


@pytest.mark.parametrize("room", [3, 5, 8])
def test_a_float64_check_that_runs_out_of_memory_gives_way_to_sampling(room, capsys):
    """`room` is the device's memory over the job's own peak."""
    gc.collect()
    STATE.peak = start = STATE.allocated
    model = nn.Sequential(nn.Embedding(8192, 128), nn.Linear(128, 128), nn.Tanh()).to(DEVICE, torch.bfloat16)
    job = Job(model, lambda model, x: model(x).float().square().mean(), torch.optim.SGD)
    job.step(tokens := torch.randint(8192, (64,)).to(DEVICE))
    STATE.capacity = start + room * (STATE.peak - start)
    with job.watched(every_n_steps=1):
        for _ in range(4):
            job.step(tokens)
    assert "coverage 0%" not in capsys.readouterr().err
