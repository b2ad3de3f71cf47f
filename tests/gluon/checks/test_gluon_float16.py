"""Operators that are wrong only in float16, sums that are kept in it, and healthy nets that train in it."""

import numpy as np
import pytest
from gluon_loops import codes, train
from gluon_nets import Gain, chain, custom, function
from mxnet import nd
from mxnet.gluon import nn

import gradwatch
from gradwatch._gluon.capture import private
from gradwatch._gluon.replay.engine import Replay
from gradwatch._gluon.replay.kernels import FLOAT64

ROWS = 128


def in_float16(*layers, width=5, rows=ROWS, weight=1.0, **hybridize):
    """low_weight is behind the layers. The loss, which `weight` scales, is taken in float32."""
    net = chain(Gain(width, prefix="low_"), *layers, **hybridize)
    net.cast("float16")
    x = nd.random.normal(shape=(rows, width)).astype("float16")

    def loss_fn(net, x):
        out = net(x).astype("float32")
        targets = nd.arange(out.size).reshape(out.shape).sin()
        return weight * (out - targets).square()

    return net, loss_fn, x


def sine_gradient(spoil):
    def backward(gradient, x):
        result = gradient * x.cos()
        if result.dtype == np.float16:
            spoil(result)
        return result

    return backward


def nine_percent(result):
    result *= 1.09


def last_rows(result):
    result[-8:] = 0


KERNELS = {
    "function": lambda backward: function(nd.sin, backward),
    "custom": lambda backward: custom(lambda out, x: x.sin().copyto(out), lambda out, g, x: backward(g, x).copyto(out)),
}


@pytest.mark.parametrize("kind", KERNELS)
@pytest.mark.parametrize(("spoil", "place"), [(nine_percent, "\n"), (last_rows, ", in the last 8 of 128 rows")])
def test_a_kernel_that_is_wrong_only_in_float16_is_an_alert(kind, spoil, place):
    (alert,) = gradwatch.check(*in_float16(KERNELS[kind](sine_gradient(spoil)))).alerts
    assert (alert.parameter, alert.path) == ("low_weight", "float64")
    assert alert.operation.lower().startswith("kernel")
    assert "gluon_nets.py:" in alert.location
    assert f"is wrong in float16{place}" in alert.message


@pytest.mark.parametrize("hybridized", [False, True])
def test_an_operator_of_mxnets_that_is_nine_percent_off_is_an_alert(monkeypatch, hybridized):
    """The stand-in is an identity that scales its gradient, and is made not to in the other precisions."""
    invoke = private.invoke

    def right_when_wider(name, inputs, attributes, *rest):
        if "gradientmultiplier" in name and inputs[0].dtype != np.float16:
            attributes = {"scalar": "1"}
        return invoke(name, inputs, attributes, *rest)

    monkeypatch.setattr(private, "invoke", right_when_wider)
    layer = nn.HybridLambda(lambda F, x: F.contrib.gradientmultiplier(x, scalar=1.09))
    (alert,) = gradwatch.check(*in_float16(layer, active=hybridized)).alerts
    assert (alert.kind, alert.operation) == ("scale", "_contrib_gradientmultiplier")
    assert "test_gluon_float16.py:" in alert.location
    assert "is wrong in float16" in alert.message


def spoil_in_replays(monkeypatch, operator, spoil):
    """MXNet's own kernels cannot be changed for training itself."""
    invoke = private.invoke

    def spoiled(name, *arguments):
        outputs = invoke(name, *arguments)
        return [spoil(outputs[0])] if name == operator and outputs[0].dtype == np.float16 else outputs

    monkeypatch.setattr(private, "invoke", spoiled)


@pytest.mark.parametrize("is_forward", [False, True])
def test_one_wrong_row_is_an_alert_though_no_parameter_shows_it(monkeypatch, is_forward):
    row = (nd.arange(4096).reshape(-1, 1) == 70).astype("float16")

    def wrong_in_one_row(output):
        held = nd.stop_gradient(output)
        return output + row * (held if is_forward else output - held) / 4

    spoil_in_replays(monkeypatch, "sin", wrong_in_one_row)
    report = gradwatch.check(*in_float16(nn.HybridLambda("sin"), width=32, rows=4096, weight=0.1))
    (alert,) = report.alerts
    assert alert.operation == "sin"
    assert "is wrong in float16, in row 70 of 4096" in alert.message
    assert ("its forward pass" in alert.message) == is_forward
    assert "the figures are those of this operator's result" in alert.message


def test_near_ties_in_max_pooling_hide_no_fault(monkeypatch):
    spoil_in_replays(monkeypatch, "Pooling", lambda output: output + 0.09 * (output - nd.stop_gradient(output)))
    # Training did not have that fault, so the sum of the operators must not have it either.
    monkeypatch.setattr(Replay, "stepwise", property(lambda replay: replay.reference(lambda call: FLOAT64)))
    (alert,) = gradwatch.check(*in_float16(nn.HybridLambda(pooled), width=16, rows=2048)).alerts
    assert alert.operation == "Pooling"


def test_wrong_rows_of_a_small_softmax_are_not_taken_for_its_accumulator(monkeypatch):
    kept = (nd.arange(12).reshape(-1, 1) < 11).astype("float16")
    spoil_in_replays(monkeypatch, "log_softmax", lambda output: output * kept)
    net, _, x = in_float16(nn.HybridLambda("log_softmax"), rows=12)
    (alert,) = gradwatch.check(net, lambda net, x: net(x)[:11], x).alerts
    assert "its forward pass is wrong in float16, in row 11 of 12" in alert.message


def test_a_long_softmax_is_precision_loss_that_names_it():
    report = gradwatch.check(*in_float16(nn.HybridLambda("softmax"), width=5000, rows=4, weight=100))
    assert not report.alerts
    (notice,) = report.notices
    assert notice.code == "precision_loss"
    assert "in softmax (" in notice
    assert "a sum that is kept in 16 bits" in notice


def test_a_long_sum_of_either_sign_is_no_alert():
    """Its error grows only with the root of its length."""
    net, _, x = in_float16(nn.HybridLambda("cumsum"), width=30000, rows=2)
    assert not gradwatch.check(net, lambda net, x: net(x).reshape(-1)[:100], x, paths=["float64"]).alerts


def test_a_sum_that_has_lost_over_half_is_an_alert():
    (alert,) = gradwatch.check(*in_float16(nn.HybridLambda("norm"), width=64, rows=1024, weight=0.01)).alerts
    assert alert.operation == "norm"
    assert "has a sum that is kept in 16 bits" in alert.message


def test_a_fault_in_a_long_sum_is_not_taken_for_its_accumulator(monkeypatch):
    spoil_in_replays(monkeypatch, "softmax", lambda output: output * 1.09)
    (alert,) = gradwatch.check(*in_float16(nn.HybridLambda("softmax"), width=600, rows=4, weight=100)).alerts
    assert "its forward pass is wrong in float16" in alert.message


def pooled(F, x):
    return F.Pooling(x.reshape((-1, 1, 4, 4)), kernel=(2, 2), pool_type="max")


HEALTHY_LAYERS = {
    "activations": lambda: [nn.GELU(), Gain(16), nn.ELU(), nn.Swish(), nn.LeakyReLU(0.1), nn.Activation("softrelu")],
    "normalisations": lambda: [nn.LayerNorm(), nn.Activation("relu"), nn.BatchNorm(), nn.Dropout(0.2)],
    "softmax": lambda: [nn.HybridLambda("softmax"), Gain(16), nn.HybridLambda("log_softmax")],
    "pooling": lambda: [nn.Activation("relu"), nn.HybridLambda(pooled)],
    "saturated": lambda: [nn.HybridLambda(lambda F, x: F.sigmoid(4 * x + 10))],
    "deep": lambda: [each for _ in range(8) for each in (nn.LayerNorm(), nn.Activation("relu"), Gain(16))],
}


@pytest.mark.parametrize("hybridized", [False, True])
@pytest.mark.parametrize("name", HEALTHY_LAYERS)
def test_a_healthy_net_is_covered_and_quiet(name, hybridized):
    report = gradwatch.check(*in_float16(*HEALTHY_LAYERS[name](), width=16, active=hybridized))
    assert not report.alerts
    assert {notice.code for notice in report.notices} <= {"precision_loss"}
    assert report.coverage == 1
    assert report.smallest_errors["float16"] < 0.09


def test_a_right_kernel_is_covered():
    report = gradwatch.check(*in_float16(function(nd.sin, sine_gradient(lambda result: None))))
    assert (report.alerts, report.notices, report.coverage) == ([], [], 1)


def test_gradients_that_underflow_are_precision_loss():
    watch = train(in_float16(Gain(), weight=3e-8), steps=1, every_n_steps=1)
    assert not watch.alerts
    assert "precision_loss" in codes(watch)
