"""gradwatch beside other ways to notice wrong gradients, on the same faults and the same healthy models.

usage: python benchmarks/peers.py
"""

import copy
import logging
import tempfile
import time
import warnings
from collections import defaultdict

import false_alarms
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from gradwatch.integrations.lightning import GradWatchCallback
from lightning_fabric.utilities.spike import TrainingSpikeException
from pytorch_lightning.callbacks import SpikeDetection
from torch import nn
from torch.utils.data import DataLoader

STEPS = 60


class BadKernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, corrupt):
        ctx.corrupt = corrupt
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return (gradient if gradient.dtype == torch.float64 else ctx.corrupt(gradient)), None


class Between(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def with_layer(function):
    return lambda: false_alarms.digits(nn.Flatten(), nn.Linear(64, 16), Between(function), nn.Linear(16, 10))


def padded_attention(x):
    mask = x.new_zeros(4, 4)
    mask[0] = torch.finfo(torch.float32).min
    return F.scaled_dot_product_attention(*[x.view(-1, 1, 4, 4)] * 3, attn_mask=mask).flatten(1)


def overwriting(x):
    grid = torch.zeros_like(x)
    grid[:, torch.arange(16) // 2] = x
    return grid


def late_bad_batch():
    """The gradients are right; from the middle of the run on, the labels are wrong."""
    model, _, batch = false_alarms.mlp()
    return model, lambda m, b: F.cross_entropy(m(b[0]), b[1].roll(int(getattr(m, "step", 0) > STEPS // 2))), batch


FAULTS = {
    "kernel flips the sign": with_layer(lambda x: BadKernel.apply(x, torch.neg)),
    "kernel is 9% off": with_layer(lambda x: BadKernel.apply(x, lambda g: g * 1.09)),
    "kernel gives zeros": with_layer(lambda x: BadKernel.apply(x, torch.zeros_like)),
    "kernel gives NaN": with_layer(lambda x: BadKernel.apply(x, lambda g: g * torch.nan)),
    "fused attention, padded row": with_layer(padded_attention),
    "expm1 tail": with_layer(lambda x: torch.expm1(x - 18) + 1),
    "ldexp, negative exponent": with_layer(lambda x: torch.ldexp(x, torch.arange(16) % 3 - 2)),
    "repeated indices": with_layer(overwriting),
    "sqrt under where": with_layer(lambda x: torch.where(x > 0, x.sqrt(), x)),
    "labels go wrong": late_bad_batch,
}
HEALTHY = {
    **{build.__name__: build for build in (false_alarms.mlp, false_alarms.cnn, false_alarms.gru, false_alarms.gpt)},
    "straight-through": with_layer(lambda x: x + (x.sign() - x).detach()),
}


class Module(pl.LightningModule):
    def __init__(self, model, loss_fn):
        super().__init__()
        self.model, self.loss_fn = model, loss_fn

    def training_step(self, batch):
        self.model.step = self.global_step
        return self.loss_fn(self.model, batch)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.01)


def fit(case, *callbacks, **options):
    quiet = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = pl.Trainer(accelerator="cpu", max_epochs=1, logger=False, callbacks=list(callbacks), **quiet, **options)
    trainer.fit(Module(*case[:2]), DataLoader([case[2]] * STEPS, batch_size=None, collate_fn=lambda batch: batch))


def with_gradwatch(case, scratch):
    fit(case, callback := GradWatchCallback(log_dir=scratch))
    return bool(callback.alerts)


def with_detect_anomaly(case, scratch):
    try:
        fit(case, detect_anomaly=True)
    except RuntimeError as error:
        return "nan" in str(error)
    return False


def with_spike_detection(case, scratch):
    try:
        fit(case, SpikeDetection(rtol=0.5, exclude_batches_path=scratch))
    except TrainingSpikeException:
        return True
    return False


def with_gradcheck(case, scratch):
    """Once, before training, in float64 and with a fixed seed, as its documentation advises."""
    model, loss_fn = copy.deepcopy(case[0]).double(), case[1]
    batch = torch.utils._pytree.tree_map(lambda t: t.double() if t.is_floating_point() else t, case[2])

    def loss(*parameters):
        torch.manual_seed(0)
        return loss_fn(model, batch)

    agrees = torch.autograd.gradcheck(loss, tuple(model.parameters()), raise_exception=False, fast_mode=True)
    fit(case)
    return not agrees


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    tools = with_gradwatch, with_detect_anomaly, with_gradcheck, with_spike_detection, lambda case, _: fit(case)
    with_gradwatch(HEALTHY["mlp"](), tempfile.mkdtemp())  # imports
    seconds = defaultdict(float)
    print(f"{'':36}", *(f"{tool.__name__.removeprefix('with_'):16}" for tool in tools[:-1]))
    for name, build in {**FAULTS, **HEALTHY}.items():
        flags = []
        for tool in tools:
            torch.manual_seed(0)
            case, start = build(), time.perf_counter()
            with tempfile.TemporaryDirectory() as scratch:
                flags.append(tool(case, scratch))
            seconds[tool] += (time.perf_counter() - start) * (name in HEALTHY)
        cells = (("flagged" if flag else "-").ljust(16) for flag in flags[:-1])
        print(f"{'fault' if name in FAULTS else 'healthy':8}{name:28}", *cells)
    print(f"{'time / bare time, healthy runs':36}", *(f"{seconds[t] / seconds[tools[-1]]:<16.2f}" for t in tools[:-1]))
