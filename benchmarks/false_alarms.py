"""Counts alerts on healthy training: small models trained until their gradients are noise, and pretrained ones.

usage: python benchmarks/false_alarms.py {soak,optimizers,pretrained} [--device cuda] [--steps N] [--dtypes NAME ...]
"""

import argparse
import itertools
import logging
import warnings
from collections import Counter
from functools import partial

import models
import torch
import torch.nn.functional as F
from sklearn.datasets import load_diabetes, load_digits
from timing import Loop
from torch import nn

NEED_OTHER_LOOPS = ("Optimizer", "LBFGS", "SparseAdam")  # the tests have these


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


def train(build, device, dtype, steps, rate, optimizer=None, **options):
    model, loss_fn, batch = models.on_device(build, device)

    def in_precision(model, batch):
        with torch.autocast(device, torch.bfloat16, enabled=dtype == "bfloat16"):
            return loss_fn(model, batch)

    loop = Loop(model, in_precision, batch, rate=rate)
    if optimizer:
        loop.optimizer = optimizer(
            [each for each in model.parameters() if each.dim() == 2 or optimizer.__name__ != "Muon"]
        )
        loop.optimizer.seconds = 0
        model.requires_grad_(False)
        for each in loop.optimizer.param_groups[0]["params"]:
            each.requires_grad_()
    with loop.watched(**{"every_n_steps": 1, **options}) as watch:
        for _ in range(steps):
            loop.step(watch)
    suspicions = Counter()
    for each in watch.state_dict()["suspicions"].values():
        suspicions[each["code"]] += each["count"]
    name, checked = getattr(build, "func", build).__name__, watch.state_dict()["checked_steps"]
    label = f"{name} {dtype} {optimizer.__name__ if optimizer else options['scope']}"
    coverage = watch.state_dict()["coverage_sum"] / watch.state_dict()["checks"]
    counts = f"{len(watch.alerts)} alerts in {checked} checked steps, coverage {coverage:.0%}"
    print(f"{label}: {counts}, suspicions {dict(suspicions)}", flush=True)
    for alert in watch.alerts[:1]:
        print(alert)
    return checked, len(watch.alerts), suspicions["spike"], steps


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("group", choices=["soak", "optimizers", "pretrained"])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--steps", type=int, default=1000, help="for each model and precision")
    parser.add_argument("--dtypes", nargs="*", choices=["float32", "bfloat16"], default=["float32", "bfloat16"])
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    if options.group == "soak":
        runs = [(build, options.steps, 0.02, "step", None) for build in (mlp, cnn, gru, gpt, regression)]
        runs += [(build, options.steps // 2, 0.02, "operators", None) for build in (mlp, cnn, gpt, regression)]
    elif options.group == "optimizers":
        names = [name for name in torch.optim.__all__ if name[0].isupper() and name not in NEED_OTHER_LOOPS]
        runs = [(cnn, options.steps // 10, 0.02, "step", getattr(torch.optim, name)) for name in names]
    else:
        builds = partial(models.distilbert, 16), partial(models.distilgpt2, 16), partial(models.resnet50, 8)
        runs = [(build, options.steps, 5e-5, "auto", None) for build in builds]
    results = [
        train(build, options.device, dtype, steps, rate, optimizer, scope=scope)
        for (build, steps, rate, scope, optimizer), dtype in itertools.product(runs, options.dtypes)
    ]
    print("{1} alerts in {0} checked steps; {2} spikes in {3} steps".format(*map(sum, zip(*results, strict=True))))
