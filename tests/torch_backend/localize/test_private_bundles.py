"""Unless `repro_bundles="data"` allows it, a bundle holds nothing of the training's, and still shows the fault."""

import random
import runpy
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch_cases import around, regression

import gradwatch
from gradwatch._torch.localize.made_up import Inventor
from gradwatch._torch.tensors import tensors_in


class Lookup(torch.autograd.Function):
    """Forgets that a row may be looked up twice. Its other arguments are only there to be given away."""

    @staticmethod
    def forward(ctx, table, tokens, factor, note):
        ctx.tokens, ctx.rows, ctx.factor = tokens, len(table), factor
        return table[tokens].sin() * factor

    @staticmethod
    def backward(ctx, gradient):
        summed = gradient.new_zeros(ctx.rows, gradient.shape[-1])
        summed[ctx.tokens] = gradient * ctx.factor
        return summed, None, None, None


class WrongBesideAnOutlier(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin() + x.relu()

    @staticmethod
    def backward(ctx, gradient):
        (x,) = ctx.saved_tensors
        return gradient * (x.cos() + (x > 0)) * (-1 if x.max() > 10 * x.std() else 1)


def noisy_layer():
    """No script can import it, and it draws from every stream."""

    class Noisy(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.sin() + 0 * (torch.rand_like(x) + np.random.rand() + random.random())

        @staticmethod
        def backward(ctx, gradient):
            return -gradient * ctx.saved_tensors[0].cos()

    return Noisy.apply


def train(model, loss_fn, batch, **options):
    optimizer = torch.optim.SGD(model.parameters(), 0)
    with warnings.catch_warnings(), gradwatch.watch(model, optimizer, log_dir="run", **options) as watch:
        warnings.simplefilter("ignore", gradwatch.GradientWarning)
        loss_fn(model, batch).backward()
        optimizer.step()
    return watch.alerts[0].message


def lookup(note=None):
    tokens = torch.randint(40, (64,))
    factor = 0.7312345  # not in the call's line, whose text an alert shows
    return nn.Embedding(40, 8), lambda m, b: Lookup.apply(m.weight, b, factor, note).square().sum(), tokens


def written():
    return b"".join(file.read_bytes() for file in Path("run").rglob("*") if file.is_file())


@pytest.fixture
def printed(capsys):
    def run():
        (script,) = Path("run").rglob("repro.py")
        runpy.run_path(str(script), run_name="__main__")
        return capsys.readouterr().out

    yield run
    torch.use_deterministic_algorithms(False)  # the script has set it


@pytest.mark.parametrize("option", [True, "data"])
def test_weights_tokens_gradients_and_constants_are_in_a_bundle_only_if_allowed(option, printed):
    model, loss_fn, tokens = lookup()
    train(model, loss_fn, tokens, repro_bundles=option)
    incoming = 2 * model.weight[tokens].sin() * 0.7312345
    secrets = [each.detach().numpy().tobytes() for each in (model.weight[0], tokens[:8], incoming[0])] + [b"0.7312"]
    assert [secret in written() for secret in secrets] == [option == "data"] * 4
    output = printed()
    assert "WRONG" in output
    assert ("are training data" if option == "data" else "holds no training data") in output


@pytest.mark.parametrize("note", [[3, 1, 4], np.arange(3), "the patient's name", tuple(range(20))])
def test_an_argument_that_may_be_data_is_not_written(note):
    assert 'repro_bundles="data"' in train(*lookup(note))
    assert not list(Path("run").rglob("step_*"))


def test_a_fault_that_needs_its_values_asks_for_them(printed):
    def marked(x):
        return WrongBesideAnOutlier.apply(x + 20 * (torch.arange(x.numel()) == 0).view_as(x))

    message = train(*around(marked))
    assert "made-up inputs do not show" in message and 'repro_bundles="data"' in message and "--bundle-data" in message
    assert not list(Path("run").rglob("step_*"))
    train(*around(marked), repro_bundles="data")
    assert "WRONG" in printed()


def test_a_kernel_that_cannot_be_imported_is_tried_in_the_job_and_moves_no_stream(printed):
    def next_draws(option):
        for seed in (torch.manual_seed, np.random.seed, random.seed):
            seed(0)
        train(*around(noisy_layer()), repro_bundles=option)
        return torch.rand(1).item(), np.random.rand(), random.random()

    assert next_draws(False) == next_draws(True)
    output = printed()
    assert "WRONG" in output and "holds no training data" in output


def test_no_real_value_lies_between_the_elements_of_a_strided_input():
    model, _, batch = around(lambda x: noisy_layer()(x.repeat(1, 2)[:, ::2]))
    train(model, regression, batch)
    stored = torch.load(next(Path("run").rglob("inputs.pt")), weights_only=True)
    assert stored["inputs"][0].stride() == (32, 2)
    memory = torch.cat([each.new_empty(0).set_(each.untyped_storage()).float() for each in tensors_in(stored)])
    assert not torch.isin(model[0](batch[0]), memory).any()


@pytest.mark.parametrize("in_runs", [False, True])
def test_made_up_values_are_valid_where_the_real_ones_are(in_runs):
    like = Inventor(0, in_runs).like
    labels = torch.randint(10, (200,)).masked_fill(torch.rand(200) < 0.3, -100)
    assert F.cross_entropy(torch.randn(200, 10), like(labels)).isfinite() and -100 in like(labels)
    assert like(torch.randperm(37)).sort().values.tolist() == list(range(37))
    assert like(torch.tensor([0, 1, 9, 12])).tolist() == [0, 4, 8, 12]
    assert like(torch.tensor([5, 5, 9, 3])).min() >= 1
    assert F.binary_cross_entropy(like(torch.rand(500)), like(torch.rand(500).round())).isfinite()
    assert like(torch.arange(100) % 4 == 0).sum() == 25


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64])
def test_made_up_values_have_the_layout_and_scale_of_the_real_ones(dtype):
    real = (torch.randn(30, 1, 40) * 1e-3 - 5e-3).to(dtype).expand(-1, 3, -1).permute(2, 1, 0)
    values = Inventor(0, False).like(real)
    assert (values.shape, values.stride(), values.dtype) == (real.shape, real.stride(), dtype)
    assert 0.5e-3 < values.real.std() < 2e-3 and -6e-3 < values.real.mean() < -4e-3
    assert (values == real).float().mean() < 0.05
