"""What one check with the default options covers and costs: processor time and peak memory over a bare step's.

usage: python benchmarks/one_check.py [--only NAME] [--what {time,memory}]
Linux only. Memory is measured in a process of its own, where glibc returns freed tensors at once.
"""

import argparse
import multiprocessing
import os
import time
from functools import partial

import models
from memory import peak, resident
from timing import Loop

BUILDS = {
    "distilgpt2": partial(models.distilgpt2, 4, 128),
    "smollm2": partial(models.smollm2, 4, 128),
    "resnet50": partial(models.resnet50, 8, 160),
}


def seconds_of(step):
    start = time.process_time()
    step()
    return time.process_time() - start


def time_of(name):
    loop = Loop(*BUILDS[name]())
    bare = min(seconds_of(loop.step) for _ in range(3))
    with loop.watched(every_n_steps=1) as watch:
        first = seconds_of(partial(loop.step, watch))
        coverage = watch.state_dict()["coverage_sum"]
        for _ in range(2):  # the first three updates are traced, and their checks follow a language model's targets
            loop.step(watch)
        later = min(seconds_of(partial(loop.step, watch)) for _ in range(2))
    extra = f"{first / bare - 1:.1f} extra steps of {bare:.1f} s, and a later one {later / bare - 1:.1f}"
    return f"{len(watch.alerts)} alerts; the first check covers {coverage:.0%} for {extra}"


def memory_of(name):
    """What the interpreter and its libraries held before the model was built is left out."""
    import transformers  # noqa: F401

    idle, loop = resident(), Loop(*BUILDS[name]())
    loop.step()
    bare = peak(loop.step)[0]
    with loop.watched() as watch:
        checked = peak(partial(loop.step, watch))[0]
    return f"the first check's peak is {(checked - idle) / (bare - idle):.2f} times the bare {bare - idle:.0f} MiB"


if __name__ == "__main__":
    measures = {"time": time_of, "memory": memory_of}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=BUILDS)
    parser.add_argument("--what", choices=measures)
    options = parser.parse_args()
    for what in [options.what] if options.what else measures:
        if what == "memory":
            os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"
        for name in [options.only] if options.only else BUILDS:
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(f"{name}: {pool.apply(measures[what], [name])}", flush=True)
