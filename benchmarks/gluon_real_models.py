"""Trains ResNet-18 and a stacked LSTM with and without gradwatch, in a plain loop and in the Estimator.

usage: python benchmarks/gluon_real_models.py [--steps 12]
Exits with 1 unless the weights are bit-identical, nothing alerts, and every checked step is plotted.
The data is scikit-learn's copy of the UCI handwritten digits.
"""

import argparse
import contextlib
import logging
import sys
import tempfile

import mxnet as mx
import numpy as np
from gradwatch.integrations.gluon import GradWatchHandler
from mxnet import autograd, gluon
from mxnet.gluon.contrib.estimator import Estimator
from sklearn.datasets import load_digits
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import gradwatch

BATCH, INTERVAL = 16, 4
LOSS = gluon.loss.SoftmaxCrossEntropyLoss()


def resnet18(images):
    return gluon.model_zoo.vision.resnet18_v1(classes=10), np.kron(images[:, None], np.ones((1, 3, 4, 4), "float32"))


def stacked_lstm(images):
    net = gluon.nn.HybridSequential()
    net.add(gluon.rnn.LSTM(64, 2, layout="NTC", input_size=8), gluon.nn.Dropout(0.3), gluon.nn.Dense(10))
    return net, images


def plain_loop(net, trainer, data, options):
    with gradwatch.watch(net, trainer, **options) if options else contextlib.nullcontext() as watch:
        for images, labels in data:
            with autograd.record():
                loss = LOSS(net(images), labels)
            loss.backward()
            trainer.step(BATCH)
    return watch


def estimator(net, trainer, data, options):
    handler = GradWatchHandler(**options) if options else None
    fitter = Estimator(net, LOSS, trainer=trainer, context=mx.cpu())
    fitter.logger.setLevel(logging.ERROR)
    fitter.fit(data, epochs=1, event_handlers=[handler] if handler else [])
    return handler


def train(build, loop, steps, **options):
    mx.random.seed(0)
    np.random.seed(0)
    digits, rows = load_digits(), np.arange(steps * BATCH) % 1797
    net, images = build(digits.images[rows].astype("float32") / 16)
    net.initialize(mx.init.Xavier())
    net.hybridize()
    data = gluon.data.DataLoader(gluon.data.ArrayDataset(images, digits.target[rows]), BATCH, shuffle=True)
    watcher = loop(net, gluon.Trainer(net.collect_params(), "adam"), data, options)
    return [each.data().asnumpy().tobytes() for each in net.collect_params().values()], watcher


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=12)
    steps, failed = parser.parse_args().steps, False
    for build in resnet18, stacked_lstm:
        for loop in plain_loop, estimator:
            with tempfile.TemporaryDirectory() as logs:
                weights, watcher = train(build, loop, steps, every_n_steps=INTERVAL, log_dir=logs)
                points = EventAccumulator(f"{logs}/gradwatch").Reload().Scalars("gradwatch/relative_error/float64")
            plotted = {point.step: point.value for point in points}  # the update check writes a step's point again
            identical = weights == train(build, loop, steps)[0]
            print(
                f"{build.__name__}, {loop.__name__}: identical {identical}, {len(watcher.alerts)} alerts, "
                f"{len(watcher.notices)} notices, {len(plotted)} checks plotted, "
                f"worst error {max(plotted.values()):.1e}"
            )
            failed |= not identical or bool(watcher.alerts) or len(plotted) != len(range(0, steps, INTERVAL))
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
