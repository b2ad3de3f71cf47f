"""Small models, and faults to plant in them."""

import copy
import sys

import torch
import torch.nn.functional as F
from torch import nn

import gradwatch

TORCHRUN = [
    sys.executable,
    "-m",
    "torch.distributed.run",
    "--standalone",
    "--local-addr=127.0.0.1",
    "--nproc-per-node=2",
]


class Faulty(torch.autograd.Function):
    """The identity, but for a backward pass that is wrong below float64, like a bad kernel's."""

    @staticmethod
    def forward(ctx, value, corrupt):
        ctx.corrupt = corrupt
        return value.clone()

    @staticmethod
    def backward(ctx, gradient):
        return (gradient if gradient.dtype in (torch.float64, torch.complex128) else ctx.corrupt(gradient)), None


def plant(layer, corrupt):
    layer.register_forward_hook(lambda module, inputs, output: Faulty.apply(output, corrupt))


class Net(nn.Module):
    """The last item of a batch multiplies the gradient that reaches `stem`."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.stem = nn.Linear(6, 12)
        self.body = nn.Sequential(nn.Tanh(), nn.BatchNorm1d(12), nn.Dropout(0.25), nn.Linear(12, 3))

    def forward(self, x, factor=1.0):
        return self.body(Faulty.apply(self.stem(x), lambda gradient: gradient * factor))


def net_loss(model, batch):
    x, y, factor = batch
    return F.cross_entropy(model(x, float(factor)), y)


def net_batches(count, faults=None):
    generator = torch.Generator().manual_seed(1)
    inputs = [torch.randn(24, 6, generator=generator) for _ in range(count)]
    return [(x, x[:, :3].argmax(1), torch.tensor(float((faults or {}).get(i, 1)))) for i, x in enumerate(inputs)]


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def around(*middle):
    """A model of width 16 with `middle` between two linear layers, its loss, and a batch."""
    layers = [each if isinstance(each, nn.Module) else Apply(each) for each in middle]
    model = nn.Sequential(nn.Linear(8, 16), *layers, nn.Linear(16, 4))
    return model, regression, (torch.randn(32, 8), torch.randn(32, 4))


def left_padded_attention(x):
    mask = torch.zeros(8, 8)
    mask[:3] = torch.finfo(torch.float32).min
    return F.scaled_dot_product_attention(*[x.view(2, 2, 8, 16)] * 3, attn_mask=mask).flatten(0, 2)


def overwriting(x):
    """torch sends gradient to the rows that were overwritten, in every precision."""
    grid = torch.zeros_like(x)
    grid[torch.arange(len(x)) // 2] = x
    return grid


def regression(model, batch):
    return F.mse_loss(model(batch[0]), batch[1])


def autocast(loss_fn, dtype=torch.bfloat16, device="cpu"):
    def wrapped(model, batch):
        with torch.autocast(device, dtype):
            return loss_fn(model, batch)

    return wrapped


def assert_same_state(one, other):
    torch.testing.assert_close(one.state_dict(), other.state_dict(), rtol=0, atol=0)


def assert_healthy(model, loss_fn, batch, **options):
    """No alert, nothing skipped, every gradient compared and nothing changed."""
    state, stream = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    report = gradwatch.check(model, loss_fn, batch, **options)
    assert not report.alerts and not report.skipped, str(report)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(stream, torch.get_rng_state())
    assert all(parameter.grad is None for parameter in model.parameters())
    loss_fn(model, batch).backward()
    trained = {name for name, each in model.named_parameters() if each.grad is not None}
    assert trained <= {each.parameter for each in report.comparisons if each.path == "float64"}
    return report


def found(alerts):
    return {(alert.step, alert.kind, alert.parameter) for alert in alerts}


def in_stem(step, kind):
    return {(step, kind, "stem.weight"), (step, kind, "stem.bias")}
