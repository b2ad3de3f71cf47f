"""`gradwatch.check`."""

import random

import mxnet as mx
import numpy as np
import pytest
from gluon_nets import CLASSES, HEALTHY, Scaled, chain, classifier, cross_entropy, faulty
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn

import gradwatch


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_net_is_compared_in_full_and_left_alone(name):
    net, loss_fn, batch = HEALTHY[name]()
    with autograd.record():
        loss_fn(net, batch)
    nd.waitall()
    parameters = net.collect_params()
    weights = {key: each.list_data()[0].asnumpy() for key, each in parameters.items()}

    def draws(between):
        mx.random.seed(3), np.random.seed(3), random.seed(3)
        outcome = between()
        mask = nd.Dropout(nd.ones(32), mode="always").asnumpy().tolist()
        return outcome, (mask, nd.random.normal().asscalar(), np.random.rand(), random.random())

    report, after = draws(lambda: gradwatch.check(net, loss_fn, batch, paths="all"))
    assert not report.alerts
    assert after == draws(lambda: None)[1]
    assert not [skipped for skipped in report.skipped if "failed" in skipped.reason]
    trained = {key for key, each in parameters.items() if each.grad_req != "null"}
    assert {each.parameter for each in report.comparisons if each.path == "float64"} == trained
    assert all(np.array_equal(weights[key], each.list_data()[0].asnumpy()) for key, each in parameters.items())
    assert not any(parameters[key].list_grad()[0].asnumpy().any() for key in trained)


def test_deferred_initialization_and_the_cached_graph_are_left_as_they_were():
    net, loss_fn, batch = HEALTHY["convolutional_static"]()
    assert gradwatch.check(net, loss_fn, batch).comparisons
    with pytest.raises(gluon.parameter.DeferredInitializationError):
        net[0].weight.data()
    loss_fn(net, batch)
    graph = net._cached_op
    gradwatch.check(net, loss_fn, batch)
    assert net._cached_op is graph


@pytest.mark.parametrize("hybridized", [False, True])
def test_numpy_semantics(hybridized):
    mx.npx.set_np()
    try:
        net = chain(nn.Dense(4, "tanh"), nn.Dropout(0.3), nn.Dense(2), active=hybridized)
        x = mx.np.random.normal(size=(5, 3))
        report = gradwatch.check(net, lambda net, x: (net(x) ** 2).mean() + net(x)[0][1], x, paths="all")
        assert not (report.alerts or report.skipped or report.notices)
        assert len({each.parameter for each in report.comparisons}) == 4
        trainer = gluon.Trainer(net.collect_params(), "adam")
        with gradwatch.watch(net, trainer, every_n_steps=2) as watch:
            for factor in 1, 1, -1:
                with autograd.record():
                    loss = mx.np.sin(Scaled(factor)(net(x))).mean()
                loss.backward()
                trainer.step(1)
        assert {(alert.step, alert.kind) for alert in watch.alerts} == {(2, "sign_flip")}
        assert not watch.notices
    finally:
        mx.npx.reset_np()


def test_what_cannot_be_checked_is_said():
    net, loss_fn, batch = faulty()
    assert "no fused recurrent layer" in gradwatch.check(net, loss_fn, batch, paths=["unfused"]).skipped[0].reason
    cut = gradwatch.check(net, lambda net, batch: net[2](net[0](batch[0]).detach()), batch)
    assert "no gradient to low_weight, low_bias" in cut.notices[0]
    constant = gradwatch.check(net, lambda net, batch: loss_fn(net, batch).detach(), batch)
    assert "no trainable parameter" in constant.skipped[0].reason


def test_bad_input_is_refused():
    net, loss_fn, batch = faulty()
    with pytest.raises(ValueError, match="low_weight"):
        gradwatch.check(net, loss_fn, batch, params="nothing*")
    with pytest.raises(TypeError, match="must return an NDArray"):
        gradwatch.check(net, lambda *args: 1.0, batch)
    with pytest.raises(RuntimeError, match="not been initialized"):
        gradwatch.check(nn.Dense(CLASSES, in_units=6), cross_entropy, batch)


def test_noise_is_measured_or_absent():
    for each in gradwatch.check(*classifier()).comparisons:
        assert np.isnan(each.noise) if each.path == "float64" else 0 <= each.noise < 1e-3
    faults = [each for each in gradwatch.check(*faulty(1.5)).comparisons if each.excess > 1]
    assert faults
    assert all(each.noise < each.relative_error / 100 for each in faults)


@pytest.mark.parametrize(
    ("name", "options", "coverage", "reason"),
    [
        ("lstm", {"paths": ["unfused"]}, 0, "share kernels with training"),
        ("saturated", {"params": "*bias"}, 0.5, "params= leaves them out"),
        ("gradient_penalty", {}, 0.25, "cannot be replayed"),
    ],
)
def test_what_is_missing_from_coverage_has_its_reason(name, options, coverage, reason):
    report = gradwatch.check(*HEALTHY[name](), **options)
    assert report.coverage <= coverage
    assert reason in report.uncovered[0].reason
