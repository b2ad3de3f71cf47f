"""alerts.jsonl: one JSON object for each alert. docs/formats.md describes it."""

import codecs
from collections.abc import Sequence

from gradwatch._core.records import Alert
from gradwatch._reporting import stored
from gradwatch._reporting.folders import Folder

FILE_NAME = "alerts.jsonl"


def encode(alerts: Sequence[Alert]) -> bytes:
    return b"".join(map(stored.encode, alerts))


def read(folder: Folder) -> tuple[list[Alert], list[int]]:
    """The alerts, without those that a resumed run wrote a second time, and the numbers of the damaged lines."""
    alerts: dict[object, Alert] = {}
    damaged = []
    for number, line in enumerate((folder.read(FILE_NAME) or b"").splitlines(), 1):
        if not line.removeprefix(codecs.BOM_UTF8).strip():
            continue
        try:
            alert = stored.parse(line, Alert, f"{folder / FILE_NAME}, line {number},")
            alerts.setdefault((alert.step, alert.rank, alert.parameter, alert.kind, alert.path), alert)
        except stored.Damaged:
            damaged.append(number)
    return list(alerts.values()), damaged
