"""What running the user's code again must leave alone."""

import contextlib
import functools
import random
import threading
import types

import mxnet as mx
import numpy as np
import pytest
from gluon_loops import (
    sgd,
    through_forward,
    train,
    weights,
)
from gluon_nets import (
    CLASSES,
    Scaled,
    around,
    chain,
    classifier,
    cross_entropy,
    custom,
    function,
    samples,
)
from mxnet import autograd, nd
from mxnet.gluon import nn

import gradwatch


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


def test_a_rerun_leaves_weight_arrays_that_the_loss_kept_alone():
    def run(**options):
        mx.random.seed(5)
        net = chain(nn.Dense(CLASSES, in_units=6))
        kept = net[0].weight.data()

        def loss_fn(net, batch):
            return cross_entropy(net, batch) + kept.square().sum()

        def second(net, batch):
            return cross_entropy(net, batch) + net[0].weight.data().square().sum()

        watch = train((net, loss_fn, samples(12, 6)), **({**options, "reference": second} if options else {}))
        return weights(net), watch and (watch.alerts, watch.notices)

    assert run(every_n_steps=1) == (run()[0], ([], []))


def test_a_failing_replay_never_reaches_training():
    class Fragile(Scaled):
        def forward(self, x):
            if gradwatch.is_replaying():
                return nd.random.normal(0, -1, x.shape) + x  # a kernel error, which MXNet raises late
            return x * 1

    watch = train(classifier(nn.Dense(4), nn.Lambda(lambda x: Fragile(1)(x))), every_n_steps=1)
    assert not watch.alerts
    assert ["a replay of Fragile failed" in notice for notice in watch.notices] == [True]


def nan_at_the_last_step(draw, watched):
    """The NaN arises inside the step, so explaining it runs the loss function again."""
    net, calls = chain(nn.Dense(4, in_units=6)), []

    def loss_fn(net, batch):
        calls.append(gradwatch.is_replaying())
        return nd.sqrt(net(batch[0] * draw()).square() * batch[1])

    with gradwatch.watch(net, trainer := sgd(net), every_n_steps=100) if watched else contextlib.nullcontext() as watch:
        for factor in 1, 1, 0:
            through_forward(watch, net, trainer if watched else sgd(net), loss_fn, (nd.ones((3, 6)), factor))
    assert calls == [False] * 3 + [True] * watched
    assert not watched or watch.alerts[0].operation == "sqrt"


def in_a_module():
    module = types.ModuleType("utils")
    module.rng = np.random.default_rng(0)
    return lambda: module.rng.beta(2, 2)


def in_a_static_method():
    class Mix:
        rng = random.Random(0)

        @staticmethod
        def draw():
            return Mix.rng.random()

    return Mix.draw


def global_streams():
    np.random.seed(0), random.seed(0)
    return lambda: np.random.rand() + random.random()


@pytest.mark.parametrize("make", [in_a_module, in_a_static_method, global_streams])
def test_explaining_a_nan_puts_the_users_generators_back(make):
    def next_draw(watched):
        nan_at_the_last_step(draw := make(), watched)
        return draw()

    assert next_draw(True) == next_draw(False)


def test_another_threads_stream_is_not_rewound():
    np.random.seed(0)
    drawn = []

    def prefetch():
        drawn.append(np.random.rand())

    def let_the_loader_run():
        (thread := threading.Thread(target=loader)).start()
        thread.join()
        return 1.0

    loader = functools.partial(prefetch)
    nan_at_the_last_step(let_the_loader_run, True)
    prefetch()
    assert drawn == np.random.RandomState(0).rand(5).tolist()


def test_a_nan_in_the_batch_is_explained_without_running_anything():
    net, loss_fn, (x, y) = classifier()
    calls = []

    def spoil(index):
        x[0, 0] = np.nan if index else 0

    watch = train(
        (net, lambda *args: calls.append(1) or loss_fn(*args), (x, y)), steps=2, before=spoil, every_n_steps=100
    )
    assert "came with the batch" in watch.alerts[0].message
    assert len(calls) == 2


@pytest.mark.parametrize("kind", ["function", "custom"])
def test_a_kernels_own_generator_is_put_back_on_mxnets_threads(kind):
    def run(**options):
        mx.random.seed(5), np.random.seed(5)
        rng, live = np.random.RandomState(0), []

        def backward(gradient, x):
            live.append(not gradwatch.is_replaying())
            return gradient * rng.uniform(0.5, 1.5)

        as_custom = custom(lambda out, x: x.copyto(out), lambda out, g, x: backward(g, x).copyto(out))
        net, *_ = case = around(function(nd.identity, backward) if kind == "function" else as_custom)
        watch = train(case, **options)
        return weights(net), rng.rand(), sum(live), watch.alerts if watch else []

    assert run(every_n_steps=1) == run()


def test_a_kernels_cache_is_not_refilled_in_float64():
    def run(**options):
        mx.random.seed(5), np.random.seed(5)
        tables = {}

        def forward(x):
            if tables.get("rows") != len(x):
                tables.update(rows=len(x), table=nd.ones_like(x))
            return x + tables["table"]

        net, _, batch = around(function(forward, lambda g, x: g))
        parts = batch, (batch[0][:5], batch[1][:5]), batch
        train((net, lambda net, _: sum(cross_entropy(net, part).sum() for part in parts), None), **options)
        return weights(net), tables["table"].dtype

    assert run(every_n_steps=1) == run()
