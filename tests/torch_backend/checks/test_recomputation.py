import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch_cases import around, autocast, overwriting

import gradwatch

scopes = pytest.mark.parametrize("scope", ["step", "operators"])


class Recompute(torch.autograd.Function):
    @staticmethod
    def forward(ctx, block, x):
        ctx.block = block
        ctx.save_for_backward(x)
        return block(x)

    @staticmethod
    def backward(ctx, gradient):
        with torch.enable_grad():
            x = ctx.saved_tensors[0].detach().requires_grad_()
            ctx.block(x.float()).backward(gradient)
        return None, x.grad


class Reversible(torch.autograd.Function):
    """y = (a + f(b), b). Its backward rebuilds the input from the output."""

    @staticmethod
    def forward(ctx, block, x):
        a, b = x.chunk(2, -1)
        ctx.block, y = block, torch.cat([a + block(b.tile(2))[:, :8], b], -1)
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx, gradient):
        to_a, to_b = gradient.chunk(2, -1)
        with torch.enable_grad():
            b = ctx.saved_tensors[0][:, 8:].detach().requires_grad_()
            ctx.block(b.tile(2))[:, :8].backward(to_a)
        return None, torch.cat([to_a, to_b + b.grad], -1)


MAKES = {
    "reentrant": lambda block, x: checkpoint(block, x, use_reentrant=True, preserve_rng_state=False),
    "non-reentrant": lambda block, x: checkpoint(block, x, use_reentrant=False, preserve_rng_state=False),
    "hand-written": Recompute.apply,
    "reversible": Reversible.apply,
}


class Counting(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return (x * self.calls).tanh()


class Recomputed(nn.Module):
    def __init__(self, make, middle):
        super().__init__()
        self.make, self.block = make, nn.Sequential(nn.Linear(16, 16), middle, nn.Linear(16, 16))

    def forward(self, x):
        return self.make(self.block, x)


@scopes
@pytest.mark.parametrize("make", MAKES)
def test_a_faithful_one_is_covered(make, scope):
    report = gradwatch.check(*around(Recomputed(MAKES[make], nn.Tanh())), scope=scope)
    assert not report.alerts and not report.notices and report.coverage == 1, str(report)


@scopes
@pytest.mark.parametrize("middle", [nn.Dropout, Counting])
@pytest.mark.parametrize("make", MAKES)
def test_other_masks_or_changed_state(make, middle, scope):
    alerts = gradwatch.check(*around(Recomputed(MAKES[make], middle())), scope=scope).alerts
    assert any("recomputing the block" in alert.message for alert in alerts)


@scopes
@pytest.mark.parametrize("make", MAKES)
def test_a_wrong_operator_inside(make, scope):
    middle = around(overwriting)[0][1]
    assert "index_put" in {
        a.operation for a in gradwatch.check(*around(Recomputed(MAKES[make], middle)), scope=scope).alerts
    }


def test_another_autocast_is_a_precision_loss():
    model, loss_fn, batch = around(Recomputed(Recompute.apply, nn.Tanh()))
    report = gradwatch.check(model, autocast(loss_fn), batch)
    assert not report.alerts and [notice.code for notice in report.notices] == ["precision_loss"]


def test_a_block_without_parameters_that_recomputes_other_masks():
    alerts = gradwatch.check(*around(lambda x: MAKES["reentrant"](nn.Dropout(), x))).alerts
    assert any("recomputing the block" in alert.message for alert in alerts)


class Constant(torch.autograd.Function):
    @staticmethod
    def forward(ctx, held, x):
        return held[0](x)


@pytest.mark.parametrize(
    ("make", "is_cut_off"), [(MAKES["reentrant"], True), (lambda block, x: Constant.apply([block], x), False)]
)
def test_a_checkpoint_whose_input_takes_no_gradient_is_told_from_a_function_that_wants_none(make, is_cut_off):
    model, loss_fn, batch = around(Recomputed(make, nn.Tanh()))
    model[0].requires_grad_(False)
    alerts = gradwatch.check(model, loss_fn, batch).alerts
    assert any("use_reentrant=False" in alert.message for alert in alerts) == is_cut_off == bool(alerts)
