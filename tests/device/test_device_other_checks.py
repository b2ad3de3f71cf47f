"""The checks and options that the other device tests do not reach keep their tensors on the right devices."""

import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import rig
import torch
from rig import Job, assert_quiet, batch, loss_fn, network
from torch import nn

import gradwatch

both_scopes = pytest.mark.parametrize("scope", ["step", "operators"])


@both_scopes
def test_all_paths_over_accumulated_micro_batches(scope):
    job = Job()
    with job.watched(paths="all", reference=loss_fn, scope=scope) as watch:
        for _ in range(2):
            (watch.forward(loss_fn, batch()) / 2).backward()
        job.optimizer.step()
    assert not watch.alerts and all(notice.code == "unchecked" for notice in watch.notices)


def test_a_second_loss_that_differs():
    report = gradwatch.check(network(), loss_fn, batch(), reference=lambda *given: 2 * loss_fn(*given))
    assert {(alert.path, alert.kind) for alert in report.alerts} == {("reference", "scale")}


@both_scopes
def test_a_gradient_penalty(scope):
    def penalty(model, batch):
        x = batch[0].detach().requires_grad_()
        return torch.autograd.grad(model(x).sum(), x, create_graph=True)[0].square().mean()

    assert not gradwatch.check(network(), penalty, batch(), scope=scope).alerts


@both_scopes
def test_a_hook_that_alters_a_gradient(scope):
    def reverse(x):
        x.register_hook(torch.neg)
        return x

    watch = Job(network(reverse)).run(1, scope=scope).watch
    assert not watch.alerts and [notice.code for notice in watch.notices] == ["altered_gradient"]


@both_scopes
def test_compiled_code_with_dropout(scope):
    def job():
        torch.compiler.reset()
        return Job(torch.compile(network(nn.Dropout(0.3)), backend="aot_eager" if rig.SIMULATOR else "inductor"))

    assert_quiet(rig.assert_unchanged(job, scope=scope))


def test_a_spike_that_does_not_repeat():
    job = Job(network(nn.Dropout(0.3)))
    with job.watched(every_n_steps=rig.ONLY_THE_FIRST, rerun_spikes=True) as watch:
        for _ in range(40):
            job.step()
        errors = [1e4]
        with rig.kernel("tanh_backward", lambda gradient, y: gradient * (1 - y * y) * (errors.pop() if errors else 1)):
            job.step()
    assert {(alert.step, alert.persistent) for alert in watch.alerts} == {(40, False)}


@both_scopes
def test_a_bundle_shows_the_fault_until_the_kernel_is_right(scope, monkeypatch, capsys):
    def printed():
        for backend in (torch.backends.cudnn, torch.backends.mkldnn):  # the script switches them off
            monkeypatch.setattr(backend, "enabled", True)
        runpy.run_path(str(next(Path("logs").rglob("repro.py"))), run_name="__main__")
        return capsys.readouterr().out

    with rig.wrong_tanh():
        assert gradwatch.check(network(), loss_fn, batch(), scope=scope, log_dir="logs").alerts
        assert printed().endswith(": WRONG\n")
    assert printed().endswith(": ok\n")


def test_a_straight_through_estimator_is_no_fault():
    class Round(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return (16 * x).round() / 16

        @staticmethod
        def backward(ctx, gradient):
            return gradient

    report = gradwatch.check(network(lambda x: Round.apply(4 * x)), loss_fn, batch())
    assert not report.alerts and not report.skipped


@pytest.mark.simulated
@pytest.mark.on("cuda")
def test_ranks_read_a_nan_at_the_same_step_however_far_their_devices_are(tmp_path):
    command = [sys.executable, Path(__file__).with_name("two_ranks.py"), tmp_path]
    run = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert run.returncode == 0, run.stderr
