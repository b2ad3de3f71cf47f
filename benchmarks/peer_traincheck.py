"""TrainCheck on the cases of peers.py that have a twin. It needs `pip install traincheck`.

usage: python benchmarks/peer_traincheck.py NAME ... [--cases DIR]

TrainCheck learns invariants from a healthy run, and checks other runs against them. Here it learns from the twin under
another seed, and then checks the twin and the faulty run. It has found the fault if the faulty run violates an
invariant that the twin does not. It rewrites source code, so each run is the case's own file with a call appended.
Tracing is slow, so each run ends after four steps.
"""

import argparse
import json
import os
import sys
import tempfile
from functools import cache, partial
from pathlib import Path

import peer_cases
import peers
from traincheck import checker, collect_trace, infer_engine

# Everything is imported before tracing starts, or most invariants would be about torch's lazy imports.
SCRIPT = """\
import sys
sys.path[:0] = {search_path!r}
import gradwatch, peers
gradwatch.watch = peers.FirstSteps
{source}
manual_seed = torch.manual_seed
torch.manual_seed = lambda seed: manual_seed(seed + {seed_offset})
{call}
"""
COLLECT = ["--pyscript", "case.py", "--models-to-track", "model"]


def run(command, folder, *arguments):
    """Runs one of TrainCheck's commands in a fork, which saves importing it each time."""

    def in_fork():
        os.setsid()  # when it fails, it ends its whole process group
        os.chdir(folder)
        sys.argv[1:] = map(str, arguments)
        try:
            command.main()
        except SystemExit:
            return "error: " + Path("trace/program_output.txt").read_text()[-1000:]

    if error := peers.apart(in_fork):
        raise RuntimeError(f"{command.__name__}: {error}")


@cache  # the mutants share their twin
def trace(root, file, call, seed_offset):
    folder = Path(tempfile.mkdtemp(dir=root))
    search_path = [str(file.parent), str(file.parent.parent), *sys.path]
    script = SCRIPT.format(search_path=search_path, source=file.read_text(), seed_offset=seed_offset, call=call)
    (folder / "case.py").write_text(script)
    run(collect_trace, folder, *COLLECT, "--output-dir", "trace")
    return folder


@cache
def invariants_of(folder):
    run(infer_engine, folder, "-f", "trace", "-o", "invariants.json")
    return folder / "invariants.json"


@cache
def violations(folder, invariants):
    run(checker, folder, "-f", "trace", "-i", invariants, "-o", "results", "--no-html-report")
    summary = json.loads((folder / "results/trace/violations_summary.json").read_text())
    return {each["display_name"] for each in summary["violations"]}


def calls_of(name, folder):
    """The case's file, the call that trains with the fault, and the one that trains the twin."""
    if name in peer_cases.MUTANTS:
        return Path(peer_cases.__file__), f"train_mutant({name!r})", "train_mutant(None)"
    if name in peer_cases.BUILT_IN:
        call = f"train_built_in(BUILT_IN[{name!r}], {{}})"
        return Path(peer_cases.__file__), call.format(True), call.format(False)
    return (folder / f"{name}.py").resolve(), "train(True)", "train(False)"


def show(name, folder, root):
    file, faulty_call, twin_call = calls_of(name, folder)
    trace_of = partial(trace, root, file)
    invariants = invariants_of(trace_of(twin_call, 1))
    of_twin = violations(trace_of(twin_call, 0), invariants)
    of_fault_only = violations(trace_of(faulty_call, 0), invariants) - of_twin
    count = len(invariants.read_text().splitlines())
    print(f"{name}: of {count} invariants, the twin violates {len(of_twin)} and only the fault {len(of_fault_only)}")
    for each in sorted(of_fault_only):
        print(f"  {each}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="+", metavar="NAME")
    parser.add_argument("--cases", type=Path, default=Path(), metavar="DIR", help="for names that are not built in")
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    with tempfile.TemporaryDirectory() as root:
        for name in options.names:
            try:
                show(name, options.cases, root)
            except RuntimeError as error:
                print(f"{name}: n/a: {error}")


if __name__ == "__main__":
    main()
