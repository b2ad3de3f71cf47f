"""The activation x + sin(a x)^2 / a, which keeps only its input. Its backward has the bug of docs/tutorial.md."""

import torch

FREQUENCY = 2.0


class Snake(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x + (FREQUENCY * x).sin().square() / FREQUENCY

    @staticmethod
    def backward(ctx, incoming):
        (x,) = ctx.saved_tensors
        wide = torch.promote_types(x.dtype, torch.float32)  # add in at least 32 bits
        gradient = incoming * (2 * FREQUENCY * x).sin()
        gradient.to(wide).add_(incoming)
        return gradient
