"""run.json: a run's totals, replaced whole as it goes. docs/formats.md describes it."""

import json
import os
from dataclasses import asdict
from pathlib import Path

from gradwatch._core.summary import Summary
from gradwatch._reporting import stored

FORMAT_VERSION = 1
FILE_NAME = "run.json"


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
