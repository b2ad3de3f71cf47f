"""Fine-tunes pretrained models with gradwatch's defaults until the budget has paid for ten checks.

usage: python benchmarks/fine_tuning.py [--device cuda] [--checks N] [--only NAME]

The clock is outside gradwatch. A checked step and the one after it cost what they take beyond the mean of the
ordinary steps around them, so cold caches count. An ordinary step costs the time in the optimizer's hooks.
"""

import argparse
import statistics
from functools import partial

import models
from timing import Loop

from gradwatch._core import schedule

BUILDS = {
    "minilm": partial(models.minilm, 4, 64),
    "distilgpt2": partial(models.distilgpt2, 4, 64),
    "resnet50": partial(models.resnet50, 8, 128),
}


def measure(name, device, checks):
    loop, steps = Loop(*models.on_device(BUILDS[name], device), clip=True), []
    loop.step()
    with loop.watched() as watch:
        count = 0
        while count <= checks or any(checked for *_, checked in steps[-4:]):
            seconds, before = loop.step(watch), count
            count = watch._monitor.state_dict()["checked_steps"]  # the watch's own state would take fingerprints
            steps.append((seconds, loop.seconds_in_hooks, count > before))
        state = watch.state_dict()
    own, coverage = state["seconds"], state["coverage_sum"] / state["checks"]
    totals, hooks, checked = zip(*steps, strict=True)
    marks = [index for index in range(len(steps)) if checked[index]]
    disturbed = {*marks, *(index + 1 for index in marks)}
    costs, variance = list(hooks), 0.0
    for index in disturbed:
        around = [totals[i] - hooks[i] for i in range(len(steps)) if abs(i - index) <= 6 and i not in disturbed]
        costs[index] = totals[index] - statistics.mean(around)
        variance += statistics.variance(around) * (1 + 1 / len(around))
    training = sum(totals) - sum(costs)
    pace, later = training / len(steps), statistics.median(costs[index] for index in marks[1:])
    print(f"{name}: {len(steps)} steps of {pace:.2f} s, {len(marks)} checked, {len(watch.alerts)} alerts")
    print(f"  outside clock: {sum(costs) / training:.2%}, standard error {variance**0.5 / training:.2%}")
    print(f"  gradwatch's own: {own['own'] / own['training']:.2%}")
    print(f"  the first check added {costs[0]:.1f} s, and the median later one {later:.2f} s")
    print(f"  coverage at the end: {coverage:.0%}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--checks", type=int, default=10)
    parser.add_argument("--only", choices=BUILDS)
    options = parser.parse_args()
    schedule.STARTUP_SECONDS = 0  # so that the run behaves as a long one does, once those are spent
    for name in [options.only] if options.only else BUILDS:
        measure(name, options.device, options.checks)
