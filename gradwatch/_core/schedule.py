"""Decides which steps are checked, and keeps account of the time that takes."""

import math
import time
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager

from gradwatch._core.options import Options

STARTUP_SECONDS = 5.0  # most wrong gradients are wrong from the start, so early checks are worth more
REMEMBERED_SHAPES = 1024
LARGEST_OVERHEAD = 10.0
HEADROOM = 0.7  # for costs that no timer sees: a recording makes training fault in fresh memory, and cools its caches


class Schedule:
    def __init__(self, options: Options, clock: Callable[[], float] = time.perf_counter) -> None:
        self._interval, self._budget, self._clock = options.every_n_steps, options.budget, clock
        self._started: float | None = None
        self._spent = {"check": 0.0, "sentinel": 0.0}
        self._earlier = {"training": 0.0, "own": 0.0}
        self._timing: str | None = None
        self._spent_at_last_check = self._last_cost = 0.0
        self._first_step = self._next_early_step = 0
        self._last_checked: int | None = None
        self._owed = True
        self._shapes: set[Hashable] = set()
        self.agreed_step: float | None = None
        """In a distributed run: the next step to check, since ranks cannot each follow their own clock."""

    def due(self, step: int, shapes: Hashable = None) -> bool:
        """Whether to check this step. A check stays due until `checked` is called."""
        if self._started is None:
            self._started, self._first_step = self._clock(), step
        if not self._owed:
            if self._interval:
                self._owed = step % self._interval == 0
            else:
                self._owed = self._affordable(step, shapes) if self.agreed_step is None else step >= self.agreed_step
        if self._owed and len(self._shapes) < REMEMBERED_SHAPES:
            self._shapes.add(shapes)
        return self._owed

    def demand(self) -> None:
        """Makes the next step a checked one."""
        self._owed = True

    def checked(self, step: int) -> None:
        earlier_optimizers = self._last_cost if step == self._last_checked else 0.0
        self._owed, self._last_checked = False, step
        self._last_cost = earlier_optimizers + self._spent["check"] - self._spent_at_last_check
        self._spent_at_last_check = self._spent["check"]
        self._next_early_step = step + max(1, step - self._first_step)

    def forecast(self, step: int) -> float:
        """The step at which the next check becomes affordable, if steps go on at their mean pace."""
        per_step = self._earned() / (step - self._first_step + 1)
        wait = (self._last_cost + self._spent["check"] - self._earned()) / max(per_step, 1e-12)
        early = max(self._next_early_step, step + wait - STARTUP_SECONDS / max(per_step, 1e-12))
        return max(step + 1, math.ceil(min(step + wait, early)))

    def _earned(self) -> float:
        earned = HEADROOM * self._budget * self._training_seconds
        # The sentinel is paid from the same budget, but on a tiny model it must not starve the checks.
        return max(earned - self._spent["sentinel"], earned / 4)

    def _affordable(self, step: int, shapes: Hashable) -> bool:
        balance = self._earned() - self._spent["check"]
        new_shapes = shapes not in self._shapes and len(self._shapes) < REMEMBERED_SHAPES
        if new_shapes or step >= self._next_early_step:
            balance += STARTUP_SECONDS
        return balance >= self._last_cost * (0.5 if new_shapes else 1)

    @contextmanager
    def timing(self, account: str) -> Iterator[None]:
        """Charges the enclosed time to "check" or "sentinel". When nested, the outer one pays."""
        if self._timing or self._started is None:
            yield
            return
        start = self._clock()
        try:
            self._timing = account
            yield
        finally:
            self._timing = None
            self._spent[account] += self._clock() - start

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Inside `timing`: the enclosed time is the training's own, such as a wait for its device."""
        start = self._clock()
        try:
            yield
        finally:
            if self._timing:
                self._spent[self._timing] -= self._clock() - start

    def charge(self, seconds: float, account: str = "check") -> None:
        """For work that is timed elsewhere."""
        self._spent[account] += seconds

    @property
    def _training_seconds(self) -> float:
        return 0.0 if self._started is None else max(self._clock() - self._started - sum(self._spent.values()), 0.0)

    @property
    def own_seconds(self) -> float:
        return self._earlier["own"] + sum(self._spent.values())

    @property
    def training_seconds(self) -> float:
        return self._earlier["training"] + self._training_seconds

    @property
    def overhead(self) -> float:
        """gradwatch's time over training's own, so far."""
        # On a run of a few milliseconds the ratio means nothing, so it stops at LARGEST_OVERHEAD.
        return self.own_seconds / max(self.training_seconds, self.own_seconds / LARGEST_OVERHEAD, 1e-9)

    def state_dict(self) -> dict[str, float]:
        return {"training": self.training_seconds, "own": self.own_seconds}

    def load_state_dict(self, state: Mapping[str, float]) -> None:
        """A resume may be on other hardware or software, so it gets the start-up allowance again."""
        self._earlier = {"training": float(state["training"]), "own": float(state["own"])}
