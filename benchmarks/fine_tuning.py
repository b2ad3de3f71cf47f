"""Fine-tunes pretrained models with gradwatch's defaults, and sets its `overhead` tag against an outside clock.

usage: python benchmarks/fine_tuning.py [--device cuda] [--steps N] [--no-allowance]

A short run stays within the start-up allowance. With --no-allowance it behaves as a long run does after that.

The outside clock is a sampling profiler: a thread that notes, every ten milliseconds, whether the training thread
is inside gradwatch's code, and whether gradwatch's worker is busy. Comparing whole steps cannot resolve 1% here.
"""

import argparse
import statistics
import sys
import tempfile
import threading
import time
from pathlib import Path

import models
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from timing import Loop

import gradwatch
from gradwatch import schedule

# Frames of these functions wait for training's own work.
PASS_THROUGH = {"forward", "<lambda>", "_run", "run", "call", "__torch_function__", "_apply", "listen", "tapped"}
PASS_THROUGH |= {"_on_backward", "_follow_backward", "_on_total_norm"}


class OutsideClock(threading.Thread):
    def __init__(self):
        super().__init__()
        self.seconds, self.running = 0.0, True

    def run(self):
        last = time.perf_counter()
        while self.running:
            time.sleep(0.01)
            now = time.perf_counter()
            self.seconds += (now - last) * any(map(self.is_busy, sys._current_frames().values()))
            last = now

    @staticmethod
    def is_busy(frame):
        while frame:
            code = frame.f_code
            if code.co_name == "wait":
                return False
            if code.co_filename.startswith(gradwatch.__path__[0]) and code.co_name not in PASS_THROUGH:
                return True
            frame = frame.f_back
        return False


def measure(build, device, steps):
    loop = Loop(*models.on_device(build, device), clip=True)
    loop.step()
    before = [loop.step() for _ in range(4)]
    anomaly, logger = loop.under_detect_anomaly(), loop.with_norm_logger()
    with tempfile.TemporaryDirectory() as directory:
        (clock := OutsideClock()).start()
        with loop.watched(log_dir=directory) as watch:
            total = sum(loop.step(watch) for _ in range(steps))
        clock.running = False
        clock.join()
        tag = EventAccumulator(str(Path(directory, "gradwatch"))).Reload().Scalars("gradwatch/overhead")[-1].value
    bare = statistics.median(before + [loop.step() for _ in range(4)])
    anomaly, logger = anomaly / bare, logger / bare
    training = total - clock.seconds
    print(f"{build.__name__}: a bare step takes {bare:.2f} s; {len(watch.alerts)} alerts in {steps} steps")
    print(f"  overhead tag {tag:.2%}; outside clock {clock.seconds / training:.2%} ({clock.seconds:.1f} s)")
    print(f"  beyond the start-up allowance: {max(clock.seconds - schedule.STARTUP_SECONDS, 0) / training:.2%}")
    print(f"  whole run / bare steps: {total / steps / bare:.3f}")
    print(f"  detect_anomaly: {anomaly:.3f}; per-parameter norm logger: {logger:.3f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--no-allowance", action="store_true")
    options = parser.parse_args()
    schedule.STARTUP_SECONDS *= not options.no_allowance
    for build in (models.distilgpt2, models.resnet50):
        measure(build, options.device, options.steps)
