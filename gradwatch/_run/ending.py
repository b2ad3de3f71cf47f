"""Last words and last acts, which must work whatever the script has done to its streams and its children."""

import os
import signal
import sys
from contextlib import suppress
from pathlib import Path
from typing import TextIO

exit_now = os._exit  # as it is before any patch

_CLEANERS = (b"resource_tracker", b"torch_shm_manager")  # they free shared memory once the others have gone


def flush_streams() -> None:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with suppress(Exception):  # it may be None, closed, or an object of the script's
            stream.flush()  # type: ignore[union-attr]


def standard_error() -> TextIO:
    return open(2, "w", errors="backslashreplace", closefd=False)


def say(text: str) -> None:
    with suppress(OSError), standard_error() as stream:
        print(text, file=stream)


def is_alive(process: int) -> bool:
    if sys.platform == "win32":  # where any signal kills
        return True
    try:
        os.kill(process, 0)
    except OSError:
        return False
    return True


def kill_children() -> None:
    """With no chance to handle it: a trainer answers SIGTERM by writing a checkpoint."""
    import multiprocessing

    for child in _descendants():
        with suppress(OSError):
            os.kill(child, signal.SIGKILL)
    for worker in multiprocessing.active_children():  # for a system without /proc
        worker.kill()


def _descendants() -> list[int]:
    children: dict[int, list[int]] = {}
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError, IndexError):
            parent = int((folder / "stat").read_bytes().rpartition(b")")[2].split()[1])
            children.setdefault(parent, []).append(int(folder.name))
    family = [os.getpid()]
    for member in family:
        family += children.get(member, [])
    return [member for member in family[1:] if not _is_cleaner(member)]


def _is_cleaner(process: int) -> bool:
    try:
        command = Path(f"/proc/{process}/cmdline").read_bytes()
    except OSError:
        return False
    return any(name in command for name in _CLEANERS)
