"""Decides which steps are checked, and keeps account of the time that takes."""

import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager

from gradwatch.options import Options

STARTUP_SECONDS = 3.0  # most wrong gradients are wrong from the start, so early checks are worth more
REMEMBERED_SHAPES = 1024


class Schedule:
    def __init__(self, options: Options, clock: Callable[[], float] = time.perf_counter) -> None:
        self._interval, self._budget, self._clock = options.every_n_steps, options.budget, clock
        self._started: float | None = None
        self._spent = {"check": 0.0, "sentinel": 0.0}
        self._timing = False
        self._spent_at_last_check = self._last_cost = 0.0
        self._first_step = self._next_early_step = 0
        self._owed = True
        self._shapes: set[Hashable] = set()

    def due(self, step: int, shapes: Hashable = None) -> bool:
        """Whether to check this step. A check stays due until `checked` is called."""
        if self._started is None:
            self._started, self._first_step = self._clock(), step
        if not self._owed:
            self._owed = step % self._interval == 0 if self._interval else self._affordable(step, shapes)
        if self._owed and len(self._shapes) < REMEMBERED_SHAPES:
            self._shapes.add(shapes)
        return self._owed

    def checked(self, step: int) -> None:
        earlier_optimizers = 0.0 if self._owed else self._last_cost
        self._owed = False
        self._last_cost = earlier_optimizers + self._spent["check"] - self._spent_at_last_check
        self._spent_at_last_check = self._spent["check"]
        self._next_early_step = step + max(1, step - self._first_step)

    def _affordable(self, step: int, shapes: Hashable) -> bool:
        earned = self._budget * self.training_seconds
        # The sentinel is paid from the same budget, but on a tiny model it must not starve the checks.
        balance = max(earned - self._spent["sentinel"], earned / 4) - self._spent["check"]
        new_shapes = shapes not in self._shapes and len(self._shapes) < REMEMBERED_SHAPES
        if new_shapes or step >= self._next_early_step:
            balance += STARTUP_SECONDS
        return balance >= self._last_cost * (0.5 if new_shapes else 1)

    @contextmanager
    def timing(self, account: str) -> Iterator[None]:
        """Charges the enclosed time to "check" or "sentinel". When nested, the outer one pays."""
        if self._timing:
            yield
            return
        start = self._clock()
        try:
            self._timing = True
            yield
        finally:
            self._timing = False
            self._spent[account] += self._clock() - start

    @property
    def own_seconds(self) -> float:
        return sum(self._spent.values())

    @property
    def training_seconds(self) -> float:
        return 0.0 if self._started is None else max(self._clock() - self._started - self.own_seconds, 0.0)

    @property
    def overhead(self) -> float:
        """gradwatch's time over training's own, so far."""
        return self.own_seconds / max(self.training_seconds, 1e-9)
