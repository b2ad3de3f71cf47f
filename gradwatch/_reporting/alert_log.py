"""alerts.jsonl: one JSON object for each alert. docs/formats.md describes it."""

import codecs
import json
import os
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from gradwatch._core.records import Alert
from gradwatch._reporting import stored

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


def read(directory: Path) -> tuple[list[Alert], list[int]]:
    """The alerts, without those that a resumed run wrote a second time, and the numbers of the damaged lines."""
    path = directory / FILE_NAME
    alerts: dict[object, Alert] = {}
    damaged = []
    for number, line in enumerate(path.read_bytes().splitlines() if path.exists() else [], 1):
        if not line.removeprefix(codecs.BOM_UTF8).strip():
            continue
        try:
            alert = stored.parse(line, Alert, FORMAT_VERSION, f"{path}, line {number},")
            alerts.setdefault((alert.step, alert.rank, alert.parameter, alert.kind, alert.path), alert)
        except stored.Damaged:
            damaged.append(number)
    return list(alerts.values()), damaged
