"""Decides when pictures are drawn, and has them drawn beside training."""

import math
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

from gradwatch._numerics.verdict import Verdict
from gradwatch._reporting.events import Picture
from gradwatch._reporting.heat_map import HeatMap
from gradwatch._reporting.text import printable

ROUTINE_SECONDS = 60.0  # a shorter run that is healthy draws once, as it closes
URGENT_SECONDS = 10.0
TIME_SHARE = 0.0005  # drawing holds the GIL, so its time is training's loss
GROWTH = 0.05  # of the run's age between two heat maps: about 200 of them in a month
MOST_URGENT = 8

_Job = tuple[int, str, Callable[[], Picture]]
_Drawn = tuple[list[tuple[int, str, Picture]], float]


class Pictures:
    """Its thread only draws, and ends with each batch. Writing and accounting stay with the caller's thread."""

    def __init__(
        self, write: Callable[[int, str, Picture], None], charge: Callable[[float], None], started: float
    ) -> None:
        self.heat_map = HeatMap()
        self._write, self._charge = write, charge
        self._started = self._last_drawn = started
        self._due = started + ROUTINE_SECONDS
        self._step: int | None = None
        self._stale = False
        self._urgent = 0
        self._faults: list[tuple[int, Verdict]] = []
        self._drawing: tuple[ThreadPoolExecutor, Future[_Drawn]] | None = None

    def mark(self, step: int, by_parameter: Mapping[str, float]) -> None:
        self.heat_map.mark(step, by_parameter)
        self.reach(step)

    def reach(self, step: int) -> None:
        """Training has come this far, checked or not."""
        if self._step is None:
            self.heat_map.reach(step)
        self._step, self._stale = max(step, self._step or 0), True

    def show_soon(self, step: int, fault: Verdict | None) -> None:
        """For a new cause of alerts: someone is about to look."""
        if self._urgent < MOST_URGENT:
            self._urgent += 1
            self._due = min(self._due, self._last_drawn + URGENT_SECONDS)
            if fault:
                self._faults.append((step, fault))

    def tend(self, now: float) -> None:
        """Called on every step. It never waits for a picture."""
        if self._drawing:
            if self._drawing[1].done():
                self._collect()
        elif now >= self._due and self._stale:
            self._last_drawn, self._due = now, math.inf  # where it stays if drawing fails
            pool = ThreadPoolExecutor(1, "gradwatch-pictures")
            self._drawing = pool, pool.submit(_draw, self._take_jobs())
            pool.shutdown(wait=False)

    def close(self) -> None:
        """The caller's clock covers this."""
        self._charge = lambda seconds: None
        self._collect()
        if self._stale:
            for each in _draw(self._take_jobs())[0]:
                self._write(*each)

    def _collect(self) -> None:
        if not self._drawing:
            return
        (pool, future), self._drawing = self._drawing, None
        pool.shutdown()
        pictures, seconds = future.result()
        self._charge(seconds)
        pause = max(ROUTINE_SECONDS, seconds / TIME_SHARE, GROWTH * (self._last_drawn - self._started))
        self._due = min(self._due, self._last_drawn + pause)
        for each in pictures:
            self._write(*each)

    def _take_jobs(self) -> list[_Job]:
        assert self._step is not None
        faults, self._faults, self._stale = self._faults, [], False
        self.heat_map.reach(self._step)
        if not (grid := self.heat_map.grid()):
            return []
        # Late, since it is slow; and on this thread, since an import from another can break a loop over sys.modules.
        from gradwatch._reporting import drawing

        jobs: list[_Job] = [(self._step, "heat_map", partial(drawing.heat_map, grid))]
        for step, fault in faults:
            jobs.append((step, f"scatter/{printable(fault.parameter)}", partial(drawing.scatter, fault, step)))
        return jobs


def _draw(jobs: list[_Job]) -> _Drawn:
    start = time.thread_time()
    pictures = [(step, tag, draw()) for step, tag, draw in jobs]
    return pictures, time.thread_time() - start
