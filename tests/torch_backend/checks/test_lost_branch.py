"""A branch that autograd cannot see through a Function is a suspicion, unless the code shows that it is meant."""

import pytest
import torch
from torch import nn

import gradwatch


class AddsFromList(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, others):
        return x + others[0].sin()

    @staticmethod
    def backward(ctx, gradient):
        return gradient, None


class MeasuresList(AddsFromList):
    @staticmethod
    def forward(ctx, x, others):
        ctx.size = others[0].norm()
        return x + torch.zeros_like(others[0])


class ReturnsList(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone(), [x.sin()]

    @staticmethod
    def backward(ctx, gradient, _):
        return gradient


def adds_from_closure(x, skip):
    class Adds(ReturnsList):
        @staticmethod
        def forward(ctx, x):
            return x + skip.sin(), None

    return Adds.apply(x)[0]


def uses_list(x, use):
    y, (side,) = ReturnsList.apply(x)
    return y + use(side)


def check(join):
    torch.manual_seed(0)
    model = nn.ModuleDict({"first": nn.Linear(4, 4), "second": nn.Linear(4, 4)})

    def loss(model, x):
        skip = model.first(x)
        return join(model.second(skip), skip).square().mean()

    return gradwatch.check(model, loss, torch.randn(8, 4))


@pytest.mark.parametrize(
    ("join", "function"),
    [
        (lambda x, skip: AddsFromList.apply(x, [skip]), "AddsFromList"),
        (adds_from_closure, "Adds"),
        (lambda x, skip: uses_list(x, torch.cos), "ReturnsList"),
    ],
)
def test_the_function_and_the_weights_behind_the_branch_are_named(join, function):
    (notice,) = check(join).notices
    assert notice.code == "no_gradient" and "first.weight" in notice.parameters
    assert f"{function} (" in notice and "test_lost_branch.py" in notice


@pytest.mark.parametrize(
    "join",
    [
        lambda x, skip: AddsFromList.apply(x, [skip.detach()]),
        lambda x, skip: MeasuresList.apply(x, [skip]),
        lambda x, skip: uses_list(x, torch.Tensor.detach),
        lambda x, skip: uses_list(x, lambda side: side.numel()),
    ],
)
def test_a_tensor_that_is_detached_or_only_looked_at_is_no_branch(join):
    report = check(join)
    assert not report.alerts and not report.notices
