"""The optimizer's step, against a float64 copy's."""

import contextlib
import functools
import threading

import mxnet as mx
import numpy as np
import pytest
from gluon_loops import (
    CONTEXTS,
    codes,
    on_two_contexts,
    scalars,
    through_forward,
    train,
    weights,
)
from gluon_nets import (
    HEALTHY,
    classifier,
    faulty,
)
from mxnet import gluon, nd
from mxnet.gluon import nn

import gradwatch
from gradwatch._gluon.capture import private, updates

SETTINGS = {
    **{name: {"momentum": 0.9, "wd": 0.01} for name in ("sgd", "nag", "lars", "lbsgd", "signum")},
    "rmsprop": {"centered": True, "clip_gradient": 0.1},
}
BUILT_IN = sorted(set(mx.optimizer.Optimizer.opt_registry) - {"test", "ccsgd", "groupadagrad"})


def run(make, case=None, steps=6, trainer_options=None, **options):
    mx.random.seed(5), np.random.seed(5)
    net, loss_fn, batch = case() if case else classifier(nn.Dense(7, "tanh", prefix="low_"))
    trainer = gluon.Trainer(net.collect_params(), make(), **trainer_options or {})
    step = on_two_contexts if len(next(iter(net.collect_params().values())).list_ctx()) > 1 else through_forward
    with gradwatch.watch(net, trainer, log_dir="log", **options) if options else contextlib.nullcontext() as watch:
        for _ in range(steps):
            step(watch, net, trainer, loss_fn, batch)
    return weights(net), watch


def overstepping(kind, **settings):
    class Faulty(kind):
        def update_multi_precision(self, index, weight, grad, state):
            before = [each.copy() for each in private.as_list(weight)]
            super().update_multi_precision(index, weight, grad, state)
            for at, new, old in zip(private.as_list(index), private.as_list(weight), before, strict=True):
                if self.param_dict[at].name == "low_weight" and new.dtype != np.float64:
                    new += 0.3 * (new - old)

    return lambda: Faulty(learning_rate=0.01, **settings)


def wrong_updates(watch):
    return {(alert.parameter, alert.path) for alert in watch.alerts}


@pytest.mark.parametrize("name", BUILT_IN)
def test_every_optimizer_is_quiet_and_unchanged(name):
    def make():
        schedule = mx.lr_scheduler.FactorScheduler(2, 0.5, warmup_steps=2)
        return mx.optimizer.create(name, learning_rate=0.01, lr_scheduler=schedule, **SETTINGS.get(name, {}))

    watched, watch = run(make, every_n_steps=1, paths=["update"])
    assert not watch.alerts
    assert not watch.notices
    assert watched == run(make)[0]
    assert set(scalars("log", "update_ratio")) == set(range(6))


@pytest.mark.parametrize("name", ["sgd", "adam", "nadam", "signum"])
def test_a_float32_kernel_that_oversteps_is_an_alert(name):
    watch = run(overstepping(mx.optimizer.Optimizer.opt_registry[name]), every_n_steps=2)[1]
    assert wrong_updates(watch) == {("low_weight", "update")}
    assert {(alert.step, alert.operation) for alert in watch.alerts} == {(0, "Faulty"), (2, "Faulty"), (4, "Faulty")}
    assert scalars("log", "relative_error/update")[2] == pytest.approx(0.3, rel=0.01)


@pytest.mark.parametrize("update_on_kvstore", [False, True])
def test_with_two_contexts(update_on_kvstore):
    options = {"trainer_options": {"update_on_kvstore": update_on_kvstore}, "case": lambda: faulty(ctx=CONTEXTS)}
    healthy, watch = run(mx.optimizer.Adam, every_n_steps=2, **options)
    assert (watch.alerts, watch.notices) == ([], [])
    assert healthy == run(mx.optimizer.Adam, **options)[0]
    assert wrong_updates(run(overstepping(mx.optimizer.Adam), every_n_steps=2, **options)[1]) == {
        ("low_weight", "update")
    }


@pytest.mark.parametrize("kind", [mx.optimizer.Adam, functools.partial(mx.optimizer.SGD, momentum=0.9, wd=0.1)])
def test_a_lazy_sparse_update_is_quiet(kind):
    watch = run(kind, HEALTHY["sparse_gradient"], every_n_steps=1)[1]
    assert (watch.alerts, watch.notices) == ([], [])
    assert max(scalars("log", "relative_error/update").values()) < 1e-3


def test_a_wrong_state_is_found_though_the_weights_move_right():
    class Forgets(mx.optimizer.Adam):
        def update(self, index, weight, grad, state):
            super().update(index, weight, grad, state)
            if weight.dtype == np.float32:
                state[0][:] = 0

    assert "new state is wrong" in run(Forgets, every_n_steps=2)[1].alerts[0].message


def test_noise_from_the_users_generator_is_no_alert_and_is_put_back():
    class Noisy(mx.optimizer.SGD):
        def update_multi_precision(self, index, weight, grad, state):
            super().update_multi_precision(index, weight, grad, state)
            for each in weight:
                each += nd.array(0.01 * np.random.randn(*each.shape), dtype=each.dtype)

    watched, watch = run(Noisy, every_n_steps=3)
    assert not watch.alerts
    assert watched == run(Noisy)[0]


def test_the_alert_acts_at_the_next_step():
    make = overstepping(mx.optimizer.SGD)
    stopped, watch = run(make, every_n_steps=100, on_alert="stop")
    assert {alert.step for alert in watch.alerts} == {0}
    assert stopped == run(make, steps=1)[0]


def test_the_last_steps_alert_is_not_lost():
    with pytest.raises(gradwatch.GradientError, match="low_weight"):
        run(overstepping(mx.optimizer.SGD), steps=1, on_alert="raise")


def test_the_sample_rotates_and_keeps_a_known_fault(monkeypatch):
    monkeypatch.setattr(updates, "MOST_PARAMETERS", 1)
    watch = run(
        overstepping(mx.optimizer.SGD), lambda: classifier(nn.Dense(7), nn.Dense(7, prefix="low_")), every_n_steps=1
    )[1]
    assert {alert.step for alert in watch.alerts} == {2, 3, 4, 5}


def test_the_ratio_is_the_movement_over_the_weights():
    net, *_ = case = classifier(nn.Dense(4, in_units=6))
    net(case[2][0])
    before = np.frombuffer(b"".join(weights(net)), np.float32)
    train(case, steps=1, every_n_steps=1)
    moved = np.frombuffer(b"".join(weights(net)), np.float32) - before
    assert scalars("log", "update_ratio")[0] == pytest.approx(np.linalg.norm(moved) / np.linalg.norm(before), rel=1e-3)


@pytest.mark.parametrize(
    ("rate", "multi_precision", "warm_up", "lost"),
    [(1e-5, False, 0, True), (1e-5, True, 0, False), (0.1, False, 0, False), (0.1, False, 10**5, False)],
)
def test_an_update_that_float16_swallows_is_a_suspicion(rate, multi_precision, warm_up, lost):
    def make():
        schedule = mx.lr_scheduler.FactorScheduler(10**6, base_lr=rate, warmup_steps=warm_up)
        return mx.optimizer.SGD(0.9, learning_rate=rate, lr_scheduler=schedule, multi_precision=multi_precision)

    watch = run(make, HEALTHY["float16"], every_n_steps=1)[1]
    assert not watch.alerts
    assert codes(watch) == ({"lost_update"} if lost else set())


def test_an_optimizer_that_cannot_be_copied_is_a_gap():
    def locked():
        optimizer = mx.optimizer.Adam()
        optimizer.lock = threading.Lock()
        return optimizer

    def wrapped():
        optimizer = mx.optimizer.Adam()
        update = optimizer.update
        optimizer.update = lambda *arguments: update(*arguments)
        return optimizer

    for make in locked, wrapped:
        watched, watch = run(make, every_n_steps=1)
        assert watched == run(make)[0]
        assert ["not checked against update" in notice for notice in watch.notices] == [True]


def test_other_paths_leave_it_out():
    assert not run(overstepping(mx.optimizer.SGD), paths=["float64"])[1].alerts
