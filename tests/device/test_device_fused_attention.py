"""CUDA's fused attention draws its dropout mask from a seed, and draws it again in the backward kernel."""

import contextlib

import pytest
import rig
import torch
import torch.nn.functional as F
from rig import DEVICE, batch, loss_fn, network

import gradwatch

pytestmark = [pytest.mark.simulated, pytest.mark.on("cuda")]


def _weights(query, key, seed, rate):
    weights = (query @ key.mT * query.shape[-1] ** -0.5).softmax(-1)
    kept = torch.rand(weights.shape, generator=torch.Generator().manual_seed(int(seed))) >= rate
    return weights, kept.to(weights) / (1 - rate)


@contextlib.contextmanager
def fused_attention(seed_error):
    def forward(query, key, value, bias, compute_log_sumexp, dropout_p=0.0, is_causal=False, *, scale=None):
        seed = torch.randint(2**30, (), device=DEVICE).cpu() if dropout_p else torch.zeros((), dtype=torch.int64)
        weights, mask = _weights(query, key, seed, dropout_p)
        return (weights * mask) @ value, query.new_zeros(query.shape[:-1]), seed, seed.clone()

    def backward(gradient, query, key, value, bias, output, sums, seed, offset, dropout_p, *_, scale=None):
        weights, mask = _weights(query, key, seed + seed_error, dropout_p)
        of_weights = gradient @ value.mT * mask
        of_scores = weights * (of_weights - (weights * of_weights).sum(-1, keepdim=True)) * query.shape[-1] ** -0.5
        return of_scores @ key, of_scores.mT @ query, (weights * mask).mT @ gradient, None

    def choose(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, **_):
        return torch.ops.aten._scaled_dot_product_efficient_attention(query, key, value, None, True, dropout_p)[0]

    with (
        rig.kernel("_scaled_dot_product_efficient_attention", forward),
        rig.kernel("_scaled_dot_product_efficient_attention_backward", backward),
        torch.library._scoped_library("aten", "IMPL") as library,
    ):
        library.impl("scaled_dot_product_attention", choose, "AutogradCUDA")
        yield


def attention(x):
    heads = x.view(2, 2, 8, 16)
    return F.scaled_dot_product_attention(heads, heads.roll(1, -1), heads.flip(-1), dropout_p=0.3).reshape(x.shape)


@pytest.mark.parametrize("scope", ["step", "operators"])
def test_right_fused_dropout_is_quiet(scope):
    with fused_attention(seed_error=0):
        assert not gradwatch.check(network(attention), loss_fn, batch(), scope=scope).alerts


@pytest.mark.parametrize("scope", ["step", "operators"])
def test_another_mask_in_the_backward_kernel_is_found_or_said_to_be_unchecked(scope):
    def gradient(seed_error):
        model = network(attention)
        with fused_attention(seed_error):
            loss_fn(model, batch()).backward()
        return model[0].weight.grad

    assert (gradient(1) - gradient(0)).norm() > 0.1 * gradient(0).norm()
    with fused_attention(seed_error=1):
        report = gradwatch.check(network(attention), loss_fn, batch(), scope=scope)
    assert report.alerts or report.skipped or report.coverage < 1, str(report)
