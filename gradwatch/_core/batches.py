"""Remembers hashes of a run's batches, in bounded room, to notice a resume that goes over them again."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from gradwatch._core.records import Notice
from gradwatch._core.stages import RULED_OUT

MOST_BATCHES = 1024
IN_A_ROW = 3
HASHED_TENSORS = 2
HASHED_VALUES = 128


def stride_for(size: int) -> int:
    """Odd, so that the values do not all lie in one column."""
    return size // HASHED_VALUES | 1


def hash_of(values: Sequence[Sequence[float]]) -> int:
    """Python's own is the same in each process, for numbers other than NaN."""
    return hash(tuple(map(tuple, values))) & 2**48 - 1


class BatchHistory:
    """Of a long run it keeps the hashes that a power of two divides, so a replay meets the same ones."""

    def __init__(self, epoch_lengths: Callable[[], Iterable[float]]) -> None:
        """`epoch_lengths` gives those of the job's data loaders, in steps."""
        self.examined: str | None = None
        """Once known, for the table of what was examined."""
        self._epoch_lengths = epoch_lengths
        self._steps: dict[int, int] = {}
        self._divisor = 1
        self._first_step: int | None = None
        self._cycles = False
        """The run has come back to earlier batches in their order, as one on a small data set does."""
        self._resumed_at: int | None = None
        self._is_resumed = False
        self._new_since_resume = 0
        self._last: int | None = None
        self._repeats: list[tuple[int, int]] = []
        """The latest steps that repeated earlier ones at one distance, each with the earlier one."""

    def note(self, step: int, batch: int) -> Notice | None:
        if self._first_step is None:
            self._first_step = step
        if self._is_resumed and self._resumed_at is None:
            self._resumed_at = step
        is_kept = batch % self._divisor == 0 and batch != self._last
        self._last = batch
        if not is_kept or self._cycles:
            return None
        earlier = self._steps.setdefault(batch, step)
        if earlier == step:
            self._note_new_batch()
            return None
        self._repeats = [each for each in self._repeats if each[0] - each[1] == step - earlier]
        self._repeats.append((step, earlier))
        self._cycles = len(self._repeats) == IN_A_ROW
        return self._replayed() if self._cycles else None

    def _note_new_batch(self) -> None:
        self._repeats = []
        self._new_since_resume += 1
        if self._is_resumed and self._new_since_resume == IN_A_ROW:
            self.examined = RULED_OUT
        if len(self._steps) > MOST_BATCHES:
            self._divisor *= 2
            self._steps = {batch: step for batch, step in self._steps.items() if batch % self._divisor == 0}

    def _replayed(self) -> Notice | None:
        if self._resumed_at is None or self._first_step is None or self.examined == RULED_OUT:
            return None
        now, before = zip(*self._repeats, strict=True)
        lag = now[0] - before[0]
        epochs = {rounded(length) for length in self._epoch_lengths() for rounded in (math.floor, math.ceil)} - {0}
        if self._resumed_at - lag < self._first_step or any(lag % length == 0 for length in epochs):
            self.examined = RULED_OUT  # the data has come to its end
            return None
        text = (
            f"after the resume at step {self._resumed_at}, the model got the same inputs at steps "
            f"{', '.join(map(str, now))} as at steps {', '.join(map(str, before))}. So the data went back by {lag} "
            "steps, though the run had not repeated itself before. Unless an epoch had just ended, restore the data "
            "loader's position, or seed it by the step."
        )
        return Notice(text, "repeated_data", key="repeated_data")

    def state_dict(self) -> dict[str, Any]:
        return {
            "hashes": list(self._steps),
            "steps": list(self._steps.values()),
            "divisor": self._divisor,
            "first_step": self._first_step,
            "cycles": self._cycles,
        }

    def load_state_dict(self, state: Mapping[str, Any] | None) -> None:
        if not (state and state["hashes"]):
            self.examined = "the checkpoint has no record of earlier batches"
            return
        self._steps = dict(zip(state["hashes"], state["steps"], strict=True))
        self._divisor = state["divisor"]
        self._first_step = state["first_step"]
        self._cycles = state["cycles"]
        self._is_resumed = True
        self._resumed_at = None
        self._new_since_resume = 0
        self._repeats = []
        self.examined = "the run repeats its batches in any case" if self._cycles else "too few batches followed it"
