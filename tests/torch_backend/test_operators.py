"""scope="operators"."""

import threading

import logs
import pytest
import torch
import torch.nn.functional as F
from test_loop import LOOPS, Bare, plain, train
from test_replays import CASES
from torch import nn
from torch_cases import around, assert_same_state, autocast, found, in_stem, plant, regression

import gradwatch
from gradwatch.pytorch.operators import rotation, worker

FAULTS = {
    "sign_flip": lambda gradient: -gradient,
    "scale": lambda gradient: gradient * 1.09,
    "zero": torch.zeros_like,
    "nonfinite": lambda gradient: gradient / 0,
    "diverged": lambda gradient: gradient.flip(-1),
}
precisions = pytest.mark.parametrize("precision", [lambda f: f, autocast], ids=["float32", "bfloat16"])


@pytest.fixture
def tight_memory(monkeypatch):
    """Tiny models are then cut into pieces and spread over many checks, as large ones are."""
    monkeypatch.setattr(rotation, "LEAST_BYTES", 2**15)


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
def test_pieces_of_every_kind_agree_with_the_live_step(tight_memory, precision):
    model, loss_fn, batch = mixed()
    report = gradwatch.check(model, precision(loss_fn), batch, scope="operators")
    assert not report.alerts and not report.skipped, str(report)
    assert {each.parameter for each in report.comparisons} == dict(model.named_parameters()).keys()
    assert max(each.relative_error for each in report.comparisons if each.parameter != "front.0.bias") < 0.05


@precisions
@pytest.mark.parametrize("kind", FAULTS)
def test_each_kind_of_fault_is_found_within_one_rotation(tight_memory, precision, kind):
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


def run(model, loss_fn, batch, steps, **options):
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with gradwatch.watch(model, optimizer, **options) if options else Bare(model) as watch:
        for _ in range(steps):
            optimizer.zero_grad()
            watch.forward(loss_fn, batch).backward()
            optimizer.step()
    return watch


def test_a_wrong_kernel_is_found_in_the_background_before_the_run_ends(tmp_path):
    watch = run(*around(lambda x: torch.expm1(x - 18) * 1e7), 1, scope="operators", log_dir=tmp_path)
    assert {(alert.step, alert.parameter, alert.operation) for alert in watch.alerts} == {
        (0, "0.weight", "expm1"),
        (0, "0.bias", "expm1"),
    }
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("gradwatch")]


def test_coverage_grows_with_the_rotation(tmp_path, tight_memory, monkeypatch):
    monkeypatch.setattr(rotation, "QUEUED_STEPS", 100)
    run(*mixed(), 12, scope="operators", every_n_steps=1, log_dir=tmp_path)
    coverage = list(logs.scalars(tmp_path)["gradwatch/coverage"].values())
    assert coverage == sorted(coverage) and coverage[0] < 1 and coverage[-1] == 1


def test_a_worker_that_is_behind_drops_checks_and_blocks_nothing(monkeypatch):
    released, screen = threading.Event(), worker.screen
    monkeypatch.setattr(worker, "screen", lambda samples: released.wait() and screen(samples))

    def loop(*arguments):
        plain(*arguments)
        released.set()

    _, watch = train(loop, steps=6, scope="operators", every_n_steps=1)
    assert "4 checks were dropped" in watch.notices[-1]


def test_auto_samples_operators_once_a_replay_does_not_fit_in_memory(tmp_path, monkeypatch):
    monkeypatch.setattr("gradwatch._core.memory.free_host_bytes", lambda: 1000)
    _, watch = train(faults={2: -1}, every_n_steps=2, log_dir=tmp_path)
    assert found(watch.alerts) == in_stem(2, "sign_flip")
    assert logs.scalars(tmp_path)["gradwatch/coverage"] == {0: 0, 2: 1, 4: 1}
    assert "single operators" in " ".join(watch.notices)


def test_auto_samples_operators_when_a_replay_would_break_the_budget(monkeypatch):
    monkeypatch.setattr("gradwatch._core.schedule.STARTUP_SECONDS", 0)
    monkeypatch.setattr("gradwatch.pytorch.checker.SMALL_MODEL", 0)
    _, watch = train(faults={0: -1}, budget=1e-9)
    assert found(watch.alerts) == in_stem(0, "sign_flip") and "budget" in watch.notices[0]


def test_a_frozen_encoder_keeps_its_fast_path():
    def trained(**options):
        torch.manual_seed(0)
        encoder = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).requires_grad_(False).eval()
        model = nn.Sequential(encoder, nn.Linear(16, 4))
        run(model, regression, (torch.randn(4, 8, 16), torch.randn(4, 8, 4)), 2, **options)
        return model

    assert_same_state(trained(), trained(scope="operators", every_n_steps=1))


def test_finite_differences_wait_for_the_budget_if_the_first_check_cannot_afford_them(tmp_path, monkeypatch):
    monkeypatch.setattr("gradwatch.pytorch.checker.SMALL_MODEL", 0)
    monkeypatch.setattr("gradwatch.pytorch.checker.STEPS_PER_RARE_PATHS", 1e9)
    train(log_dir=tmp_path)
    curves = logs.scalars(tmp_path)
    assert list(curves["gradwatch/excess/float64"]) == [0] and "gradwatch/excess/finite_difference" not in curves


def test_one_slow_step_does_not_end_whole_step_checks(monkeypatch):
    monkeypatch.setattr("gradwatch.pytorch.checker.STEPS_PER_CHECK", 1e9)  # as if the step had been compiling
    _, watch = train(budget=1)
    assert not watch.notices
