"""The runs of one process, from its first optimizer to its exit."""

import atexit
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from typing import Any, NoReturn

from gradwatch._core.errors import contained
from gradwatch._core.monitor import Monitor
from gradwatch._core.options import Options
from gradwatch._core.patch import patch
from gradwatch._core.policy import logger
from gradwatch._core.records import GradientError, Notice
from gradwatch._core.runs import Origin, Run, Running
from gradwatch._core.watch import Watch
from gradwatch._reporting import end_tracked_runs, open_logs
from gradwatch._run import ending
from gradwatch._run.board import Board
from gradwatch._run.job import Job
from gradwatch._run.quota import MOST_IDLE_PASSES, Quota, QuotaSchedule

MOST_RUNS = 100
MOST_SHORT_RUNS = 10
SHORT_RUN = 20  # updates; a script that keeps making models for fewer is no sweep


class Process:
    """Implements `runs.Runs`."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self.options = Options.parse(job.options)
        self._board = Board(job.board, job.options["log_dir"])
        self._discoveries: dict[str, Any] = {}
        self._inherited: list[Run[Watch]] = []
        self.open: list[Run[Watch]] = []
        self._reset()
        self._exit: BaseException | None = None
        patch(threading, "excepthook", self._on_thread_error)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._after_fork)

    def _reset(self) -> None:
        self._lock = threading.RLock()
        self._quota = Quota(self._job.steps) if self._job.steps else None
        self._lengths: list[int] = []
        """The updates of each finished run."""
        self._spare_log_dirs: list[str] = []
        self._said: set[str] = set()
        self._awaits_exit = False
        self._is_exiting = False
        self._is_full = False
        self._has_failed = False
        self.is_first_rank = True

    def _after_fork(self) -> None:
        """Most forks are a loader's workers, so the parent's hooks come off only if this process trains too."""
        for run in self.open:
            run.monitor.output = None
            run.monitor.bundles = None
            run.monitor.after_update = None
        self._inherited += self.open
        self.open = []
        self._reset()

    def discovery(self, module: str) -> Any:
        """None if it cannot be had."""
        with self.guard():
            if module not in self._discoveries:
                self._discoveries[module] = None
                self._discoveries[module] = import_module(module).Discovery(self)
        return self._discoveries[module]

    @contextmanager
    def guard(self) -> Iterator[None]:
        with self._lock, contained("finding the script's model", self._say):
            yield

    def _say(self, notice: Notice) -> None:
        self.explain(str(notice))
        self._has_failed = True
        if self.open:
            self.open[-1].monitor.notice(notice)
        elif notice.key not in self._said:
            self._said.add(notice.key)
            logger.warning("gradwatch: %s", notice)

    def explain(self, reason: str) -> None:
        if reason not in self._said and not self._has_failed:
            self._said.add(reason)
            self._board.post_reason(reason)

    def has_room(self) -> bool:
        lengths = self._lengths + [run.updates for run in self.open]
        short_runs = sum(length < SHORT_RUN for length in lengths)
        if len(lengths) >= MOST_RUNS or short_runs >= MOST_SHORT_RUNS:
            self._is_full = True
        if not self._is_full:
            return True
        if self.open:
            self.open[-1].monitor.notice(
                "the script keeps making new models, so later ones get no result of their own."
            )
        return False

    def start(self, make: Callable[[Callable[[int | None], Monitor]], Running], origin: Origin) -> Run[Running]:
        while self._inherited:
            self._inherited.pop().watch.abandon()
        monitors = []

        def open_monitor(rank: int | None) -> Monitor:
            monitor = Monitor(self.options, rank)
            if self._quota:
                monitor.schedule = QuotaSchedule(self.options, self._quota)
                monitor.is_thorough = True
            monitors.append(monitor)
            return monitor

        run = Run(make(open_monitor), monitors[0], origin)
        run.monitor.after_update = partial(self._after_update, run)
        self.open.append(run)
        self.is_first_rank = not run.monitor.rank
        self.explain("the script made an optimizer, but ran no backward pass.")
        self._finish_at_exit()
        return run

    def open_logs(self, run: Run[Watch]) -> None:
        if run.log_dir:
            return
        if run.monitor.rank:  # it writes only bundles
            run.log_dir = self._job.options["log_dir"]
        else:
            run.log_dir = self._spare_log_dirs.pop() if self._spare_log_dirs else self._board.claim_log_dir()
        open_logs(run.monitor, run.log_dir)
        self._post_progress()

    def discard(self, run: Run[Watch]) -> None:
        self.open.remove(run)
        if run.monitor.output and run.log_dir:
            self._spare_log_dirs.append(run.log_dir)
            run.monitor.output.close()
        run.watch.abandon()

    def finish(self, run: Run[Watch], error: BaseException | None = None) -> None:
        self.open.remove(run)
        run.monitor.after_update = None
        if run.log_dir:
            self._lengths.append(run.updates)
        run.watch.finish(error)

    def finish_all(self, error: BaseException | None) -> None:
        for run in list(self.open):
            run.monitor.prints_summary = not self._job.steps and os.getpid() != self._job.command  # the report follows
            try:
                with self.guard():
                    self.finish(run, error)
            except GradientError as alert:  # from a last check, under on_alert="raise"
                ending.say(str(alert))

    def note_backward(self, idle_passes: int) -> None:
        if self._quota and (idle_passes > MOST_IDLE_PASSES or (self._has_failed and not self.open)):
            self._stop()

    def _after_update(self, run: Run[Watch]) -> None:
        run.updates += 1
        if self._quota:
            self._quota.note_update(self.open)
            self._post_progress()
            if self._quota.is_met:
                self._stop()

    def _post_progress(self, is_done: bool = False, has_exited: bool = False) -> None:
        if self._quota:
            self._board.post_progress(self._quota.progress(self.open)._replace(is_done=is_done, has_exited=has_exited))

    def _stop(self) -> NoReturn:
        """Raises nothing, which the script might catch. The command ends every process once all have got here."""
        assert self._quota is not None
        for run in self.open:
            self._quota.say_what_is_missing(run)
        self.finish_all(None)
        end_tracked_runs(self._say)
        ending.flush_streams()
        self._post_progress(is_done=True)
        while os.path.isdir(self._job.board) and ending.is_alive(self._job.command):
            time.sleep(0.2)
        if os.getpid() == self._job.command:
            threading.Event().wait()
        ending.exit_now(0)

    def _finish_at_exit(self) -> None:
        # The last handler to be registered runs first, and a watch has one of its own, which knows of no exit code.
        atexit.unregister(self._on_exit)
        atexit.register(self._on_exit)
        if self._awaits_exit or os.getpid() == self._job.command:
            return
        self._awaits_exit = True
        patch(sys, "exit", self._on_sys_exit)
        patch(os, "_exit", self._on_os_exit)  # how a fork of multiprocessing's ends
        is_main = threading.current_thread() is threading.main_thread()
        if multiprocessing.current_process().daemon and is_main and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, self._on_terminate)  # how a pool's worker ends

    def note_exit(self, error: BaseException) -> None:
        self._exit = error

    def _on_exit(self) -> None:
        self._is_exiting = True
        self.finish_all(getattr(sys, "last_value", None) or self._exit)
        self._post_progress(has_exited=True)

    def _on_thread_error(self, proceed: Callable[[Any], None], failure: Any) -> None:
        for run in self.open:
            if run.thread is failure.thread and not isinstance(failure.exc_value, GradientError | SystemExit):
                run.monitor.crash = failure.exc_type.__name__
        proceed(failure)

    def _on_sys_exit(self, proceed: Callable[..., None], code: object = None) -> None:
        self._exit = SystemExit(code)
        proceed(code)

    def _on_os_exit(self, proceed: Callable[[int], None], status: int) -> None:
        try:
            if self._awaits_exit:
                self._exit = SystemExit(status)
                self._on_exit()
        finally:
            proceed(status)

    def _on_terminate(self, number: int, _: object) -> None:
        if self._is_exiting:
            return
        try:
            self._on_exit()
        finally:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
