"""The update check on each optimizer of pytorch-optimizer: false alarms, changed weights, and what it leaves out.

usage: python benchmarks/third_party_optimizers.py [NAME ...]
Needs `pip install pytorch-optimizer`. A run that fails or diverges without gradwatch is not counted.
"""

import argparse
import logging
import random
import tempfile
import warnings
from collections import Counter
from contextlib import nullcontext

import numpy as np
import pytorch_optimizer
import torch
from torch import nn

import gradwatch

STEPS = 8
SETTINGS = {  # the width, the loss's scale and the weights' dtype
    "float32": (16, 1, torch.float32),
    "small gradients": (16, 1e-5, torch.float32),
    "bfloat16": (16, 1, torch.bfloat16),
    "sampled weights": (192, 1, torch.float32),
}


def train(name, width, scale, dtype, watched):
    torch.manual_seed(0), random.seed(0), np.random.seed(0)
    hidden = [nn.Linear(width, width) for _ in range(8 if width > 16 else 0)]
    model = nn.Sequential(nn.Linear(8, width), *hidden, nn.LayerNorm(width), nn.Tanh(), nn.Linear(width, 4)).to(dtype)
    optimizer = pytorch_optimizer.load_optimizer(name)(model.parameters())
    getattr(optimizer, "train", lambda: None)()  # the schedule-free ones
    with tempfile.TemporaryDirectory() as logs:
        options = {"every_n_steps": 1, "paths": ["update"], "log_dir": logs}
        with gradwatch.watch(model, optimizer, **options) if watched else nullcontext() as watch:
            for batch in torch.randn(STEPS, 32, 12).to(dtype):
                optimizer.zero_grad()
                (scale * nn.functional.mse_loss(model(batch[:, :8]), batch[:, 8:])).backward()
                optimizer.step()
    return nn.utils.parameters_to_vector(model.parameters()), watch


def outcomes(name, setting):
    try:
        bare, _ = train(name, *SETTINGS[setting], watched=False)
    except Exception:  # many need a closure, a Hessian or groups of their own
        return []
    if not bare.isfinite().all():
        return []
    weights, watch = train(name, *SETTINGS[setting], watched=True)
    found = {notice.code: notice for notice in watch.notices}
    found |= {"alert": watch.alerts[0].message} if watch.alerts else {}
    found |= {} if torch.equal(weights, bare) else {"changed": "the weights differ from a bare run's"}
    for code, text in found.items():
        print(f"{name}, {setting}: {code}: {text}", flush=True)
    return ["runs", *found]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=pytorch_optimizer.get_supported_optimizers())
    names = parser.parse_args().names
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    results = [[code for setting in SETTINGS for code in outcomes(name, setting)] for name in names]
    counts = Counter(code for result in results for code in result)
    print(f"{sum(map(bool, results))} optimizers in {counts.pop('runs', 0)} runs of {STEPS} checked steps")
    print(f"runs with an alert: {counts.pop('alert', 0)}; with changed weights: {counts.pop('changed', 0)}")
    print(f"runs with a notice: {dict(counts)}")
