"""run.json: a run's totals, replaced whole as it goes. docs/formats.md describes it."""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

from gradwatch.causes import percent
from gradwatch.outputs import stored
from gradwatch.outputs.text import counted
from gradwatch.schedule import STARTUP_SECONDS

FORMAT_VERSION = 1
FILE_NAME = "run.json"


@dataclass(frozen=True)
class Summary:
    finished: bool
    last_step: int | None
    steps: int
    checked_steps: int
    coverage: float
    overhead: float
    seconds: float
    overflows: int
    alert_count: int
    notices: list[str]

    @property
    def verdict(self) -> Literal["alerts", "healthy", "unchecked"]:
        return "alerts" if self.alert_count else "healthy" if self.checked_steps and self.coverage else "unchecked"

    @property
    def _is_start_up(self) -> bool:
        """A short run's share says little about a long one's."""
        return self.overhead > 0.01 and self.seconds <= 1.5 * STARTUP_SECONDS

    def __str__(self) -> str:
        parts = [
            f"{self.checked_steps} of {self.steps} steps checked",
            f"coverage {self.coverage:.0%}",
            counted(self.alert_count, "alert"),
            f"overhead {percent(self.overhead)} ({self.seconds:.1f} s{', a start-up cost' * self._is_start_up})",
        ]
        if self.overflows:
            parts.append(counted(self.overflows, "loss-scale overflow"))
        return ", ".join(parts)


def headline(verdict: str, first_alerted_step: int | None) -> str:
    if verdict == "alerts":
        return "Wrong gradients" + ("" if first_alerted_step is None else f", first at step {first_alerted_step}")
    return "Healthy" if verdict == "healthy" else "Nothing was checked"


def write(directory: Path, summary: Summary) -> None:
    """By renaming, so that neither a reader nor `kill -9` meets half a file."""
    draft = directory / f"{FILE_NAME}.{os.getpid()}.tmp"
    try:
        draft.write_text(json.dumps({"version": FORMAT_VERSION, **asdict(summary)}, allow_nan=False, indent=1) + "\n")
        draft.replace(directory / FILE_NAME)
    finally:
        draft.unlink(missing_ok=True)


def read(directory: Path) -> Summary:
    path = directory / FILE_NAME
    return stored.parse(path.read_bytes(), Summary, FORMAT_VERSION, str(path))
