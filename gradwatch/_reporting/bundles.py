"""Keeps repro bundles few and small: one for each cause."""

import shlex
import shutil
from itertools import count
from pathlib import Path

from gradwatch._core.causes import Cause
from gradwatch._core.errors import NotCheckable, describe_error

MOST_BUNDLES = 8
MOST_BYTES = 64 * 2**20


class Bundles:
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._lines: dict[object, str] = {}

    def write(self, cause: Cause, step: int, rank: int | None) -> list[str]:
        """Returns the line, if any, that tells the user how to reproduce this cause."""
        if cause.write_bundle is None:
            return []
        key = cause.operation, cause.location
        if key not in self._lines:
            if sum(1 for _ in self._directory.glob("step_*/repro.py")) >= MOST_BUNDLES:
                return [f"no repro bundle: this directory already holds {MOST_BUNDLES}"]
            stem = f"step_{step}" + (f"_rank_{rank}" if rank else "")
            folders = (self._directory / (f"{stem}_{number}" if number > 1 else stem) for number in count(1))
            folder = next(folder for folder in folders if not folder.exists())
            try:
                folder.mkdir(parents=True)
                cause.write_bundle(folder)
                self._lines[key] = f"reproduce: python {shlex.quote(str(_from_here(folder / 'repro.py')))}"
            except Exception as error:
                shutil.rmtree(folder, ignore_errors=True)
                reason = error if isinstance(error, NotCheckable) else describe_error(error)
                self._lines[key] = f"no repro bundle: {reason}"
        return [self._lines[key]]


def _from_here(path: Path) -> Path:
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
