"""`gradwatch.watch` inside real training."""

import contextlib
import ctypes
from pathlib import Path

import logs
import mxnet as mx
import numpy as np
import pytest
from gluon_loops import (
    CONTEXTS,
    accumulated,
    behind_the_fault,
    fault_at,
    found,
    gradients,
    on_two_contexts,
    scalars,
    scaled_and_clipped,
    sgd,
    through_forward,
    train,
    untouched_loop,
    weights,
)
from gluon_nets import (
    HEALTHY,
    Fault,
    chain,
    classifier,
    cross_entropy,
    faulty,
    samples,
)
from mxnet import autograd, gluon, nd
from mxnet.gluon import nn

import gradwatch


@pytest.mark.parametrize("name", HEALTHY)
def test_training_is_bit_identical_and_quiet(name):
    def run(**options):
        mx.random.seed(5), np.random.seed(5), ctypes.CDLL(None).srand(5)
        case = HEALTHY[name]()
        watch = train(case, steps=2, **options)
        return weights(case[0]), watch

    watched, watch = run(every_n_steps=1)
    assert not watch.alerts
    assert not [notice for notice in watch.notices if "failed" in notice or notice.is_suspicion]
    assert watched == run()[0]
    assert set(scalars("log", "coverage")) == {0, 1}


@pytest.mark.parametrize("step", [through_forward, untouched_loop, scaled_and_clipped, accumulated, on_two_contexts])
def test_each_loop_shape_alerts_at_the_faulty_step_only(step):
    case = faulty(ctx=CONTEXTS if step is on_two_contexts else None)
    watch = train(case, step, before=fault_at(case[0], {2: -1}), every_n_steps=1)
    assert found(watch) == behind_the_fault(2, "sign_flip")
    assert not watch.notices
    errors = scalars("log", "relative_error/float64")
    assert errors[2] == pytest.approx(2, rel=1e-3)
    assert max(errors[0], errors[1], errors[3]) < 1e-3
    assert {line["operation"] for line in logs.alert_lines(Path("log"))} == {"Scaled"}


@pytest.mark.parametrize("action", ["raise", "stop"])
def test_raise_and_stop_act_before_the_update(action):
    net, *_ = case = faulty()
    seen = []

    def before(index):
        net[1].factor = -1 if index == 2 else 1
        seen.append(weights(net) if index else None)

    with pytest.raises(gradwatch.GradientError) if action == "raise" else contextlib.nullcontext():
        train(case, before=before, every_n_steps=1, on_alert=action)
    assert len(seen) == 3
    assert seen[2] == weights(net)


def test_two_watches_share_a_gan_loop():
    generator = chain(nn.Dense(6, prefix="low_"), Fault(-1), nn.Dropout(0.2))
    critic, x = chain(nn.Dense(4, "tanh"), nn.Dropout(0.2), nn.Dense(1), active=True), samples(12, 6)[0]
    trainers = sgd(generator), sgd(critic)
    with (
        gradwatch.watch(generator, trainers[0], every_n_steps=1) as first,
        gradwatch.watch(critic, trainers[1], every_n_steps=1) as second,
    ):
        for _ in range(2):
            with autograd.record():
                fake = generator(x.copy())
                loss = critic(fake.detach()) - critic(x)
            loss.backward()
            trainers[1].step(12)
            with autograd.record():
                loss = -critic(fake)
            loss.backward()
            trainers[0].step(12)
    assert found(first) == behind_the_fault(0, "sign_flip") | behind_the_fault(1, "sign_flip")
    assert not (second.alerts or second.notices or first.notices)


def test_a_language_model_with_carried_state_tied_weights_and_clipping():
    embedding = nn.Embedding(20, 6)
    decoder = nn.Dense(20, flatten=False, in_units=6, params=embedding.params)
    net = chain(embedding, gluon.rnn.LSTM(6, 2, input_size=6), nn.Dropout(0.2), decoder)
    state, trainer = net[1].begin_state(3), sgd(net)
    with gradwatch.watch(net, trainer, every_n_steps=1, paths="all", log_dir="log") as watch:
        for _ in range(3):
            words = nd.random.randint(0, 20, (5, 3)).astype("float32")
            with autograd.record():
                hidden, state = net[1](embedding(words[:-1]), [each.detach() for each in state])
                loss = cross_entropy(decoder, (net[2](hidden), words[1:]))
            loss.backward()
            gluon.utils.clip_global_norm(gradients(net), 0.1)
            trainer.step(3)
    assert not (watch.alerts or watch.notices)
    assert scalars("log", "coverage") == {0: 1, 1: 1, 2: 1}


@pytest.mark.parametrize("interval", [1, 100])
def test_trainings_own_late_error_is_not_swallowed(interval):
    scales = []
    case = classifier(nn.Dense(4), nn.Lambda(lambda x: x + nd.random.normal(0, scales[-1], x.shape)))
    with pytest.raises(mx.MXNetError, match="scale"):
        train(case, steps=2, before=lambda index: scales.append(-1 if index else 1), every_n_steps=interval)
    with contextlib.suppress(mx.MXNetError):
        nd.waitall()


def test_a_loop_that_reduces_and_then_drops_its_update_is_still_watched():
    def step(watch, net, trainer, loss_fn, batch):
        with autograd.record():
            loss = watch.forward(loss_fn, batch)
        loss.backward()
        trainer.allreduce_grads()

    case = faulty()
    assert found(train(case, step, before=fault_at(case[0], {2: 3}), every_n_steps=1)) == behind_the_fault(2, "scale")


def test_steps_go_on_from_a_resumed_trainer():
    net, loss_fn, batch = faulty(-1)
    first, resumed = sgd(net), sgd(net)
    for _ in range(3):
        untouched_loop(None, net, first, loss_fn, batch)
    first.save_states("states")
    resumed.load_states("states")
    with gradwatch.watch(net, resumed, every_n_steps=100) as watch:
        through_forward(watch, net, resumed, loss_fn, batch)
    assert found(watch) == behind_the_fault(3, "sign_flip")


def test_a_saved_state_sets_the_step_of_the_first_check():
    net, loss_fn, batch = case = faulty(-1)
    state = train(case, steps=2, every_n_steps=100).state_dict()
    with gradwatch.watch(net, trainer := sgd(net), every_n_steps=100) as watch:
        watch.load_state_dict(state)
        untouched_loop(watch, net, trainer, loss_fn, batch)
    assert found(watch) == behind_the_fault(0, "sign_flip") | behind_the_fault(2, "sign_flip")


def test_bad_arguments_are_refused_before_training():
    net, *_ = faulty()
    with pytest.raises(TypeError, match=r"gluon\.Trainer"):
        gradwatch.watch(net, "sgd")
    with pytest.raises(ValueError, match="own trainer"):
        gradwatch.watch(net, sgd(faulty()[0]))
    assert not Path("runs").exists()
