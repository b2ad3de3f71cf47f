"""What every process of one `gradwatch run` is told, through the environment."""

import json
import os
import subprocess
import sys
from typing import Any, NamedTuple

from gradwatch._run.tripwires import VARIABLE

_STARTUP = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")


class Job(NamedTuple):
    options: dict[str, Any]
    """The keywords of `gradwatch.watch`, always with a `log_dir`."""
    steps: int | None
    board: str
    command: int
    """The process that reports."""

    @classmethod
    def decode(cls, text: str) -> "Job":
        return cls(*json.loads(text))

    def encode(self) -> str:
        return json.dumps(self)

    def pass_to_children(self) -> None:
        os.environ[VARIABLE] = self.encode()
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [_STARTUP, os.environ.get("PYTHONPATH")]))


def settled(options: dict[str, Any]) -> dict[str, Any]:
    """The options with their `log_dir`, or a ValueError. Another process does the work, since it imports NumPy."""
    code = f"import sys; sys.path = sys.argv[1:]; import {__name__} as job; job._print_log_dir()"
    command = [sys.executable, "-c", code, *sys.path]
    done = subprocess.run(command, input=json.dumps(options), capture_output=True, text=True)
    if done.returncode:
        raise ValueError(done.stderr.strip())
    return {**options, "log_dir": json.loads(done.stdout.splitlines()[-1])}


def _print_log_dir() -> None:
    from gradwatch._api import parse_options
    from gradwatch._reporting import new_run_directory
    from gradwatch._reporting.folders import is_url, open_folder

    options = json.load(sys.stdin)
    log_dir = options.get("log_dir") or new_run_directory()
    try:
        parse_options(options)
        folder = open_folder(log_dir).pinned()  # the script may change its directory
    except (TypeError, ValueError, ImportError, RuntimeError) as error:
        sys.exit(str(error))
    print(json.dumps(log_dir if is_url(log_dir) else str(folder)))
