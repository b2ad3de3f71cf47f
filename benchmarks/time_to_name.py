"""How long it takes to name a wrong operator or kernel in pretrained DistilBERT, in training steps.

usage: python benchmarks/time_to_name.py [--device cuda]
"""

import argparse
import statistics
import warnings

import models
import torch
from timing import Loop


class WrongGelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return torch.nn.functional.gelu(x)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * (1.702 * ctx.saved_tensors[0]).sigmoid()


FAULTS = {
    "nothing": lambda x: torch.nn.functional.gelu(x),
    "WrongGelu": WrongGelu.apply,
    "expm1": lambda x: torch.nn.functional.gelu(x) + (tail := torch.expm1(x / 8 - 18)).sub(tail.detach()) * 1e8,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    warnings.simplefilter("ignore")
    loop = Loop(*models.on_device(lambda: models.distilbert(4, 64), parser.parse_args().device))
    bare = statistics.median(loop.step() for _ in range(4))
    for name, function in FAULTS.items():
        loop.model.distilbert.transformer.layer[3].ffn.activation.forward = function
        with loop.watched(scope="step") as watch:
            seconds = loop.step(watch)
        named = {alert.operation for alert in watch.alerts} or "no alert"
        print(f"{name}: the whole checked step takes {seconds / bare:.1f} steps of {bare:.2f} s, and gives {named}")
