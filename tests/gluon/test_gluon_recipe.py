"""`resume`, `repeated_data` and `train_mode`."""

import json
from pathlib import Path

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, gluon, nd

import gradwatch

DATA = np.random.default_rng(0).normal(size=(20, 8, 6)).astype(np.float32)


def job(batches, restore=(), train_mode=lambda index: True, layers=True, hybrid=False, rate=None):
    mx.random.seed(0)
    net = gluon.nn.HybridSequential()
    net.add(gluon.nn.Dense(8, in_units=6, use_bias=False))
    if layers:
        net.add(gluon.nn.BatchNorm(in_channels=8), gluon.nn.Dropout(0.1))
    net.add(gluon.nn.Dense(6, in_units=8))
    net.initialize()
    net.hybridize(hybrid)
    scheduler = mx.lr_scheduler.FactorScheduler(2, 0.5) if rate == "scheduled" else None
    trainer = gluon.Trainer(
        net.collect_params(), "sgd", {"learning_rate": 0.01, "momentum": 0.9, "lr_scheduler": scheduler}
    )
    with gradwatch.watch(net, trainer, every_n_steps=100) as watch:
        loads = {
            "watch": lambda: watch.load_state_dict(json.loads(Path("watch.json").read_text())),
            "net": lambda: net.load_parameters("net"),
            "trainer": lambda: trainer.load_states("trainer"),
            "no statistics": lambda: net[1].running_var.set_data(nd.ones(8)),
            "first rate": lambda: trainer.set_learning_rate(0.01),
        }
        for name in restore:
            loads[name]()
        for index, batch in enumerate(batches):
            x = nd.array(batch)
            with autograd.record(train_mode(index)):
                loss = (net(x) - x.sin()).square().mean()
            loss.backward(train_mode=train_mode(index))
            trainer.step(1)
            net(x)
            if rate == "by hand":
                trainer.set_learning_rate(0.9 * trainer.learning_rate)
        net.save_parameters("net")
        trainer.save_states("trainer")
        Path("watch.json").write_text(json.dumps(watch.state_dict(), allow_nan=False))
    assert not watch.alerts
    return "\n".join(f"{notice.code}: {notice}" for notice in watch.notices)


@pytest.mark.parametrize("options", [{}, {"hybrid": True, "rate": "scheduled"}, {"rate": "by hand"}])
@pytest.mark.parametrize("order", [("net", "trainer", "watch"), ("watch", "net", "trainer")])
def test_a_whole_resume_is_quiet(order, options):
    assert not job(DATA[:6], **options)
    assert not job(DATA[6:12], order, **options)


@pytest.mark.parametrize(
    ("restore", "rate", "words"),
    [
        (("trainer", "watch"), None, "5 of 5 weights are not those that were saved"),
        (("net", "no statistics", "trainer", "watch"), None, "1 of 2 buffers"),
        (("net", "watch"), None, "SGD has no state for"),
        (("net", "watch"), "scheduled", "FactorScheduler is at its step 0, though it was at 6"),
        (("net", "trainer", "watch", "first rate"), "by hand", "as it was when the run began"),
    ],
)
def test_what_did_not_come_back_is_named(restore, rate, words):
    job(DATA[:6], rate=rate)
    said = job(DATA[6:8], restore, rate=rate)
    assert said.startswith("resume: ") and words in said


def test_a_resume_that_replays_batches():
    job(DATA[:8])
    said = job(DATA[2:8], ("net", "trainer", "watch"))
    assert said.startswith("repeated_data: ") and "at steps 8, 9, 10 as at steps 2, 3, 4" in said


@pytest.mark.parametrize("workers", [0, 1])
def test_only_the_loader_that_feeds_the_training_explains_a_replay(workers):
    loader = gluon.data.DataLoader(DATA[:8].reshape(64, 6), 8, num_workers=workers, thread_pool=True)
    job(loader)
    half_read = iter(loader)
    next(half_read)
    assert job(DATA[:4], ("net", "trainer", "watch")).startswith("repeated_data: ")
    job(loader)
    assert not job(loader, ("net", "trainer", "watch"))


@pytest.mark.parametrize("hybrid", [False, True])
def test_a_lost_train_mode(hybrid):
    said = job(DATA[:8], train_mode=lambda index: index < 4, hybrid=hybrid)
    assert said.startswith("train_mode: 1, 2 trained in train mode until step 3")


def test_predict_mode_that_is_meant_or_does_nothing():
    assert not job(DATA[:8], train_mode=lambda index: False)
    assert not job(DATA[:8], train_mode=lambda index: index < 4, layers=False)
