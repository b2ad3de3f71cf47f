"""A small job, with a keyword for each thing that two runs may differ in."""

import itertools
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradwatch

WIDTH = 16
WORDS = 24
_numbers = itertools.count()


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.query = nn.Linear(WIDTH, WIDTH)
        self.key = nn.Linear(WIDTH, WIDTH)  # its bias has a gradient of zero, which Adam magnifies
        self.out = nn.Linear(WIDTH, WIDTH)
        self.sharpness = 1.0
        self.is_fused = True

    def forward(self, x):
        query, key = self.query(x), self.key(x)
        scale = self.sharpness / WIDTH**0.5
        if self.is_fused:
            return self.out(F.scaled_dot_product_attention(query, key, x, scale=scale))
        return self.out((query @ key.mT * scale).softmax(-1) @ x)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.mixer = Mixer()
        self.feed = nn.Sequential(nn.Linear(WIDTH, 32), nn.Tanh(), nn.Dropout(0.0), nn.Linear(32, WIDTH))
        self.cuts = False

    def forward(self, x):
        x = x + self.mixer(self.norm(x))
        return (x.detach() if self.cuts else x) + self.feed(x)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(WORDS, WIDTH)
        self.places = nn.Embedding(6, WIDTH)  # its output has no batch dimension
        self.layers = nn.ModuleList([Layer(), Layer()])
        self.head = nn.Linear(WIDTH, WORDS)
        self.reentrant = None

    def forward(self, tokens):
        x = self.words(tokens) + self.places(torch.arange(6))
        for layer in self.layers:
            x = layer(x) if self.reentrant is None else checkpoint(layer, x, use_reentrant=self.reentrant)
        return self.head(x)


def cross_entropy(model, rows):
    return F.cross_entropy(model(rows[:, :-1]).flatten(0, 1).float(), rows[:, 1:].flatten())


def batches(seed=0):
    return torch.randint(WORDS, (8, 8, 7), generator=torch.Generator().manual_seed(seed))


def run(
    edit=lambda model: None,
    build=Net,
    loss=cross_entropy,
    optimizer=lambda parameters: torch.optim.AdamW(parameters, 1e-2),
    data=None,
    split=lambda batch: [batch],
    wrap=lambda model: model,
    engine=lambda model: model,
    autocast=None,
    scaler=None,
    before_update=lambda model, optimizer, step: None,
    seed=0,
    steps=3,
    state=None,
    log_dir=None,
    **options,
):
    """Returns its log directory."""
    torch.manual_seed(seed)
    model = build()
    edit(model)
    model = engine(model)
    stepper = optimizer(model.parameters())
    scaler = scaler or torch.GradScaler("cpu", enabled=False)
    log_dir = log_dir or Path(f"run-{next(_numbers)}").absolute()
    with gradwatch.watch(model, stepper, log_dir=log_dir, every_n_steps=100, paths=["update"], **options) as watch:
        watch.load_state_dict(state and {**watch.state_dict(), **state})
        wrapped = wrap(model)
        for step, batch in enumerate((batches() if data is None else data)[:steps]):
            stepper.zero_grad()
            for part in (parts := split(batch)):
                with torch.autocast("cpu", autocast, enabled=autocast is not None):
                    value = loss(wrapped, part) / len(parts)
                scaler.scale(value).backward()
            before_update(model, stepper, step)
            scaler.step(stepper)
            scaler.update()
    return log_dir


def setting(path, **values):
    def edit(model):
        for name, value in values.items():
            setattr(model.get_submodule(path), name, value)

    return edit


def unfused(model):
    for layer in model.layers:
        layer.mixer.is_fused = False


def place_of(result):
    return result.first and (result.first.step, result.first.stage, result.first.name)
