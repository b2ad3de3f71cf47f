"""The `gradwatch` command."""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path

from gradwatch._reporting.run_report import RunReport, find_runs
from gradwatch._reporting.text import printable

FORMAT_VERSION = 1
EXIT_STATUS = {"alerts": 1, "unchecked": 3, "healthy": 0}  # the worst first
UNREADABLE = 2  # as for argparse's own errors


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="gradwatch", description="Catch wrong gradients while a job trains.")
    report = parser.add_subparsers(required=True, metavar="COMMAND").add_parser(
        "report",
        help="say whether a run's gradients were right",
        description="Prints each run's verdict, coverage, overhead and alerts, grouped by cause.",
        epilog="exit status: 0 healthy, 1 alerts, 2 no run or an unreadable one, 3 nothing was checked",
    )
    report.add_argument("run_dir", metavar="RUN_DIR", type=Path, help="a run's log directory, or a folder of runs")
    report.add_argument("--json", action="store_true", help="print one JSON object")
    parsed = parser.parse_args(arguments)
    try:
        runs = [RunReport.read(directory) for directory in find_runs(parsed.run_dir.expanduser())]
    except (OSError, ValueError) as error:
        print(f"gradwatch: {printable(str(error))}", file=sys.stderr)
        return UNREADABLE
    verdict = min((run.totals.verdict for run in runs), key=list(EXIT_STATUS).index)
    if parsed.json:
        whole = {"version": FORMAT_VERSION, "verdict": verdict, "runs": [run.as_json() for run in runs]}
        print(json.dumps(whole, indent=2))
    else:
        encoding = sys.stdout.encoding or "utf-8"
        print("\n\n".join(map(str, runs)).encode(encoding, "backslashreplace").decode(encoding))
    return EXIT_STATUS[verdict]
