"""What `gradwatch report` says about the runs in a directory."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from gradwatch._core.records import list_names
from gradwatch._reporting import alert_log, summary
from gradwatch._reporting.grouping import AlertGroup, group_by_cause
from gradwatch._reporting.summary import Summary
from gradwatch._reporting.text import counted, printable, printable_lines


@dataclass(frozen=True)
class RunReport:
    directory: Path
    totals: Summary
    causes: list[AlertGroup]
    damaged_lines: list[int]

    @classmethod
    def read(cls, directory: Path) -> "RunReport":
        totals = summary.read(directory)
        alerts, damaged = alert_log.read(directory)
        # The log can be ahead: the run was killed, or started again here without its checkpoint.
        totals = replace(totals, alert_count=max(totals.alert_count, len(alerts)))
        return cls(directory, totals, group_by_cause(alerts), damaged)

    def as_json(self) -> dict[str, Any]:
        return {
            "directory": str(self.directory),
            "verdict": self.totals.verdict,
            **asdict(self.totals),
            "causes": [asdict(cause) for cause in self.causes],
            "damaged_lines": self.damaged_lines,
        }

    def __str__(self) -> str:
        totals = self.totals
        title = summary.headline(totals.verdict, self.causes[0].first_step if self.causes else None)
        lines = [f"{self.directory}: {title}", f"  {totals}"]
        if not totals.finished:
            lines.append("  The run has not closed: it is still going, or was killed. The totals may lag behind.")
        if totals.verdict == "unchecked":
            reason = "The notices say why." if totals.notices else "No check has come to an end."
            lines.append(f"  No gradient was compared, so this says nothing about their health. {reason}")
        if self.damaged_lines:
            numbers = list_names([str(number) for number in self.damaged_lines])
            lines.append(f"  Passed over as damaged: line {numbers} of {alert_log.FILE_NAME}.")
        for number, cause in enumerate(self.causes, 1):
            lines += ["", f"Cause {number}: {_heading(cause)}", f"  parameters: {list_names(cause.parameters, 5)}"]
            lines += [f"  {line}" for line in printable_lines(cause.message)]
        for notice in totals.notices:
            lines += ["", *printable_lines(f"Notice: {notice}")]
        return "\n".join(map(printable, lines))


def find_runs(directory: Path) -> list[Path]:
    """`directory` is a run's log directory, the `gradwatch` folder in it, or any folder above them."""
    if not directory.is_dir():
        raise ValueError(f"{directory} is not a directory")
    found = sorted(file.parent for file in directory.rglob(f"gradwatch/{summary.FILE_NAME}"))
    if (directory / summary.FILE_NAME).is_file() and not found:
        return [directory]
    if not found:
        raise ValueError(
            f"{directory} holds no gradwatch run: there is no gradwatch/{summary.FILE_NAME} below it. "
            "Give the run's log_dir, or the trainer's TensorBoard directory."
        )
    return found


def _heading(cause: AlertGroup) -> str:
    place = f" in {cause.operation}" if cause.operation else ""
    steps = f"step{'s' * (cause.last_step > cause.first_step)} {cause.steps}"
    ranks = f", on rank {list_names([str(rank) for rank in cause.ranks], 8)}" if cause.ranks != [0] else ""
    return f"{', '.join(cause.kinds)}{place}, {steps}{ranks}, {counted(cause.alerts, 'alert')} on record"
