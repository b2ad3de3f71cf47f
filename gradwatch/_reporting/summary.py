"""run.json: a run's totals, replaced whole as it goes. docs/formats.md describes it."""

from dataclasses import replace

from gradwatch._core.summary import Summary, Suspicion
from gradwatch._reporting import stored
from gradwatch._reporting.folders import Folder

FILE_NAME = "run.json"

# A file without the key "suspicions" has them among its notices, where these words tell them apart.
_CODES = {"If that is intended, pass ignore=": "altered_gradient", "This is precision loss": "precision_loss"}


def encode(summary: Summary) -> bytes:
    return stored.encode(summary, indent=1)


def read(folder: Folder) -> Summary:
    summary = stored.parse(folder.read(FILE_NAME) or b"", Summary, str(folder / FILE_NAME))
    among_notices = [
        Suspicion(code=code, message=notice, parameters=[], step=None, count=1)
        for notice in summary.notices
        for words, code in _CODES.items()
        if words in notice
    ]
    return replace(summary, suspicions=summary.suspicions or among_notices)
