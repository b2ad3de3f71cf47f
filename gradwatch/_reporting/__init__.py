"""Events, plots, logs, notifications and the report. It reads the core's records, and knows no framework."""

import os
import posixpath
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from gradwatch._core.monitor import Monitor
from gradwatch._core.options import Options
from gradwatch._reporting.bundles import Bundles
from gradwatch._reporting.folders import Folder, is_url, open_folder
from gradwatch._reporting.notifications import validate as validate_notify
from gradwatch._reporting.run_log import RunLog
from gradwatch._reporting.trackers import end_tracked_runs

__all__ = ["bundles_in", "end_tracked_runs", "new_run_directory", "open_logs", "open_monitor", "validate_notify"]

LogDirectory = str | os.PathLike[str]
"""A path, or an fsspec URL."""
Mirror = Callable[[int, Mapping[str, float]], None]


def new_run_directory(root: LogDirectory = ".") -> str:
    name = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"
    return posixpath.join(root, "runs", name) if is_url(root) else str(Path(root, "runs", name))


def open_monitor(
    options: Options, rank: int | None = None, default_log_dir: LogDirectory | None = None, mirror: Mirror | None = None
) -> Monitor:
    """`mirror` receives each check's step and scalars, with the sentinel's latest, for the trainer's loggers."""
    monitor = Monitor(options, rank)
    open_logs(monitor, options.log_dir or default_log_dir or new_run_directory(), mirror)
    return monitor


def open_logs(monitor: Monitor, log_dir: LogDirectory, mirror: Mirror | None = None) -> None:
    """Gives a monitor its folder. Until then it writes nothing."""
    options = monitor.options
    folder = _folder(log_dir)
    monitor.bundles = Bundles(folder, options.repro_bundles == "data") if options.repro_bundles else None
    if not monitor.rank:
        monitor.output = RunLog(folder, monitor.summary, monitor.alerts, monitor.notice, mirror, options.notify)


def bundles_in(log_dir: LogDirectory, allows_data: bool = False) -> Bundles:
    return Bundles(_folder(log_dir), allows_data)


def _folder(log_dir: LogDirectory) -> Folder:
    # A second event file beside the trainer's own would make a live TensorBoard abandon the first.
    return open_folder(log_dir).pinned() / "gradwatch"
