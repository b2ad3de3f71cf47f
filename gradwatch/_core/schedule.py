"""Decides which steps are checked, and keeps account of the time that takes."""

import math
import random
import time
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager

from gradwatch._core.novelty import Chance, Novelty
from gradwatch._core.options import Options

STARTUP_SECONDS = 5.0  # most wrong gradients are wrong from the start, so early checks are worth more
ROUTINE_SHARE = 0.7  # of those seconds; the rest is kept for what is new and expected at a known step
LONGEST_DELAY = 16  # steps, drawn at random so that checks do not fall in with a rhythm of the loop
REMEMBERED_SHAPES = 1024
LARGEST_OVERHEAD = 10.0
HEADROOM = 0.7  # for costs that no timer sees: a recording makes training fault in fresh memory, and cools its caches


class Schedule:
    """The first step is checked, then steps ever further apart, and those that are expected to do something new."""

    def __init__(self, options: Options, clock: Callable[[], float] = time.perf_counter) -> None:
        self.novelty = Novelty()
        self.follows_novelty = True
        self.agreed_step: float | None = None
        """In a distributed run: the next step to check, since ranks cannot each follow their own clock."""
        self.is_planned = True
        """A check is due for a reason that all ranks know. That lasts until `checked` is called."""
        self._interval = options.every_n_steps
        self._budget = options.budget
        self._clock = clock
        self._random = random.Random(0)
        self._started: float | None = None
        self._spent = {"check": 0.0, "sentinel": 0.0}
        self._earlier = {"training": 0.0, "own": 0.0}
        self._timing: str | None = None
        self._spent_at_last_check = 0.0
        self._last_cost = 0.0
        self._first_checked = 0
        self._last_checked: int | None = None
        self._next_early_step = 0
        self._affordable_since: int | None = None
        self._delay = 0
        self._shapes: set[Hashable] = set()

    def due(self, step: int, shapes: Hashable = None) -> bool:
        """Whether to check this step."""
        if self._started is None:
            self._started = self._clock()
        if not self.is_planned:
            if self._interval:
                self.is_planned = step % self._interval == 0
            elif self.agreed_step is not None:
                self.is_planned = step >= self.agreed_step
            else:
                self.is_planned = self._is_routine(step, shapes)
        if self.is_planned and len(self._shapes) < REMEMBERED_SHAPES:
            self._shapes.add(shapes)
        return self.is_planned or self.expects_news(step)

    def expects_news(self, step: int) -> bool:
        """Whether the step may do what no check has seen, and the budget allows for finding out."""
        if not (self.follows_novelty and self.novelty.awaits_any) or self._is_in_debt:
            return False
        chance = self.novelty.chance_at(step)
        if chance is Chance.POSSIBLE:
            return self._balance() + ROUTINE_SHARE * STARTUP_SECONDS >= self._last_cost
        return chance is Chance.LIKELY

    @property
    def is_overspent(self) -> bool:
        """Whether checks must wait. Those that `every_n_steps` asks for never do."""
        return not self._interval and self._is_in_debt

    @property
    def _is_in_debt(self) -> bool:
        return self._balance() < -STARTUP_SECONDS

    def demand(self) -> None:
        """Makes the next step a checked one."""
        self.is_planned = True

    def checked(self, step: int) -> None:
        """May be called for each update of the step."""
        cost = self._spent["check"] - self._spent_at_last_check
        self._spent_at_last_check = self._spent["check"]
        was_planned = self.is_planned
        self.is_planned = False
        if step == self._last_checked:
            self._last_cost += cost
            return
        if self._last_checked is None or step < self._last_checked:  # a resumed run starts at any step
            self._first_checked = self._last_checked = self._next_early_step = step
        if step >= self._next_early_step:
            age = step - self._first_checked
            self._next_early_step = step + max(1, age - self._random.randint(0, age // 3))
        self._delay = self._random.randint(0, min((step - self._last_checked) // 4, LONGEST_DELAY))
        self._affordable_since = None
        self._last_cost = cost
        self._last_checked = step
        self.novelty.count_check(step, was_planned)

    def forecast(self, step: int) -> float:
        """The step at which the next check becomes affordable, if steps go on at their mean pace."""
        per_step = max(self._earned() / (step - self._first_checked + 1), 1e-12)
        affordable = step + (self._last_cost - self._balance()) / per_step
        early = max(self._next_early_step, affordable - ROUTINE_SHARE * STARTUP_SECONDS / per_step)
        return max(step + 1, math.ceil(min(affordable + self._delay, early)))

    def _earned(self) -> float:
        earned = HEADROOM * self._budget * self._training_seconds
        # The sentinel is paid from the same budget, but on a tiny model it must not starve the checks.
        return max(earned - self._spent["sentinel"], earned / 4)

    def _balance(self) -> float:
        return self._earned() - self._spent["check"]

    def _is_routine(self, step: int, shapes: Hashable) -> bool:
        balance = self._balance()
        if shapes not in self._shapes and len(self._shapes) < REMEMBERED_SHAPES:
            return balance + STARTUP_SECONDS >= self._last_cost / 2
        if step >= self._next_early_step and balance + ROUTINE_SHARE * STARTUP_SECONDS >= self._last_cost:
            return True
        if self._affordable_since is None and balance >= self._last_cost:
            self._affordable_since = step
        return self._affordable_since is not None and step >= self._affordable_since + self._delay

    def start_timing(self, account: str) -> float | None:
        """Charges the time until `stop_timing` to "check" or "sentinel". When nested, the outer one pays."""
        if self._timing or self._started is None:
            return None
        self._timing = account
        return self._clock()

    def stop_timing(self, start: float | None) -> None:
        if start is not None and self._timing:
            self._spent[self._timing] += self._clock() - start
            self._timing = None

    @contextmanager
    def timing(self, account: str) -> Iterator[None]:
        start = self.start_timing(account)
        try:
            yield
        finally:
            self.stop_timing(start)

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
