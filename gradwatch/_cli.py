"""The `gradwatch` command."""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path

from gradwatch._core.errors import NotCheckable, foreign
from gradwatch._core.summary import LEAST_COVERAGE
from gradwatch._reporting import page
from gradwatch._reporting.folders import Location, open_folder
from gradwatch._reporting.run_report import RunReport, find_runs
from gradwatch._reporting.stored import FORMAT_VERSION
from gradwatch._reporting.text import printable

EXIT_STATUS = {"alerts": 1, "unchecked": 3, "healthy": 0}  # the worst first
DOUBTFUL = 1
UNREADABLE = 2  # as for argparse's own errors


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="gradwatch", description="Catch wrong gradients while a job trains.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    _add_report(commands.add_parser("report", help="say whether a run's gradients were right"))
    parsed = parser.parse_args(arguments)
    return int(parsed.command(parsed))


def _add_report(parser: argparse.ArgumentParser) -> None:
    parser.description = "Prints each run's verdict, its alerts by cause, its suspicions and what was not covered."
    parser.epilog = "exit status: 0 no alert, 1 alerts, 2 no run or an unreadable one, 3 nothing was checked"
    parser.add_argument("run_dir", metavar="RUN_DIR", help="a run's log directory or a folder of runs: a path or a URL")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--html", metavar="FILE", help="also write one self-contained page")
    strict = f"also exit with 1 on a suspicion, or on coverage under {LEAST_COVERAGE:.0%}%"
    parser.add_argument("--strict", action="store_true", help=strict)
    parser.set_defaults(command=lambda it: report(it.run_dir, strict=it.strict, as_json=it.json, html=it.html))


def report(location: str, *, strict: bool = False, as_json: bool = False, html: Location | None = None) -> int:
    """Prints the report of the runs at `location`, and returns the command's exit status."""
    try:
        runs = [RunReport.read(folder) for folder in find_runs(open_folder(location))]
        if html is not None:
            _write_page(runs, Path(html).expanduser())
    except (OSError, ValueError, NotCheckable) as error:
        print(f"gradwatch: {printable(str(error))}", file=sys.stderr)
        return UNREADABLE
    verdict = min((run.totals.verdict for run in runs), key=list(EXIT_STATUS).index)
    if as_json:
        whole = {"version": FORMAT_VERSION, "verdict": verdict, "runs": [run.as_json() for run in runs]}
        print(json.dumps(whole, indent=2))
    else:
        encoding = sys.stdout.encoding or "utf-8"
        print("\n\n".join(map(str, runs)).encode(encoding, "backslashreplace").decode(encoding))
    if html is not None:
        print(f"gradwatch: wrote {printable(str(html))}", file=sys.stderr)
    if strict and verdict == "healthy" and any(run.totals.doubts for run in runs):
        return DOUBTFUL
    return EXIT_STATUS[verdict]


def _write_page(runs: Sequence[RunReport], file: Path) -> None:
    content = page.render(runs).encode()
    with foreign(f"writing {file}"):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content)
