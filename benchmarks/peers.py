"""gradwatch beside other ways to notice wrong gradients, on the same faults and their healthy twins.

usage: python benchmarks/peers.py [NAME ...] [--cases DIR]... [--tools TOOL ...]

Without --cases it runs those of peer_cases.py. A file in DIR is one case, in either of two forms:
  build() returns (model, loss_fn, batch), which has the fault. There is no twin.
  train(broken) trains under gradwatch.watch, or under the callback for Hugging Face's Trainer, and returns it.
A peer stands in for gradwatch.watch, so all tools see the same loop. docs/peers.md gives the method and the results.
"""

import argparse
import importlib.util
import math
import multiprocessing
import os
import pickle
import signal
import statistics
import sys
import tempfile
from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from pathlib import Path

os.environ["TRITON_INTERPRET"] = "1"
os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # a pool of compilers does not survive a fork

import torch
import torch._dynamo
import torch.distributed as dist
from peer_cases import BUILT_IN, MUTANTS, STEPS, train, train_built_in, train_mutant
from torch import nn
from torch.utils._pytree import tree_map_only

import gradwatch

SECONDS_FOR_A_RUN = 600
SPIKE_FACTOR, SPIKE_HISTORY = 10, 3
ENTRIES_OF_EACH_PARAMETER = 32
RERUN_TOLERANCE = 0.05
MUTANTS_TITLE = "Mutants in bfloat16"  # this group has one twin for all its cases
PARAMETER_COUNT = multiprocessing.Value("q", 0)  # shared with the forked runs


# The peers


class Finished(Exception):
    """A peer has its answer, and needs no more training."""


class Peer:
    """Has the shape of what `gradwatch.watch` returns. A notice says why the peer cannot be applied."""

    def __init__(self, model, optimizer, **_):
        self.model, self.optimizer, self.alerts, self.notices = model, optimizer, [], []
        PARAMETER_COUNT.value = sum(parameter.numel() for parameter in model.parameters())

    def forward(self, loss_fn, batch):
        return loss_fn(self.model, batch)

    def __enter__(self):
        return self

    def __exit__(self, kind, error, traceback):
        return isinstance(error, Finished)


class FirstSteps(Peer):
    """Only ends the training early. TrainCheck watches it from outside: see peer_traincheck.py."""

    passes_left = 4

    def forward(self, loss_fn, batch):
        if not self.passes_left:
            raise Finished
        self.passes_left -= 1
        return super().forward(loss_fn, batch)


class DetectAnomaly(Peer):
    def __enter__(self):
        torch.set_anomaly_enabled(True)
        return self

    def __exit__(self, kind, error, traceback):
        if "returned nan values" in str(error):
            self.alerts.append("NaN")
        elif isinstance(error, Exception):
            self.notices.append(f"{kind.__name__}: {error}")
        return bool(self.alerts or self.notices)


class NormLogger(Peer):
    """Reads each parameter's gradient norm before each update. It alarms at a norm that is not finite, at a total
    over SPIKE_FACTOR times the median of the earlier ones, and at a parameter whose norm was zero at every step."""

    def __enter__(self):
        self.totals, self.largest = [], defaultdict(float)
        getattr(self.optimizer, "optimizer", self.optimizer).register_step_pre_hook(self.log)  # Accelerate wraps it
        return self

    def log(self, *_):
        norms = {name: self.norm(each.grad) for name, each in self.model.named_parameters() if each.requires_grad}
        total = math.hypot(*norms.values())
        if not math.isfinite(total):
            self.alerts.append("NaN")
        elif len(self.totals) >= SPIKE_HISTORY and total > SPIKE_FACTOR * statistics.median(self.totals):
            self.alerts.append("spike")
        self.totals.append(total)
        for name, norm in norms.items():
            self.largest[name] = max(self.largest[name], norm)

    @staticmethod
    def norm(gradient):
        if hasattr(gradient, "full_tensor"):
            gradient = gradient.full_tensor()
        return 0.0 if gradient is None else gradient.double().norm().item()

    def __exit__(self, kind, error, traceback):
        if 0.0 in self.largest.values():
            self.alerts.append("zero")
        return False


def widened(model, batch, dtype):
    """As if the user had taken out every cast to a narrower type. Each run has a process of its own."""
    torch.set_default_dtype(dtype)
    if dtype == torch.float64:
        torch.Tensor.float = torch.Tensor.double
    else:
        autocast = torch.autocast
        torch.autocast = lambda device, *_, **__: autocast(device, enabled=False)
    batch = tree_map_only(torch.Tensor, lambda each: each.to(dtype) if each.is_floating_point() else each, batch)
    return model.to(dtype), batch


class OnFirstBatch(Peer):
    """A test that takes the place of the training. A subclass has `agrees(loss_fn, batch)`."""

    def forward(self, loss_fn, batch):
        try:
            if dist.is_initialized():
                self.notices.append("it tests one process, and the loss spans ranks")
            elif not self.agrees(loss_fn, batch):
                self.alerts.append("mismatch")
        except Exception as error:
            self.notices.append(f"{type(error).__name__}: {error}")
        raise Finished


class Float32Rerun(OnFirstBatch):
    """What a user who suspects bfloat16 does: compares each parameter's gradient with the one in float32."""

    def agrees(self, loss_fn, batch):
        as_trained = self.gradients(self.model, loss_fn, batch)
        model, batch = widened(self.model, batch, torch.float32)
        pairs = zip(as_trained, self.gradients(model, loss_fn, batch), strict=True)
        return all((narrow - wide).norm() <= RERUN_TOLERANCE * wide.norm() for narrow, wide in pairs)

    @staticmethod
    def gradients(model, loss_fn, batch):
        torch.manual_seed(0)
        model.zero_grad()
        loss_fn(model, batch).backward()
        return [each.grad.double() for each in model.parameters() if each.grad is not None]


class Gradcheck(OnFirstBatch):
    """`torch.autograd.gradcheck`, with everything that a careful user would do to make it work."""

    dtype = torch.float64
    tolerances = ()

    def agrees(self, loss_fn, batch):
        model, batch = widened(self.model, batch, self.dtype)
        buffers = [(each, each.clone()) for each in model.buffers()]
        parameters = [each for each in model.parameters() if each.requires_grad]
        torch.manual_seed(0)
        entries = [
            torch.unravel_index(torch.randperm(p.numel())[:ENTRIES_OF_EACH_PARAMETER], p.shape) for p in parameters
        ]

        def loss_at(values):
            for parameter, where, value in zip(parameters, entries, values, strict=True):
                parameter.data[where] = value.detach()
            for buffer, first in buffers:
                buffer.data.copy_(first)
            torch.manual_seed(0)
            with torch.enable_grad():
                return loss_fn(model, batch)

        class Loss(torch.autograd.Function):
            """Its derivative is what `backward()` leaves in `.grad`: reentrant checkpoints refuse `autograd.grad`."""

            @staticmethod
            def forward(ctx, *values):
                ctx.save_for_backward(*values)
                return loss_at(values).detach()

            @staticmethod
            def backward(ctx, upstream):
                model.zero_grad()
                loss_at(ctx.saved_tensors).backward()
                gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in parameters]
                return tuple(upstream * each[where] for each, where in zip(gradients, entries, strict=True))

        values = [p.data[where].clone().requires_grad_() for p, where in zip(parameters, entries, strict=True)]
        options = {"raise_exception": False, "check_undefined_grad": False, "nondet_tol": 1e-6}
        return torch.autograd.gradcheck(Loss.apply, values, **options, **dict(self.tolerances))


class LooseGradcheck(Gradcheck):
    """What the author of a kernel that has no float64 does."""

    dtype, tolerances = torch.float32, (("eps", 1e-3), ("atol", 1e-3), ("rtol", 1e-2))


def as_trainer_callback(peer_class):
    import transformers

    class Callback(transformers.TrainerCallback):
        def __init__(self, **_):
            pass

        def on_train_begin(self, *_, model, optimizer, **__):
            self.stack = ExitStack()
            self.peer = self.stack.enter_context(peer_class(model, optimizer))
            self.alerts, self.notices = self.peer.alerts, self.peer.notices
            if isinstance(self.peer, OnFirstBatch):
                self.hook = model.register_forward_pre_hook(self.check, with_kwargs=True)

        def check(self, model, _, inputs):
            self.hook.remove()
            try:
                self.peer.forward(lambda model, inputs: model(**inputs).loss, inputs)
            except Finished:
                raise Finished(self.peer) from None

        def on_train_end(self, *_, **__):
            self.stack.close()

    return Callback


TOOLS = {
    "gradwatch": None,
    "detect_anomaly": DetectAnomaly,
    "gradcheck": Gradcheck,
    "gradcheck32": LooseGradcheck,
    "norm_logger": NormLogger,
    "float32_rerun": Float32Rerun,
}


# Running them


def apart(function):
    """Calls it in a process of its own, so that no run affects another."""
    with tempfile.TemporaryFile() as result:
        if not (pid := os.fork()):
            try:
                for stream in (1, 2):
                    os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
                try:
                    value = function()
                except Exception as error:
                    value = f"error: {type(error).__name__}: {error}"
                pickle.dump(value, result)
                result.flush()
            finally:
                os._exit(0)
        os.waitpid(pid, 0)
        result.seek(0)
        return pickle.loads(result.read() or pickle.dumps("error: the process died"))


def outcome(run, tool):
    """What the tool said: "" for nothing, else a word or two, or a reason after "n/a: " or "error: "."""
    signal.alarm(SECONDS_FOR_A_RUN)
    if not (peer := TOOLS[tool]):
        watch = run(None)
        suspicions = [notice.code for notice in watch.notices if notice.is_suspicion]
        return "alert" if watch.alerts else f"suspicion ({suspicions[0]})" if suspicions else ""
    gradwatch.watch = peer
    try:
        watch = run(peer)
    except Finished as finished:
        (watch,) = finished.args
    return watch.alerts[0] if watch.alerts else f"n/a: {watch.notices[0]}" if watch.notices else ""


def runs_of_file(path):
    """The faulty run, and that of the twin if there is one."""
    sys.path[:0] = [str(path.parent), str(path.parent.parent)]  # for the helpers that cases share
    spec = importlib.util.spec_from_file_location(f"case_{path.stem}", path)
    case = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(case)

    def run_loop(broken, peer):
        if peer and hasattr(case, "GradWatchCallback"):
            case.GradWatchCallback = as_trainer_callback(peer)
        return case.train(broken)

    def run_built(peer):
        model, loss_fn, batch = case.build()
        return train(model, loss_fn, [batch] * STEPS)

    return [partial(run_loop, True), partial(run_loop, False)] if hasattr(case, "train") else [run_built]


def runs_of_built_in(between):
    return [lambda peer, broken=broken: train_built_in(between, broken) for broken in (True, False)]


def runs_of_mutant(name):
    return [lambda peer: train_mutant(name, must_strike=not peer)]


def row(make_runs, tools):
    runs = make_runs()
    return {tool: [apart(partial(outcome, run, tool)) for run in runs] for tool in tools}


def flags(said):
    return bool(said) and not said.startswith(("n/a", "error"))


def finds(said):
    """An alarm that the twin raises too tells nothing."""
    return flags(said[0]) and not any(map(flags, said[1:]))


def cell(said):
    faulty, *twin = (each.partition(":")[0] for each in said)
    return (faulty or "-") + "".join(f"; twin: {each}" for each in twin if flags(each) or each not in ("", faulty))


def print_row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def measure(make_runs, tools):
    """What each tool said of each run of one case."""
    said = apart(partial(row, make_runs, tools))
    if isinstance(said, str):  # the case could not be loaded
        return {tool: [said] for tool in tools}
    return said


def print_remarks(name, said):
    winners = [tool for tool in said if finds(said[tool])]
    if winners and "gradwatch" in said and "gradwatch" not in winners:
        print(f"{name}: found by {', '.join(winners)}, and not by gradwatch")
    for tool, runs in said.items():
        for reason in dict.fromkeys(each for each in runs if each and not flags(each)):
            print(f"{name}, {tool}: {' '.join(reason.split())[:200]}")


def table(title, cases, tools):
    """Prints the table of one group of cases, and returns whether every run ended without an error."""
    print(f"\n{title}\n")
    print_row("Case", "Parameters", *tools)
    print("|---" * (len(tools) + 2) + "|")
    shared_twin = {}
    if title == MUTANTS_TITLE:
        shared_twin = measure(partial(runs_of_mutant, None), tools)
    rows = {}
    for name, make_runs in cases.items():
        PARAMETER_COUNT.value = 0
        rows[name] = {tool: runs + shared_twin.get(tool, []) for tool, runs in measure(make_runs, tools).items()}
        size = f"{PARAMETER_COUNT.value:,}" if PARAMETER_COUNT.value else ""  # only a peer counts them
        print_row(name, size, *map(cell, rows[name].values()))
    columns = [[said[tool] for said in rows.values()] for tool in tools]
    print_row(f"**Found, of {len(rows)}**", "", *(sum(map(finds, column)) for column in columns))
    twins = list(shared_twin.values()) or [[twin for runs in column for twin in runs[1:]] for column in columns]
    if twins[0]:
        print_row(f"**False alarms, of {len(twins[0])}**", "", *(sum(map(flags, column)) for column in twins))
    print()
    for name, said in rows.items():
        print_remarks(name, said)
    return not any(each.startswith("error") for column in columns for runs in column for each in runs)


def groups_of_cases(folders):
    if folders:
        return {
            str(folder): {path.stem: partial(runs_of_file, path.resolve()) for path in sorted(folder.glob("*.py"))}
            for folder in folders
        }
    return {
        "Built-in cases": {name: partial(runs_of_built_in, between) for name, between in BUILT_IN.items()},
        MUTANTS_TITLE: {name: partial(runs_of_mutant, name) for name in MUTANTS},
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help="only these cases")
    parser.add_argument("--cases", type=Path, action="append", default=[], metavar="DIR")
    parser.add_argument("--tools", nargs="+", choices=TOOLS, default=list(TOOLS))
    options = parser.parse_args()
    groups = groups_of_cases(options.cases)
    if empty := [title for title, cases in groups.items() if not cases]:
        parser.error(f"no case in {empty[0]}")
    if unknown := set(options.names).difference(*groups.values()):
        parser.error(f"no case is named {min(unknown)}")

    def is_chosen(name):
        return name in options.names or not options.names

    torch.set_num_threads(1)  # threads do not survive a fork
    sys.dont_write_bytecode = True
    # The backend and the compiler start once, and not in each run.
    importlib.import_module("gradwatch._torch")
    files = [path for folder in options.cases for path in folder.glob("*.py") if is_chosen(path.stem)]
    if any("torch.compile" in path.read_text() for path in files):
        torch.compile(nn.Sequential(nn.Linear(3, 3), nn.Tanh()))(torch.ones(2, 3)).sum().backward()
        torch.compiler.reset()
    print(f"torch {torch.__version__}")
    complete = True
    for title, cases in groups.items():
        if chosen := {name: case for name, case in cases.items() if is_chosen(name)}:
            complete &= table(title, chosen, options.tools)
    return int(not complete)


if __name__ == "__main__":
    sys.exit(main())
