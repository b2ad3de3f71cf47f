"""The `gradwatch` command."""

import argparse
import json
import os
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

from gradwatch._api import parse_options
from gradwatch._core.errors import NotCheckable, foreign
from gradwatch._core.options import SCOPES, OptionKeywords
from gradwatch._core.summary import LEAST_COVERAGE
from gradwatch._core.watch import Stop
from gradwatch._reporting import new_run_directory, page
from gradwatch._reporting.folders import Location, is_url, open_folder
from gradwatch._reporting.run_report import RunReport, find_runs
from gradwatch._reporting.stored import FORMAT_VERSION
from gradwatch._reporting.text import printable
from gradwatch._run import run

EXIT_STATUS = {"alerts": 1, "unchecked": 3, "healthy": 0}  # the worst first
DOUBTFUL = 1
UNREADABLE = 2  # as for argparse's own errors


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="gradwatch", description="Catch wrong gradients while a job trains.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    _add_report(commands.add_parser("report", help="say whether a run's gradients were right"))
    _add_run(commands.add_parser("run", help="watch a PyTorch script that was not edited", allow_abbrev=False))
    parsed = parser.parse_args(arguments)
    return int(parsed.command(parsed))


def _add_run(parser: argparse.ArgumentParser) -> None:
    parser.description = "Runs a script as python would, checks its gradients, and ends with the report."
    parser.epilog = "The exit status is the script's. For several ranks: torchrun ... -m gradwatch run script.py"
    option = partial(parser.add_argument, default=argparse.SUPPRESS)
    option("--every-n-steps", type=int, metavar="N", help="check these steps, whatever it costs")
    option("--budget", type=float, metavar="SHARE", help="the share of training time to spend (0.01)")
    option("--scope", choices=SCOPES)
    option("--paths", type=lambda text: text if text in ("auto", "all") else text.split(","), help="auto, all or a,b")
    option("--params", action="append", metavar="GLOB", help="check only these parameters; may be repeated")
    option("--ignore", action="append", metavar="GLOB", help="a parameter or an operation; may be repeated")
    option(
        "--on-alert", type=_response, metavar="ACTION", help="warn, raise, skip, stop, or as in spike=skip,zero=stop"
    )
    option("--log-dir", metavar="DIR", help="a path or a URL (a new folder under runs/)")
    option("--notify", action="append", metavar="URL", help="an Apprise URL, or env:NAME")
    option("--no-repro-bundles", dest="repro_bundles", action="store_false", help="bundles hold training data")
    parser.add_argument("--html", metavar="FILE", help="also write the report as one page")
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, with its arguments")
    parser.add_argument("script", nargs=argparse.REMAINDER, help="the script, with its arguments")
    parser.set_defaults(command=partial(_run, parser))


def _response(text: str) -> str | dict[str, str]:
    return {pair.partition("=")[0]: pair.partition("=")[2] for pair in text.split(",")} if "=" in text else text


def _run(parser: argparse.ArgumentParser, parsed: argparse.Namespace) -> int:
    words = [*(parsed.module or ()), *parsed.script]
    if not words or not (parsed.module or Path(words[0]).exists()):
        parser.error(f"there is no script {words[0]}" if words else "give a script, or -m and a module")
    given = {name: value for name, value in vars(parsed).items() if name in OptionKeywords.__annotations__}
    given["log_dir"] = log_dir = given.get("log_dir") or new_run_directory()
    if not is_url(log_dir):  # the script may change its directory
        given["log_dir"] = log_dir = str(Path(log_dir).expanduser().absolute())
    html = parsed.html and Path(parsed.html).expanduser().absolute()
    try:
        options = parse_options(given)
    except (TypeError, ValueError, ImportError) as error:
        parser.error(str(error))

    def finish() -> None:
        with redirect_stdout(sys.stderr):  # the script's own output may be piped on
            report(log_dir, html=html)

    try:
        run(words[0], bool(parsed.module), words[1:], options, finish)
    except Stop:
        return EXIT_STATUS["alerts"]
    return 0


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
        _print(json.dumps(whole, indent=2))
    else:
        encoding = sys.stdout.encoding or "utf-8"
        _print("\n\n".join(map(str, runs)).encode(encoding, "backslashreplace").decode(encoding))
    if html is not None:
        print(f"gradwatch: wrote {printable(str(html))}", file=sys.stderr)
    if strict and verdict == "healthy" and any(run.totals.doubts for run in runs):
        return DOUBTFUL
    return EXIT_STATUS[verdict]


def _print(text: str) -> None:
    try:
        print(text, flush=True)
    except BrokenPipeError:  # as under `| head`, where a traceback's exit status would read as "alerts"
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes again at exit


def _write_page(runs: Sequence[RunReport], file: Path) -> None:
    content = page.render(runs).encode()
    with foreign(f"writing {file}"):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content)
