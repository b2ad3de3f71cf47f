"""Scripts that know nothing of gradwatch, and ways to run them."""

import json
import subprocess
import sys
import textwrap
from pathlib import Path

import logs
import warm

START = """
import os, sys
import torch
from torch import nn
torch.manual_seed(0)
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")

class Tanh(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, is_broken):
        ctx.save_for_backward(x.tanh())
        ctx.power = 1 if is_broken else 2
        return x.tanh()
    @staticmethod
    def backward(ctx, g):
        return g * (1 - ctx.saved_tensors[0] ** ctx.power), None

class Net(nn.Module):
    def __init__(self, is_broken=None, width=8):
        super().__init__()
        self.is_broken = "broken" in sys.argv if is_broken is None else is_broken
        self.stem, self.head = nn.Linear(4, width), nn.Linear(width, 1)
    def forward(self, x):
        return self.head(Tanh.apply(self.stem(x), self.is_broken)).square().mean()

def adam(model):
    return torch.optim.Adam(model.parameters())

def step(model, optimizer):
    optimizer.zero_grad()
    model(torch.randn(16, 4)).backward()
    optimizer.step()

def train(model, steps=3):
    optimizer = adam(model)
    for _ in range(steps):
        step(model, optimizer)
    print(sys.argv[1:], __name__, sum(p.sum().item() for p in model.parameters()))
"""
PYTHON = [sys.executable]
GRADWATCH = [sys.executable, "-m", "gradwatch", "run", "--log-dir", "logs"]
IN_STEM = {("stem.weight", "Tanh"), ("stem.bias", "Tanh")}


def run(body, *arguments, command=GRADWATCH, start=START, cold=False):
    """A script that starts with torch's import runs in a fork that has it already, unless it must be `cold`."""
    Path("train.py").write_text(start + textwrap.dedent(body))
    line = [*command, *(arguments or ["train.py"])]
    if not cold and sys.platform == "linux" and start.startswith(START) and command in (GRADWATCH, PYTHON):
        return warm.run(line)
    return subprocess.run(line, capture_output=True, text=True, timeout=warm.TIMEOUT)


def alerted(folder="logs"):
    return {(line["parameter"], line["operation"]) for line in logs.alert_lines(Path(folder))}


def totals():
    """Each run's run.json, by its log directory."""
    return {file.parents[1].as_posix(): json.loads(file.read_text()) for file in sorted(Path().rglob("run.json"))}
