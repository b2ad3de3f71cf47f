"""Correct models that are hard to replay: random, stateful, sparse, checkpointed and more."""

import collections
import dataclasses
import random
import threading
import types

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch_cases import around, regression

CASES = {}
GLOBAL_GENERATOR = np.random.default_rng(0)


def case(build):
    CASES[build.__name__] = build
    return build


@case
def dropout_of_every_kind():
    return around(nn.Dropout(0.3), nn.AlphaDropout(0.1), nn.RReLU(), nn.Dropout(0.2, inplace=False))


@case
def bias_before_batch_norm():
    return around(nn.Tanh(), nn.Linear(16, 16), nn.BatchNorm1d(16, momentum=None), nn.ReLU(inplace=True))


@case
def tied_weights():
    first, second = nn.Linear(16, 16), nn.Linear(16, 16)
    second.weight = first.weight
    return around(first, nn.Tanh(), second, nn.Tanh(), first)


class Lookup(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.table = nn.Embedding(40, 16, **options)

    def forward(self, x):
        return x * self.table(torch.arange(len(x)) % 7)


@case
def sparse_gradients():
    return around(Lookup(sparse=True))


class Spectral(nn.Module):
    def __init__(self):
        super().__init__()
        self.filter = nn.Parameter(torch.randn(9, dtype=torch.cfloat))

    def forward(self, x):
        return torch.fft.irfft(torch.fft.rfft(x.float()) * self.filter.conj())


@case
def complex_gradients():
    return around(Spectral())


class Checkpointed(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.blocks = nn.ModuleList(nn.TransformerEncoderLayer(16, 2, 24, 0.2, batch_first=True) for _ in range(2))
        self.reentrant = reentrant

    def forward(self, x):
        x = x.view(4, 8, 16)
        for block in self.blocks:
            x = checkpoint(lambda x, block=block: block(x.float()), x, use_reentrant=self.reentrant)
        return x.flatten(0, 1)


@case
def checkpointing_with_dropout():
    return around(Checkpointed(reentrant=False))


@case
def reentrant_checkpointing_with_dropout():
    return around(Checkpointed(reentrant=True))


@case
def numpy_and_python_randomness():
    return around(lambda x: x * random.uniform(0.5, 2) + torch.from_numpy(np.random.randn(16).astype("float32")))


class OwnGenerators(nn.Module):
    def __init__(self):
        super().__init__()
        self.torch, self.numpy, self.python = torch.Generator(), np.random.RandomState(0), random.Random(0)

    def forward(self, x):
        noise = torch.randn(x.shape, generator=self.torch, dtype=x.dtype)
        return (x + noise).tanh() * (1 + self.numpy.rand() + self.python.random() + GLOBAL_GENERATOR.random())


@case
def generators_of_its_own():
    return around(OwnGenerators())


@case
def distributions():
    def sample(x):
        normal = torch.distributions.Normal(x, x.sigmoid()).rsample()
        choice = torch.distributions.Categorical(logits=x)
        return normal * choice.log_prob(choice.sample())[:, None]

    return around(sample)


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls, self.history = 0, collections.deque(maxlen=3)
        self.helper = types.SimpleNamespace(gain=1.0, counts=np.zeros(2))
        self.carry = torch.zeros(16)
        self.register_buffer("average", torch.ones(16))

    def forward(self, x):
        self.calls += 1
        self.history.append(self.calls)
        self.helper.gain *= 1.5
        self.helper.counts += 1
        self.average.mul_(0.5).add_(x.detach().abs().mean(0))
        gain = self.calls * sum(self.history) * self.helper.gain * self.helper.counts[0]
        result, self.carry = (x * gain / self.average + self.carry).tanh(), x.detach().mean(0)
        return result


@case
def stateful_module():
    return around(Stateful())


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.experts = nn.Linear(16, 6), nn.ModuleList(nn.Linear(16, 16) for _ in range(6))
        self.gate.weight.data *= 0.01  # scores that tie in bfloat16
        self.gate.bias.data.fill_(1)

    def forward(self, x):
        weights, chosen = self.gate(x).softmax(-1).topk(2)
        result = torch.zeros_like(x, dtype=torch.float32)
        for index, expert in enumerate(self.experts):
            rows, rank = torch.where(chosen == index)
            result.index_add_(0, rows, (expert(x[rows]) * weights[rows, rank, None]).float())
        return result


@case
def top_k_routing():
    return around(Experts())


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(16, 16, 2, dropout=0.3, batch_first=True)

    def forward(self, x):
        with torch.autocast("cpu", enabled=False):
            packed = nn.utils.rnn.pack_padded_sequence(x.float().view(4, 8, 16), [8, 7, 5, 2], batch_first=True)
            padded = nn.utils.rnn.pad_packed_sequence(self.lstm(packed)[0], batch_first=True)[0]
            return self.lstm(padded)[0].flatten(0, 1)


@case
def stacked_lstm_with_dropout():
    return around(Recurrent())


@case
def refused_by_deepcopy():
    layer = nn.utils.weight_norm(nn.Linear(16, 16))
    layer.lock, layer.file = threading.Lock(), open(__file__)  # noqa: SIM115
    return around(nn.Tanh(), layer)


@case
def constants_that_follow_the_dtype():
    return around(lambda x: F.rms_norm(1e-4 * x.float(), [16]), lambda x: x / (1e4 * torch.finfo(x.dtype).eps + 1))


@case
def parameters_held_by_a_closure():
    model, _, batch = around(nn.Tanh())
    weights, head = list(model.parameters()), model[-1]
    return model, lambda m, b: regression(m, b) + sum(w.square().sum() for w in weights) + head.bias.sum(), batch


@case
def gradient_penalty():
    def loss_fn(model, batch):
        x = batch[0].clone().requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return (slope.norm(dim=1) - 1).square().mean() + regression(model, batch)

    model, _, batch = around(nn.Softplus())
    return model, loss_fn, batch


@case
def adversarial_example_with_an_inner_backward():
    def loss_fn(model, batch):
        x = batch[0].clone().requires_grad_()
        regression(model, (x, batch[1])).backward()
        model.zero_grad()
        return regression(model, (x.detach() + 0.1 * x.grad.sign(), batch[1]))

    model, _, batch = around(nn.Tanh())
    return model, loss_fn, batch


@case
def vmap():
    return around(torch.vmap(lambda row: row.tanh() * row.sum()))


@case
def torchscript_with_noise():
    return around(nn.Tanh(), torch.jit.script(nn.Sequential(nn.Linear(16, 16), nn.Dropout(0.5), nn.BatchNorm1d(16))))


@case
def writes_to_views():
    def scramble(x):
        x = x.clone()
        x[:, :4] *= 3
        x[:, 4:8] = x[:, 8:12].clone().sin()
        return x.exp_()

    return around(scramble)


@case
def unbalanced_sizes():
    return around(lambda x: x * 1e-12, nn.Linear(16, 16, bias=False), lambda x: x * 1e12)


@dataclasses.dataclass(frozen=True, slots=True)
class Pair:
    x: torch.Tensor
    y: np.ndarray


class Graph:
    def __init__(self, parts):
        self.parts = parts


@case
def odd_batch_edited_in_place():
    def loss_fn(model, batch):
        pair = batch["graph"].parts[0]
        pair.x.mul_(2)
        pair.y[:] += 1
        return regression(model, (pair.x, torch.from_numpy(pair.y))) * batch.pop("weight")

    model, _, (x, y) = around(nn.Tanh())
    return model, loss_fn, collections.UserDict(graph=Graph([Pair(x, y.numpy())]), weight=2.0, name="x", nothing=None)
