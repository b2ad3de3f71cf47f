"""A first check's extra time and memory at ten times the tensors, the operators and the accumulation steps. Linux only.

usage: MALLOC_MMAP_THRESHOLD_=65536 python benchmarks/scaling.py
"""

import multiprocessing
import tempfile
import time

import torch
from memory import peak
from torch import nn

import gradwatch


def job(tensors=20, operators=1, micro_batches=1, width=8, rows=8):
    torch.manual_seed(0)
    layers = nn.ModuleList(nn.Linear(width, width) for _ in range(tensors // 2))
    optimizer, x = torch.optim.AdamW(layers.parameters()), torch.randn(rows, width)

    def step():
        start = time.perf_counter()
        for _ in range(micro_batches):
            hidden = x
            for layer in layers:
                hidden = hidden + layer(hidden) / tensors
            for _ in range(operators):
                hidden = hidden.sin() + x
            (hidden.square().mean() / micro_batches).backward()
        optimizer.step()
        optimizer.zero_grad()
        return time.perf_counter() - start

    return layers, optimizer, step


def extra(sizes):
    for case in ({}, sizes):  # the first is for imports
        model, optimizer, step = job(**case)
        step()
        bare_memory, bare = peak(step)
        with tempfile.TemporaryDirectory() as scratch, gradwatch.watch(model, optimizer, log_dir=scratch) as watch:
            memory, seconds = peak(step)
            assert watch.state_dict()["checked_steps"] == 1 and not watch.alerts
    return seconds - bare, memory - bare_memory


if __name__ == "__main__":
    wide = {"width": 128, "rows": 256}
    for name, size, others in (("tensors", 500, {}), ("operators", 200, {}), ("micro_batches", 3, wide)):
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
            small, large = pool.map(extra, [{name: each, **others} for each in (size, 10 * size)], 1)
        print(
            f"{size} to {10 * size} {name}: {large[0] / small[0]:.1f}x the time ({large[0]:.1f} s), "
            f"{large[1] / small[1]:.1f}x the memory ({large[1]:.0f} MiB)",
            flush=True,
        )
