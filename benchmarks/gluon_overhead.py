"""What an unchecked and a checked step of ResNet-18 cost over a bare one, and the fixed cost of a step.

usage: python benchmarks/gluon_overhead.py [--pixels 32] [--pairs 100] [--unchecked-only]
Bare and watched steps alternate on one net, by an outside clock. Each figure is the median over such pairs, so that a
busy machine slows both alike. The sentinel reads gradients beside MXNet's threads, which takes a spare core, so on
Linux the pairs are also split by whether other processes were running.
"""

import argparse
import os
import statistics
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import mxnet as mx
from mxnet import autograd, gluon, nd

import gradwatch

BATCH, CLASSES = 32, 10
LOSS = gluon.loss.SoftmaxCrossEntropyLoss()


def loss_fn(net, batch):
    return LOSS(net(batch[0]), batch[1])


def seconds_of_others() -> float:
    """The processor time of all other processes, plus a constant. Zero where the system does not say."""
    if not (stat := Path("/proc/stat")).exists():
        return 0.0
    return sum(map(int, stat.read_text().split()[1:4])) / os.sysconf("SC_CLK_TCK") - time.process_time()


class Pair(NamedTuple):
    bare: float
    watched: float
    is_alone: bool


class Loop:
    """One net with two Trainers, of which only one is ever watched."""

    def __init__(self, net, shape, dtype="float32"):
        net.cast(dtype)
        net.initialize(mx.init.Xavier())
        net.hybridize()
        self.net, self.shape, self.dtype = net, (BATCH, *shape), dtype
        self.bare, self.watched = (gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 1e-4}) for _ in "ab")
        self.step(), self.step()

    def step(self, watch=None, updates=True) -> float:
        batch = nd.random.normal(shape=self.shape, dtype=self.dtype), nd.arange(BATCH, dtype=self.dtype) % CLASSES
        nd.waitall()
        start = time.perf_counter()
        with autograd.record():
            loss = watch.forward(loss_fn, batch) if watch else loss_fn(self.net, batch)
        loss.backward()
        if updates:
            (self.watched if watch else self.bare).step(BATCH)
        nd.waitall()
        return time.perf_counter() - start

    def pair(self, watch, bare_first: bool) -> Pair:
        start = seconds_of_others()
        bare, watched = (self.step(), self.step(watch)) if bare_first else (self.step(watch), self.step())[::-1]
        return Pair(bare, watched, seconds_of_others() - start < 0.1 * (bare + watched))

    def unchecked(self, count: int, logs: str) -> tuple[float, list[Pair]]:
        """The time of the first step, which is checked, and then pairs of a bare and an unchecked one."""
        with gradwatch.watch(self.net, self.watched, every_n_steps=10**9, log_dir=logs) as watch:
            return self.step(watch), [self.pair(watch, n % 2 == 1) for n in range(count)]

    def checked(self, wide: "Loop", logs: str) -> list[tuple[float, float]]:
        """Pairs of a checked step and a bare forward and backward pass of `wide`."""
        with gradwatch.watch(self.net, self.watched, every_n_steps=1, log_dir=logs) as watch:
            self.step(watch)
            return [(self.step(watch), wide.step(updates=False)) for _ in range(5)]


def median_with_interval(values: list[float], digits: int) -> str:
    """With its 95% interval, from the order statistics."""
    ordered = sorted(values)
    rank = max(int(len(values) / 2 - 0.98 * len(values) ** 0.5) - 1, 0)
    middle, low, high = (f"{each:.{digits}f}" for each in (statistics.median(values), ordered[rank], ordered[~rank]))
    return f"{middle} (95% interval {low} to {high}, {len(values)} pairs)"


def resnet18() -> gluon.Block:
    return gluon.model_zoo.vision.resnet18_v1(classes=CLASSES)


def tiny_net(layers: int) -> gluon.Block:
    net = gluon.nn.HybridSequential()
    net.add(*(gluon.nn.Dense(CLASSES) for _ in range(layers)))
    return net


def main(arguments: argparse.Namespace, logs: str) -> None:
    shape = 3, (pixels := arguments.pixels), pixels
    loop = Loop(resnet18(), shape)
    first, pairs = loop.unchecked(arguments.pairs, logs)
    usual = statistics.median(pair.bare for pair in pairs)
    print(f"MXNet {mx.__version__}, {os.cpu_count()} cores, OMP_NUM_THREADS={os.environ.get('OMP_NUM_THREADS', '')}")
    print(f"batch {BATCH}, {pixels} pixels: a bare step takes {usual:.3f} s")
    for is_alone, words in (True, "alone on the machine"), (False, "beside other processes"):
        if ratios := [pair.watched / pair.bare for pair in pairs if pair.is_alone == is_alone]:
            print(f"unchecked step over bare, {words}: {median_with_interval(ratios, 4)}", flush=True)
    if arguments.unchecked_only:
        return
    checked = loop.checked(Loop(resnet18(), shape, "float64"), logs)
    later = statistics.median(ours for ours, _ in checked)
    print(f"checked step: {later / usual:.1f}x; the first, with finite differences: {first / usual:.1f}x")
    over_both = statistics.median(ours / (usual + wide) for ours, wide in checked)
    print(f"checked step over a bare step plus a bare float64 pass: {over_both:.2f}")
    for layers in 1, 31:
        pairs = Loop(tiny_net(layers), (CLASSES,)).unchecked(500, logs)[1]
        added = [1000 * (pair.watched - pair.bare) for pair in pairs]
        print(f"fixed cost in ms, with {2 * layers} tiny parameters: {median_with_interval(added, 2)}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pixels", type=int, default=32)
    parser.add_argument("--pairs", type=int, default=100)
    parser.add_argument("--unchecked-only", action="store_true")
    with tempfile.TemporaryDirectory() as directory:
        main(parser.parse_args(), directory)
