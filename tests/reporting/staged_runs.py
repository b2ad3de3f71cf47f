"""Drives a real Monitor with made-up findings, as a backend would, and reads its pictures back."""

import io
import math
from pathlib import Path

import numpy as np
from core.staged import NAMES, check, sentinel
from PIL import Image, ImageColor
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from gradwatch._core.options import Options
from gradwatch._reporting import open_monitor

OLD = Path(__file__).parents[1] / "fixtures" / "v1"
AWKWARD_NAMES = (
    "**bold** _it_ `code` [link](x) | cell",
    "<img src=x><h1>big</h1></td></table>&amp;",
    "../../outside/$x^2$ $\\frac{$ %s {0}",
    "/tmp/absolute\\back:slash",
    "line\n\n# heading \x1b[31m\x00 \ud800 层",
)


def monitor_in(directory, rank=None, mirror=None, **options):
    return open_monitor(Options(log_dir=directory, **options), rank, mirror=mirror)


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
