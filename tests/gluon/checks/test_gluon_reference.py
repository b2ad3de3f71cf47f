"""The comparison with another path."""

import itertools

import numpy as np
import pytest
from gluon_loops import behind_the_fault, codes, found, in_the_low_layer, reported, train
from gluon_nets import CLASSES, HEALTHY, Fault, Gain, Scaled, chain, classifier, cross_entropy, faulty, samples
from mxnet import nd
from mxnet.gluon import nn

import gradwatch
from gradwatch._gluon.capture import private
from gradwatch._gluon.localize import gaps


@pytest.mark.parametrize(("factor", "kind"), [(-1, "sign_flip"), (1.05, "scale"), (0, "zero"), (np.nan, "nonfinite")])
def test_a_wrong_kernel_is_named_with_its_block_and_line(factor, kind):
    report = gradwatch.check(*faulty(factor))
    assert reported(report) == in_the_low_layer(kind)
    alert = report.alerts[0]
    assert (alert.operation, alert.module) == ("Scaled", "fault")
    file, line = alert.location.rsplit(":", 1)
    with open(file) as source:
        assert "Scaled(self.factor" in source.readlines()[int(line) - 1]


def test_a_tiny_flipped_gradient_is_still_flipped():
    net, loss_fn, batch = faulty(-1)
    assert reported(gradwatch.check(net, lambda *args: loss_fn(*args) * 1e-12, batch)) == in_the_low_layer("sign_flip")


@pytest.mark.parametrize("seed", range(4))
def test_a_fault_that_returns_garbage_is_not_taken_for_rounding(seed):
    calls = itertools.count(1000 * seed)

    class Garbage(Scaled):
        def backward(self, gradient):
            noise = nd.array(np.random.default_rng(next(calls)).normal(size=gradient.shape) * 1e9)
            return gradient if gradient.dtype == np.float64 else noise

    net, loss_fn, batch = classifier(nn.Dense(4, prefix="low_"), nn.Lambda(lambda x: Garbage(1)(x)))
    assert {alert.parameter for alert in gradwatch.check(net, loss_fn, batch).alerts} == {"low_weight", "low_bias"}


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
    assert reported(gradwatch.check(net, loss_fn, (x.astype("float16"), y))) == {("low_weight", "scale")}


def test_finite_differences_overrule_a_wrong_reference(monkeypatch):
    """No release has such an operator left, so the float64 tanh is given a flipped gradient."""
    invoke = private.invoke

    def flipping(name, inputs, *arguments):
        (output, *rest) = invoke(name, inputs, *arguments)
        is_wrong = name == "tanh" and output.dtype == np.float64
        return [2 * nd.stop_gradient(output) - output if is_wrong else output, *rest]

    monkeypatch.setattr(private, "invoke", flipping)
    report = gradwatch.check(*classifier(nn.Dense(4), nn.HybridLambda("tanh")), paths="all")
    assert not report.alerts
    assert max(each.excess for each in report.comparisons) < 1
    assert any("tanh is wrong in float64" in notice for notice in report.notices)


@pytest.mark.parametrize("hybridized", [False, True])
def test_a_one_off_fault_under_dropout_is_caught_in_the_live_gradient(hybridized):
    class Once(Scaled):
        def backward(self, gradient):
            return gradient * (1 if gradwatch.is_replaying() else -1)

    top = chain(nn.Dropout(0.5), nn.Dense(CLASSES), active=hybridized)
    net = nn.Sequential()
    net.add(chain(nn.Dense(8, prefix="low_")), nn.Lambda(lambda x: Once(1)(x)), top)
    watch = train((net, cross_entropy, samples(12, 6)), steps=1, every_n_steps=1)
    assert found(watch) == behind_the_fault(0, "sign_flip")
    assert {alert.persistent for alert in watch.alerts} == {False}


def test_dropout_that_cannot_be_seen_is_said_once():
    watch = train(HEALTHY["convolutional_static"](), every_n_steps=1)
    assert ["does not show the random numbers of Dropout" in notice for notice in watch.notices] == [True]


def test_a_failing_localisation_still_alerts(monkeypatch):
    monkeypatch.setattr(gaps, "cause_in", lambda *args: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train(faulty(-1), steps=1, every_n_steps=1)
    monkeypatch.delenv("GRADWATCH_DEBUG")
    watch = train(faulty(-1), steps=1, every_n_steps=1)
    assert found(watch) == behind_the_fault(0, "sign_flip")
    assert codes(watch) == {"internal_error"}
