"""A check reads its scores in a few batches, however many kernels the step has."""

import pytest
import rig
import torch
from rig import DEVICE, STATE, Job
from torch import nn

pytestmark = [pytest.mark.simulated, pytest.mark.on("cuda", "sim")]

MOST_WAITS = 12


def waits_of_a_check(layers, dtype):
    blocks = [nn.TransformerEncoderLayer(32, 2, 64, 0.1, batch_first=True) for _ in range(layers)]
    job = Job(nn.Sequential(*blocks).to(DEVICE), rig.in_precision(dtype, lambda model, x: model(x).sin().mean()))
    x = torch.randn(4, 16, 32).to(DEVICE)
    job.step(x)
    with job.watched(scope="operators"):  # a process's first check also times the device
        job.step(x)
    with job.watched(scope="operators") as watch:
        before = STATE.waits
        job.step(x)
        waits = STATE.waits - before
    assert not watch.alerts and watch.state_dict()["coverage_sum"] == 1, watch.notices
    return waits


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("layers", [1, 6])
def test_the_host_waits_a_handful_of_times(layers, dtype):
    assert waits_of_a_check(layers, dtype) <= MOST_WAITS
