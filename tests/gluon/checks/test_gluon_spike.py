"""Spikes of the gradient norm, between checks."""

import numpy as np
import pytest
from gluon_loops import codes, weights
from gluon_nets import chain, classifier, function
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn

import gradwatch

SPIKE = 30


def spiking(glitch=1, target=1, layer=None, scale=None, **options):
    """At step SPIKE a kernel is off by `glitch`, once, and the targets are `target` times their size."""
    glitches, seen = [], []
    kernel = function(nd.identity, lambda g, x: g * (glitches.pop() if glitches else 1))
    net = chain(nn.Dense(8, prefix="low_"), kernel, layer or nn.Activation("tanh"), nn.Dense(4, prefix="top_"))
    trainer = gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 1e-3})
    with gradwatch.watch(net, trainer, every_n_steps=1000, log_dir="log", **options) as watch:
        for step in range(SPIKE + 1):
            x = nd.random.normal(shape=(32, 6))
            glitches += [glitch] * (step == SPIKE)
            batch = x, x[:, :4] * (target if step == SPIKE else 1)
            with autograd.record():
                loss = watch.forward(lambda net, batch: (net(batch[0]) - batch[1]).square().mean(axis=1), batch)
                loss = loss * scale if scale else loss
            loss.backward()
            seen.append(weights(net))
            trainer.step(32)
    return watch, seen[-1] == weights(net)


@pytest.mark.parametrize("skips", [False, True])
def test_a_spike_is_a_suspicion_and_can_be_skipped(skips):
    watch, unchanged = spiking(glitch=1e3, on_alert={"spike": "skip"} if skips else "skip")
    assert not watch.alerts
    assert [(notice.code, notice.step, notice.parameters[0]) for notice in watch.notices] == [
        ("spike", SPIKE, "low_weight")
    ]
    assert unchanged == skips


@pytest.mark.parametrize("dropout", [0, 0.3])
def test_a_rerun_tells_the_machine_from_the_data(dropout):
    data = spiking(target=1e3, layer=nn.Dropout(dropout), rerun_spikes=True)[0]
    assert (data.alerts, codes(data)) == ([], {"spike"})
    machine = spiking(glitch=1e3, layer=nn.Dropout(dropout), rerun_spikes=True)[0]
    assert {(alert.step, alert.parameter, alert.persistent) for alert in machine.alerts} == {
        (SPIKE, "low_weight", False),
        (SPIKE, "low_bias", False),
    }


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ({"scale": 128}, "scaling included"),
        ({"layer": lambda x: x * nd.random.uniform(0.9, 1.1)}, "draws random numbers"),
        ({"layer": lambda x: x * np.random.uniform(0.9, 1.1)}, "draws random numbers"),
    ],
)
def test_a_step_that_cannot_be_run_again_alike_is_a_gap(options, remedy):
    options = {name: nn.Lambda(value) if name == "layer" else value for name, value in options.items()}
    watch = spiking(glitch=1e3, rerun_spikes=True, **options)[0]
    assert not watch.alerts
    assert remedy in watch.notices[-1] + watch.notices[0]


def test_a_larger_batch_is_no_spike():
    net, loss_fn, (x, y) = classifier()
    with gradwatch.watch(net, trainer := gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 1e-4})) as watch:
        for copies in [1] * SPIKE + [50]:
            with autograd.record():
                loss = loss_fn(net, (x.tile((copies, 1)), y.tile(copies)))
            loss.backward()
            trainer.step(12 * copies)
    assert not watch.notices
