"""Suspicions about what the loop does between two updates."""

import mxnet as mx
import pytest
from gluon_loops import CONTEXTS, codes, gradients, sgd
from gluon_nets import CLASSES, chain, cross_entropy, samples
from mxnet import autograd, gluon
from mxnet.contrib.amp import amp
from mxnet.contrib.amp.loss_scaler import LossScaler
from mxnet.gluon import nn

import gradwatch


def watched(step, grad_req="add", contexts=None, scaled=False, **options):
    net = chain(nn.Dense(CLASSES, in_units=6), ctx=contexts)
    net.collect_params().setattr("grad_req", grad_req)
    trainer = sgd(net, update_on_kvstore=False)
    if scaled:  # amp.init would patch MXNet for the whole process
        trainer._amp_loss_scaler, trainer._amp_original_scale = LossScaler(), 1.0
    with gradwatch.watch(net, trainer, every_n_steps=1, paths=["float64"], **options) as watch:
        for _ in range(2):
            step(net, trainer)
    assert not watch.alerts
    return watch


def backward(net, trainer, reduce=lambda losses: losses, rows=4):
    with autograd.record():
        batch = samples(rows, 6)
        contexts = net[0].weight.list_ctx()
        losses = [reduce(cross_entropy(net, [each.as_in_context(at) for each in batch])) for at in contexts]
        if hasattr(trainer, "_amp_loss_scaler"):
            with amp.scale_loss(losses, trainer) as losses:
                pass
    autograd.backward(losses)


@pytest.mark.parametrize("clears", ["never", "first", "last", "after another loss"])
def test_a_buffer_that_is_never_cleared_is_stale(clears):
    def step(net, trainer):
        if clears == "after another loss":  # as a GAN's critic, which the generator's pass goes through
            backward(net, trainer)
        if clears in ("first", "after another loss"):
            net.collect_params().zero_grad()
        backward(net, trainer), backward(net, trainer)
        trainer.step(8)
        if clears == "last":
            net.collect_params().zero_grad()

    assert codes(watched(step)) == ({"stale_gradient"} if clears == "never" else set())


def test_a_watch_that_starts_inside_a_window_finds_nothing_stale():
    net = chain(nn.Dense(CLASSES, in_units=6))
    net.collect_params().setattr("grad_req", "add")
    backward(net, trainer := sgd(net))
    with gradwatch.watch(net, trainer, paths=["float64"]) as watch:
        backward(net, trainer)
        trainer.step(8)
    assert not watch.notices


def accumulate(reduce, rows, divisor, by_hand=1):
    def step(net, trainer):
        for count in rows:
            backward(net, trainer, reduce, count)
        if hasattr(trainer, "_amp_loss_scaler") and by_hand is None:
            amp.unscale(trainer)
        for gradient in gradients(net):
            gradient /= by_hand or 1
        trainer.step(divisor)
        net.collect_params().zero_grad()

    return step


def mean(losses):
    return losses.mean()


@pytest.mark.parametrize(
    ("step", "options", "words"),
    [
        (accumulate(mean, [4, 4, 4], 1), {}, "3 times that of one large batch"),
        (accumulate(lambda losses: losses.mean() + 0.1 * losses[:1].mean(), [4, 4], 1), {}, "2 times"),
        (accumulate(mean, [4, 4], 1), {"contexts": CONTEXTS}, "4 times"),
        (accumulate(mean, [4, 4], 1), {"scaled": True}, "2 times"),
        (accumulate(mean, [4, 4], 1, None), {"scaled": True}, "2 times"),
        (accumulate(mean, [2, 6], 2), {}, "over 2 to 6 items"),
        (accumulate(mean, [4, 4], 2), {}, None),
        (accumulate(mean, [4, 4], 1, by_hand=2), {}, None),
        (accumulate(mean, [4, 4], 1, by_hand=4), {"contexts": CONTEXTS}, None),
        (accumulate(lambda losses: losses.mean() / 2, [4, 4], 1), {}, None),
        (accumulate(lambda losses: losses.mean() * len(losses), [2, 6], 8), {}, None),
        (accumulate(lambda losses: losses, [1, 6], 7), {}, None),
        (accumulate(mean, [4], 1), {}, None),
    ],
)
def test_every_item_of_a_window_should_weigh_the_same(step, options, words):
    notices = watched(step, **options).notices
    assert [(notice.code, words in notice) for notice in notices] == ([("accumulation", True)] if words else [])
    assert all("test_gluon_window.py" in notice for notice in notices)


def test_a_mean_of_numpy_arrays_counts_too():
    with mx.np_shape(True):
        watch = watched(accumulate(lambda losses: mx.np.mean(losses.as_np_ndarray()), [4, 4], 1))
    assert codes(watch) == {"accumulation"}


@pytest.mark.parametrize("reduces_first", [False, True])
@pytest.mark.parametrize("how", ["scaled", "unscaled", "with a scaled limit"])
def test_clipping_a_scaled_gradient_is_a_suspicion(how, reduces_first):
    def step(net, trainer):
        backward(net, trainer)
        if reduces_first:
            trainer.allreduce_grads()
        if how == "unscaled":
            amp.unscale(trainer)
        gluon.utils.clip_global_norm(gradients(net), 2**16 if how == "with a scaled limit" else 1)
        (trainer.update if reduces_first else trainer.step)(4)

    assert codes(watched(step, "write", scaled=True)) == ({"clipping"} if how == "scaled" else set())


def test_on_alert_can_name_one():
    with pytest.raises(gradwatch.GradientError, match="summed, not averaged"):
        watched(accumulate(mean, [4, 4], 1), on_alert={"accumulation": "raise"})
