"""A training loop that times its steps, bare or under one of the tools that are compared."""

import contextlib
import inspect
import tempfile
import time
import warnings

import torch

import gradwatch


class TimedAdamW(torch.optim.AdamW):
    """Times its own work. The rest of a call of `step` is spent in hooks, which is where gradwatch works."""

    @torch.no_grad()
    def step(self):
        start = now()
        inspect.unwrap(torch.optim.AdamW.step)(self)
        self.seconds = now() - start


class Loop:
    def __init__(self, model, loss_fn, batch, clip=False, rate=1e-5):
        self.model, self.loss_fn, self.batch, self.clip = model, loss_fn, batch, clip
        self.optimizer = TimedAdamW(model.parameters(), rate)

    def step(self, watch=None):
        start = now()
        self.optimizer.zero_grad()
        (watch.forward(self.loss_fn, self.batch) if watch else self.loss_fn(self.model, self.batch)).backward()
        if self.clip:
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        stepping = now()
        self.optimizer.step()
        self.seconds_in_hooks = now() - stepping - self.optimizer.seconds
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


def now():
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()
