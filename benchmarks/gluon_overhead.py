"""What an unchecked and a checked step of ResNet-18 cost, over a bare one.

usage: python benchmarks/gluon_overhead.py [--pixels 32] [--pairs 100]
Bare and watched steps alternate on one net, and the figure is the median ratio of neighbours, so that a busy
machine slows both alike.
"""

import argparse
import statistics
import tempfile
import time

import mxnet as mx
from mxnet import autograd, gluon, nd

import gradwatch

BATCH = 32


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pixels", type=int, default=32)
    parser.add_argument("--pairs", type=int, default=100)
    arguments = parser.parse_args()
    net = gluon.model_zoo.vision.resnet18_v1(classes=10)
    net.initialize(mx.init.Xavier())
    net.hybridize()
    cross_entropy = gluon.loss.SoftmaxCrossEntropyLoss()
    bare, watched = (gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 1e-4}) for _ in range(2))

    def loss_fn(net, batch):
        return cross_entropy(net(batch[0]), batch[1])

    def step(watch=None) -> float:
        batch = nd.random.normal(shape=(BATCH, 3, arguments.pixels, arguments.pixels)), nd.arange(BATCH) % 10
        nd.waitall()
        start = time.perf_counter()
        with autograd.record():
            loss = watch.forward(loss_fn, batch) if watch else loss_fn(net, batch)
        loss.backward()
        (watched if watch else bare).step(BATCH)
        nd.waitall()
        return time.perf_counter() - start

    step(), step()
    with tempfile.TemporaryDirectory() as logs:
        with gradwatch.watch(net, watched, every_n_steps=10**9, log_dir=logs) as watch:
            first = step(watch)
            pairs = [(step(), step(watch)) if n % 2 else (step(watch), step())[::-1] for n in range(arguments.pairs)]
        with gradwatch.watch(net, watched, every_n_steps=1, log_dir=logs) as watch:
            later = statistics.median([step(watch) for _ in range(4)][1:])
    usual = statistics.median(plain for plain, _ in pairs)
    low, middle, high = statistics.quantiles([ours / plain for plain, ours in pairs], n=4)
    print(f"MXNet {mx.__version__}, batch {BATCH}, {arguments.pixels} pixels: a bare step takes {usual:.3f} s")
    print(f"unchecked step: {middle:.3f}x (quartiles {low:.3f} to {high:.3f}, {len(pairs)} pairs)")
    print(f"checked step: {later / usual:.1f}x; the first, with finite differences: {first / usual:.1f}x")


if __name__ == "__main__":
    main()
