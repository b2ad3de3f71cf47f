"""Peak memory under operator checks, and growth from 100 checks to 400. Linux only.

usage: MALLOC_MMAP_THRESHOLD_=65536 python benchmarks/memory.py
That setting makes glibc return freed tensors at once, so that resident memory shows what is in use.
"""

import gc
import re
import statistics
from functools import partial
from pathlib import Path

import models
from timing import Loop


def resident(key="VmRSS"):
    return int(re.search(rf"{key}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def peak(work):
    Path("/proc/self/clear_refs").write_text("5")
    seconds = work()
    return resident("VmHWM"), seconds


def growth():
    loop = Loop(*models.small_gpt(layers=1, width=32, batch=4, length=16, vocabulary=64))
    for scope in ("step", "operators"):
        with loop.watched(every_n_steps=1, scope=scope) as watch:
            sizes = [(loop.step(watch), resident())[1] for _ in range(400)]
        print(f"{scope}: memory after 400 checks / after 100: {sizes[-1] / sizes[99]:.4f}", flush=True)


def peaks(build, scopes, steps):
    """Memory that the interpreter and its libraries held before the model was built is left out."""
    gc.collect()
    idle, loop = resident(), Loop(*build())
    loop.step()
    bare, bare_seconds = peak(loop.step)
    results = {}
    for scope in scopes:
        with loop.watched(every_n_steps=1, scope=scope) as watch:
            checked, seconds = peak(lambda: statistics.median(loop.step(watch) for _ in range(steps)))
        results[scope] = (checked - idle) / (bare - idle), checked - bare, seconds - bare_seconds
    return results


if __name__ == "__main__":
    growth()
    for build in (partial(models.distilgpt2, 4), partial(models.resnet50, 8)):
        ratio = peaks(build, ["operators"], steps=5)["operators"][0]
        print(f"{build.func.__name__}: peak with operator checks / bare peak: {ratio:.3f}", flush=True)
