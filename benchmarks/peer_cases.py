"""The faults that peers.py has built in: wrong backwards in a small classifier, and wrong bfloat16 kernels."""

import sys
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

import gradwatch

sys.path.append(str(Path(__file__).parents[1] / "tests/torch_backend/aten"))
import wrong_kernels

STEPS = 30


# The built-in cases. Each is a function of (hidden values, gain, broken, step), between two linear layers.


class RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gain, fault):
        scale = x.square().mean(-1, keepdim=True).add(1e-6).rsqrt()
        ctx.save_for_backward(x * scale, scale, gain)
        ctx.fault = fault
        return x * scale * gain

    @staticmethod
    def backward(ctx, upstream):
        unit, scale, gain = ctx.saved_tensors
        inner = upstream * gain
        projection = 0 if ctx.fault == "term" else unit * (inner * unit).mean(-1, keepdim=True)
        return scale * (inner - projection), None if ctx.fault == "gain" else (upstream * unit).sum(0), None


class Silu(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, corrupt):
        ctx.save_for_backward(x)
        ctx.corrupt = corrupt
        return F.silu(x)

    @staticmethod
    def backward(ctx, upstream):
        (x,) = ctx.saved_tensors
        gradient = upstream * x.sigmoid() * (1 + x * (1 - x.sigmoid()))
        return ctx.corrupt(gradient) if ctx.corrupt else gradient, None


class LogSumExp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, broken):
        ctx.save_for_backward(x)
        ctx.broken = broken
        return x.logsumexp(-1, keepdim=True)

    @staticmethod
    def backward(ctx, upstream):
        return ctx.saved_tensors[0].softmax(-1) * (upstream[:1] if ctx.broken else upstream), None


def silu_with(corrupt):
    return lambda x, gain, broken, step: Silu.apply(x * gain, corrupt if broken else None)


def without_float64(x, gain, broken, step):
    if x.dtype == torch.float64:
        raise TypeError("this kernel has no float64")
    return Silu.apply(x * gain, torch.neg if broken else None)


def at_one_step(factor):
    return lambda x, gain, broken, step: Silu.apply(x * gain, factor.__mul__ if broken and step == 21 else None)


def padded_attention(x, gain, broken, step):
    mask = x.new_zeros(4, 4)
    mask[0] = torch.finfo(torch.float32).min if broken else -torch.inf
    return F.scaled_dot_product_attention(*[(x * gain).view(-1, 1, 4, 4)] * 3, attn_mask=mask).flatten(1)


def power_of_two(x, gain, broken, step):
    exponent = torch.arange(16) % 3 - 1
    return torch.ldexp(x * gain, exponent if broken else exponent.float())


def repeated_indices(x, gain, broken, step):
    grid = torch.zeros_like(x)
    grid[:, torch.arange(16) // (2 if broken else 1)] = x * gain
    return grid


def sqrt_under_where(x, gain, broken, step):
    return gain * torch.where(x > 0.1, (x if broken else x.clamp(min=0.1)).sqrt(), x)


def rounding(x, gain, broken, step):
    """The twin is a straight-through estimator: its gradient is meant not to be the derivative."""
    return gain * ((8 * x).round() / 8 if broken else x + ((8 * x).round() / 8 - x).detach())


BUILT_IN = {
    "backward_drops_a_term": lambda x, gain, broken, step: RmsNorm.apply(x, gain, broken and "term"),
    "backward_returns_none": lambda x, gain, broken, step: RmsNorm.apply(x, gain, broken and "gain"),
    "backward_9_percent_off": silu_with(lambda gradient: 1.09 * gradient),
    "backward_half_a_percent_off": silu_with(lambda gradient: 1.005 * gradient),
    "backward_assumes_uniform_rows": lambda x, gain, broken, step: gain * (x - LogSumExp.apply(x, broken)),
    "backward_wrong_in_float32_only": silu_with(lambda g: g if g.dtype == torch.float64 else -g),
    "backward_wrong_and_no_float64": without_float64,
    "backward_gives_nan": silu_with(lambda gradient: gradient * torch.nan),
    "one_step_flips_sign": at_one_step(torch.tensor(-1.0)),
    "one_step_100_times_too_large": at_one_step(torch.tensor(100.0)),
    "torch_attention_padded_row": padded_attention,
    "torch_ldexp_negative_exponent": power_of_two,
    "torch_repeated_indices": repeated_indices,
    "torch_sqrt_under_where": sqrt_under_where,
    "round_without_straight_through": rounding,
}


class Host(nn.Module):
    def __init__(self, between, broken):
        super().__init__()
        self.first, self.gain, self.last = nn.Linear(64, 16), nn.Parameter(torch.ones(16)), nn.Linear(16, 10)
        self.between, self.broken = between, broken

    def forward(self, images, step):
        return self.last(self.between(self.first(images), self.gain, self.broken, step))


def batches_of_digits(size):
    """Each batch has images, the step's number and labels."""
    images, labels = load_digits(return_X_y=True)
    images = torch.tensor(images, dtype=torch.float32) / 16
    return list(zip(images.split(size), range(STEPS), torch.tensor(labels).split(size), strict=False))


def train_built_in(between, broken):
    torch.manual_seed(0)
    model = Host(between, broken)
    return train(model, lambda model, batch: F.cross_entropy(model(*batch[:2]), batch[2]), batches_of_digits(48))


# The mutants. Each is one of torch's own backward kernels, made wrong in bfloat16 and right in every other dtype.

KERNELS = {  # the kernel, and the index of the output that is wrong
    "convolution": ("convolution_backward", 1),
    "batch_norm": ("native_batch_norm_backward", 0),
    "layer_norm": ("native_layer_norm_backward", 0),
    "attention_queries": ("_scaled_dot_product_flash_attention_for_cpu_backward", 0),
    "attention_values": ("_scaled_dot_product_flash_attention_for_cpu_backward", 2),
    "gelu": ("gelu_backward", 0),
}
CORRUPTIONS = {
    "3_percent_off": lambda values: values * 1.03,
    "9_percent_off": wrong_kernels.scaled,
    "last_rows_unwritten": wrong_kernels.last_rows_unwritten,
    "one_column_negated": wrong_kernels.one_column_negated,
}
MUTANTS = {f"{kernel}_{corruption}": (kernel, corruption) for kernel in KERNELS for corruption in CORRUPTIONS}


class RowAttention(nn.Module):
    """Takes each row of a digit for a token, and runs every kernel in KERNELS."""

    def __init__(self, width=16):
        super().__init__()
        self.conv = nn.Conv2d(1, width, (1, 8), bias=False)
        self.batch_norm = nn.BatchNorm1d(width)
        self.layer_norm = nn.LayerNorm(width)
        self.queries_keys_values = nn.Linear(width, 3 * width, bias=False)
        self.head = nn.Linear(8 * width, 10)

    def forward(self, images):
        x = self.batch_norm(self.conv(images.view(-1, 1, 8, 8)).squeeze(3))
        x = x.transpose(1, 2).unsqueeze(1).contiguous()  # batch, head, token, channel
        x = x + F.scaled_dot_product_attention(*self.queries_keys_values(self.layer_norm(x)).chunk(3, -1))
        return self.head(F.gelu(x).flatten(1))


def loss_in_bfloat16(model, batch):
    with torch.autocast("cpu", torch.bfloat16):
        return F.cross_entropy(model(batch[0]), batch[2])


def train_mutant(name, must_strike=True):
    """Without a name, it trains the twin. A tool that widens the model never runs the wrong kernel."""
    torch.manual_seed(0)
    model = RowAttention()
    if name is None:
        return train(model, loss_in_bfloat16, batches_of_digits(16))
    kernel, corruption = MUTANTS[name]
    operator, output = KERNELS[kernel]
    with wrong_kernels.wrong(operator, CORRUPTIONS[corruption], torch.bfloat16, output) as calls:
        watch = train(model, loss_in_bfloat16, batches_of_digits(16))
    if must_strike and not calls:
        raise RuntimeError(f"{operator} did not run in bfloat16")
    return watch


def train(model, loss_fn, batches):
    optimizer = torch.optim.Adam([each for each in model.parameters() if each.requires_grad])
    with tempfile.TemporaryDirectory() as logs, gradwatch.watch(model, optimizer, log_dir=logs) as watch:
        for batch in batches:
            optimizer.zero_grad()
            watch.forward(loss_fn, batch).backward()
            optimizer.step()
    return watch
