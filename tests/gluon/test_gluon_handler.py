"""`GradWatchHandler` in the Estimator."""

import mxnet as mx
import numpy as np
import pytest
from gluon_loops import CONTEXTS, behind_the_fault, fault_at, found, scalars, sgd, weights
from gluon_nets import CLASSES, chain, cross_entropy, faulty, samples
from gradwatch.integrations.gluon import GradWatchHandler
from mxnet import gluon
from mxnet.gluon import nn
from mxnet.gluon.contrib.estimator import BatchBegin, Estimator


class Plant(BatchBegin):
    def __init__(self, net, factors):
        self.batches, self._set = 0, fault_at(net, factors)

    def batch_begin(self, estimator, *args, **kwargs):
        self._set(self.batches)
        self.batches += 1


def fit(net, handlers, context=None):
    data = gluon.data.DataLoader(gluon.data.ArrayDataset(*samples(12, 6)), 4, shuffle=True)
    estimator = Estimator(net, gluon.loss.SoftmaxCrossEntropyLoss(), trainer=sgd(net), context=context or mx.cpu())
    estimator.fit(data, val_data=data, epochs=2, event_handlers=handlers)


@pytest.mark.parametrize("context", [None, CONTEXTS])
def test_the_estimator_trains_the_same_and_is_plotted(context):
    def run(handlers):
        mx.random.seed(5), np.random.seed(5)
        net = chain(nn.Dense(8, "tanh"), nn.Dropout(0.4), nn.Dense(CLASSES), ctx=context, active=True)
        fit(net, handlers, context)
        return weights(net)

    handler = GradWatchHandler(every_n_steps=2, log_dir="log", reference=None if context else cross_entropy)
    assert run([handler]) == run([])
    assert not (handler.alerts or handler.notices)
    assert set(scalars("log", "relative_error/float64")) == {0, 2, 4}


def test_the_estimator_stops_on_an_alert():
    net, *_ = faulty()
    handler, plant = GradWatchHandler(every_n_steps=1, on_alert="stop"), Plant(net, {1: -1})
    fit(net, [plant, handler])
    assert found(handler) == behind_the_fault(1, "sign_flip")
    assert plant.batches == 2


def test_the_estimator_explains_a_nan_between_checks():
    net, *_ = faulty()
    handler = GradWatchHandler(every_n_steps=100, on_alert="skip")
    fit(net, [Plant(net, {4: np.nan}), handler])
    assert found(handler) == behind_the_fault(4, "nonfinite")
    assert "arose in the backward pass" in handler.alerts[0].message


def test_a_handler_keeps_the_alerts_of_every_fit():
    handler = GradWatchHandler(every_n_steps=100)
    for factor in -1, 3:
        fit(faulty(factor)[0], [handler])
    assert found(handler) == behind_the_fault(0, "sign_flip") | behind_the_fault(0, "scale")


def test_bad_options_are_refused_before_training():
    with pytest.raises(TypeError, match="repro_bundles"):
        GradWatchHandler(repro_bundles="false")
    with pytest.raises(ValueError, match="matches no parameter"):
        fit(faulty()[0], [GradWatchHandler(params="nothing")])
