"""`--steps`: decides when enough has been checked. It counts and reads no clock, so that all ranks decide alike."""

from collections.abc import Sequence

from gradwatch._core.optimizer_log import OptimizerLog
from gradwatch._core.runs import Run
from gradwatch._core.watch import Watch

PATIENCE = 100  # updates of the others, for which an optimizer that owes some is awaited
SPARE_UPDATES = 20  # for those that cannot be checked, as while a loss scaler finds its scale
MOST_IDLE_PASSES = 1024  # backward passes without an update


class Quota:
    def __init__(self, steps: int) -> None:
        self._steps = steps
        self._updates = 0
        self._last_turns: dict[OptimizerLog, tuple[int, int]] = {}
        """Each optimizer's own count of updates, and the count of all when it got there."""

    def note_update(self, runs: Sequence[Run[Watch]]) -> None:
        self._updates += 1
        for log in _logs(runs):
            if log not in self._last_turns or self._last_turns[log][0] != log.updates:
                self._last_turns[log] = log.updates, self._updates

    def is_met(self, runs: Sequence[Run[Watch]]) -> bool:
        logs = _logs(runs)
        owing = [log for log in logs if log.checked_updates < self._steps and log.updates < self._steps + SPARE_UPDATES]
        patience = PATIENCE * max(len(logs) - len(owing), 1)
        if self._updates > patience * (self._steps + 1):  # new optimizers keep coming
            return True
        turns = [self._last_turns[log][1] for log in owing]
        if not logs or any(run.unused_optimizers() for run in runs):
            turns.append(0)
        return all(self._updates - turn > patience for turn in turns)

    def progress(self, runs: Sequence[Run[Watch]]) -> tuple[int, int]:
        """The updates that have been checked, and those wanted."""
        logs = _logs(runs)
        optimizers = len(logs) + sum(len(run.unused_optimizers()) for run in runs)
        return sum(min(log.checked_updates, self._steps) for log in logs), self._steps * max(optimizers, 1)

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


def _logs(runs: Sequence[Run[Watch]]) -> list[OptimizerLog]:
    return [log for run in runs for log in run.monitor.optimizers.values() if log.updates]
