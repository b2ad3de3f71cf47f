"""Wrong gradients in real MXNet releases, found with the default options."""

import re

import mxnet as mx
import numpy as np
import pytest
from gluon_nets import HAS_MKLDNN, IS_LAST_RELEASE, chain, classifier, samples
from mxnet import autograd, nd
from mxnet.gluon import nn, rnn

import gradwatch

last_release = pytest.mark.skipif(not IS_LAST_RELEASE, reason="a bug of MXNet 1.9.1")


def squares(net, x):
    return (net(x) - 0.3).square()


def alerts(*case, **options):
    return {alert.parameter: alert for alert in gradwatch.check(*case, **options).alerts}


def test_softmax_output_normalises_otherwise_than_the_loss_it_feeds():
    """mxnet#20299."""
    labels = nd.array([[0, 2, -1, 1, 1, 0, 2, 2]])

    def loss_fn(net, x):
        options = {"multi_output": True, "use_ignore": True, "ignore_label": -1, "normalization": "valid"}
        chosen = nd.pick(nd.SoftmaxOutput(net(x), labels, **options), labels, axis=1)
        return nd.mean(-nd.log(chosen) * (labels != -1))

    alert = alerts(chain(nn.Conv1D(3, 1, prefix="c_")), loss_fn, samples(1, 2, 8)[0])["c_weight"]
    assert (alert.kind, alert.path, alert.operation) == ("scale", "finite_difference", "SoftmaxOutput")
    assert float(re.search(r"([\d.]+) times", alert.message)[1]) == pytest.approx(8 / 7, rel=1e-4)


def test_a_loss_layer_that_ends_the_net_is_no_alert():
    net, _, batch = classifier()
    report = gradwatch.check(net, lambda net, batch: nd.SoftmaxOutput(net(batch[0]), batch[1]), batch, paths="all")
    assert not report.alerts
    assert "SoftmaxOutput never computes the loss" in report.skipped[0].reason


@pytest.mark.skipif(IS_LAST_RELEASE, reason="fixed in MXNet 1.7")
def test_a_layer_used_many_times_accumulates_wrongly():
    """mxnet#17989."""
    net = chain(*[nn.Dense(3, "tanh", prefix="again_")] * 6)
    net.collect_params().setattr("grad_req", "add")
    alert = alerts(net, squares, samples(4, 3)[0])["again_weight"]
    assert alert.operation == "add_n"
    assert "grad_req='write'" in alert.message


@pytest.mark.skipif(IS_LAST_RELEASE or not HAS_MKLDNN, reason="a bug of mxnet-mkl 1.6.0")
def test_a_stacked_lstm_misplaces_its_bias_gradients():
    """mxnet#17818."""
    found = alerts(chain(rnn.LSTM(6, 2, prefix="r_")), squares, samples(3, 2, 4)[0])
    # They hold leftover memory, so the kind varies, and a NaN in one ends the check.
    assert set(found) <= {"r_l0_h2h_bias", "r_l1_h2h_bias"}
    assert {(alert.operation, alert.module) for alert in found.values()} == {("RNN", "r")}


@last_release
def test_a_dense_layer_with_a_frozen_weight_loses_its_bias_gradient():
    net = chain(nn.Dense(3, prefix="d_"))
    net[0].weight.grad_req = "null"
    alert = alerts(net, squares, samples(4, 2)[0])["d_bias"]
    assert (alert.kind, alert.operation) == ("zero", "FullyConnected")
    assert "bypasses cuDNN and MKLDNN" in alert.message
    assert alerts(net, squares, samples(4, 2)[0], paths=["native"])["d_bias"].path == "native"


@last_release
def test_average_pooling_in_ceil_mode():
    net = chain(nn.Conv2D(2, 1, prefix="c_"), nn.AvgPool2D(3, 2, ceil_mode=True))
    assert alerts(net, squares, samples(2, 2, 6, 6)[0])["c_weight"].operation == "Pooling"
    ones = nd.ones((1, 1, 6, 6))
    ones.attach_grad()
    with autograd.record():
        pooled = net[1](ones)
    pooled.backward()
    assert ones.grad.sum() < 0.9 * pooled.sum()  # for a linear function of ones, the two are equal


def test_selu_in_a_hybridized_net_names_its_block():
    net, loss_fn, batch = classifier(nn.Dense(4, prefix="low_"), nn.SELU(prefix="act_"), active=True)
    alert = alerts(net, loss_fn, batch)["low_weight"]
    assert (alert.operation, alert.module, alert.path) == ("LeakyReLU(selu)", "act", "finite_difference")


def test_prelu_is_wrong_only_when_hybridized():
    net, loss_fn, batch = classifier(nn.Dense(4), nn.PReLU(prefix="p_"), nn.Dense(4))
    assert not alerts(net, loss_fn, batch)
    net.hybridize()
    assert "without hybridize()" in alerts(net, loss_fn, batch)["p_alpha"].message
    assert alerts(net, loss_fn, batch, paths=["eager"])["p_alpha"].path == "eager"


def test_batch_norm_in_predict_mode_with_a_backward_pass_in_train_mode():
    def loss_fn(net, x):
        with autograd.predict_mode():
            return squares(net, x)

    alert = alerts(chain(nn.Dense(3, prefix="d_"), nn.BatchNorm()), loss_fn, samples(6, 2)[0])["d_weight"]
    assert alert.operation == "BatchNorm"
    assert "different modes" in alert.message


def test_a_function_whose_first_input_takes_no_gradient():
    class Sum(autograd.Function):
        def forward(self, left, right):
            return left + right

        def backward(self, gradient):
            return gradient, gradient

    net = chain(nn.Dense(3, prefix="d_"), nn.Lambda(lambda x: Sum()(nd.ones(x.shape), x)))
    assert alerts(net, squares, samples(6, 2)[0])["d_weight"].operation == "Sum"


class FlipsWhenAlone(mx.operator.CustomOp):
    def forward(self, is_train, req, in_data, out_data, aux):
        self.assign(out_data[0], req[0], in_data[0] - in_data[1])

    def backward(self, req, out_grad, in_data, out_data, in_grad, aux):
        self.assign(in_grad[0], req[0], out_grad[0])
        self.assign(in_grad[1], req[1], out_grad[0] * (1 if req[0] == "null" else -1))


@mx.operator.register("test_flips_when_alone")
class FlipsWhenAloneProp(mx.operator.CustomOpProp):
    def list_arguments(self):
        return ["left", "right"]

    def create_operator(self, ctx, shapes, dtypes):
        return FlipsWhenAlone()


def test_stand_in_for_a_sign_flip_that_needs_the_other_input_frozen():
    """A stand-in for mxnet#20471, which needs a GPU: a custom operator with a fault of the same shape."""
    net = chain(nn.Dense(3, prefix="left_"), nn.Dense(3, prefix="right_"))

    def loss_fn(net, x):
        return nd.Custom(net[0](x), net[1](x), op_type="test_flips_when_alone").square()

    x = nd.array(np.arange(8).reshape(4, 2))
    assert not alerts(net, loss_fn, x)
    net[0].collect_params().setattr("grad_req", "null")
    alert = alerts(net, loss_fn, x)["right_weight"]
    assert (alert.kind, alert.operation) == ("sign_flip", "test_flips_when_alone")
    assert "when every input of this operator takes a gradient" in alert.message
