"""Healthy jobs stay quiet and unchanged on the device, and faults in its kernels are named."""

import ctypes
from functools import partial

import numpy as np
import pytest
import rig
import torch
from rig import DEVICE, Job, assert_quiet, assert_unchanged, batch, causes, in_precision, loss_fn, network
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradwatch

SCOPES = ["step", "operators"]
LAYERS = {
    "dropout": lambda: nn.Dropout(0.3),
    "noise": lambda: lambda x: x + torch.randn(x.shape, device=DEVICE.type),
    "attention": lambda: nn.TransformerEncoderLayer(16, 2, 32, 0.2),
    "lstm": lambda: rig.Recurrent(16, 16, 2, dropout=0.2),
    "convolution": rig.convolution,
    "by way of the host": lambda: lambda x: x.cpu().sin().to(x.device),
}


@pytest.mark.parametrize("scope", SCOPES)
@pytest.mark.parametrize("name", LAYERS)
def test_a_healthy_job_is_quiet_and_unchanged(name, scope):
    assert_quiet(assert_unchanged(lambda: Job(network(LAYERS[name]())), scope=scope))


@pytest.mark.on("cuda", "xpu", "sim")  # torch 2.13 does not put MPS's generator back for the second run
@pytest.mark.parametrize("reentrant", [False, True])
def test_dropout_in_a_checkpoint_is_quiet_and_unchanged(reentrant):
    block = partial(checkpoint, nn.Dropout(0.3), use_reentrant=reentrant)
    assert_quiet(assert_unchanged(lambda: Job(network(block))))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_every_gradient_is_covered(dtype):
    model = network(rig.convolution(), nn.TransformerEncoderLayer(16, 2, 32, 0.2))
    report = gradwatch.check(model, in_precision(dtype), batch())
    assert not report.alerts and not report.skipped and report.coverage == 1, str(report)


def test_channels_last_is_quiet():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 2, 3))
    images = torch.randn(4, 3, 9, 9).to(DEVICE, memory_format=torch.channels_last)
    model.to(DEVICE, memory_format=torch.channels_last)
    report = gradwatch.check(model, lambda model, images: model(images).square().mean(), images)
    assert not report.alerts and report.coverage == 1, str(report)


@pytest.mark.parametrize("scope", SCOPES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_kernel_that_is_wrong_below_float64_is_named(dtype, scope):
    with rig.wrong_tanh(1.09, unless=[torch.float64]):
        job = Job(loss_fn=in_precision(dtype)).run(1, scope=scope)
    assert causes(job.watch.alerts) == {("tanh", "scale")}
    assert {alert.parameter for alert in job.watch.alerts} == {"0.weight", "0.bias"}


@pytest.mark.simulated
@pytest.mark.parametrize("scope", SCOPES)
@pytest.mark.parametrize("slope", [3.0, 3.5])
def test_a_kernel_that_takes_pointers_gets_only_the_device_and_dtype_of_training(slope, scope):
    given = set()

    def memory(tensor):
        given.add((tensor.device, tensor.dtype))
        return np.ctypeslib.as_array((ctypes.c_float * tensor.numel()).from_address(tensor.data_ptr()))

    class Cube(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.x, result = x.contiguous(), x.new_zeros(x.shape)
            np.power(memory(ctx.x), 3, out=memory(result))
            return result

        @staticmethod
        def backward(ctx, gradient):
            gradient, result = gradient.contiguous(), gradient.new_zeros(gradient.shape)
            np.multiply(slope * memory(ctx.x) ** 2, memory(gradient), out=memory(result))
            return result

    report = gradwatch.check(network(Cube.apply), loss_fn, batch(), scope=scope)
    assert given == {(DEVICE, torch.float32)}
    assert causes(report.alerts) == (set() if slope == 3 else {("Cube", "scale")})


def test_a_wrong_update_kernel_is_named():
    def doubled(target, top, bottom, value=1):
        return target.add_(top / bottom, alpha=value if target.dtype == torch.float64 else 2 * value)

    with rig.kernel("addcdiv_", doubled):
        job = Job(make_optimizer=lambda parameters: torch.optim.AdamW(parameters, foreach=False))
        job.run(2, every_n_steps=1)
    assert {alert.operation for alert in job.watch.alerts} == {"AdamW.step"}


@pytest.mark.on("cuda")
def test_a_loss_scalers_overflows_are_no_alerts():
    job, scaler = Job(loss_fn=in_precision(torch.float16)), torch.GradScaler("cuda", 2.0**24, backoff_factor=1 / 16)
    with job.watched(every_n_steps=3) as watch:
        for _ in range(8):
            job.optimizer.zero_grad()
            scaler.scale(watch.forward(job.loss_fn, batch())).backward()
            scaler.step(job.optimizer)
            scaler.update()
    assert_quiet(watch)
    assert watch.state_dict()["overflows"] and watch.state_dict()["checked_steps"]


@pytest.mark.simulated
@pytest.mark.on("cuda", "sim")
@pytest.mark.parametrize("scope", SCOPES)
def test_a_model_split_over_two_devices(scope):
    second = torch.device(DEVICE.type, 1)

    def split():
        model = network(lambda x: x.to(second), nn.Dropout(0.3))
        model[-1].to(second)
        return Job(model, lambda model, batch: loss_fn(model, (batch[0], batch[1].to(second))))

    assert_quiet(assert_unchanged(split, scope=scope))
    with rig.wrong_tanh():
        assert causes(split().run(1, scope=scope).watch.alerts) == {("tanh", "scale")}
