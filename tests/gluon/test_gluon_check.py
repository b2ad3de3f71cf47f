"""`gradwatch.check` on healthy nets and on planted faults."""

import random

import mxnet as mx
import numpy as np
import pytest
from gluon_nets import CLASSES, HEALTHY, Fault, Gain, Scaled, chain, classifier, cross_entropy, faulty, samples
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn

import gradwatch


def found(report):
    return {(alert.parameter, alert.kind) for alert in report.alerts}


def behind_the_fault(kind):
    return {("low_weight", kind), ("low_bias", kind)}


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


def test_attributes_the_batch_and_other_nets_are_left_alone():
    net, _, batch = classifier()
    net.seen = []
    teacher = chain(nn.Dense(CLASSES, in_units=6), nn.BatchNorm(in_channels=CLASSES))

    def loss_fn(net, batch):
        net.seen.append(gradwatch.is_replaying())
        with autograd.pause():
            batch[0][:] += 1
        return (net(batch[0]) - teacher(batch[0])).square()

    before = batch[0].asnumpy()
    assert gradwatch.check(net, loss_fn, batch).comparisons
    assert net.seen == []
    assert np.array_equal(before, batch[0].asnumpy())
    assert not teacher[0].weight.grad().asnumpy().any()
    assert not teacher[1].running_mean.data().asnumpy().any()


@pytest.mark.parametrize(("factor", "kind"), [(-1, "sign_flip"), (1.05, "scale"), (0, "zero"), (np.nan, "nonfinite")])
def test_a_wrong_kernel_is_named_with_its_block_and_line(factor, kind):
    report = gradwatch.check(*faulty(factor))
    assert found(report) == behind_the_fault(kind)
    alert = report.alerts[0]
    assert (alert.operation, alert.module) == ("Scaled", "fault")
    file, line = alert.location.rsplit(":", 1)
    with open(file) as source:
        assert "Scaled(self.factor" in source.readlines()[int(line) - 1]


def test_a_tiny_flipped_gradient_is_still_flipped():
    net, loss_fn, batch = faulty(-1)
    assert found(gradwatch.check(net, lambda *args: loss_fn(*args) * 1e-12, batch)) == behind_the_fault("sign_flip")


def test_a_fault_that_returns_garbage_is_not_taken_for_rounding():
    class Garbage(Scaled):
        def backward(self, gradient):
            noise = nd.array(np.random.default_rng().normal(size=gradient.shape) * 1e9)
            return gradient if gradient.dtype == np.float64 else noise

    net, loss_fn, batch = classifier(nn.Dense(4, prefix="low_"), nn.Lambda(lambda x: Garbage(1)(x)))
    assert {alert.parameter for alert in gradwatch.check(net, loss_fn, batch).alerts} == {"low_weight", "low_bias"}


def test_garbage_that_happens_to_be_nan_is_still_traced():
    factors = iter([np.nan])

    class Garbage(Scaled):
        def backward(self, gradient):
            return gradient if gradient.dtype == np.float64 else gradient * next(factors, 7)

    alert = gradwatch.check(*classifier(nn.Dense(4), nn.Lambda(lambda x: Garbage(1)(x)))).alerts[0]
    assert (alert.kind, alert.operation) == ("nonfinite", "Garbage")


def test_a_wrong_forward_pass_is_found():
    class Doubles(Scaled):
        def forward(self, x):
            return x * (1 if x.dtype == np.float64 else 2)

    report = gradwatch.check(*classifier(nn.Dense(4), nn.Lambda(lambda x: Doubles(1)(x))))
    assert any(alert.operation == "Doubles" and "forward pass" in alert.message for alert in report.alerts)


def test_a_fault_in_a_float16_net_is_found():
    net, (x, y) = chain(Gain(prefix="low_"), Fault(1.2), Gain()), samples(12, CLASSES)
    net.cast("float16")
    loss_fn = HEALTHY["float16"]()[1]
    assert found(gradwatch.check(net, loss_fn, (x.astype("float16"), y))) == {("low_weight", "scale")}


def test_the_users_own_backward_is_a_notice_under_auto_and_an_alert_under_all():
    case = faulty(-1, everywhere=True)
    report = gradwatch.check(*case)
    assert not report.alerts
    assert "first wrong in Scaled" in report.notices[0]
    assert found(gradwatch.check(*case, paths="all")) == behind_the_fault("sign_flip")
    assert not gradwatch.check(*case, ignore="Scaled").notices


def test_finite_differences_overrule_a_wrong_reference():
    class WrongInFloat64(Scaled):
        def backward(self, gradient):
            return gradient * (-1 if gradient.dtype == np.float64 else 1)

    report = gradwatch.check(*classifier(nn.Dense(4), nn.Lambda(lambda x: WrongInFloat64(1)(x))), paths="all")
    assert not report.alerts
    assert max(each.excess for each in report.comparisons) < 1
    assert any("WrongInFloat64 is wrong in float64" in notice for notice in report.notices)


def test_an_operator_without_float64_is_reported():
    report = gradwatch.check(*HEALTHY["normalisations_without_float64"]())
    assert any("InstanceNorm, LRN cannot run in float64" in notice for notice in report.notices)


@pytest.mark.parametrize(
    ("origin", "operation", "spoil_batch", "change"),
    [
        ("came with the batch", "FullyConnected", True, lambda x: x),
        ("arose in the forward pass", "log", False, lambda x: nd.log(x)),
        ("arose in the backward pass", "sqrt", False, lambda x: nd.sqrt(x * 0)),
    ],
)
def test_a_nan_is_traced_to_its_origin(origin, operation, spoil_batch, change):
    net, loss_fn, (x, y) = classifier(nn.Dense(4), nn.Lambda(change))
    x[0, 0] = np.nan if spoil_batch else 0
    alert = gradwatch.check(net, loss_fn, (x, y)).alerts[0]
    assert (alert.kind, alert.operation) == ("nonfinite", operation)
    assert origin in alert.message


def test_reference_compares_two_spellings_under_the_same_dropout():
    net, loss_fn, batch = classifier(nn.Dense(8, "tanh"), nn.Dropout(0.5), active=True)

    def builtin(net, batch):
        return gluon.loss.SoftmaxCrossEntropyLoss()(net(batch[0]), batch[1])

    same = gradwatch.check(net, loss_fn, batch, reference=builtin)
    assert not same.alerts
    assert len([each for each in same.comparisons if each.path == "reference"]) == 4
    other = gradwatch.check(net, loss_fn, batch, reference=lambda *args: builtin(*args).mean())
    assert {(alert.kind, alert.path) for alert in other.alerts} == {("scale", "reference")}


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
