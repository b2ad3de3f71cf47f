"""Drives a real Monitor with made-up findings, as a backend would, and reads its pictures back."""

import io
import math

import numpy as np
from PIL import Image, ImageColor
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from gradwatch._core.outcome import Coverage, Outcome
from gradwatch._reporting import open_monitor
from gradwatch._numerics.gap import Gap
from gradwatch._core.options import Options
from gradwatch._core.records import Alert
from gradwatch._numerics.verdict import Verdict

NAMES = ("stem.weight", "stem.bias", "body.weight", "head.weight")
AWKWARD_NAMES = (
    "**bold** _it_ `code` [link](x) | cell",
    "<img src=x><h1>big</h1></td></table>&amp;",
    "../../outside/$x^2$ $\\frac{$ %s {0}",
    "/tmp/absolute\\back:slash",
    "line\n\n# heading \x1b[31m\x00 \ud800 层",
)


def monitor_in(directory, rank=None, mirror=None, **options):
    return open_monitor(Options(log_dir=directory, **options), rank, mirror=mirror)


def right(name, error=1e-6, path="float64"):
    return Verdict(name, path, Gap(1.0, 1.0, error), math.nan, 0.01)


def flipped(name, sample=([-1.0, 2.0, -3.0], [1.0, -2.0, 3.0])):
    return Verdict(name, "float64", Gap(1.0, 1.0, 2.0), 1e-6, 0.01, "sign_flip", True, sample=sample)


def alert(step, name, kind="sign_flip", operation="mul", rank=0):
    path = "sentinel" if kind == "nonfinite" else "float64"
    return Alert(kind, step, name, path, f"step {step}: {name} is wrong\n  in {operation}", operation, rank=rank)


def findings(step, names=NAMES, wrong=(), operation="mul", rank=0):
    verdicts = [flipped(name) if name in wrong else right(name) for name in names]
    alerts = [alert(step, name, operation=operation, rank=rank) for name in wrong]
    return Outcome(step, Coverage(len(names), []), verdicts, alerts)


def sentinel(monitor, step, nan_in=()):
    monitor.schedule.due(step)
    monitor.record_norm(step, math.nan if nan_in else 1.0 + step, len(nan_in))
    if nan_in:
        monitor.settle([Outcome(step, alerts=[alert(step, name, "nonfinite", None) for name in nan_in])])


def check(monitor, step, *args, **kwargs):
    sentinel(monitor, step)
    return monitor.settle([findings(step, *args, **kwargs)])


def run(directory, steps=6, wrong_from=math.inf, names=NAMES, **options):
    """Checks every second step. The first two parameters go wrong."""
    monitor = monitor_in(directory, **options)
    for step in range(steps):
        if step % 2:
            sentinel(monitor, step)
        else:
            check(monitor, step, names, wrong=names[:2] if step >= wrong_from else ())
    monitor.close()
    return monitor


def pictures(directory):
    """{tag: [(step, pixels)]}"""
    events = EventAccumulator(str(directory / "gradwatch"), {"images": 0}).Reload()
    return {
        tag: [(each.step, pixels(each.encoded_image_string)) for each in events.Images(tag)]
        for tag in events.Tags()["images"]
    }


def pixels(png):
    return np.array(Image.open(io.BytesIO(png)).convert("RGB"))


def coloured(image, colour):
    return (image == ImageColor.getrgb(colour)).all(axis=-1)


def size_on_disk(directory):
    return sum(file.stat().st_size for file in directory.rglob("*") if file.is_file())
