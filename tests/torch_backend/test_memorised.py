"""A batch that the model knows by heart. Its tiny gradient is steadily off in float32, through no kernel's fault."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from handwritten import function
from torch import nn

import gradwatch

TARGETS = torch.arange(4)
scopes = pytest.mark.parametrize("scope", ["step", "operators"])


def cross_entropy(logits):
    return F.cross_entropy(logits, TARGETS)


def fused(factor, opaque=False):
    def backward(gradient, logits):
        return factor * gradient * (logits.softmax(-1) - F.one_hot(TARGETS, logits.shape[1])) / len(TARGETS)

    return function(cross_entropy, backward, opaque)


LOSSES = {
    "cross-entropy": cross_entropy,
    "classes first": lambda z: F.nll_loss(z.T.contiguous().log_softmax(0).T, TARGETS),
    "softmax": lambda z: -z.softmax(-1).diagonal().log().mean(),
    "logsumexp": lambda z: (z.logsumexp(-1) - z.diagonal()).mean(),
    "softplus": lambda z: (F.softplus(z.diagonal()) - z.diagonal()).mean(),
    "ctc": lambda z: F.ctc_loss(z.log_softmax(-1)[:, None], TARGETS[None, 1:], [4], [3]),
    "kernel": fused(1),
    "opaque kernel": fused(1, opaque=True),
}


def check(loss, classes, margin, scope):
    model = nn.Linear(4, classes, bias=False)
    model.weight.data.normal_(0, 0.1).fill_diagonal_(margin)
    return gradwatch.check(model, lambda m, b: loss(m(b)), torch.eye(4), scope=scope)


@scopes
@pytest.mark.parametrize("loss", LOSSES)
def test_a_right_loss_is_not_blamed(loss, scope):
    for classes, margin in [*itertools.product((100, 3000), (16, 17)), (100, 23)]:
        report = check(LOSSES[loss], classes, margin, scope)
        assert report.comparisons and not report.alerts, f"{classes} classes, margin {margin}: {report}"
        assert {each.code for each in report.notices} <= {"precision_loss"}


@scopes
@pytest.mark.parametrize("factor", [1.1, -1])
def test_a_wrong_kernel_still_is(factor, scope):
    """From a margin of 15 on, each other class is about one float32 unit of the sum, and the slope is 5% off itself."""
    assert check(fused(factor, opaque=True), 1000, 13, scope).alerts


def test_a_kernel_that_is_wrong_only_where_it_saturates_is_blamed():
    def backward(gradient, x):
        return gradient * torch.where(x > 8, -0.01, -(-x).exp())

    model = nn.Linear(4, 8)
    model.bias.data += 10
    kernel = function(lambda x: (-x).exp(), backward, opaque=True)
    report = gradwatch.check(model, lambda m, b: kernel(m(b)).sum(), torch.eye(4))
    assert report.alerts, str(report)


def fused_in(dtype, targets, corrupt):
    """As a Triton loss does, it takes pointers, computes in float32 and stores in the logits' dtype."""

    def backward(gradient, logits):
        return corrupt(
            (logits.float().softmax(-1) - F.one_hot(targets, logits.shape[1])) * gradient.float() / len(targets)
        )

    return function(lambda logits: F.cross_entropy(logits.float(), targets).to(dtype), backward, opaque=True)


def without_last_rows(gradient):
    return torch.cat([gradient[:-8], 0 * gradient[-8:]])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("margin", [0, 8, 12], ids=["fresh", "learned", "memorised"])
@pytest.mark.parametrize("corrupt", [None, lambda g: 1.09 * g, lambda g: g / 1.09, without_last_rows])
def test_a_fused_loss_in_16_bits_shows_an_error_of_9_percent(corrupt, margin, dtype):
    model, targets = nn.Linear(64, 512, bias=False), torch.arange(64)
    model.weight.data.normal_(0, 0.5).diagonal().add_(margin)
    loss = fused_in(dtype, targets, corrupt or torch.clone)
    report = gradwatch.check(model.to(dtype), lambda m, b: 1024 * loss(m(b)).float(), torch.eye(64, dtype=dtype))
    assert {alert.operation for alert in report.alerts} == ({"Kernel"} if corrupt else set()), str(report)
    assert report.coverage == 1, str(report)


@pytest.mark.parametrize("rows", [4, 32, 1024])
def test_a_loss_at_its_very_minimum_is_not_blamed_for_its_curvature(rows):
    def loss_fn(model, batch):
        return F.mse_loss(model(batch), model(batch).detach()) + model(batch).sum()

    report = gradwatch.check(nn.Linear(4, 4), loss_fn, torch.randn(rows, 4))
    assert not report.alerts and report.coverage == 1, str(report)
