"""Growth of memory from 100 checks to 400. Linux only.

usage: MALLOC_MMAP_THRESHOLD_=65536 python benchmarks/memory.py
That setting makes glibc return freed tensors at once, so that resident memory shows what is in use.
"""

import re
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


if __name__ == "__main__":
    growth()
