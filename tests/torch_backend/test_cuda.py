import math

import pytest
import torch
import torch.nn.functional as F
from test_loop import plain, train
from test_operators import mixed
from torch import nn
from torch.utils._pytree import tree_map_only
from torch_cases import Net, around, assert_healthy, assert_same_state, autocast, found, in_stem, plant

import gradwatch

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


class Recurrent(nn.LSTM):
    def forward(self, x):
        return super().forward(x)[0]


MODELS = {
    "dropout": lambda: around(nn.ReLU(), nn.Dropout(0.3)),
    "fused attention with dropout": lambda: around(nn.TransformerEncoderLayer(16, 2, 32, 0.2)),
    "cuDNN LSTM with dropout": lambda: around(Recurrent(16, 16, 2, dropout=0.2)),
    "convolutions": mixed,
}


def on_gpu(model, loss_fn, batch, dtype=torch.float32):
    loss_fn = loss_fn if dtype == torch.float32 else autocast(loss_fn, dtype, "cuda")
    return model.cuda(), loss_fn, tree_map_only(torch.Tensor, torch.Tensor.cuda, batch)


@pytest.fixture(params=["highest", "high"], ids=["exact", "tf32"])
def matmul_precision(request):
    torch.set_float32_matmul_precision(request.param)
    yield
    torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", MODELS)
def test_healthy_models_are_quiet_and_also_checked_on_the_cpu(name, dtype, matmul_precision):
    stream = torch.cuda.get_rng_state()
    report = gradwatch.check(*on_gpu(*MODELS[name](), dtype))
    assert not report.alerts and not report.skipped, str(report)
    assert {"float64", "cpu"} <= {each.path for each in report.comparisons}
    assert torch.equal(stream, torch.cuda.get_rng_state())


@pytest.mark.parametrize("scope", ["step", "operators"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_planted_fault_is_found(dtype, scope):
    model, loss_fn, batch = on_gpu(*MODELS["dropout"](), dtype)
    plant(model[0], lambda gradient: gradient * 1.09)
    assert {alert.kind for alert in gradwatch.check(model, loss_fn, batch, scope=scope).alerts} == {"scale"}


def test_a_fault_of_the_gpu_in_every_precision_needs_the_cpu_path():
    def hooked(x):
        x.register_hook(lambda gradient: -gradient if gradient.device.type == "cuda" else gradient)
        return x

    alerts = gradwatch.check(*on_gpu(*around(hooked))).alerts
    assert {(alert.kind, alert.path) for alert in alerts} == {("sign_flip", "cpu")}


def test_channels_last():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 2, 3))
    images = torch.randn(4, 3, 9, 9, device="cuda").to(memory_format=torch.channels_last)
    assert_healthy(model.to("cuda", memory_format=torch.channels_last), lambda m, x: F.softplus(m(x)).mean(), images)


def gpu_loop(watch, model, optimizer, batches):
    plain(watch, model, optimizer, [(x.cuda(), y.cuda(), factor) for x, y, factor in batches])


@pytest.mark.parametrize("scope", ["step", "operators"])
def test_training_is_unchanged(scope):
    bare, _ = train(gpu_loop, model=Net().cuda())
    watched, watch = train(gpu_loop, model=Net().cuda(), every_n_steps=2, scope=scope)
    assert_same_state(bare, watched)
    assert not watch.alerts


@pytest.mark.parametrize("action", ["warn", "skip"])
def test_the_sentinel_finds_a_nan_at_once_or_a_step_later(action):
    _, watch = train(gpu_loop, {5: math.nan}, model=Net().cuda(), every_n_steps=100, on_alert=action)
    assert found(watch.alerts) == in_stem(5, "nonfinite")
