"""The `gradwatch` command. It imports the rest late, so that `run` leaves NumPy for the script to import."""

import argparse
import json
import os
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

if TYPE_CHECKING:
    from gradwatch._reporting.folders import Folder, Location

EXIT_STATUS = {"alerts": 1, "unchecked": 3, "healthy": 0}  # the worst first
COMPARE_STATUS = {"same": 0, "differs": 1, "incomparable": 2}
DOUBTFUL = 1
UNREADABLE = 2  # as for argparse's own errors

_NOT_OPTIONS = ("steps", "html", "module", "script", "command")


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="gradwatch", description="Catch wrong gradients while a job trains.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    _add_report(commands.add_parser("report", help="say whether a run's gradients were right"))
    _add_run(commands.add_parser("run", help="watch a script that was not edited", allow_abbrev=False))
    _add_compare(commands.add_parser("compare", help="say where two runs first differ by more than rounding"))
    parsed = parser.parse_args(arguments)
    return int(parsed.command(parsed))


def _add_run(parser: argparse.ArgumentParser) -> None:
    parser.description = "Runs a script as python would, checks its gradients, and ends with the report."
    parser.epilog = "The exit status is the script's, or with --steps the report's. Child processes are watched too."
    steps = "check the first N updates of each optimizer in full, then end the script"
    parser.add_argument("--steps", type=_count, metavar="N", help=steps)
    option = partial(parser.add_argument, default=argparse.SUPPRESS)
    option("--every-n-steps", type=int, metavar="N", help="check these steps, whatever it costs")
    option("--budget", type=float, metavar="SHARE", help="the share of training time to spend (0.01)")
    option("--scope", help="auto, step or operators")
    option("--paths", type=_paths, help="auto, all or a,b")
    option("--params", action="append", metavar="GLOB", help="check only these parameters; may be repeated")
    option("--ignore", action="append", metavar="GLOB", help="a parameter or an operation; may be repeated")
    option(
        "--on-alert", type=_response, metavar="ACTION", help="warn, raise, skip, stop, or as in spike=skip,zero=stop"
    )
    option("--log-dir", metavar="DIR", help="a path or a URL (a new folder under runs/)")
    option("--notify", action="append", metavar="URL", help="an Apprise URL, or env:NAME")
    option("--no-trace", dest="trace", action="store_false", help="leave no trace for gradwatch compare")
    bundles = partial(parser.add_mutually_exclusive_group().add_argument, dest="repro_bundles", default=True)
    bundles("--no-repro-bundles", action="store_false", help="write no repro bundles")
    bundles("--bundle-data", action="store_const", const="data", help="let repro bundles hold training data")
    parser.add_argument("--html", metavar="FILE", help="also write the report as one page")
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, with its arguments")
    parser.add_argument("script", nargs=argparse.REMAINDER, help="the script, with its arguments")
    parser.set_defaults(command=partial(_run, parser))


def _response(text: str) -> str | dict[str, str]:
    if "=" not in text:
        return text
    pairs = [pair.partition("=") for pair in text.split(",")]
    return {kind: action for kind, _, action in pairs}


def _paths(text: str) -> str | list[str]:
    return text if text in ("auto", "all") else text.split(",")


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number from 1 up, not {text!r}")
    return int(text)


def _run(parser: argparse.ArgumentParser, parsed: argparse.Namespace) -> int:
    from gradwatch._run.command import Command
    from gradwatch._run.job import settled

    words = [*(parsed.module or ()), *parsed.script]
    if words[:1] == ["--"]:
        del words[0]
    if not words:
        parser.error("give a script, or -m and a module")
    if not parsed.module and (complaint := _complaint_about(words[0])):
        parser.error(complaint)
    given = {name: value for name, value in vars(parsed).items() if name not in _NOT_OPTIONS}
    if parsed.steps and given.keys() & {"every_n_steps", "budget"}:
        parser.error("--steps checks every update, so it goes with neither --every-n-steps nor --budget")
    try:
        options = settled(given)
    except ValueError as error:
        parser.error(str(error))
    html = parsed.html and Path(parsed.html).expanduser().absolute()
    return Command(options, parsed.steps, partial(_report_own, html)).run(words[0], bool(parsed.module), words[1:])


def _complaint_about(script: str) -> str | None:
    if script.endswith(".ipynb"):
        return (
            f"{script} is a notebook. Put its loop in `with gradwatch.watch(model, optimizer):`, "
            f"or make a script of it with `jupyter nbconvert --to script {script}`."
        )
    if script.endswith((".sh", ".bash")):
        return f"{script} is a shell script. In it, write `gradwatch run` in place of `python`."
    if os.path.exists(script):
        return None
    if script.startswith("python"):
        return f"there is no script {script}. `gradwatch run` takes the place of `python`."
    return f"there is no script {script}"


def _add_compare(parser: argparse.ArgumentParser) -> None:
    parser.description = "Compares the traces of two runs' first updates. It needs neither PyTorch nor MXNet."
    parser.epilog = "exit status: 0 the same up to rounding, 1 they differ, 2 incomparable or unreadable"
    parser.add_argument("a", metavar="A", help="a run's log directory: a path or a URL")
    parser.add_argument("b", metavar="B", help="the other run's")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--html", metavar="FILE", help="also write one self-contained page")
    parser.set_defaults(command=_compare)


def _compare(parsed: argparse.Namespace) -> int:
    from gradwatch._compare import compare, page
    from gradwatch._core.errors import NotCheckable
    from gradwatch._reporting.text import printable

    try:
        result = compare(parsed.a, parsed.b)
        if parsed.html is not None:
            _write_page(page.render(result), parsed.html)
    except (OSError, ValueError, NotCheckable) as error:
        print(f"gradwatch: {printable(str(error))}", file=sys.stderr)
        return UNREADABLE
    _print(json.dumps(result.as_json(), indent=2) if parsed.json else str(result), sys.stdout)
    if parsed.html is not None:
        print(f"gradwatch: wrote {printable(parsed.html)}", file=sys.stderr)
    return COMPARE_STATUS[result.verdict]


def _add_report(parser: argparse.ArgumentParser) -> None:
    parser.description = "Prints each run's verdict, its alerts by cause, its suspicions and what was not covered."
    parser.epilog = (
        "exit status: 0 healthy, 1 alerts, 2 no run or an unreadable one, "
        "3 no alert, but coverage is under 90%, an optimizer was never checked, or the run did not end well"
    )
    parser.add_argument("run_dir", metavar="RUN_DIR", help="a run's log directory or a folder of runs: a path or a URL")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--html", metavar="FILE", help="also write one self-contained page")
    strict = "exit with 1 on a suspicion, or on a hand-written backward that was never checked"
    parser.add_argument("--strict", action="store_true", help=strict)
    parser.set_defaults(command=lambda it: report(it.run_dir, strict=it.strict, as_json=it.json, html=it.html))


def report(location: str, *, strict: bool = False, as_json: bool = False, html: "Location | None" = None) -> int:
    """Prints the report of the runs at `location`, and returns the command's exit status."""
    from gradwatch._reporting.folders import open_folder
    from gradwatch._reporting.run_report import find_runs

    return _report(lambda: find_runs(open_folder(location)), sys.stdout, sys.stderr, html, strict, as_json)


def _report_own(html: Path | None, log_dirs: Sequence[str], stream: TextIO) -> int:
    """Without the runs that earlier commands have left below the same directory."""
    from gradwatch._reporting.folders import open_folder

    return _report(lambda: [open_folder(each) / "gradwatch" for each in log_dirs], stream, stream, html)


def _report(
    find: Callable[[], Sequence["Folder"]],
    output: TextIO,
    errors: TextIO,
    html: "Location | None",
    strict: bool = False,
    as_json: bool = False,
) -> int:
    from gradwatch._core.errors import NotCheckable
    from gradwatch._reporting import page
    from gradwatch._reporting.run_report import RunReport
    from gradwatch._reporting.stored import FORMAT_VERSION
    from gradwatch._reporting.text import printable

    try:
        runs = [RunReport.read(folder) for folder in find()]
        if html is not None:
            _write_page(page.render(runs), html)
    except (OSError, ValueError, NotCheckable) as error:
        print(f"gradwatch: {printable(str(error))}", file=errors)
        return UNREADABLE
    verdict = min((run.totals.verdict for run in runs), key=list(EXIT_STATUS).index)
    if as_json:
        whole = {"version": FORMAT_VERSION, "verdict": verdict, "runs": [run.as_json() for run in runs]}
        _print(json.dumps(whole, indent=2), output)
    else:
        _print("\n\n".join(map(str, runs)), output)
    if html is not None:
        print(f"gradwatch: wrote {printable(str(html))}", file=errors)
    if strict and any(run.totals.doubts for run in runs):
        return DOUBTFUL
    return EXIT_STATUS[verdict]


def _print(text: str, output: TextIO) -> None:
    encoding = getattr(output, "encoding", None) or "utf-8"
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), file=output, flush=True)
    except BrokenPipeError:  # as under `| head`, where a traceback's exit status would read as "alerts"
        os.dup2(os.open(os.devnull, os.O_WRONLY), output.fileno())  # Python flushes again at exit


def _write_page(content: str, location: "Location") -> None:
    from gradwatch._core.errors import foreign

    file = Path(location).expanduser()
    with foreign(f"writing {file}"):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content.encode())
