"""Counts alerts on healthy training: small models trained until their gradients are noise, and pretrained ones.

usage: python benchmarks/false_alarms.py {soak,pretrained} [--device cuda] [--steps N]
"""

import argparse
import itertools
from functools import partial

import models
import torch
import torch.nn.functional as F
from sklearn.datasets import load_diabetes, load_digits
from timing import Loop
from torch import nn


def digits(*layers):
    data = load_digits()
    batch = torch.tensor(data.images[:48], dtype=torch.float32) / 16, torch.tensor(data.target[:48])
    return nn.Sequential(*layers), lambda m, b: F.cross_entropy(m(b[0]), b[1]), batch


def mlp():
    return digits(nn.Flatten(), nn.Linear(64, 32), nn.GELU(), nn.Dropout(0.1), nn.Linear(32, 10))


def cnn():
    convolution = nn.Unflatten(1, (1, 8)), nn.Conv2d(1, 6, 3), nn.BatchNorm2d(6), nn.ReLU(), nn.MaxPool2d(2)
    return digits(*convolution, nn.Flatten(), nn.Linear(54, 10))


class LastState(nn.GRU):
    def forward(self, x):
        return super().forward(x)[1][-1]


def gru():
    return digits(LastState(8, 16, batch_first=True), nn.Linear(16, 10))


def gpt():
    return models.small_gpt(layers=1, width=32, batch=4, length=12, vocabulary=32)


def regression():
    x, y = (torch.tensor(each, dtype=torch.float32) for each in load_diabetes(return_X_y=True))
    return nn.Linear(10, 1), lambda m, b: F.mse_loss(m(b[0]), b[1]), (20 * x, y[:, None] / 100)


def train(build, device, dtype, steps, rate, **options):
    model, loss_fn, batch = models.on_device(build, device)

    def in_precision(model, batch):
        with torch.autocast(device, torch.bfloat16, enabled=dtype == "bfloat16"):
            return loss_fn(model, batch)

    loop = Loop(model, in_precision, batch, rate=rate)
    with loop.watched(every_n_steps=1, **options) as watch:
        for _ in range(steps):
            loop.step(watch)
    name, checked = getattr(build, "func", build).__name__, watch.state_dict()["checked_steps"]
    print(f"{name} {dtype} {options['scope']}: {len(watch.alerts)} alerts in {checked} checked steps", flush=True)
    return checked, len(watch.alerts)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("group", choices=["soak", "pretrained"])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--steps", type=int, default=1000, help="for each small model and precision")
    options = parser.parse_args()
    if options.group == "soak":
        runs = [(build, options.steps, 0.02, "step") for build in (mlp, cnn, gru, gpt, regression)]
        runs += [(build, options.steps // 2, 0.02, "operators") for build in (mlp, cnn, gpt, regression)]
    else:
        builds = partial(models.distilgpt2, 1, 32), partial(models.resnet50, 4, 64), models.whisper_tiny
        runs = [(build, steps, 1e-5, scope) for build in builds for scope, steps in (("step", 1), ("operators", 3))]
    results = [
        train(build, options.device, dtype, steps, rate, scope=scope)
        for (build, steps, rate, scope), dtype in itertools.product(runs, ("float32", "bfloat16"))
    ]
    print("{1} alerts in {0} checked steps".format(*map(sum, zip(*results, strict=True))))
