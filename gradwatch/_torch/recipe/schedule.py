"""`schedule`: a scheduler whose length does not fit its steps. And `resume`, for one that starts again."""

import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import CosineAnnealingLR, LambdaLR, LRScheduler, OneCycleLR, PolynomialLR

from gradwatch._core import resume
from gradwatch._core.checks import Result
from gradwatch._core.instances import instances_of
from gradwatch._core.monitor import Monitor
from gradwatch._core.records import Notice
from gradwatch._core.stages import RULED_OUT
from gradwatch._torch.model import Model
from gradwatch._torch.recipe.follower import RecipeFollower
from gradwatch._torch.recipe.private import children_of_sequence

if TYPE_CHECKING:
    from gradwatch._torch.update import Update

MOST_SEARCHES = 4
UPDATES_AT_ZERO = 20
LEAST_UPDATES = 10


@dataclass
class _Followed:
    scheduler: "weakref.ref[LRScheduler]"
    length: float | None
    least_epoch: int | None
    """If it is documented to advance with each update: fewer updates between its steps may be meant, as in PPO."""
    starts_late: bool
    position: float
    advances: list[int] = field(default_factory=list)
    """The updates at which it last moved."""


@dataclass
class _Rates:
    """Of one optimizer."""

    optimizer: "weakref.ref[Optimizer]"
    saved: Mapping[str, Any] | None
    updates: int = 0
    """In this attempt."""
    first: list[float] = field(default_factory=list)
    last: float = 0.0
    at_zero: int = 0
    schedulers: list[_Followed] | None = None

    @property
    def total(self) -> int:
        return self.updates + (self.saved["updates"] if self.saved else 0)

    def alive(self) -> list[tuple[_Followed, LRScheduler]]:
        return [(each, scheduler) for each in self.schedulers or () if (scheduler := each.scheduler())]


class Schedules(RecipeFollower):
    def __init__(self, model: Model, monitor: Monitor) -> None:
        super().__init__(model, monitor)
        self._rates: dict[str, _Rates] = {}
        self._saved: Mapping[str, Any] = {}
        self._saved_step: int | None = None
        self._searches = 0
        self._has_spoken = False

    def state_dict(self) -> dict[str, Any]:
        saved = {}
        for label, rates in self._rates.items():
            if optimizer := rates.optimizer():
                saved[label] = {
                    "updates": rates.total,
                    "rate": _rate_of(optimizer),
                    "first_rates": list(rates.saved["first_rates"] if rates.saved else rates.first),
                    "positions": _positions(rates),
                }
        return {"rates": saved}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._rates = {}
        self._saved = state.get("rates", {})
        self._saved_step = state.get("step")

    def suspect(self, update: "Update") -> Iterator[Notice]:
        optimizer = update.optimizer
        if not isinstance(optimizer, Optimizer):
            self.monitor.note_examined({"schedule": "the optimizer is an engine's or a framework's own"})
            return
        if self._saved_step is not None and abs(update.step - self._saved_step) > 1:
            self._saved = {}  # the trainer saved its own state later
        self._saved_step = None
        label = update.label
        rates = self._rates.get(label)
        if rates is None or rates.optimizer() is not optimizer:
            rates = self._rates[label] = _Rates(weakref.ref(optimizer), None if rates else self._saved.get(label))
        if rates.schedulers is None and "initial_lr" in optimizer.param_groups[0] and self._searches < MOST_SEARCHES:
            self._searches += 1
            rates.schedulers = _schedulers_of(optimizer)
        if rates.updates < resume.FIRST_RATES:
            rates.first.append(_rate_of(optimizer))
            if rates.saved:
                yield from _restarted(type(optimizer).__name__, rates, rates.saved)
        if rates.schedulers and not self._has_spoken and isinstance(optimizer.param_groups[0]["lr"], float | int):
            yield from self._follow(rates, _rate_of(optimizer))
        rates.updates += 1

    def _follow(self, rates: _Rates, rate: float) -> Iterator[Notice]:
        rates.at_zero = 0 if rate else rates.at_zero + 1
        for followed, scheduler in rates.alive():
            if scheduler.last_epoch != followed.position:
                followed.position = scheduler.last_epoch
                followed.advances = [*followed.advances[-1:], rates.updates]
            if followed.length and (evidence := _misfit(followed, followed.length, rates, rate > rates.last)):
                yield self._notice(scheduler, followed.length, rates, evidence)
        rates.last = rate

    def _notice(self, scheduler: LRScheduler, length: float, rates: _Rates, evidence: str) -> Notice:
        self._has_spoken = True
        text = (
            f"{type(scheduler).__name__} is laid out for {length:g} steps, and is at its step {scheduler.last_epoch:g} "
            f"after {rates.total} updates. {evidence} Give its length in the unit that it is stepped in: call its "
            "step() once for each update, or count its length in epochs."
        )
        return Notice(text, "schedule", key="schedule")

    def finish(self, failed: bool) -> Result | None:
        if not (failed or self._has_spoken):
            for rates in self._rates.values():
                self._judge_the_end(rates)
        return super().finish(failed)

    def _judge_the_end(self, rates: _Rates) -> None:
        """A schedule in epochs looks like one in updates that lags, until the run ends at just that many updates."""
        for followed, scheduler in rates.alive():
            length = followed.length
            if not length or followed.starts_late:
                continue
            position = scheduler.last_epoch
            ends_here = rates.total >= LEAST_UPDATES and abs(rates.total - length) <= max(1, 0.02 * length)
            is_unused = followed.least_epoch and rates.total >= max(length, LEAST_UPDATES) and not position
            if (ends_here and position < length / 2) or is_unused:
                self.unsaid.append(self._notice(scheduler, length, rates, "The run ended there."))
            fits = position >= 0.9 * min(length, rates.total)
            reason = RULED_OUT if fits else "it steps less often than the optimizer, and may count epochs"
            self.monitor.note_examined({"schedule": reason})


def _misfit(followed: _Followed, length: float, rates: _Rates, is_rising: bool) -> str | None:
    if rates.at_zero >= UPDATES_AT_ZERO and (followed.position >= length or followed.least_epoch):
        return f"The last {rates.at_zero} updates had a learning rate of zero."
    if is_rising and followed.position > 1.25 * length + 1 and rates.updates:
        return "So it is past its end, and the learning rate is rising again."
    if followed.least_epoch and len(followed.advances) == 2:
        pace = followed.advances[1] - followed.advances[0]
        if pace >= followed.least_epoch and length > pace and length % pace == 0:
            return f"It moves once in {pace} updates, and its length is {length / pace:g} times that."
    return None


def _restarted(optimizer: str, rates: _Rates, saved: Mapping[str, Any]) -> Iterator[Notice]:
    rate = rates.first[-1]
    for name, position in _positions(rates).items():
        # A function of the step may add an offset of its own, which only the rate shows.
        is_evident = name != LambdaLR.__name__ or resume.is_other_rate(rate, saved["rate"])
        if is_evident and position <= rates.updates < saved["positions"].get(name, 0) - 1:
            yield resume.restarted_scheduler(name, position, saved["positions"][name])
            return
    yield from resume.restarted_rate(optimizer, saved, rates.updates, rate)


def _positions(rates: _Rates) -> dict[str, float]:
    own = [scheduler for followed, scheduler in rates.alive() if not followed.starts_late]
    return {type(each).__name__: float(each.last_epoch) for each in sorted(own, key=lambda each: each.last_epoch)}


def _rate_of(optimizer: Optimizer) -> float:
    rates = [group.get("lr") for group in optimizer.param_groups]
    return max((float(rate) for rate in rates if isinstance(rate, Real | Tensor)), default=0.0)


def _schedulers_of(optimizer: Optimizer) -> list[_Followed]:
    """A trainer's wrapper shares the groups of the optimizer inside it."""
    found = [
        each
        for each in instances_of(LRScheduler)
        if getattr(getattr(each, "optimizer", None), "param_groups", None) is optimizer.param_groups
        and hasattr(each, "last_epoch")
    ]
    late = [child for each in found for child in children_of_sequence(each)]
    return [_Followed(weakref.ref(each), *_length_of(each), each in late, each.last_epoch) for each in found]


def _length_of(scheduler: LRScheduler) -> tuple[float | None, int | None]:
    """And its `least_epoch`. A subclass may restart or do anything else at its end."""
    if type(scheduler) is OneCycleLR:
        return scheduler.total_steps, 10
    if type(scheduler) is CosineAnnealingLR:
        return scheduler.T_max, None
    if type(scheduler) is PolynomialLR:
        return scheduler.total_iters, None
    if type(scheduler) is LambdaLR:  # as transformers makes them
        return getattr(scheduler.lr_lambdas[0], "keywords", {}).get("num_training_steps"), 100
    return None, None
