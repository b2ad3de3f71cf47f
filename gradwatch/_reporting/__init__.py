"""Events, plots, logs, notifications and the report. It reads the core's records, and knows no framework."""

import os
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from gradwatch._core.monitor import Monitor
from gradwatch._core.options import Options
from gradwatch._reporting.bundles import Bundles
from gradwatch._reporting.notifications import validate as validate_notify
from gradwatch._reporting.run_log import RunLog

__all__ = ["bundles_in", "new_run_directory", "open_monitor", "validate_notify"]

LogDirectory = str | os.PathLike[str]
Mirror = Callable[[int, Mapping[str, float]], None]


def new_run_directory(root: LogDirectory = ".") -> str:
    return str(Path(root, "runs", f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"))


def open_monitor(
    options: Options, rank: int | None = None, default_log_dir: LogDirectory | None = None, mirror: Mirror | None = None
) -> Monitor:
    """`mirror` receives each check's step and scalars, with the sentinel's latest, for the trainer's loggers."""
    monitor, log_dir = Monitor(options, rank), options.log_dir or default_log_dir or new_run_directory()
    monitor.bundles = bundles_in(log_dir) if options.repro_bundles else None
    if not rank:
        charge = monitor.schedule.charge
        monitor.output = RunLog(
            _folder(log_dir), monitor.summary, monitor.alerts, monitor.notice, charge, mirror, options.notify
        )
    return monitor


def bundles_in(log_dir: LogDirectory) -> Bundles:
    return Bundles(_folder(log_dir))


def _folder(log_dir: LogDirectory) -> Path:
    # A second event file beside the trainer's own would make a live TensorBoard abandon the first.
    return Path(log_dir).expanduser().absolute() / "gradwatch"
