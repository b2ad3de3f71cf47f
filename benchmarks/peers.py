"""gradwatch beside other ways to notice wrong gradients, on the same faults and their healthy twins.

usage: python benchmarks/peers.py [NAME ...] [--cases DIR]... [--tools TOOL ...]

Without --cases it runs the cases in this file. A file in DIR is one case, in either of two forms:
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
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils._pytree import tree_map_only

import gradwatch

STEPS = 30
SECONDS_FOR_A_RUN = 600
SPIKE_FACTOR, SPIKE_HISTORY = 10, 3
ENTRIES_OF_EACH_PARAMETER = 32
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


class Gradcheck(Peer):
    """`torch.autograd.gradcheck` on the first batch, with everything that a careful user would do to make it work."""

    dtype, tolerances = torch.float64, ()

    def forward(self, loss_fn, batch):
        try:
            if dist.is_initialized():
                self.notices.append("it perturbs one process's inputs, and the loss spans ranks")
            elif not self.agrees(loss_fn, batch):
                self.alerts.append("mismatch")
        except Exception as error:
            self.notices.append(f"{type(error).__name__}: {error}")
        raise Finished

    def agrees(self, loss_fn, batch):
        model, dtype = self.model.to(self.dtype), self.dtype
        batch = tree_map_only(torch.Tensor, lambda each: each.to(dtype) if each.is_floating_point() else each, batch)
        # As if the user had taken out every cast to a narrower type. Each run has a process of its own.
        torch.set_default_dtype(dtype)
        if dtype == torch.float64:
            torch.Tensor.float = torch.Tensor.double
        else:
            autocast = torch.autocast
            torch.autocast = lambda device, *_, **__: autocast(device, enabled=False)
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
            if isinstance(self.peer, Gradcheck):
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
}


# The built-in cases. Each is a function of (hidden values, gain, broken, step), between two linear layers.


class RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gain, fault):
        scale = x.square().mean(-1, keepdim=True).add(1e-6).rsqrt()
        ctx.save_for_backward(x * scale, scale, gain)
        ctx.fault = fault
        return x * scale * gain

    @staticmethod
    def backward(ctx, upstream):
        unit, scale, gain = ctx.saved_tensors
        inner = upstream * gain
        projection = 0 if ctx.fault == "term" else unit * (inner * unit).mean(-1, keepdim=True)
        return scale * (inner - projection), None if ctx.fault == "gain" else (upstream * unit).sum(0), None


class Silu(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, corrupt):
        ctx.save_for_backward(x)
        ctx.corrupt = corrupt
        return F.silu(x)

    @staticmethod
    def backward(ctx, upstream):
        (x,) = ctx.saved_tensors
        gradient = upstream * x.sigmoid() * (1 + x * (1 - x.sigmoid()))
        return ctx.corrupt(gradient) if ctx.corrupt else gradient, None


class LogSumExp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, broken):
        ctx.save_for_backward(x)
        ctx.broken = broken
        return x.logsumexp(-1, keepdim=True)

    @staticmethod
    def backward(ctx, upstream):
        return ctx.saved_tensors[0].softmax(-1) * (upstream[:1] if ctx.broken else upstream), None


def silu_with(corrupt):
    return lambda x, gain, broken, step: Silu.apply(x * gain, corrupt if broken else None)


def without_float64(x, gain, broken, step):
    if x.dtype == torch.float64:
        raise TypeError("this kernel has no float64")
    return Silu.apply(x * gain, torch.neg if broken else None)


def at_one_step(factor):
    return lambda x, gain, broken, step: Silu.apply(x * gain, factor.__mul__ if broken and step == 21 else None)


def padded_attention(x, gain, broken, step):
    mask = x.new_zeros(4, 4)
    mask[0] = torch.finfo(torch.float32).min if broken else -torch.inf
    return F.scaled_dot_product_attention(*[(x * gain).view(-1, 1, 4, 4)] * 3, attn_mask=mask).flatten(1)


def power_of_two(x, gain, broken, step):
    exponent = torch.arange(16) % 3 - 1
    return torch.ldexp(x * gain, exponent if broken else exponent.float())


def repeated_indices(x, gain, broken, step):
    grid = torch.zeros_like(x)
    grid[:, torch.arange(16) // (2 if broken else 1)] = x * gain
    return grid


def sqrt_under_where(x, gain, broken, step):
    return gain * torch.where(x > 0.1, (x if broken else x.clamp(min=0.1)).sqrt(), x)


def rounding(x, gain, broken, step):
    """The twin is a straight-through estimator: its gradient is meant not to be the derivative."""
    return gain * ((8 * x).round() / 8 if broken else x + ((8 * x).round() / 8 - x).detach())


BUILT_IN = {
    "backward_drops_a_term": lambda x, gain, broken, step: RmsNorm.apply(x, gain, broken and "term"),
    "backward_returns_none": lambda x, gain, broken, step: RmsNorm.apply(x, gain, broken and "gain"),
    "backward_9_percent_off": silu_with(lambda gradient: 1.09 * gradient),
    "backward_half_a_percent_off": silu_with(lambda gradient: 1.005 * gradient),
    "backward_assumes_uniform_rows": lambda x, gain, broken, step: gain * (x - LogSumExp.apply(x, broken)),
    "backward_wrong_in_float32_only": silu_with(lambda g: g if g.dtype == torch.float64 else -g),
    "backward_wrong_and_no_float64": without_float64,
    "backward_gives_nan": silu_with(lambda gradient: gradient * torch.nan),
    "one_step_flips_sign": at_one_step(torch.tensor(-1.0)),
    "one_step_100_times_too_large": at_one_step(torch.tensor(100.0)),
    "torch_attention_padded_row": padded_attention,
    "torch_ldexp_negative_exponent": power_of_two,
    "torch_repeated_indices": repeated_indices,
    "torch_sqrt_under_where": sqrt_under_where,
    "round_without_straight_through": rounding,
}


class Host(nn.Module):
    def __init__(self, between, broken):
        super().__init__()
        self.first, self.gain, self.last = nn.Linear(64, 16), nn.Parameter(torch.ones(16)), nn.Linear(16, 10)
        self.between, self.broken = between, broken

    def forward(self, images, step):
        return self.last(self.between(self.first(images), self.gain, self.broken, step))


def train_built_in(between, broken):
    torch.manual_seed(0)
    images, labels = load_digits(return_X_y=True)
    images, labels = torch.tensor(images, dtype=torch.float32) / 16, torch.tensor(labels)
    batches = list(zip(images.split(48), range(STEPS), labels.split(48), strict=False))
    return train(Host(between, broken), lambda model, batch: F.cross_entropy(model(*batch[:2]), batch[2]), batches)


def train(model, loss_fn, batches):
    optimizer = torch.optim.Adam([each for each in model.parameters() if each.requires_grad])
    with tempfile.TemporaryDirectory() as logs, gradwatch.watch(model, optimizer, log_dir=logs) as watch:
        for batch in batches:
            optimizer.zero_grad()
            watch.forward(loss_fn, batch).backward()
            optimizer.step()
    return watch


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


def table(title, cases, tools):
    def line(*cells):
        print("|", " | ".join(map(str, cells)), "|", flush=True)

    print(f"\n{title}\n")
    line("Case", "Parameters", *tools)
    print("|---" * (len(tools) + 2) + "|")
    rows = {}
    for name, make_runs in cases.items():
        PARAMETER_COUNT.value = 0
        said = apart(partial(row, make_runs, tools))
        rows[name] = said = {tool: [said] for tool in tools} if isinstance(said, str) else said
        size = f"{PARAMETER_COUNT.value:,}" if PARAMETER_COUNT.value else ""  # only a peer counts them
        line(name, size, *(cell(said[tool]) for tool in tools))
    columns = [[said[tool] for said in rows.values()] for tool in tools]
    line(f"**Found, of {len(rows)}**", "", *(sum(map(finds, column)) for column in columns))
    if twins := sum(len(said) - 1 for said in columns[0]):
        line(f"**False alarms, of {twins}**", "", *(sum(any(map(flags, s[1:])) for s in c) for c in columns))
    print()
    for name, said in rows.items():
        if "gradwatch" in said and not finds(said["gradwatch"]) and (winners := [t for t in tools if finds(said[t])]):
            print(f"{name}: found by {', '.join(winners)}, and not by gradwatch")
        for tool in tools:
            for reason in dict.fromkeys(each for each in said[tool] if each and not flags(each)):
                print(f"{name}, {tool}: {' '.join(reason.split())[:200]}")
    return not any(each.startswith("error") for column in columns for said in column for each in said)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help="only these cases")
    parser.add_argument("--cases", type=Path, action="append", default=[], metavar="DIR")
    parser.add_argument("--tools", nargs="+", choices=TOOLS, default=list(TOOLS))
    options = parser.parse_args()
    groups = {
        str(folder): {path.stem: partial(runs_of_file, path.resolve()) for path in sorted(folder.glob("*.py"))}
        for folder in options.cases
    } or {"Built-in cases": {name: partial(runs_of_built_in, between) for name, between in BUILT_IN.items()}}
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
