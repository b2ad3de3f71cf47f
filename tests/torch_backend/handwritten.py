"""Hand-written kernels. An opaque one shows its pointers, so only finite differences can judge it."""

import torch
from torch import nn


def function(forward, backward, opaque=False):
    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            assert not opaque or (x.data_ptr() and x.dtype != torch.float64)
            return forward(x)

        @staticmethod
        def backward(ctx, gradient):
            return backward(gradient, *ctx.saved_tensors).to(gradient.dtype)

    return Kernel.apply


class RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gain, fault, opaque):
        assert not opaque or (x.data_ptr() and x.dtype != torch.float64)
        scale = x.float().square().mean(-1, keepdim=True).add(1e-6).rsqrt()
        ctx.save_for_backward(x * scale, scale, gain)
        ctx.fault = fault
        return (x * scale * gain).to(x.dtype)

    @staticmethod
    def backward(ctx, gradient):
        unit, scale, gain = ctx.saved_tensors
        inner = gradient * gain.float()
        to_x = scale * (inner - (ctx.fault != "term") * unit * (inner * unit).mean(-1, keepdim=True))
        to_gain = None if ctx.fault == "none" else (gradient * unit).sum(0)
        return to_x * (1.09 if ctx.fault == "factor" else 1), to_gain, None, None


class Norm(nn.Module):
    def __init__(self, fault=None, opaque=False):
        super().__init__()
        self.gain, self.options = nn.Parameter(torch.rand(16) + 0.5), (fault, opaque)

    def forward(self, x):
        return RMSNorm.apply(x, self.gain, *self.options)


@torch.library.custom_op("tests::cube", mutates_args=())
def cube(x: torch.Tensor, slope: float) -> torch.Tensor:
    return torch.from_numpy(x.detach().numpy() ** 3)


def _keep(ctx, inputs, output):
    ctx.save_for_backward(inputs[0])
    ctx.slope = inputs[1]


cube.register_autograd(lambda ctx, g: (g * ctx.slope * ctx.saved_tensors[0] ** 2, None), setup_context=_keep)
