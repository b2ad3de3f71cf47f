"""Prints how logs and memory grow over a million steps: PYTHONPATH=tests python tests/reporting/measure_growth.py"""

import resource
import tempfile
import time
import warnings
from pathlib import Path

from core.staged import outcome, sentinel
from staged_runs import monitor_in, size_on_disk

NAMES = [f"blocks.{number // 4}.linear{number % 4}.weight" for number in range(10_000)]

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as directory:
        monitor = monitor_in(directory, every_n_steps=1)
        monitor.declare(NAMES)
        for step in range(1_000_000):
            names = [NAMES[(4 * step + offset) % len(NAMES)] for offset in range(4)]
            sentinel(monitor, step, nan_in=names[1:2] if step % 2 else ())
            monitor.settle([outcome(step, names, wrong=names[:1])])
            if step + 1 in (10_000, 100_000, 500_000, 1_000_000):
                logs, peak = size_on_disk(Path(directory)) / 1e6, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
                print(f"{step + 1} steps: logs {logs:.1f} MB, peak {peak / 1e3:.0f} MB, {time.process_time():.0f} s")
        monitor.close()
