"""`--steps`: decides what is checked, and when that is enough."""

import time
from collections.abc import Hashable, Sequence

from gradwatch._core.optimizer_log import OptimizerLog
from gradwatch._core.options import Options
from gradwatch._core.runs import Run
from gradwatch._core.schedule import Schedule
from gradwatch._core.watch import Watch
from gradwatch._run.board import Progress

PATIENCE = 100  # updates of each of the others, for which an optimizer that owes some is awaited
CHECKED_PATIENCE = 10  # those that are checked while one has never stepped: a target network's never will
FIRST_STEP_SECONDS = 30.0  # of unchecked training after those
FIRST_STEP_UPDATES = 2000
SPARE_UPDATES = 20  # for those that cannot be checked, as while a loss scaler finds its scale
MOST_IDLE_PASSES = 1024  # backward passes without an update


class Quota:
    def __init__(self, steps: int) -> None:
        self.wants_checks = True
        self.is_met = False
        self._steps = steps
        self._updates = 0
        self._checked_updates = 0
        self._checked_until = time.monotonic()
        self._last_turns: dict[OptimizerLog, tuple[int, int]] = {}
        """Each optimizer's own count of updates, and the count of all when it got there."""

    def note_update(self, runs: Sequence[Run[Watch]]) -> None:
        self._updates += 1
        if self.wants_checks:
            self._checked_updates += 1
            self._checked_until = time.monotonic()
        logs = _logs(runs)
        for log in logs:
            if log not in self._last_turns or self._last_turns[log][0] != log.updates:
                self._last_turns[log] = log.updates, self._updates
        owing = [log for log in logs if log.checked_updates < self._steps and log.updates < self._steps + SPARE_UPDATES]
        others = max(len(logs) - len(owing), 1)
        awaits_next = not logs or any(self._updates - self._last_turns[log][1] <= PATIENCE * others for log in owing)
        self.wants_checks = awaits_next or self._updates <= CHECKED_PATIENCE * others
        is_endless = self._checked_updates > PATIENCE * others * (self._steps + 1)  # new optimizers keep coming
        self.is_met = is_endless or not (awaits_next or self._awaits_first_step(runs, others))

    def _awaits_first_step(self, runs: Sequence[Run[Watch]], others: int) -> bool:
        if not any(run.unused_optimizers() for run in runs):
            return False
        if any(run.monitor.rank is not None for run in runs):  # all ranks must decide alike, so no clock may
            return self._updates <= PATIENCE * others
        is_in_time = time.monotonic() - self._checked_until < FIRST_STEP_SECONDS
        return is_in_time and self._updates <= FIRST_STEP_UPDATES * others

    def progress(self, runs: Sequence[Run[Watch]]) -> Progress:
        logs = _logs(runs)
        checked = sum(min(log.checked_updates, self._steps) for log in logs)
        return Progress(checked, self._steps * max(len(logs), 1), sum(len(run.unused_optimizers()) for run in runs))

    def say_what_is_missing(self, run: Run[Watch]) -> None:
        for log in _logs([run]):
            if log.checked_updates < self._steps:
                run.monitor.notice(
                    f"--steps {self._steps} ended with {log.checked_updates} of the {log.updates} updates of "
                    f"{log.label} checked. If it steps rarely, run without --steps."
                )
        for name in run.unused_optimizers():
            run.monitor.notice(
                f"--steps ended before the script's {name} had stepped. If it starts late, run without --steps."
            )


class QuotaSchedule(Schedule):
    """Checks every step for as long as the quota wants."""

    def __init__(self, options: Options, quota: Quota) -> None:
        super().__init__(options)
        self._quota = quota
        self.follows_novelty = False

    def due(self, step: int, shapes: Hashable = None) -> bool:
        if self._quota.wants_checks:
            self.demand()
        return super().due(step, shapes)


def _logs(runs: Sequence[Run[Watch]]) -> list[OptimizerLog]:
    return [log for run in runs for log in run.monitor.optimizers.values() if log.updates]
