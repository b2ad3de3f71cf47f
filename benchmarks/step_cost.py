"""What an unchecked step costs, as ratios from one run.

usage: python benchmarks/step_cost.py [--device cuda] [--rounds N]
"""

import argparse
import contextlib
import math
import multiprocessing
import statistics
import time

import models
import numpy as np
import torch
from timing import Loop, now

CLOSED = "once the watch has closed"  # a check leaves the heap fragmented, which slows tiny operators
MODES = ("bare", "in a plain loop", "through watch.forward", CLOSED)
EARLY_STEPS = 256  # they are checked, traced and have their inputs hashed
TURNS = 200
STEPS_IN_A_TURN = 5


def take_turns(mode, device, connection):
    """Trains a model of 100 tensors for one turn at each request, and answers with the mean time of a step."""
    torch.set_num_threads(1)
    layers = torch.nn.Sequential(*(torch.nn.LayerNorm(8) for _ in range(50))).to(device)
    loop = Loop(layers, lambda model, batch: model(batch).sin().sum(), torch.randn(4, 8, device=device))
    clock = time.process_time if device == "cpu" else now
    with contextlib.nullcontext() if mode == "bare" else loop.watched(every_n_steps=10**9) as watch:
        while steps := connection.recv():
            start = clock()
            for _ in range(steps):
                loop.batch = torch.randn_like(loop.batch)
                loop.step(watch if mode == "through watch.forward" else None)
            seconds = (clock() - start) / steps
            if mode == CLOSED:
                watch.close()
            connection.send(seconds)


def fixed_cost(device):
    """A machine's speed drifts by more than is measured here, so one process for each mode takes short turns."""
    context = multiprocessing.get_context("spawn")
    connections = {}
    for mode in MODES:
        connections[mode], theirs = context.Pipe()
        context.Process(target=take_turns, args=(mode, device, theirs)).start()
    seconds = {mode: [] for mode in MODES}
    for steps in [EARLY_STEPS, *[STEPS_IN_A_TURN] * TURNS]:
        for mode, connection in connections.items():
            connection.send(steps)
            seconds[mode].append(connection.recv())
    for connection in connections.values():
        connection.send(0)
    bare = 1e3 * np.array(seconds["bare"][1:])
    for mode in MODES[1:]:
        added = 1e3 * np.array(seconds[mode][1:]) - bare
        error = added.std() / math.sqrt(TURNS)
        print(f"{mode}, an unchecked step adds {added.mean():.2f} ± {error:.2f} ms to {bare.mean():.1f} ms", flush=True)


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
