"""What the engines' jobs share. Each file of jobs runs as the ranks of one launch, since starting them is slow.

A job trains a small language model, calls `watched` around its loop, and returns its weights. `fault` names a bug.
usage: torchrun --nproc-per-node N FILE DIRECTORY [JOB[:FAULT] ...]
"""

import contextlib
import json
import os
import sys
import time
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import gradwatch

WORDS, WIDTH, STEPS = 24, 12, 3
DEVICE = os.environ.get("GRADWATCH_TEST_RANKS_ON", "cpu")  # "cuda" gives each rank a GPU, with NCCL
JOBS = {}


def job(*faults):
    def register(train):
        for fault in ("", *faults) if train.__module__ == "__main__" else ():
            JOBS[f"{train.__name__}:{fault}".rstrip(":")] = partial(train, fault=fault)
        return train

    return register


class HalfTanh(torch.autograd.Function):
    """Its backward lacks the square."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(y := x.tanh())
        return y

    @staticmethod
    def backward(ctx, gradient):
        return gradient * (1 - ctx.saved_tensors[0])


class Layer(nn.Module):
    def __init__(self, fault=""):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.wide = nn.Linear(WIDTH, 2 * WIDTH)
        self.narrow = nn.Linear(2 * WIDTH, WIDTH, bias=False)
        self.activation = HalfTanh.apply if fault == "kernel" else torch.tanh

    def forward(self, x):
        return x + self.narrow(self.activation(self.wide(self.norm(x))))


class Speller(nn.Module):
    def __init__(self, fault="", layers=2):
        super().__init__()
        torch.manual_seed(3)
        self.words = nn.Embedding(WORDS, WIDTH)
        self.layers = nn.Sequential(*(Layer(fault if index == 1 else "") for index in range(layers)))
        self.out = nn.Linear(WIDTH, WORDS, bias=False)

    def forward(self, words):
        return self.out(self.layers(self.words(words)))


def rows(*seed):
    generator = torch.Generator().manual_seed(hash(seed) % 2**31)
    words = torch.randint(WORDS, (4, 6), generator=generator, device="cpu").to(DEVICE)
    return words, (5 * words + 2) % WORDS


def loss_of(logits, targets):
    return F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())


def adam(parameters):
    """In two groups, as most scripts have it."""
    parameters = list(parameters)
    groups = [{"params": parameters[::2], "weight_decay": 0.0}, {"params": parameters[1::2]}]
    return torch.optim.AdamW([group for group in groups if group["params"]], 0.01, foreach=False)


def train(watched, model, optimizer=None, part=None, loss=None, after_backward=lambda: None, steps=STEPS):
    """`part` says which rows this rank gets."""
    optimizer = optimizer or adam(model.parameters())
    part = dist.get_rank() if part is None else part
    loss = loss or (lambda words, targets: loss_of(model(words), targets))
    with watched(model, optimizer):
        for step in range(steps):
            optimizer.zero_grad()
            loss(*rows(step, part)).backward()
            after_backward()
            optimizer.step()
    return list(model.parameters())


class Watching:
    """Called with a model and its optimizer, it gives the context to train in."""

    def __init__(self, log_dir):
        self.options = {"every_n_steps": 1, "log_dir": log_dir, "repro_bundles": False}
        self.watch = None

    def __call__(self, model, optimizer, **options):
        self.watch = gradwatch.watch(model, optimizer, **{**self.options, **options})
        return self.watch

    def callbacks(self, kind):
        self.watch = kind(**self.options)
        return [self.watch]


class Bare:
    def __call__(self, *_, **options):
        return contextlib.nullcontext()

    def callbacks(self, kind):
        return []


def _values(weights):
    return [getattr(each, "_local_tensor", each).detach().nan_to_num().clone() for each in weights]


def _run(name, directory):
    start = time.monotonic()
    watching = Watching(directory / name.replace(":", "-"))
    ours, theirs = (_values(JOBS[name](each)) for each in (watching, Bare()))
    watch = watching.watch
    return {
        "unchanged": all(map(torch.equal, ours, theirs)) and len(ours) == len(theirs) > 0,
        "alerts": [vars(alert) for alert in watch.alerts],
        "notices": [{"code": each.code, "text": each, "parameters": each.parameters} for each in watch.notices],
        "seconds": time.monotonic() - start,
    }


def main():
    directory = Path(sys.argv[1])
    if DEVICE == "cuda":
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
        torch.use_deterministic_algorithms(True, warn_only=True)  # so that two runs can be compared bit by bit
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        torch.set_default_device(DEVICE)
    dist.init_process_group("nccl" if DEVICE == "cuda" else "gloo")
    chosen = [name for name in JOBS if name in sys.argv[2:] or f"{name.partition(':')[0]}*" in sys.argv[2:]]
    results = {}
    for name in chosen or JOBS:
        results[name] = _run(name, directory)
        (directory / f"rank{dist.get_rank()}.json").write_text(json.dumps(results))
        dist.barrier()
    dist.destroy_process_group()
