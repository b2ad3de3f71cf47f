"""A training loop that times its steps, bare or under one of the tools that are compared."""

import contextlib
import tempfile
import time
import warnings

import torch

import gradwatch


class Loop:
    def __init__(self, model, loss_fn, batch, clip=False, rate=1e-5):
        self.model, self.loss_fn, self.batch, self.clip = model, loss_fn, batch, clip
        self.optimizer = torch.optim.AdamW(model.parameters(), rate)

    def step(self, watch=None, before_update=None):
        start = now()
        self.optimizer.zero_grad()
        (watch.forward(self.loss_fn, self.batch) if watch else self.loss_fn(self.model, self.batch)).backward()
        if before_update:
            before_update()
        if self.clip:
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        return now() - start

    @contextlib.contextmanager
    def watched(self, **options):
        with tempfile.TemporaryDirectory() as scratch:
            options.setdefault("log_dir", scratch)
            with gradwatch.watch(self.model, self.optimizer, **options) as watch:
                yield watch

    def under_detect_anomaly(self):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            with torch.autograd.detect_anomaly():
                return self.step()

    def with_norm_logger(self):
        return self.step(
            before_update=lambda: [p.grad.norm().item() for p in self.model.parameters() if p.grad is not None]
        )


def now():
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()
