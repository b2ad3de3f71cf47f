"""Correct models that are hard to replay: each must be quiet, and must still show a planted fault."""

import collections
import dataclasses
import itertools
import random
import threading
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch_cases import around, assert_healthy, autocast, plant, regression

import gradwatch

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
        self.calls, self.history, self.ticks = 0, collections.deque(maxlen=3), itertools.count(1)
        self.helper = types.SimpleNamespace(gain=1.0, counts=np.zeros(2))
        self.carry = torch.zeros(16)
        self.register_buffer("average", torch.ones(16))

    def forward(self, x):
        self.calls += 1
        self.history.append(self.calls)
        self.helper.gain *= 1.5
        self.helper.counts += 1
        self.average.mul_(0.5).add_(x.detach().abs().mean(0))
        gain = self.calls * sum(self.history) * self.helper.gain * next(self.ticks) * self.helper.counts[0]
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
        pair = batch["graph"].parts.pop()
        pair.x.mul_(2)
        pair.y[:] += 1
        return regression(model, (pair.x, torch.from_numpy(pair.y))) * batch.pop("weight")

    model, _, (x, y) = around(nn.Tanh())
    return model, loss_fn, collections.UserDict(graph=Graph([Pair(x, y.numpy())]), weight=2.0, name="x", nothing=None)


precisions = pytest.mark.parametrize("precision", [lambda f: f, autocast], ids=["float32", "bfloat16"])


@precisions
@pytest.mark.parametrize("name", CASES)
def test_a_correct_model_is_quiet(name, precision):
    model, loss_fn, batch = CASES[name]()
    report = assert_healthy(model, precision(loss_fn), batch)
    assert not [notice for notice in report.notices if "precision loss" not in notice]


@precisions
@pytest.mark.parametrize("name", [name for name in CASES if "closure" not in name and "penalty" not in name])
def test_a_nine_percent_fault_shows_through_it(name, precision):
    model, loss_fn, batch = CASES[name]()
    plant(model[0], lambda gradient: gradient * 1.09)
    alerts = gradwatch.check(model, precision(loss_fn), batch, paths=["float64"]).alerts
    assert "0.weight" in {alert.parameter for alert in alerts} <= {"0.weight", "0.bias"}


def test_python_state_and_random_streams_are_left_alone():
    stateful, generators = Stateful(), OwnGenerators()
    model, loss_fn, batch = around(stateful, generators, lambda x: x * (1 + np.random.rand() + random.random()))

    def states():
        own = generators.torch.get_state().tolist(), generators.numpy.get_state()[2], generators.python.getstate()
        return own, GLOBAL_GENERATOR.bit_generator.state, np.random.get_state()[2], random.getstate()

    before = states()
    assert gradwatch.check(model, loss_fn, batch).comparisons
    assert states() == before
    assert (stateful.calls, list(stateful.history), stateful.helper.gain, next(stateful.ticks)) == (0, [], 1, 1)
    assert not stateful.helper.counts.any() and not stateful.carry.any()


def test_a_module_outside_the_model_is_left_alone():
    teacher = nn.Sequential(nn.Linear(8, 4), nn.BatchNorm1d(4))
    model, _, batch = around(nn.Tanh())
    report = gradwatch.check(model, lambda m, b: F.mse_loss(m(b[0]), teacher(b[0])), batch)
    assert report.comparisons and not report.alerts
    assert teacher[1].num_batches_tracked == 0 and teacher[0].weight.grad is None


def test_existing_gradients_are_kept():
    model, loss_fn, batch = around(nn.Tanh())
    model[0].weight.grad = held = torch.ones(16, 8)
    assert not gradwatch.check(model, loss_fn, batch).alerts
    assert model[0].weight.grad is held and held.eq(1).all()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_check_works_where_gradients_are_off(mode):
    model, loss_fn, batch = around(nn.Tanh())
    with mode():
        report = gradwatch.check(model, loss_fn, batch)
    assert report.comparisons and not report.skipped


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_weights_of_another_precision(dtype):
    model, loss_fn, batch = around(nn.LayerNorm(16), nn.GELU(), nn.Dropout(0.1))
    assert_healthy(model.to(dtype), loss_fn, tuple(each.to(dtype) for each in batch))


def test_a_classifier_whose_softmax_saturates_in_float32():
    """Its gradient is steadily wrong in float32, since 1 - p rounds to zero. That is no fault of any kernel."""
    model = nn.Linear(4, 4)
    model.weight.data, model.bias.data = 19 * torch.eye(4), torch.zeros(4)
    report = gradwatch.check(model, lambda m, b: F.cross_entropy(m(b), torch.arange(4)), torch.eye(4))
    assert max(each.relative_error for each in report.comparisons) > 0.5
    assert not report.alerts


def test_a_layer_of_saturated_tanh():
    report = gradwatch.check(*around(lambda x: (x + 10).tanh()))
    assert max(each.relative_error for each in report.comparisons) > 0.5
    assert not report.alerts


def test_a_data_set_that_the_step_reads_is_shared_and_one_that_it_writes_is_refused(monkeypatch):
    monkeypatch.setattr("gradwatch.pytorch.snapshot.MOST_COPIED", {True: 2**20, False: 100})
    (model, _, (x, y)), rows = around(nn.Tanh()), torch.arange(8)
    assert_healthy(model, lambda m, rows: regression(m, (x[rows], y[rows])), rows)
    (skipped,) = gradwatch.check(model, lambda m, rows: regression(m, (x.add_(1)[rows], y[rows])), rows).skipped
    assert "too large to copy" in skipped.reason
