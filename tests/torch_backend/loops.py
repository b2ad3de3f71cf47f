"""Training loops as people write them."""

import contextlib
import json
from pathlib import Path

import torch
from torch import nn
from torch_cases import Net, net_batches, net_loss

import gradwatch


class Bare(contextlib.nullcontext):
    def __init__(self, model):
        super().__init__(self)
        self.backward = torch.Tensor.backward
        self.forward = lambda loss_fn, batch: loss_fn(model, batch)


def plain(watch, model, optimizer, batches):
    for batch in batches:
        optimizer.zero_grad()
        watch.forward(net_loss, batch).backward()
        optimizer.step()


def zeroing_late_and_in_place(watch, model, optimizer, batches):
    for batch in batches:
        loss, _ = watch.forward(lambda m, b: (net_loss(m, b), "extra"), batch)
        optimizer.zero_grad(set_to_none=False)
        watch.backward(loss)
        optimizer.step()


def halves(batch):
    return [(x, y, batch[2]) for x, y in zip(batch[0].chunk(2), batch[1].chunk(2), strict=True)]


def accumulating_and_clipping(watch, model, optimizer, batches):
    for batch in batches:
        for half in halves(batch):
            loss = watch.forward(net_loss, half)
            loss /= 2
            loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        optimizer.step()
        optimizer.zero_grad()


def two_forwards_one_backward(watch, model, optimizer, batches):
    for batch in batches:
        optimizer.zero_grad()
        first, second = (watch.forward(net_loss, half) for half in halves(batch))
        (first + 0.3 * second.square()).backward()
        optimizer.step()


def with_a_closure(watch, model, optimizer, batches):
    for batch in batches:

        def closure(batch=batch):
            optimizer.zero_grad()
            loss = watch.forward(net_loss, batch)
            loss.backward()
            return loss

        optimizer.step(closure)


def scaled(watch, model, optimizer, batches, start=1024.0, unscale=False):
    scaler = torch.GradScaler("cpu", init_scale=start)
    for batch in batches:
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = watch.forward(net_loss, batch)
        scaler.scale(loss).backward()
        if unscale:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        scaler.step(optimizer)
        scaler.update()


def scaled_and_clipped(*arguments):
    scaled(*arguments, unscale=True)


def all_inside_autocast(watch, model, optimizer, batches):
    for batch in batches:
        with torch.autocast("cpu", torch.bfloat16):
            plain(watch, model, optimizer, [batch])


def evaluating_in_between(watch, model, optimizer, batches):
    for batch in batches:
        watch.forward(net_loss, batch)
        with torch.no_grad():
            watch.forward(net_loss, batch)
        plain(watch, model, optimizer, [batch])


def train(loop=plain, faults=None, steps=6, optimizer=None, model=None, **options):
    model = model or Net()
    optimizer = (optimizer or (lambda parameters: torch.optim.AdamW(parameters, 0.01)))(model.parameters())
    with gradwatch.watch(model, optimizer, **options) if options else Bare(model) as watch:
        loop(watch, model, optimizer, net_batches(steps, faults))
    return model, watch


def fused(parameters):
    return torch.optim.AdamW(parameters, 0.01, fused=True)


def lbfgs(parameters):
    return torch.optim.LBFGS(parameters, 0.1, max_iter=3)


class CallsItsParent(torch.optim.SGD):
    def step(self, closure=None):
        return super().step(closure)


def subclassed(parameters):
    torch.optim.SGD([torch.zeros(1)])  # from here on, the parent's step runs the hooks too
    return CallsItsParent(parameters, 0.1)


LOOPS = [
    *[(loop, None) for loop in (plain, zeroing_late_and_in_place, accumulating_and_clipping)],
    *[(loop, None) for loop in (two_forwards_one_backward, all_inside_autocast, evaluating_in_between)],
    *[(loop, optimizer) for loop in (scaled, scaled_and_clipped) for optimizer in (None, fused)],
    *[(with_a_closure, None), (with_a_closure, lbfgs), (plain, subclassed)],
]


def repeated(model, loss_fn, batch, steps, optimizer=None, **options):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.01)
    with gradwatch.watch(model, optimizer, **options) if options else Bare(model) as watch:
        for _ in range(steps):
            optimizer.zero_grad()
            watch.forward(loss_fn, batch).backward()
            optimizer.step()
    return watch


def assert_healthy(watch):
    """Of the one run below the working directory."""
    (totals,) = Path().rglob("run.json")
    assert (watch.alerts, watch.notices, json.loads(totals.read_text())["coverage"]) == ([], [], 1)


def codes(watch):
    return {notice.code for notice in watch.notices}
