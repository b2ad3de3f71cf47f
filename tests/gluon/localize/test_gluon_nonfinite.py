"""Where a NaN comes from."""

import numpy as np
import pytest
from gluon_nets import Scaled, classifier
from mxnet import nd
from mxnet.gluon import nn

import gradwatch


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


def test_garbage_that_happens_to_be_nan_is_still_traced():
    factors = iter([np.nan])

    class Garbage(Scaled):
        def backward(self, gradient):
            return gradient if gradient.dtype == np.float64 else gradient * next(factors, 7)

    alert = gradwatch.check(*classifier(nn.Dense(4), nn.Lambda(lambda x: Garbage(1)(x)))).alerts[0]
    assert (alert.kind, alert.operation) == ("nonfinite", "Garbage")
