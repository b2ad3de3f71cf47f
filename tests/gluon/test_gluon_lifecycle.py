"""What is new gets a check, a gap has its true reason, and a step survives errors."""

import contextlib
import json
import sys
import threading
from pathlib import Path

import mxnet as mx
import pytest
from gluon_loops import behind_the_fault, found, sgd, untouched_loop, weights
from gluon_nets import chain, classifier, custom, faulty, function, samples
from mxnet import autograd
from mxnet.gluon import nn

import gradwatch
from gradwatch._core import schedule
from gradwatch._gluon.checks import Checks


def totals():
    return json.loads(Path("log/gradwatch/run.json").read_text())


@pytest.fixture(autouse=True)
def _with_time_for_news(monkeypatch):
    monkeypatch.setattr(schedule, "STARTUP_SECONDS", 1e6)


def with_a_branch(branch, steps):
    """Routine checks come only at step 0."""
    net, _, batch = classifier(nn.Dense(6))
    with gradwatch.watch(net, trainer := sgd(net), every_n_steps=1000, log_dir="log") as watch:
        for step in range(12):
            with autograd.record():
                outputs = net(batch[0])
                loss = (branch(outputs) if step in steps else outputs).square().mean()
            loss.backward()
            trainer.step(1)
    return watch


def wrong_sine(make):
    if make is custom:
        return custom(lambda out, x: x.sin().copyto(out), lambda out, gradient, x: (-gradient * x.cos()).copyto(out))
    return function(lambda x: x.sin(), lambda gradient, x: -gradient * x.cos())


@pytest.mark.parametrize("kind", ["function", "custom", "hybridized"])
def test_a_new_hand_written_backward_is_checked_when_it_comes_again(kind):
    branch = wrong_sine(function if kind == "function" else custom)
    if kind == "hybridized":
        branch = chain(branch, active=True)
    assert {alert.step for alert in with_a_branch(branch, {5, 8, 11}).alerts} == {8}


def test_a_function_that_was_checked_is_new_on_another_line():
    class Sine(autograd.Function):
        def forward(self, x):
            self.x = x
            return x.sin()

        def backward(self, gradient):
            return gradient * self.x.cos() * (-1 if self.x.ndim == 1 else 1)

    net, _, batch = classifier()
    with gradwatch.watch(net, trainer := sgd(net), every_n_steps=1000) as watch:
        for step in range(7):
            with autograd.record():
                outputs = Sine()(net(batch[0]))
                if step in (3, 5):
                    outputs = Sine()(outputs.sum(1))
            outputs.backward()
            trainer.step(12)
    assert {alert.step for alert in watch.alerts} == {5}


def test_one_that_never_comes_again_is_listed():
    assert not with_a_branch(wrong_sine(function), {5}).alerts
    assert totals()["unchecked_backwards"] == ["Kernel"]


@pytest.mark.parametrize("kind", ["function", "custom", "hybridized"])
@pytest.mark.parametrize("first_use", [0, 2])
def test_one_that_runs_at_every_step_but_joins_the_loss_between_checks_is_reported(kind, first_use):
    kernel = wrong_sine(function if kind == "function" else custom)
    if kind == "hybridized":
        kernel = chain(kernel, active=True)
    uses = iter(step >= first_use for step in range(12))

    def branch(outputs):
        extra = kernel(outputs)
        return outputs + (extra if next(uses) else mx.nd.BlockGrad(extra))

    watch = with_a_branch(branch, range(12))
    assert bool(watch.alerts) == (first_use == 0)
    assert sum("no checked backward pass went through it" in each for each in watch.notices) == (first_use > 0)


def test_a_new_kind_of_operator_gets_finite_differences_at_once():
    alerts = with_a_branch(chain(nn.SELU(), active=True), {5, 8}).alerts
    assert {(alert.step, alert.path) for alert in alerts} == {(8, "finite_difference")}


def test_a_head_that_trained_once_between_checks_is_not_covered():
    net = chain(nn.Dense(2, in_units=6, prefix="usual_"), nn.Dense(2, in_units=6, prefix="rare_"))
    with gradwatch.watch(net, trainer := sgd(net), every_n_steps=1000, log_dir="log"):
        for step in range(4):
            with autograd.record():
                loss = net[int(step == 2)](samples(4, 6)[0]).square()
            loss.backward()
            trainer.step(4, ignore_stale_grad=True)
    (gap,) = totals()["uncovered"]
    assert (totals()["coverage"], gap["parameters"]) == (0.5, ["rare_weight", "rare_bias"])
    assert "not checked" in gap["reason"]


def test_a_backward_pass_on_another_thread_is_the_reason():
    net, loss_fn, batch = classifier()

    def passes():
        with autograd.record():
            loss = loss_fn(net, batch)
        loss.backward()

    with gradwatch.watch(net, trainer := sgd(net), log_dir="log"):
        worker = threading.Thread(target=passes)
        worker.start()
        worker.join()
        trainer.step(12)
    assert ["one thread" in gap["reason"] for gap in totals()["uncovered"]] == [True]
    assert totals()["unchecked_optimizers"] == ["SGD"]


def test_a_forward_pass_from_before_the_watch_is_the_reason_and_the_next_step_is_checked():
    net, loss_fn, batch = classifier()
    with autograd.record():
        loss = loss_fn(net, batch)
    with gradwatch.watch(net, trainer := sgd(net), every_n_steps=1000, log_dir="log") as watch:
        loss.backward()
        trainer.step(12)
        untouched_loop(watch, net, trainer, loss_fn, batch)
    assert ["before the watch began" in notice for notice in watch.notices] == [True]
    assert totals()["coverage"] == 1


def test_an_update_without_any_gradient_blames_no_thread_and_keeps_the_check_due():
    net, loss_fn, batch = faulty(-1)
    net(batch[0])
    with gradwatch.watch(net, trainer := sgd(net), every_n_steps=1000) as watch:
        trainer.step(12, ignore_stale_grad=True)
        untouched_loop(watch, net, trainer, loss_fn, batch)
    assert found(watch) == behind_the_fault(1, "sign_flip") and not watch.notices


@pytest.mark.parametrize("point", range(5))
def test_an_interrupt_in_any_check_leaves_the_retried_step_and_the_next_watched(point, monkeypatch):
    countdown = iter(range(point, -100, -1))
    run = Checks.run

    def interrupted(*arguments):
        if next(countdown) == 0:
            raise KeyboardInterrupt
        return run(*arguments)

    monkeypatch.setattr(Checks, "run", interrupted)
    net, loss_fn, batch = faulty()
    unpatched = dict(vars(autograd.Function)), dict(vars(mx.nd.NDArray))
    with gradwatch.watch(net, trainer := sgd(net), every_n_steps=1, paths=["float64", "update"]) as watch:
        for factor in 1, 1, 1, -1:
            net[1].factor = factor
            with contextlib.suppress(KeyboardInterrupt):
                untouched_loop(watch, net, trainer, loss_fn, batch)
    assert next(countdown) < 0 and not watch.notices
    assert found(watch) == behind_the_fault(2, "sign_flip")
    assert unpatched == (vars(autograd.Function), vars(mx.nd.NDArray))


def test_a_callback_after_the_update_sees_it_applied_and_checked_and_may_end_the_run():
    net, loss_fn, batch = classifier()
    net(batch[0])
    before = weights(net)
    with pytest.raises(SystemExit), gradwatch.watch(net, trainer := sgd(net), log_dir="log") as watch:
        watch._monitor.after_update = sys.exit
        untouched_loop(watch, net, trainer, loss_fn, batch)
    assert weights(net) != before and watch._monitor.optimizers["SGD"].checked_updates == 1
    assert (totals()["crash"], totals()["coverage"]) == (None, 1)


def test_a_replaced_trainer_is_an_optimizer_that_was_never_checked():
    net, loss_fn, batch = classifier()
    with gradwatch.watch(net, first := sgd(net), log_dir="log") as watch:
        untouched_loop(watch, net, first, loss_fn, batch)
        untouched_loop(watch, net, sgd(net), loss_fn, batch)
    assert totals()["unchecked_optimizers"] == ["another Trainer"]
