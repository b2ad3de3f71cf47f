"""Healthy third-party kernels: false alarms, and the smallest error in their gradients that is caught.

usage: python benchmarks/third_party_kernels.py
Needs triton, and `pip install --no-deps liger-kernel`. The kernels run in Triton's interpreter, on the CPU.
"""

import argparse
import os

os.environ["TRITON_INTERPRET"] = "1"

from unittest import mock

import torch
import triton
import triton.language as tl
from liger_kernel import ops
from torch import nn
from torch.utils.checkpoint import checkpoint
from triton.runtime import interpreter

import gradwatch

ROWS, WIDTH = 3, 32
ERRORS = (0.008, 0.012, 0.03, 0.05, 0.09, 0.2)
PLANTED = ("LigerRMSNormFunction", "LigerSiLUMulFunction", "LigerCrossEntropyFunction")
LABELS = torch.arange(ROWS) * 5


@triton.jit
def rsqrt(x):
    return 1 / tl.sqrt(x)


@triton.jit
def tanh(x):
    return 2 / (1 + tl.exp(-2 * x)) - 1


class Scalar(float):
    def to(self, dtype):
        return float(self)


def complete_the_interpreter():
    """It lacks libdevice, and hands a kernel its float arguments without the method `to`."""
    ops.rms_norm.rsqrt = ops.layer_norm.rsqrt = ops.group_norm.rsqrt = rsqrt
    ops.geglu.tanh, convert = tanh, interpreter._implicit_cvt
    interpreter._implicit_cvt = lambda value: Scalar(value) if type(value) is float else convert(value)
    builder, binary_op = interpreter.InterpreterBuilder, interpreter.InterpreterBuilder.binary_op

    def in_float32(self, left, right, operation):
        """It would compute on bfloat16's bits as if they were integers."""
        if left.dtype.scalar != tl.bfloat16:
            return binary_op(self, left, right, operation)
        result = binary_op(self, self.cast_impl(left, tl.float32), self.cast_impl(right, tl.float32), operation)
        return result if result.data.dtype == bool else self.cast_impl(result, tl.bfloat16)

    builder.binary_op = in_float32


def rotary(x, y, gain):
    angles = (torch.arange(ROWS)[:, None] * torch.linspace(0.1, 1, 8)).tile(1, 1, 2).to(x.dtype)
    query, key = (each.view(1, ROWS, 2, 16).transpose(1, 2) for each in (x, y))
    return torch.cat(ops.LigerRopeFunction.apply(query, key, angles.cos(), angles.sin()))


def log_probabilities(x):
    return x.log_softmax(-1)


LIGER = {
    "LigerRMSNormFunction": lambda f, x, y, gain: f(x, gain, 1e-6, 0.0, "llama", False),
    "LigerLayerNormFunction": lambda f, x, y, gain: f(x, gain, gain * 0.5, 1e-6),
    "LigerGroupNormFunction": lambda f, x, y, gain: f(x.view(1, 32, 3), gain, gain * 0.5, 32, 2, 1e-6),
    "LigerRopeFunction": lambda f, x, y, gain: rotary(x, y, gain),
    "LigerSiLUMulFunction": lambda f, x, y, gain: f(x, y),
    "LigerGELUMulFunction": lambda f, x, y, gain: f(x, y),
    "LigerSoftmaxFunction": lambda f, x, y, gain: f(x),
    "LigerCrossEntropyFunction": lambda f, x, y, gain: f(x, LABELS, None)[0],
    "LigerFusedLinearCrossEntropyFunction": lambda f, x, y, gain: f(x, y, LABELS % ROWS)[0],
    "LigerKLDivLossFunction": lambda f, x, y, gain: f(log_probabilities(x), y.detach().softmax(-1)),
    "LigerJSDFunction": lambda f, x, y, gain: f(log_probabilities(x), log_probabilities(y).detach()),
}


def hooked(x):
    (layer := nn.Tanh()).register_full_backward_hook(lambda *_: None)
    return layer(x)


TORCH = {
    "checkpoint": lambda x, y, gain: checkpoint(torch.mul, x, y, use_reentrant=True),
    "module hook": lambda x, y, gain: hooked(x),
    "lobpcg": lambda x, y, gain: torch.lobpcg((x.view(6, -1) @ x.view(6, -1).T).float(), 1, niter=10)[0],
    "Dirichlet": lambda x, y, gain: torch.distributions.Dirichlet(x.float().exp()).rsample(),
    "vmap": lambda x, y, gain: torch.vmap(torch.dot)(x, y),
}


def check(function, dtype):
    torch.manual_seed(0)
    model = nn.ParameterList([torch.randn(ROWS, WIDTH), torch.randn(ROWS, WIDTH), torch.rand(WIDTH) + 0.5]).to(dtype)

    def loss_fn(model, _):
        output = function(*(each.clone() for each in model)).float()
        return (output.flatten() * torch.arange(output.numel()).cos()).sum()

    try:
        loss_fn(model, None).backward()
    except Exception as error:
        return f"does not run here: {str(error)[-80:]}"
    return gradwatch.check(model, loss_fn, None)


def smallest_caught(kernel, function, dtype, errors):
    backward = kernel.backward
    for error in errors:

        def wrong(*arguments, error=error):
            result = backward(*arguments)
            first, *rest = result if isinstance(result, tuple) else [result]
            return first * (1 + error), *rest

        with mock.patch.object(kernel, "backward", staticmethod(wrong)):
            if check(function, dtype).alerts:
                return f"{error:.1%}"
    return "none"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--errors", type=float, nargs="*", default=ERRORS, help="to plant, from the smallest")
    errors = parser.parse_args().errors
    complete_the_interpreter()
    for dtype in (torch.float32, torch.bfloat16):
        for name, call in {**LIGER, **TORCH}.items():
            if (name, dtype) == ("LigerSoftmaxFunction", torch.bfloat16):
                continue  # the interpreter sums bfloat16's bits as integers
            kernel = getattr(ops, name, None)
            function = (lambda *inputs, c=call, k=kernel: c(k.apply, *inputs)) if kernel else call
            report = check(function, dtype)
            if not isinstance(report, str):
                caught = (
                    f", catches {smallest_caught(kernel, function, dtype, errors)}"
                    if name in PLANTED and errors
                    else ""
                )
                notices = [each.code for each in report.notices]
                report = f"{len(report.alerts)} alerts, {notices}, coverage {report.coverage:.0%}{caught}" + "".join(
                    f"\n{alert}" for alert in report.alerts[:1]
                )
            print(f"{name} {str(dtype)[6:]}: {report}", flush=True)
