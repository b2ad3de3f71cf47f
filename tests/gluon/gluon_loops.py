"""Training loops for the tests, and readers of what they find."""

import contextlib
from pathlib import Path

import logs
import mxnet as mx
from mxnet import autograd, gluon, nd

import gradwatch

CONTEXTS = [mx.cpu(0), mx.cpu(1)]


def reported(report):
    return {(alert.parameter, alert.kind) for alert in report.alerts}


def in_the_low_layer(kind):
    return {("low_weight", kind), ("low_bias", kind)}


def sgd(net, **options):
    return gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 0.01, "momentum": 0.9}, **options)


def weights(net):
    return [array.asnumpy().tobytes() for each in net.collect_params().values() for array in each.list_data()]


def gradients(net):
    return [array for each in net.collect_params().values() if each.grad_req != "null" for array in each.list_grad()]


def scalars(directory, tag):
    return logs.scalars(Path(directory))[f"gradwatch/{tag}"]


def found(watch):
    return {(alert.step, alert.parameter, alert.kind) for alert in watch.alerts}


def behind_the_fault(step, kind):
    return {(step, "low_weight", kind), (step, "low_bias", kind)}


def codes(watch):
    return {notice.code for notice in watch.notices}


def through_forward(watch, net, trainer, loss_fn, batch):
    with autograd.record():
        result = watch.forward(loss_fn, batch) if watch else loss_fn(net, batch)
    (result[0] if isinstance(result, tuple) else result).backward()
    trainer.step(12, ignore_stale_grad=True)
    for parameter in net.collect_params().values():
        if parameter.grad_req == "add":
            parameter.zero_grad()


def untouched_loop(watch, net, trainer, loss_fn, batch):
    through_forward(None, net, trainer, loss_fn, batch)


def scaled_and_clipped(watch, net, trainer, loss_fn, batch):
    with autograd.record():
        loss = watch.forward(loss_fn, batch) * 128
    loss.backward(nd.arange(12))
    trainer.allreduce_grads()
    gluon.utils.clip_global_norm(gradients(net), 0.01)
    trainer.update(12)


def accumulated(watch, net, trainer, loss_fn, batch):
    net.collect_params().setattr("grad_req", "add")
    for part in slice(0, 5), slice(5, 12):
        with autograd.record():
            loss = watch.forward(loss_fn, (batch[0][part], batch[1][part]))
        watch.backward(loss)
    trainer.step(12)
    net.collect_params().zero_grad()


def on_two_contexts(watch, net, trainer, loss_fn, batch):
    parts = zip(*(gluon.utils.split_and_load(each, CONTEXTS) for each in batch), strict=True)
    with autograd.record():
        losses = [watch.forward(loss_fn, part) if watch else loss_fn(net, part) for part in parts]
    autograd.backward(losses)
    trainer.step(12)


def train(case, step=through_forward, steps=4, before=lambda index: None, **options):
    net, loss_fn, batch = case
    trainer = sgd(net, update_on_kvstore=False if step is scaled_and_clipped else None)
    with gradwatch.watch(net, trainer, log_dir="log", **options) if options else contextlib.nullcontext() as watch:
        for index in range(steps):
            before(index)
            step(watch, net, trainer, loss_fn, batch)
    return watch


def fault_at(net, factors):
    return lambda index: setattr(net[1], "factor", factors.get(index, 1))
