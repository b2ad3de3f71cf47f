"""The check of every step for a NaN or Inf."""

import numpy as np
import pytest
from gluon_loops import CONTEXTS, fault_at, gradients, on_two_contexts, scalars, sgd, through_forward, train, weights
from gluon_nets import CLASSES, chain, cross_entropy, faulty, samples
from mxnet.gluon import nn

import gradwatch


def test_the_sentinel_plots_the_norm_of_every_step():
    net, *_ = case = faulty()
    train(case, every_n_steps=100)
    norms = scalars("log", "grad_norm")
    assert set(norms) == {0, 1, 2, 3}
    assert norms[3] == pytest.approx(np.sqrt(sum((each.asnumpy() ** 2).sum() for each in gradients(net))), rel=1e-5)


def test_a_huge_finite_gradient_is_no_nan():
    case = faulty()
    assert not train(case, steps=2, before=fault_at(case[0], {1: 1e25}), every_n_steps=100).alerts


@pytest.mark.parametrize("step", [through_forward, on_two_contexts])
def test_skip_drops_a_nan_update_and_restores_running_statistics(step):
    net = chain(nn.Dense(4), nn.BatchNorm(), nn.Dense(CLASSES), ctx=CONTEXTS if step is on_two_contexts else None)
    x, y = samples(12, 6)
    seen = []

    def spoil(index):
        x[:, 0] = np.nan if index == 2 else 1
        seen.append(weights(net) if index else None)

    watch = train((net, cross_entropy, (x, y)), step, before=spoil, every_n_steps=100, on_alert="skip")
    assert {(alert.step, alert.kind) for alert in watch.alerts} == {(2, "nonfinite")}
    assert "came with the batch" in watch.alerts[0].message
    assert seen[1] != seen[2] == seen[3] != weights(net)


def test_an_overflow_that_amp_skips_is_no_alert():
    from mxnet.contrib.amp.loss_scaler import LossScaler

    net, loss_fn, batch = faulty(np.inf)
    trainer = sgd(net)
    trainer._amp_loss_scaler = LossScaler()  # amp.init would patch MXNet for the whole process
    with gradwatch.watch(net, trainer, log_dir="log") as watch:
        through_forward(watch, net, trainer, loss_fn, batch)
    assert not watch.alerts
    assert scalars("log", "nonfinite") == {0: 2}


def test_a_layer_that_the_next_steps_leave_out_does_not_keep_its_skipped_gradient():
    net, (x, y) = chain(nn.Dense(CLASSES, in_units=6), nn.Dense(CLASSES, in_units=6)), samples(12, 6)
    trainer, seen = sgd(net), [weights(net)]
    with gradwatch.watch(net, trainer, every_n_steps=100, on_alert="skip", log_dir="log") as watch:
        for expert, factor in (0, 1), (1, np.nan), (0, 1):
            through_forward(
                watch, net, trainer, lambda net, at: cross_entropy(net[at[0]], at[1]), (expert, (x * factor, y))
            )
            seen.append(weights(net))
    assert {alert.step for alert in watch.alerts} == {1}
    assert seen[1] == seen[2] != seen[3]
    assert weights(net[1]) == seen[0][2:]


def test_the_norm_leaves_out_a_gradient_from_an_earlier_step():
    net, (x, y) = chain(nn.Dense(CLASSES, in_units=6), nn.Dense(CLASSES, in_units=6)), samples(12, 6)
    with gradwatch.watch(net, trainer := sgd(net), every_n_steps=100, log_dir="log") as watch:
        for expert in net:
            through_forward(None, expert, trainer, cross_entropy, (x, y))
    expected = np.sqrt(sum((each.asnumpy() ** 2).sum() for each in gradients(net[1])))
    assert (watch.alerts, scalars("log", "grad_norm")[1]) == ([], pytest.approx(expected, rel=1e-5))
