"""scope="operators"."""

import statistics
import threading

import logs
import pytest
import torch
import torch.nn.functional as F
from awkward_models import CASES
from loops import LOOPS, repeated, train
from torch import nn
from torch_cases import around, assert_same_state, autocast, found, in_stem, plant, regression

import gradwatch
from gradwatch._torch import checker
from gradwatch._torch.aten import residuals
from gradwatch._torch.capture import samples

FAULTS = {
    "sign_flip": lambda gradient: -gradient,
    "scale": lambda gradient: gradient * 1.09,
    "zero": torch.zeros_like,
    "nonfinite": lambda gradient: gradient / 0,
    "diverged": lambda gradient: gradient.flip(-1),
}
precisions = pytest.mark.parametrize("precision", [lambda f: f, autocast], ids=["float32", "bfloat16"])


@pytest.fixture
def as_if_large(monkeypatch):
    """Tiny models then go through tiles, Freivalds' test and corners, as large ones do."""
    monkeypatch.setattr(residuals, "HOST_TILE", 2**8)
    monkeypatch.setattr(residuals, "SMALL_PRODUCT", 0)
    monkeypatch.setattr(samples, "SMALL", 2**6)


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.front = nn.Sequential(
            *(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.MaxPool2d(2)),
            *(nn.Conv2d(8, 8, 3, groups=4), nn.GroupNorm(2, 8), nn.SiLU(), nn.Conv2d(8, 32, 1)),
        )
        self.embed, self.norm, self.qkv = nn.Embedding(60, 32), nn.LayerNorm(32), nn.Linear(32, 96)
        self.gain, self.mix = nn.Parameter(torch.randn(32)), nn.Parameter(torch.randn(32, 32) / 6)

    def forward(self, images, ids):
        x = self.front(images).flatten(2).mT + self.embed(ids) * self.gain
        query, key, value = self.qkv(self.norm(x)).view(8, 9, 3, 2, 16).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        attended = attended + F.scaled_dot_product_attention(query, key, value, dropout_p=0.2)
        x = F.dropout(attended.transpose(1, 2).flatten(2), 0.1) @ self.mix
        return F.linear(torch.addmm(self.gain, x.flatten(0, 1), self.mix).softmax(-1) * 9, self.embed.weight)


def mixed():
    ids = torch.randint(60, (8, 9))
    batch = torch.randn(8, 3, 12, 12), ids, ids.flatten().masked_fill(ids.flatten() < 20, -100)
    return Mixed(), lambda m, b: F.cross_entropy(m(b[0], b[1]), b[2]), batch


@precisions
def test_tiles_of_every_kind_agree_with_the_live_step(as_if_large, precision):
    model, loss_fn, batch = mixed()
    report = gradwatch.check(model, precision(loss_fn), batch, scope="operators")
    assert not report.alerts and not report.skipped, str(report)
    assert {each.parameter for each in report.comparisons} == dict(model.named_parameters()).keys()
    # Where a true gradient is zero, as before BatchNorm and in the keys' bias, the relative error is only rounding.
    assert statistics.median(each.relative_error for each in report.comparisons) < 0.02 and report.coverage == 1


@precisions
@pytest.mark.parametrize("kind", FAULTS)
def test_each_kind_of_fault_is_found_in_one_check(as_if_large, precision, kind):
    model, loss_fn, batch = mixed()
    plant(model.front[0], FAULTS[kind])
    alerts = gradwatch.check(model, precision(loss_fn), batch, scope="operators").alerts
    assert {alert.kind for alert in alerts if alert.parameter == "front.0.weight"} == {kind}


@precisions
@pytest.mark.parametrize("name", CASES)
def test_awkward_models_are_quiet(name, precision):
    model, loss_fn, batch = CASES[name]()
    report = gradwatch.check(model, precision(loss_fn), batch, scope="operators")
    assert (report.comparisons or report.skipped) and not report.alerts, str(report)


@pytest.mark.parametrize(("loop", "optimizer"), LOOPS)
def test_training_is_unchanged_and_a_fault_is_found(loop, optimizer):
    bare, _ = train(loop, {2: -1}, optimizer=optimizer)
    watched, watch = train(loop, {2: -1}, optimizer=optimizer, every_n_steps=2, scope="operators")
    assert_same_state(bare, watched)
    assert found(watch.alerts) == in_stem(2, "sign_flip")


def test_a_wrong_kernel_is_found_before_the_run_ends(tmp_path):
    watch = repeated(*around(lambda x: torch.expm1(x - 18) * 1e7), 1, scope="operators", log_dir=tmp_path)
    assert {(alert.step, alert.parameter, alert.operation) for alert in watch.alerts} == {
        (0, "0.weight", "expm1"),
        (0, "0.bias", "expm1"),
    }
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("gradwatch")]


def test_the_first_check_covers_everything(tmp_path, as_if_large):
    repeated(*mixed(), 2, scope="operators", every_n_steps=1, log_dir=tmp_path)
    assert logs.scalars(tmp_path)["gradwatch/coverage"] == {0: 1, 1: 1}


@pytest.mark.parametrize("most_bytes", [1_000, 3_000, 12_000, 18_000], ids=["never", "early", "late", "in backward"])
def test_auto_goes_on_without_the_recording_once_that_is_too_large(tmp_path, monkeypatch, most_bytes):
    monkeypatch.setattr(checker, "SMALL_STEP", most_bytes)
    _, watch = train(faults={0: -1}, every_n_steps=2, log_dir=tmp_path)
    assert found(watch.alerts) == in_stem(0, "sign_flip") and not watch.notices
    assert logs.scalars(tmp_path)["gradwatch/coverage"] == {0: 1, 2: 1, 4: 1}


def test_a_frozen_encoder_keeps_its_fast_path():
    def trained(**options):
        torch.manual_seed(0)
        encoder = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).requires_grad_(False).eval()
        model = nn.Sequential(encoder, nn.Linear(16, 4))
        repeated(model, regression, (torch.randn(4, 8, 16), torch.randn(4, 8, 4)), 2, **options)
        return model

    assert_same_state(trained(), trained(scope="operators", every_n_steps=1))


def test_attention_with_shared_key_heads_is_covered(as_if_large):
    def loss_fn(model, x):
        query, key, value = model(x).unflatten(-1, (15, 16)).transpose(1, 2).split([9, 3, 3], 1)
        return F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True).square().mean()

    report = gradwatch.check(nn.Linear(8, 15 * 16), loss_fn, torch.randn(2, 12, 8), scope="operators")
    assert report.coverage == 1 and not report.alerts, str(report)


def test_a_line_that_runs_inside_and_outside_a_reentrant_checkpoint_is_covered():
    def norm(x):
        return x * x.square().mean(-1, keepdim=True).rsqrt()

    case = around(lambda x: norm(torch.utils.checkpoint.checkpoint(norm, x, use_reentrant=True) + 1))
    watch = repeated(*case, 1, every_n_steps=1, scope="operators")
    assert watch.state_dict()["coverage_sum"] == 1 and not watch.notices


@pytest.mark.filterwarnings("ignore:Casting complex")
def test_casts_between_real_and_complex_are_judged():
    report = gradwatch.check(*around(lambda x: x.to(torch.complex64).to(torch.float32)))
    assert not report.alerts and not report.notices and report.coverage == 1
