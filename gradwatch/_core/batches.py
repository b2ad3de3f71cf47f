"""Remembers hashes of a run's batches, in bounded room, to notice a resume that goes over them again."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from gradwatch._core.records import Notice
from gradwatch._core.stages import RULED_OUT

MOST_BATCHES = 1024
REPEATS = 3
EVERY_STEP_UNTIL = 32
EVERY_FOURTH_UNTIL = 256
USUAL_SPACING = 16
HASHED_TENSORS = 2
HASHED_VALUES = 128


def stride_for(size: int) -> int:
    """Odd, so that the values do not all lie in one column."""
    return size // HASHED_VALUES | 1


def hash_of(values: Sequence[Sequence[float]]) -> int:
    """Python's own is the same in each process, for numbers other than NaN."""
    return hash(tuple(map(tuple, values))) & 2**48 - 1


class Epoch(NamedTuple):
    """One that a data loader is in the middle of."""

    position: Hashable
    """It changes with each batch that the loader gives."""
    steps: float


class BatchHistory:
    """It hashes ever fewer steps as a run goes on, and all of them just after a resume, so a replay meets some."""

    def __init__(self, open_epochs: Callable[[], set[Epoch]]) -> None:
        self.examined: dict[str, str] = {}
        """As `Result.examined`."""
        self._open_epochs = open_epochs
        self._epochs_at_first_repeat: set[Epoch] = set()
        self._steps: dict[int, int] = {}
        self._spacing = USUAL_SPACING
        self._first_step: int | None = None
        self._is_resumed = False
        self._after_resume = range(0)
        """The steps in which a replay would show."""
        self._last: int | None = None
        self._repeats: list[tuple[int, int]] = []
        """The first steps that repeated earlier ones, each with the earlier one. Then the data is known to cycle."""

    def _spacing_at(self, step: int) -> int:
        age = 0 if self._first_step is None else step - self._first_step
        if age <= EVERY_STEP_UNTIL:
            return 1
        return 4 if age < EVERY_FOURTH_UNTIL else self._spacing

    def wants(self, step: int) -> bool:
        if len(self._repeats) >= REPEATS:
            return False
        is_turn = step % min(self._spacing_at(step), USUAL_SPACING) == 0
        return is_turn or self._is_resumed or step in self._after_resume

    def note(self, step: int, batch: int) -> Notice | None:
        if self._first_step is None:
            self._first_step = step
        if self._is_resumed:
            self._is_resumed = False
            spacing = self._spacing_at(step)
            self._after_resume = range(step, step + (REPEATS + 1) * spacing)
            if spacing > 1:
                self.examined["short_replay"] = f"one that goes back under {REPEATS * spacing} steps may not show"
        is_reused = batch == self._last  # as in PPO, or by a GAN's critic
        self._last = batch
        if len(self._repeats) >= REPEATS or is_reused:
            return None
        if (earlier := self._steps.get(batch, step)) != step:
            if not self._repeats and step in self._after_resume:
                self._epochs_at_first_repeat = self._open_epochs()
            self._repeats.append((step, earlier))
            return self._judge() if len(self._repeats) == REPEATS else None
        self._keep(step, batch)
        if self._after_resume and step >= self._after_resume[-1] and not self._repeats:
            self.examined["repeated_data"] = RULED_OUT
        return None

    def _keep(self, step: int, batch: int) -> None:
        if step % self._spacing_at(step) == 0:
            self._steps[batch] = step
        if len(self._steps) > MOST_BATCHES:
            self._spacing *= 2
            self._steps = {batch: step for batch, step in self._steps.items() if step % self._spacing_at(step) == 0}

    def _judge(self) -> Notice | None:
        now, before = zip(*self._repeats, strict=True)
        lag = now[0] - before[0]
        if not all(step in self._after_resume and step - earlier == lag for step, earlier in self._repeats):
            return None
        resumed_at = self._after_resume.start
        if resumed_at - lag < (self._first_step or 0) or self._is_whole_epochs(lag):
            self.examined["repeated_data"] = RULED_OUT  # the data has come to its end
            return None
        text = (
            f"after the resume at step {resumed_at}, the model got the same inputs at steps "
            f"{', '.join(map(str, now))} as at steps {', '.join(map(str, before))}. So the data went back by {lag} "
            "steps, though the run had not repeated itself before. Unless an epoch had just ended, restore the data "
            "loader's position, or seed it by the step."
        )
        return Notice(text, "repeated_data", key="repeated_data")

    def _is_whole_epochs(self, steps: int) -> bool:
        """Of a loader that has moved with the training. One for validation would excuse any multiple of its length."""
        moving = self._open_epochs() - self._epochs_at_first_repeat
        lengths = {rounded(epoch.steps) for epoch in moving for rounded in (math.floor, math.ceil)}
        return any(steps % length == 0 for length in lengths if length)

    def state_dict(self) -> dict[str, Any]:
        return {
            "hashes": list(self._steps),
            "steps": list(self._steps.values()),
            "spacing": self._spacing,
            "first_step": self._first_step,
            "repeats": list(map(list, self._repeats)),
        }

    def load_state_dict(self, state: Mapping[str, Any] | None) -> None:
        if not (state and state["hashes"]):
            self.examined["repeated_data"] = "the checkpoint has no record of earlier batches"
            return
        self._steps = dict(zip(state["hashes"], state["steps"], strict=True))
        self._spacing = state["spacing"]
        self._first_step = state["first_step"]
        self._repeats = [(step, earlier) for step, earlier in state["repeats"]]
        self._is_resumed = True
        reason = "the run repeats its batches in any case" if self._repeats else "too few new batches followed"
        self.examined["repeated_data"] = reason
