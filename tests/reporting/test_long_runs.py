"""Logs and memory stay bounded, and still show what went wrong."""

import gc
import math
import sys

import logs
from core.staged import check, sentinel
from staged_runs import monitor_in, size_on_disk

from gradwatch._core.policy import MOST_ALERTS

NAMES = [f"blocks.{number // 4}.linear{number % 4}.weight" for number in range(10_000)]


def growth(directory, monitor, take_step, steps):
    """The bytes of the logs after `steps`, and the bytes and Python objects that their second half added."""
    marks = []
    for part in (range(steps // 2), range(steps // 2, steps)):
        for step in part:
            take_step(step)
        gc.collect()
        # The map's file has a fixed size, and the clock decides in which half it is first written.
        maps = sum(file.stat().st_size for file in directory.rglob("layers.*.json"))
        marks.append((size_on_disk(directory) - maps, sys.getallocatedblocks()))
    monitor.close()
    (early_bytes, early_objects), (late_bytes, late_objects) = marks
    return late_bytes, late_bytes - early_bytes, late_objects - early_objects


def test_a_million_steps_with_a_nan_that_comes_and_goes(tmp_path):
    monitor = monitor_in(tmp_path)

    def take_step(step):
        monitor.record_norm(step, math.nan if step % 2 else 1.0, step % 2)

    size, added, objects = growth(tmp_path, monitor, take_step, 1_000_000)
    assert size < 1e6 and added < size / 8 and objects < 1000
    late = [count for step, count in logs.scalars(tmp_path)["gradwatch/nonfinite"].items() if step > 900_000]
    assert set(late) == {0, 1}


def test_a_fault_at_every_step_of_a_rotation_through_ten_thousand_parameters(tmp_path):
    monitor = monitor_in(tmp_path, every_n_steps=1)
    monitor.declare(NAMES)

    def take_step(step):
        names = [NAMES[step % len(NAMES)]]
        check(monitor, step, names, wrong=names, operation=None)

    size, added, objects = growth(tmp_path, monitor, take_step, 24_000)
    assert size < 5e6 and added < size / 8 and objects < 1000
    assert len(monitor.alerts) == MOST_ALERTS and "24000 alerts" in str(monitor.summary())


def test_a_nan_that_fills_the_log_does_not_hide_a_later_cause(tmp_path):
    monitor = monitor_in(tmp_path)
    for step in range(3):
        sentinel(monitor, step, nan_in=NAMES)
    for step in range(3, 6):
        check(monitor, step, NAMES, wrong=NAMES[:50])
    monitor.close()
    lines = logs.alert_lines(tmp_path)
    assert len(lines) == MOST_ALERTS + 1 and (lines[-1]["step"], lines[-1]["kind"]) == (3, "sign_flip")
    assert "sign_flip" in logs.texts(tmp_path)[3] and "only the first of each new cause" in monitor.notices[0]
    assert size_on_disk(tmp_path) < 4e6
