"""The process that `gradwatch run` starts as: it runs the script, and ends with one report for all processes."""

import atexit
import os
import shutil
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TextIO

from gradwatch._core.patch import patch
from gradwatch._run import ending, script, tripwires
from gradwatch._run.board import Board, Progress
from gradwatch._run.job import Job

Report = Callable[[Sequence[str], TextIO], int]
"""Prints the report of the runs in these log directories, and returns its exit status."""

STOPPED = 1
UNCHECKED = 3
POLLING_SECONDS = 0.1
PROGRESS_SECONDS = 15.0
STALL_SECONDS = 120.0  # a process that checks nothing for this long may be waiting for one that is done


class Command:
    def __init__(self, options: dict[str, Any], steps: int | None, report: Report) -> None:
        self._job = Job(options, steps, tempfile.mkdtemp(prefix="gradwatch-"), os.getpid())
        self._board = Board(self._job.board, options["log_dir"])
        self._report = report
        self._error: BaseException | None = None
        self._ending = threading.RLock()
        self._status: int | None = None

    def run(self, target: str, is_module: bool, arguments: list[str]) -> int:
        """Whatever the script raises goes on to the interpreter."""
        atexit.register(self._at_exit)  # the first, so it runs after the script's threads, handlers and children
        patch(os, "_exit", self._on_os_exit)
        if self._job.steps:
            # The process that frees what killed workers held would warn of a leak, below the report.
            quiet = "ignore:::multiprocessing.resource_tracker"
            os.environ["PYTHONWARNINGS"] = ",".join(filter(None, [os.environ.get("PYTHONWARNINGS"), quiet]))
            threading.Thread(target=self._await_quota, name="gradwatch-steps", daemon=True).start()
        self._job.pass_to_children()
        tripwires.lay(self._job.encode())
        try:
            script.execute(target, is_module, arguments)
        except BaseException as error:
            self._note(error)
            if _is_stop(error):
                return STOPPED
            script.hide_our_frames(error)
            raise
        return 0

    def _note(self, error: BaseException) -> None:
        if isinstance(error, SystemExit) and not error.code:
            return
        self._error = error
        if process := tripwires.tripped():
            process.note_exit(error)

    def _at_exit(self) -> None:
        if os.getpid() == self._job.command:
            status = self._report_once()
            is_status_right = status == 0 and self._error is None
            if self._job.steps and not is_status_right and not isinstance(self._error, KeyboardInterrupt):
                ending.exit_now(status)

    def _on_os_exit(self, proceed: Callable[[int], None], status: int) -> None:
        try:
            if os.getpid() == self._job.command:
                self._note(SystemExit(status))
                reported = self._report_once()
                if self._job.steps:
                    status = reported
        finally:
            proceed(status)

    def _await_quota(self) -> None:
        started = time.monotonic()
        next_line = PROGRESS_SECONDS
        while not _are_done(progress := self._board.progress()):
            time.sleep(POLLING_SECONDS)
            if self._status is not None:
                return
            if (waited := time.monotonic() - started) >= next_line:
                next_line = waited + max(PROGRESS_SECONDS, waited / 4)
                if os.environ.get("RANK", "0") == "0":
                    ending.say(f"gradwatch: {_in_words(progress)} after {waited:.0f} s")
        with self._ending:
            try:
                self._report_once()
                os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # the script is about to find its children dead
                ending.kill_children()
            finally:
                ending.exit_now(UNCHECKED if self._status is None else self._status)

    def _report_once(self) -> int:
        """Returns the report's status."""
        with self._ending:
            if self._status is None:
                try:
                    self._status = self._finish_and_report()
                finally:
                    shutil.rmtree(self._job.board, ignore_errors=True)
            return self._status

    def _finish_and_report(self) -> int:
        process = tripwires.tripped()
        if process:
            process.finish_all(self._error)
        ending.flush_streams()
        if log_dirs := self._board.log_dirs():
            with suppress(OSError), ending.standard_error() as stream:
                return self._report(log_dirs, stream)
        elif process and not process.is_first_rank:  # under torchrun, where rank 0 reports
            return 0
        else:
            ending.say(f"gradwatch: nothing was checked: {self._why_nothing_was_checked()}")
        return UNCHECKED

    def _why_nothing_was_checked(self) -> str:
        reasons = [tripwires.failure] if tripwires.failure else self._board.reasons()
        if self._error:
            return " ".join([f"the script ended with {type(self._error).__name__}.", *reasons])
        if reasons:
            return " ".join(reasons)
        if "torch" in sys.modules:
            reason = "the script made no optimizer and ran no backward pass."
        elif "mxnet" in sys.modules:
            reason = "the script made no gluon.Trainer."
        else:
            reason = "the script imported neither torch nor mxnet."
        return (
            f"{reason} Nor did a child process train, unless it runs without gradwatch installed, "
            "on another machine, or with another PYTHONPATH."
        )


def _is_stop(error: BaseException) -> bool:
    if tripwires.tripped() is None:
        return False
    from gradwatch._core.watch import Stop

    return isinstance(error, Stop)


def _are_done(processes: Sequence[Progress]) -> bool:
    is_any_busy = any(
        not (each.is_done or each.has_exited) and time.time() - each.time < STALL_SECONDS for each in processes
    )
    return any(each.is_done for each in processes) and not is_any_busy


def _in_words(processes: Sequence[Progress]) -> str:
    busy = [each for each in processes if not (each.is_done or each.has_exited)]
    if not busy:
        return "waiting for the script to train"
    slowest = min(busy, key=lambda each: each.checked / each.wanted)
    text = f"{slowest.checked} of {slowest.wanted} updates checked"
    if len(busy) > 1:
        text += f" in the slowest of {len(busy)} processes"
    if slowest.checked == slowest.wanted and slowest.unused_optimizers:
        text += ", and still waiting to see whether another optimizer steps,"
    return text
