"""A temporary folder in which the processes of one `gradwatch run` tell each other what they are doing."""

import json
import os
import posixpath
import time
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import NamedTuple


class Progress(NamedTuple):
    """Of one process, under `--steps`."""

    checked: int
    wanted: int
    unused_optimizers: int
    is_done: bool = False
    """It has checked enough, and waits for the end."""
    has_exited: bool = False
    time: float = 0.0


class Board:
    """A child may outlive the folder, or run on another machine. Then it still writes its logs, and tells nobody."""

    def __init__(self, folder: str, log_dir: str) -> None:
        self._folder = Path(folder)
        self._log_dir = log_dir

    def claim_log_dir(self) -> str:
        """The first run gets the log directory itself, and the others a folder in it."""
        for number in count(1):
            try:
                (self._folder / f"run-{number}").touch(exist_ok=False)
            except FileExistsError:
                continue
            except OSError:
                break
            return self._log_dir_of(number)
        return posixpath.join(self._log_dir, f"run-{os.urandom(4).hex()}")

    def log_dirs(self) -> list[str]:
        return [self._log_dir_of(number) for number, _ in enumerate(self._folder.glob("run-*"), 1)]

    def _log_dir_of(self, number: int) -> str:
        return self._log_dir if number == 1 else posixpath.join(self._log_dir, f"run-{number}")

    def post_progress(self, progress: Progress) -> None:
        self._post("progress", progress._replace(time=time.time()))

    def progress(self) -> list[Progress]:
        return [Progress(*json.loads(file.read_text())) for file in self._folder.glob("progress-*")]

    def post_reason(self, reason: str) -> None:
        """Why this process has checked nothing."""
        self._post("reason", reason)

    def reasons(self) -> list[str]:
        return sorted({json.loads(file.read_text()) for file in self._folder.glob("reason-*")})

    def _post(self, topic: str, value: object) -> None:
        draft = self._folder / f"draft-{os.getpid()}"
        with suppress(OSError):
            draft.write_text(json.dumps(value))
            draft.replace(self._folder / f"{topic}-{os.getpid()}")
