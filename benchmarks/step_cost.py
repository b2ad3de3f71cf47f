"""What an unchecked and a checked step cost, as ratios from one run.

usage: python benchmarks/step_cost.py [--device cuda] [--rounds N]
"""

import argparse
import copy
import statistics

import models
import torch
from timing import Loop, now


def bare_pass(model, loss_fn, batch):
    start = now()
    model.zero_grad()
    loss_fn(model, batch).backward()
    return now() - start


def measure(build, device, rounds):
    model, loss_fn, batch = models.on_device(build, device)
    wide = copy.deepcopy(model).double()
    wide_batch = torch.utils._pytree.tree_map(lambda t: t.double() if t.is_floating_point() else t, batch)
    # One loop serves both sides, so that both have the same memory; each ratio pairs neighbouring steps.
    loop, unchecked, own, peers = Loop(model, loss_fn, batch), [], [], []
    loop.step()
    with loop.watched(every_n_steps=10**9, paths=["float64"]) as watch:
        loop.step(watch)
        hooks = loop.optimizer._optimizer_step_pre_hooks, loop.optimizer._optimizer_step_post_hooks
        for _ in range(rounds):
            loop.optimizer._optimizer_step_pre_hooks, loop.optimizer._optimizer_step_post_hooks = {}, {}
            bare = loop.step()
            loop.optimizer._optimizer_step_pre_hooks, loop.optimizer._optimizer_step_post_hooks = hooks
            before = watch.state_dict()["seconds"]["own"]
            unchecked.append(loop.step(watch) / bare)
            own.append(1 + (watch.state_dict()["seconds"]["own"] - before) / bare)
    for _ in range(3):
        bare = loop.step()
        peers.append((loop.under_detect_anomaly() / bare, loop.with_norm_logger() / bare))
    checked = []
    with loop.watched(every_n_steps=1) as watch:
        loop.step(watch)  # the first check also takes finite differences
        for _ in range(5):
            passes = bare_pass(model, loss_fn, batch) + bare_pass(wide, loss_fn, wide_batch)
            checked.append(loop.step(watch) / (bare + passes))
    anomaly, logger = map(statistics.median, zip(*peers, strict=True))
    spread = statistics.stdev(unchecked) * 1.25 / rounds**0.5
    print(f"{build.__name__}: a bare step takes {bare:.2f} s; {len(watch.alerts)} alerts")
    print(f"  unchecked step / bare step: {statistics.median(unchecked):.4f} ± {spread:.4f}")
    print(f"  the same by gradwatch's own clock: {statistics.median(own):.4f}")
    print(f"  checked step / (bare step + repeat + float64 pass): {statistics.median(checked):.2f}")
    print(f"  detect_anomaly: {anomaly:.3f}; per-parameter norm logger: {logger:.3f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=40)
    options = parser.parse_args()
    for build in (models.resnet18, models.small_gpt):
        measure(build, options.device, options.rounds)
