"""Fine-tunes only the biases of a digit classifier, and catches a wrong gradient that is live in MXNet 1.9.1.

When a Dense layer's weight is frozen, the MKLDNN kernel never writes its bias gradient, so every update repeats
whatever the buffer last held. Nothing is NaN and nothing raises.
The data is scikit-learn's copy of the UCI handwritten digits.

usage: python examples/gluon_digits.py
"""

import mxnet as mx
import numpy as np
from mxnet import autograd, gluon, nd
from sklearn.datasets import load_digits

import gradwatch

BATCH = 64
cross_entropy = gluon.loss.SoftmaxCrossEntropyLoss()


def loss_fn(net: gluon.Block, batch: list[nd.NDArray]) -> nd.NDArray:
    images, labels = batch
    return cross_entropy(net(images), labels)


def train(net: gluon.Block, images: np.ndarray, labels: np.ndarray, run: str, only: str = ".*") -> None:
    data = gluon.data.DataLoader(gluon.data.ArrayDataset(images[:1400], labels[:1400]), BATCH, shuffle=True)
    trainer = gluon.Trainer(net.collect_params(only), "adam", {"learning_rate": 0.02})
    with gradwatch.watch(net, trainer, log_dir=f"runs/gluon_digits/{run}") as watch:
        for _ in range(10):
            for batch in data:
                with autograd.record():
                    loss = watch.forward(loss_fn, batch)
                loss.backward()
                trainer.step(BATCH)
    print(f"held-out accuracy {accuracy(net, images, labels):.0%}\n", flush=True)


def accuracy(net: gluon.Block, images: np.ndarray, labels: np.ndarray) -> float:
    return float(np.mean(net(nd.array(images[1400:])).argmax(axis=1).asnumpy() == labels[1400:]))


def main() -> None:
    mx.random.seed(0)
    np.random.seed(0)
    images, labels = (array.astype("float32") for array in load_digits(return_X_y=True))
    images /= 16
    net = gluon.nn.HybridSequential(prefix="")
    net.add(gluon.nn.Dense(64, "relu", prefix="hidden_"), gluon.nn.Dense(10, prefix="output_"))
    net.initialize(mx.init.Xavier())

    print("1. Train on clean scans.", flush=True)
    train(net, images, labels, "clean")

    smudged = images + 2 * (np.arange(64) % 8 == 3).astype("float32")
    print(f"2. A new scanner adds a streak, and accuracy falls to {accuracy(net, smudged, labels):.0%}.")
    print("   Freeze the weights and fine-tune the biases, which can cancel it.", flush=True)
    net.save_parameters(checkpoint := "runs/gluon_digits/clean.params")
    net.collect_params(".*weight").setattr("grad_req", "null")
    train(net, smudged, labels, "frozen", only=".*bias")

    print("3. As the alert suggests, keep grad_req='write', and just leave the weights out of the Trainer.", flush=True)
    net.load_parameters(checkpoint)
    net.collect_params().setattr("grad_req", "write")
    train(net, smudged, labels, "fixed", only=".*bias")


if __name__ == "__main__":
    main()
