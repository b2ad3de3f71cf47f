"""Keeps repro bundles few and small: one for each cause."""

from collections.abc import Callable
from itertools import count
from pathlib import Path

from gradwatch._core.causes import Cause
from gradwatch._core.records import Notice
from gradwatch._reporting.failures import tolerated
from gradwatch._reporting.folders import Folder

MOST_BUNDLES = 8
SCRIPT = "repro.py"
REPRODUCE = "reproduce: "


class Bundles:
    def __init__(self, folder: Folder, allows_data: bool) -> None:
        self._folder = folder
        self._allows_data = allows_data
        self._lines: dict[object, str] = {}

    def write(self, cause: Cause, step: int, rank: int | None) -> list[str]:
        """Returns the line, if any, that tells the user how to reproduce this cause."""
        if cause.write_bundle is None:
            return []
        key = cause.operation, cause.location

        def refuse(notice: Notice) -> None:
            self._lines[key] = f"no repro bundle: {notice.strip()}"

        if key not in self._lines:
            with tolerated("writing it", "", refuse):
                self._lines[key] = self._write(cause.write_bundle, f"step_{step}" + (f"_rank_{rank}" if rank else ""))
        return [self._lines[key]]

    def _write(self, write: Callable[[Path, bool], None], stem: str) -> str:
        if len(self._folder.find(f"step_*/{SCRIPT}")) >= MOST_BUNDLES:
            return f"no repro bundle: this directory already holds {MOST_BUNDLES}"
        folders = (self._folder / (f"{stem}_{number}" if number > 1 else stem) for number in count(1))
        folder = next(folder for folder in folders if not folder.exists())
        with folder.filling() as directory:
            write(directory, self._allows_data)
        return REPRODUCE + folder.how_to_run(SCRIPT)
