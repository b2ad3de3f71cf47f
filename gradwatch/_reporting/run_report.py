"""What `gradwatch report` says about the runs in a directory."""

import posixpath
from dataclasses import asdict, dataclass, replace
from typing import Any

from gradwatch._core import stages
from gradwatch._core.records import Alert, list_names
from gradwatch._core.summary import counted
from gradwatch._reporting import alert_log, stored, summary, wording
from gradwatch._reporting.folders import Folder
from gradwatch._reporting.grouping import AlertGroup, group_by_cause
from gradwatch._reporting.text import printable


@dataclass(frozen=True)
class RunReport:
    folder: Folder
    totals: summary.Totals
    alerts: list[Alert]
    causes: list[AlertGroup]
    damaged_lines: list[int]

    @classmethod
    def read(cls, folder: Folder) -> "RunReport":
        totals = summary.read(folder)
        alerts, damaged = alert_log.read(folder)
        if damaged and not (alerts or totals.alert_count):  # passing over it would give an all-clear
            raise stored.Damaged(f"{folder / alert_log.FILE_NAME}, line {damaged[0]}, is damaged")
        # The log can be ahead: the run was killed, or started again here without its checkpoint.
        causes = group_by_cause(alerts)
        totals = replace(totals, alert_count=max(totals.alert_count, len(alerts)), cause_count=len(causes))
        return cls(folder, totals, alerts, causes, damaged)

    @property
    def headline(self) -> str:
        return wording.headline(self.totals, self.causes)

    @property
    def caveats(self) -> list[str]:
        numbers = list_names([str(number) for number in self.damaged_lines])
        damage = [f"Passed over as damaged: line {numbers} of {alert_log.FILE_NAME}."] if numbers else []
        return wording.caveats(self.totals) + damage

    @property
    def thinning(self) -> list[str]:
        """Or a fault that went on would seem to have ended at its last alert on record."""
        kept = len(self.alerts)
        count = self.totals.alert_count
        text = f"{kept:,} of the {count:,} alerts are on record, so a cause may have gone on after its last step here."
        return [text] if 0 < kept < count else []

    def as_json(self) -> dict[str, Any]:
        return {
            "directory": str(self.folder),
            "verdict": self.totals.verdict,
            "headline": self.headline,
            "reservations": self.totals.reservations,
            **asdict(self.totals),
            "causes": [{**asdict(cause), "next_step": wording.next_step(cause)} for cause in self.causes],
            "stages": [stage._asdict() for stage in self.totals.stages],
            "damaged_lines": self.damaged_lines,
        }

    def __str__(self) -> str:
        totals = self.totals
        blocks = [[f"{self.folder}: {self.headline}", str(totals), *totals.sensitivity, *self.caveats, *self.thinning]]
        for number, cause in enumerate(self.causes, 1):
            block = [f"Cause {number}: {_heading(cause)}"]
            if cause.source:
                block.append(f"line: {cause.source}")
            block.append(f"parameters: {list_names(cause.parameters, 5)}")
            blocks.append([*block, *cause.message.split("\n"), f"next: {wording.next_step(cause)}"])
        for each in totals.suspicions:
            heading = ", ".join(filter(None, [f"Suspicion: {each['code']}", wording.occurrence(each)]))
            blocks.append([heading, *each["message"].split("\n")])
        if totals.gaps:
            blocks.append(["Not covered:", *totals.gaps])
        blocks += [[line.strip() for line in f"Notice: {notice}".split("\n")] for notice in totals.other_notices]
        if totals.stages:
            blocks.append(["Stage by stage:", *stages.in_words(totals.stages)])
        return "\n\n".join("\n  ".join(map(printable, block)) for block in blocks)


def find_runs(folder: Folder) -> list[Folder]:
    """`folder` is a run's log directory, the `gradwatch` folder in it, or any folder above them."""
    if not folder.exists():
        raise ValueError(f"{folder} is not a directory")
    names = summary.FILE_NAME, summary.FAILURE_FILE_NAME  # a run that could write nothing must not go unseen
    if found := {posixpath.dirname(file) for name in names for file in folder.find(f"gradwatch/{name}")}:
        return [folder / each for each in sorted(found, key=lambda each: each.split("/"))]
    if folder.read(summary.FILE_NAME) is None:
        raise ValueError(
            f"{folder} holds no gradwatch run: there is no gradwatch/{summary.FILE_NAME} below it. "
            "Give the run's log_dir, or the trainer's TensorBoard directory."
        )
    return [folder]


def _heading(cause: AlertGroup) -> str:
    steps = f"steps {cause.steps}" if cause.last_step > cause.first_step else f"step {cause.steps}"
    ranks = f", on rank {list_names([str(rank) for rank in cause.ranks], 8)}" if cause.ranks != [0] else ""
    return f"{wording.title(cause)}, {steps}{ranks}, {counted(cause.alerts, 'alert')} on record"
