"""A batch that the net knows by heart. Its tiny gradient is steadily off in float32, through no kernel's fault."""

import itertools

import numpy as np
import pytest
from gluon_nets import function
from mxnet import gluon, nd
from mxnet.gluon import nn

import gradwatch

TARGETS = nd.arange(4)


def fused(factor):
    def backward(gradient, logits):
        return factor * gradient.reshape(-1, 1) * (logits.softmax() - nd.one_hot(TARGETS, logits.shape[1]))

    return function(lambda logits: -nd.pick(logits.log_softmax(), TARGETS), backward)


LOSSES = {
    "cross-entropy": lambda z: gluon.loss.SoftmaxCrossEntropyLoss()(z, TARGETS),
    "classes first": lambda z: -nd.pick(z.T.log_softmax(axis=0), TARGETS, axis=0),
    "softmax": lambda z: -nd.pick(z.softmax(), TARGETS).log(),
    "loss layer": lambda z: nd.SoftmaxOutput(z, TARGETS),
    "softplus": lambda z: nd.Activation(nd.pick(z, TARGETS), "softrelu") - nd.pick(z, TARGETS),
    "ctc": lambda z: nd.CTCLoss(z.expand_dims(1), TARGETS[1:].reshape(1, 3)),
    "kernel": fused(1),
}


def check(loss, classes, margin):
    net, weights = nn.Dense(classes, in_units=4, use_bias=False), np.random.normal(0, 0.1, (classes, 4))
    np.fill_diagonal(weights, margin)
    net.initialize()
    net.weight.set_data(nd.array(weights))
    return gradwatch.check(net, lambda n, b: loss(n(b)), nd.eye(4))


@pytest.mark.parametrize("loss", LOSSES)
def test_a_right_loss_is_not_blamed(loss):
    for classes, margin in itertools.product((100, 3000), (16, 17)):
        report = check(LOSSES[loss], classes, margin)
        assert report.comparisons and not report.alerts, f"{classes} classes, margin {margin}: {report}"
        assert {each.code for each in report.notices} <= {"precision_loss"}


@pytest.mark.parametrize("factor", [1.5, -1])
def test_a_wrong_kernel_still_is(factor):
    assert check(fused(factor), 100, 10).alerts


def test_mxnets_ctc_gives_a_certain_label_a_gradient_of_one():
    """A real fault: the true gradient is near zero."""
    (alert,) = check(LOSSES["ctc"], 10, 23).alerts
    assert "CTCLoss" in alert.operation


def test_clipping_the_logits_avoids_that():
    report = check(lambda z: LOSSES["ctc"](z.clip(-7, 7)), 10, 23)
    assert report.comparisons and not report.alerts
