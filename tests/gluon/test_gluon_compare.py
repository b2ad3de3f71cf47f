"""Pairs of Gluon runs."""

import itertools

import mxnet as mx
import numpy as np
import pytest
from mxnet import nd
from mxnet.gluon import nn

import gradwatch

_numbers = itertools.count()


def build(activation="tanh", dropout=0.0, contexts=None):
    """Each gets other automatic names, and the same weights."""
    net = nn.HybridSequential()
    net.add(nn.Dense(16, in_units=6), nn.Activation(activation), nn.Dropout(dropout), nn.Dense(4, in_units=16))
    net.initialize(ctx=contexts)
    draws = np.random.RandomState(0)
    for parameter in net.collect_params().values():
        parameter.set_data(nd.array(0.3 * draws.randn(*parameter.shape)))
    return net


def squares(net, x):
    return net(x).square().sum(1)


def run(net, loss=squares, seed=0, batch_size=8, decay=0.0, contexts=None, schedule=None):
    settings = {"learning_rate": 0.01, "wd": decay, "lr_scheduler": schedule}
    trainer = mx.gluon.Trainer(net.collect_params(), "adam", settings)
    log_dir = f"run-{next(_numbers)}"
    with gradwatch.watch(net, trainer, log_dir=log_dir, every_n_steps=100):
        for batch in np.random.RandomState(seed).randn(4, 8, 6):
            with mx.autograd.record():
                losses = [loss(net, x) for x in mx.gluon.utils.split_and_load(nd.array(batch), contexts or [mx.cpu()])]
            mx.autograd.backward(losses)
            trainer.step(batch_size)
    return log_dir


def first_of(a, b):
    first = gradwatch.compare(a, b).first
    return first and (first.step, first.stage, first.name)


def test_hybridized_or_on_two_contexts_it_is_the_same():
    base = run(build())
    hybridized = build()
    hybridized.hybridize()
    contexts = [mx.cpu(0), mx.cpu(1)]
    for other in (run(hybridized), run(build(contexts=contexts), contexts=contexts)):
        result = gradwatch.compare(base, other)
        assert result.verdict == "same" and not result.remarks, result
        assert {each.step for each in result.places} == {0, 1, 2}


def test_each_stage():
    base = run(build())
    frozen = build()
    frozen[0].bias.grad_req = "null"
    assert first_of(base, run(build(), seed=1)) == (0, "data", None)
    assert first_of(base, run(build("relu"))) == (0, "forward", "1")
    assert first_of(base, run(build(), batch_size=1)) == (0, "loss", None)
    assert first_of(base, run(frozen)) == (0, "gradient", "0.bias")
    result = gradwatch.compare(base, run(build(), decay=0.5))
    assert result.first.stage == "update" and result.settings[0].name.startswith("weight_decay")
    assert __file__ in result.first.locations[0]


def test_a_scheduler():
    schedules = [mx.lr_scheduler.FactorScheduler(1, factor) for factor in (1.0, 0.5)]
    assert first_of(*(run(build(), schedule=each) for each in schedules))[:2] == (1, "update")


def test_other_dropout_masks():
    result = gradwatch.compare(run(build(dropout=0.5)), run(build(dropout=0.5)))
    assert result.verdict == "incomparable" and result.first.name == "2"


def test_a_twin_as_reference_is_an_error_that_points_to_compare():
    twin = build()
    with pytest.raises(ValueError, match="gradwatch compare"):
        gradwatch.check(build(), squares, nd.ones((2, 6)), reference=lambda _, x: squares(twin, x))
