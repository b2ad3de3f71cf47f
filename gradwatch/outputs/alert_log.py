"""alerts.jsonl: one JSON object for each alert. docs/formats.md describes it."""

import json
import os
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from gradwatch.records import Alert

FORMAT_VERSION = 1
FILE_NAME = "alerts.jsonl"


def append(directory: Path, alerts: Sequence[Alert]) -> None:
    lines = [json.dumps({"version": FORMAT_VERSION, **asdict(alert)}, allow_nan=False) + "\n" for alert in alerts]
    directory.mkdir(parents=True, exist_ok=True)
    with (directory / FILE_NAME).open("a+b") as file:
        if file.tell():
            file.seek(-1, os.SEEK_END)
            if file.read(1) != b"\n":  # a killed run left half a line, which must not swallow the next one
                file.write(b"\n")
        file.write("".join(lines).encode())
