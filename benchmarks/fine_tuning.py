"""Fine-tunes pretrained models with gradwatch's defaults until the budget has paid for ten checks.

usage: python benchmarks/fine_tuning.py [--device cuda] [--checks N] [--only NAME]

The clock is outside gradwatch. A checked step and the one after it cost what they take beyond the median of the
unchecked steps around them, so cold caches count. An unchecked step costs the time in the optimizer's hooks.
"""

import argparse
import statistics
from functools import partial

import models
from timing import Loop

from gradwatch._core import schedule

BUILDS = {"distilgpt2": partial(models.distilgpt2, 4, 64), "resnet50": partial(models.resnet50, 8, 128)}


def measure(name, device, checks):
    loop, steps = Loop(*models.on_device(BUILDS[name], device), clip=True), []
    loop.step()
    with loop.watched() as watch:
        count = 0
        while count <= checks or any(checked for *_, checked in steps[-4:]):
            seconds, before, count = loop.step(watch), count, watch.state_dict()["checked_steps"]
            steps.append((seconds, loop.seconds_in_hooks, count > before))
        own = watch.state_dict()["seconds"]
    marks = [index for index, (*_, checked) in enumerate(steps) if checked]
    costs = []
    for index, (seconds, hooks, _) in enumerate(steps):
        around = [each[0] - each[1] for each in steps[max(index - 6, 0) : index + 7] if not each[2]]
        costs.append(seconds - statistics.median(around) if {index, index - 1} & set(marks) else hooks)
    training = sum(each[0] for each in steps) - sum(costs)
    print(
        f"{name}: {len(steps)} steps of {training / len(steps):.2f} s, {len(marks)} checked, {len(watch.alerts)} alerts"
    )
    print(f"  outside clock: {sum(costs) / training:.2%}; gradwatch's own: {own['own'] / own['training']:.2%}")
    print(f"  the first check took {costs[0]:.1f} s, and the others {statistics.median(costs[i] for i in marks):.2f} s")
    print(f"  coverage at the end: {watch.state_dict()['coverage_sum'] / watch.state_dict()['checks']:.0%}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--checks", type=int, default=10)
    parser.add_argument("--only", choices=BUILDS)
    options = parser.parse_args()
    schedule.STARTUP_SECONDS = 0  # so that the run behaves as a long one does, once those are spent
    for name in [options.only] if options.only else BUILDS:
        measure(name, options.device, options.checks)
