"""What an unchecked step costs, as ratios from one run.

usage: python benchmarks/step_cost.py [--device cuda] [--rounds N]
"""

import argparse
import statistics
import time

import models
import torch
from timing import Loop, now


def fixed_cost(device):
    """Of a model of 100 tensors. Bare and watched steps take turns, and the means include the logs' batched writes."""
    layers = torch.nn.Sequential(*(torch.nn.LayerNorm(8) for _ in range(50))).to(device)
    loop = Loop(layers, lambda model, batch: model(batch).sin().sum(), torch.randn(4, 8, device=device))
    clock = time.process_time if device == "cpu" else now

    def mean_step(watch=None, steps=100):
        start = clock()
        for _ in range(steps):
            loop.batch = torch.randn_like(loop.batch)
            loop.step(watch)
        return (clock() - start) / steps

    bare = []
    extra = {"in a plain loop": [], "through watch.forward": []}
    for _ in range(5):
        with loop.watched(every_n_steps=10**9) as watch:
            mean_step(watch, 256)  # early steps are checked, traced and have their inputs hashed
            watched = mean_step(), mean_step(watch)
        bare.append(mean_step())
        for samples, seconds in zip(extra.values(), watched, strict=True):
            samples.append(seconds - bare[-1])
    for name, samples in extra.items():
        added = 1e3 * statistics.median(samples)
        print(f"{name}, an unchecked step adds {added:.2f} ms to {1e3 * statistics.median(bare):.1f} ms", flush=True)


def measure(build, device, rounds):
    loop, unchecked = Loop(*models.on_device(build, device)), []
    loop.step()
    with loop.watched(every_n_steps=10**9) as watch:
        loop.step(watch)
        for _ in range(rounds):
            seconds = loop.step(watch)
            unchecked.append(seconds / (seconds - loop.seconds_in_hooks))
    bare = statistics.median(loop.step() for _ in range(3))
    anomaly = statistics.median(loop.under_detect_anomaly() / loop.step() for _ in range(3))
    print(f"{build.__name__}: a bare step takes {bare:.2f} s; {len(watch.alerts)} alerts")
    print(f"  unchecked step / bare step: {statistics.median(unchecked):.4f}")
    print(f"  detect_anomaly: {anomaly:.2f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=24)
    options = parser.parse_args()
    fixed_cost(options.device)
    for build in (models.resnet18, models.small_gpt):
        measure(build, options.device, options.rounds)
