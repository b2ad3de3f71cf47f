"""A small language model and a plain loop, for the tests of the recipe."""

import contextlib
import json
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import gradwatch

WORDS = 50
LENGTH = 14


def causal(length):
    return torch.ones(length, length, dtype=torch.bool).tril()


def unmasked(length):
    return None


class Attention(nn.Module):
    def __init__(self, mask=causal):
        super().__init__()
        self.mask = mask
        self.project = nn.Linear(12, 36)

    def forward(self, x, mask=None):
        mask = self.mask(x.shape[1]) if mask is None else mask
        return x + F.scaled_dot_product_attention(*self.project(x).chunk(3, -1), mask)


class Speaker(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.embed = nn.Embedding(WORDS, 12)
        self.layers = nn.Sequential(*layers or [Attention()])
        self.head = nn.Linear(12, WORDS)

    def forward(self, tokens):
        return self.head(self.layers(self.embed(tokens)))


class Applied(nn.Module):
    """A layer that calls `function(inner, x)`."""

    def __init__(self, function, inner=None):
        super().__init__()
        self.function = function
        self.inner = inner

    def forward(self, x):
        return self.function(self.inner, x)


def entropy(scores, targets, **options):
    return F.cross_entropy(scores.reshape(-1, WORDS), targets.reshape(-1), **options)


def next_token(model, tokens):
    return entropy(model(tokens[:, :-1]), tokens[:, 1:])


def text(steps, seed=1):
    return torch.randint(1, WORDS, (steps, 5, LENGTH), generator=torch.Generator().manual_seed(seed))


def train(model, loss_fn=next_token, batches=None, watched=True, **options):
    """Without `watch.forward`. Returns the watch."""
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad])
    with gradwatch.watch(model, optimizer, **options) if watched else contextlib.nullcontext() as watch:
        for batch in text(2) if batches is None else batches:
            optimizer.zero_grad()
            loss_fn(model, batch).backward()
            optimizer.step()
    return watch


def suspicions(watch):
    """By code. The run must have no alert, and gradwatch no failure of its own."""
    assert not watch.alerts and not [each for each in watch.notices if each.code == "internal_error"]
    found = {}
    for notice in watch.notices:
        if notice.is_suspicion:
            found[notice.code] = f"{found.get(notice.code, '')}{notice}"
    return found


def examined():
    """Of the latest run below the working directory."""
    latest = max(Path().rglob("run.json"), key=lambda path: path.stat().st_mtime_ns)
    return json.loads(latest.read_text())["examined"]
