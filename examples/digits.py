"""Shows two real PyTorch bugs on handwritten digits, each before and after its line is rewritten.

Quantisation-aware training rounds each filter to integers times a power of two, which is what `torch.ldexp` computes.
Its forward is right. Its backward evaluates 2**exponent in integers, so a negative exponent gives a zero gradient:
https://github.com/pytorch/pytorch/issues/187460, live in torch 2.13.0. The filters stay as they were drawn, while
the normalisation and the classifier learn enough for the loss to fall smoothly.

The second bug exists only in bfloat16. On a CPU, `layer_norm` sums the gradients of its weight and bias over the rows
in bfloat16, so that later rows are rounded away. A norm over each pixel's channels has one row for every pixel.

The digits are scikit-learn's copy of the UCI optical digits (E. Alpaydin and C. Kaynak).
"""

import argparse
import logging
import shlex
import subprocess
import sys
import textwrap
import warnings
from dataclasses import dataclass
from pathlib import Path

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from gradwatch.integrations.lightning import GradWatchCallback
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import gradwatch

REPORT = "https://github.com/pytorch/pytorch/issues/187460"
TRAINING_IMAGES, BATCH_SIZE, CHANNELS = 1200, 50, 16
CHECKED_IMAGES = 256  # 16,384 pixels


def with_ldexp(values, exponent):
    return torch.ldexp(values, exponent)  # the right value, and the wrong gradient


def with_product(values, exponent):
    return values * 2.0**exponent  # the fix: the same value, bit for bit


class QuantizedConv(nn.Conv2d):
    """A 3 x 3 convolution whose filters are 8-bit integers, each filter times its own power of two."""

    def __init__(self, inputs, outputs, stride, shift):
        super().__init__(inputs, outputs, 3, stride, padding=1, bias=False)
        self.shift = shift

    def forward(self, x):
        exponent = self.weight.detach().abs().amax((1, 2, 3), keepdim=True).frexp().exponent - 7
        levels = self.weight / 2.0**exponent
        integers = levels + (levels.round().clamp(-128, 127) - levels).detach()  # straight through the rounding
        return F.conv2d(x, self.shift(integers, exponent), None, self.stride, self.padding)


class Classifier(pl.LightningModule):
    def __init__(self, shift):
        super().__init__()
        self.conv1, self.norm1 = QuantizedConv(1, CHANNELS, 1, shift), nn.BatchNorm2d(CHANNELS)
        self.conv2, self.norm2 = QuantizedConv(CHANNELS, CHANNELS, 2, shift), nn.BatchNorm2d(CHANNELS)
        self.conv3, self.norm3 = QuantizedConv(CHANNELS, 2 * CHANNELS, 1, shift), nn.BatchNorm2d(2 * CHANNELS)
        self.head = nn.Linear(2 * CHANNELS, 10)
        self.losses = []

    def forward(self, images):
        x = F.gelu(self.norm1(self.conv1(images)))
        x = F.gelu(self.norm2(self.conv2(x)))
        x = F.gelu(self.norm3(self.conv3(x)))
        return self.head(x.mean((2, 3)))

    def training_step(self, batch):
        loss = F.cross_entropy(self(batch[0]), batch[1])
        self.log("loss", loss)
        self.losses.append(loss.item())
        return loss

    def validation_step(self, batch):
        self.log("held_out_accuracy", (self(batch[0]).argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


class PixelNormNetwork(nn.Module):
    """Normalises the channels of each pixel, as ConvNeXt does."""

    def __init__(self, widen):
        super().__init__()
        self.conv = nn.Conv2d(1, 8, 3, padding=1)
        self.norm = nn.LayerNorm(8)
        self.head = nn.Linear(8, 10)
        self.widen = widen

    def forward(self, images):
        x = self.conv(images).movedim(1, -1)
        if self.widen:
            x = x.float()  # the fix
        x = self.norm(x)  # in bfloat16, the right value and the wrong gradient
        return self.head(F.gelu(x).mean((1, 2)))


@dataclass
class Result:
    losses: list[float]  # the mean of each epoch
    accuracy: float  # on the held-out digits
    alerts: list
    log_dir: Path


def images_and_labels():
    digits = load_digits()
    return torch.tensor(digits.images[:, None], dtype=torch.float32) / 16, torch.tensor(digits.target)


def train(name, shift, *, seed, epochs, log_dir):
    pl.seed_everything(seed, verbose=False)
    images, labels = images_and_labels()
    training = TensorDataset(images[:TRAINING_IMAGES], labels[:TRAINING_IMAGES])
    held_out = TensorDataset(images[TRAINING_IMAGES:], labels[TRAINING_IMAGES:])
    model = Classifier(shift)
    watch = GradWatchCallback(every_n_steps=12)  # the one line to add; the option fills the plots of so short a run
    trainer = pl.Trainer(
        callbacks=[watch],
        logger=pl.loggers.TensorBoardLogger(log_dir, name, default_hp_metric=False),
        accelerator="cpu",
        max_epochs=epochs,
        log_every_n_steps=4,
        num_sanity_val_steps=0,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model, DataLoader(training, BATCH_SIZE, shuffle=True), DataLoader(held_out, len(held_out)))
    losses = torch.tensor(model.losses).view(epochs, -1).mean(1).tolist()
    return Result(losses, trainer.callback_metrics["held_out_accuracy"].item(), watch.alerts, Path(trainer.log_dir))


def show(title, name, shift, options):
    print(f"\n== {title}", flush=True)
    result = train(name, shift, **vars(options))
    print("training loss by epoch:", *(f"{loss:.2f}" for loss in result.losses))
    print(f"accuracy on held-out digits: {result.accuracy:.1%}", flush=True)
    return result


def check_layer_norm(title, seed, *, bfloat16, widen=False):
    """Checks the gradients of one batch, which needs no training run."""

    def loss_fn(model, batch):
        with torch.autocast("cpu", torch.bfloat16, enabled=bfloat16):
            return F.cross_entropy(model(batch[0]), batch[1])

    torch.manual_seed(seed)
    batch = [each[:CHECKED_IMAGES] for each in images_and_labels()]
    report = gradwatch.check(PixelNormNetwork(widen), loss_fn, batch)
    error = max(each.relative_error for each in report.comparisons)
    print(f"{title}: the worst gradient is {error:.1%} off, and there are {len(report.alerts)} alerts.")
    if report.alerts:
        print(textwrap.indent(str(report.alerts[0]), "  "))
    return report


def show_bfloat16_bug(seed):
    print("\n== A second bug, which exists only in bfloat16: one batch through another network, with nn.LayerNorm")
    return (
        check_layer_norm("In float32", seed, bfloat16=False),
        check_layer_norm("Under bfloat16 autocast", seed, bfloat16=True),
        check_layer_norm("The same, with x.float() before the norm", seed, bfloat16=True, widen=True),
    )


def write_page(run):
    page = run / "report.html"
    command = [sys.executable, "-m", "gradwatch", "report", run, "--html", page]
    report = subprocess.run(command, capture_output=True, text=True)  # exits with 1 when there were alerts
    if not page.exists():
        sys.exit(f"The page could not be written: {report.stderr}")
    return page


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--epochs", type=int, default=15)
    parser.add_argument("--log-dir", default="runs")
    options = parser.parse_args(arguments)

    broken = show(f"An 8-bit network, scaled by torch.ldexp (the bug: {REPORT})", "ldexp_bug", with_ldexp, options)
    fixed = show("The same run, with that line as values * 2.0**exponent", "fixed", with_product, options)

    if broken.alerts:
        line = Path(broken.alerts[0].location).name
        print(f"\nAccuracy was {broken.accuracy:.1%}, and is {fixed.accuracy:.1%} with {line} rewritten.")
    else:
        print(f"\nNo alert: the bug is in torch 2.13.0, and this is {torch.__version__}.")
    print("The overhead is high because every 12th step was checked, to fill the plots. The default budget is 1%.")

    show_bfloat16_bug(options.seed)

    tensorboard = Path(sys.executable).with_name("tensorboard")
    print("\n== More on the 8-bit network's runs")
    print(f"The report: {write_page(broken.log_dir).resolve().as_uri()}")
    print(f"The plots:  {shlex.join([str(tensorboard), '--logdir', options.log_dir])}")
    print("            then open http://localhost:6006/?tagFilter=verdict%7Closs%7Caccuracy")
    return broken, fixed


if __name__ == "__main__":
    logging.disable(logging.INFO)
    warnings.filterwarnings("ignore", module="pytorch_lightning")
    torch.set_num_threads(1)  # the network is too small to gain from more
    main()
