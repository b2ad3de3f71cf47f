"""`reference=`."""

from gluon_loops import train, untouched_loop
from gluon_nets import classifier, cross_entropy, faulty
from mxnet import gluon
from mxnet.gluon import nn

import gradwatch


def test_reference_compares_two_spellings_under_the_same_dropout():
    net, loss_fn, batch = classifier(nn.Dense(8, "tanh"), nn.Dropout(0.5), active=True)

    def builtin(net, batch):
        return gluon.loss.SoftmaxCrossEntropyLoss()(net(batch[0]), batch[1])

    same = gradwatch.check(net, loss_fn, batch, reference=builtin)
    assert not same.alerts
    assert len([each for each in same.comparisons if each.path == "reference"]) == 4
    other = gradwatch.check(net, loss_fn, batch, reference=lambda *args: builtin(*args).mean())
    assert {(alert.kind, alert.path) for alert in other.alerts} == {("scale", "reference")}


def test_reference_in_a_loop():
    watch = train(faulty(), steps=1, reference=lambda net, batch: -cross_entropy(net, batch))
    assert {(alert.kind, alert.path) for alert in watch.alerts} == {("sign_flip", "reference")}
    assert "watch.forward" in train(faulty(), untouched_loop, steps=1, reference=cross_entropy).notices[0]
