"""run.json, and each attempt's own copy of it: totals, replaced whole as a run goes. docs/formats.md has the keys."""

from dataclasses import dataclass, replace
from itertools import pairwise

from gradwatch._core.summary import Summary, Suspicion
from gradwatch._reporting import stored
from gradwatch._reporting.folders import Folder

FILE_NAME = "run.json"
ATTEMPT_FILE_NAME = "totals.{}.json"
FAILURE_FILE_NAME = "write_failed"
"""Empty, so that a full disk still takes it."""

# A file without the key "suspicions" has them among its notices, where these words tell them apart.
_CODES = {"If that is intended, pass ignore=": "altered_gradient", "This is precision loss": "precision_loss"}


@dataclass(frozen=True)
class Totals(Summary):
    """With what only the writer of the logs knows."""

    attempt: str | None = None
    resumed: bool = False
    """Whether it goes on from the state of the attempt before it."""


def encode(totals: Totals) -> bytes:
    return stored.encode(totals, indent=1)


def read(folder: Folder) -> Totals:
    """The latest attempt's, with the findings of the others in this folder."""
    has_failed = folder.read(FAILURE_FILE_NAME) is not None
    if has_failed and folder.read(FILE_NAME) is None:
        raise ValueError(f"the run in {folder} could not write its findings, as on a full disk")
    latest = _read(folder, FILE_NAME)
    attempts = [_read(folder, name) for name in folder.find(ATTEMPT_FILE_NAME.format("*")) if "/" not in name]
    continued = {earlier.attempt for earlier, later in pairwise(attempts) if later.resumed}
    totals = latest
    if has_failed and not latest.write_failure:
        totals = replace(latest, write_failure="a write failed")
    for other in reversed(attempts):
        if other.attempt != latest.attempt:
            totals = _with_findings(totals, other)
            if other.steps and other.attempt not in continued:  # a resumed run has its own account of the gaps
                totals = _with_gaps(totals, other)
    return totals


def _read(folder: Folder, name: str) -> Totals:
    totals = stored.parse(folder.read(name) or b"", Totals, str(folder / name))
    if not 0 <= totals.coverage <= 1:
        raise stored.Damaged(f"{folder / name} has no valid 'coverage'")
    among_notices = [
        Suspicion(code=code, message=notice, parameters=[], step=None, count=1)
        for notice in totals.notices
        for words, code in _CODES.items()
        if words in notice
    ]
    return replace(totals, suspicions=totals.suspicions or among_notices)


def _with_findings(totals: Totals, other: Totals) -> Totals:
    said = {each["message"] for each in totals.suspicions}
    return replace(
        totals,
        alert_count=max(totals.alert_count, other.alert_count),
        suspicions=[*(each for each in other.suspicions if each["message"] not in said), *totals.suspicions],
        write_failure=totals.write_failure or other.write_failure,
    )


def _with_gaps(totals: Totals, other: Totals) -> Totals:
    """Attempts may have trained different models, so one's coverage cannot make up for another's."""
    return replace(
        totals,
        coverage=min(totals.coverage, other.coverage),
        notices=_joined(other.notices, totals.notices),
        uncovered=[*(gap for gap in other.uncovered if gap not in totals.uncovered), *totals.uncovered],
        unchecked_optimizers=_joined(other.unchecked_optimizers, totals.unchecked_optimizers),
        unchecked_backwards=_joined(other.unchecked_backwards, totals.unchecked_backwards),
    )


def _joined(earlier: list[str], later: list[str]) -> list[str]:
    return list(dict.fromkeys([*earlier, *later]))
