"""Tries gradwatch on this machine's accelerator, and prints a table to paste into a bug report.

It runs the device tests, and then GPT-2-sized and ResNet-50 jobs in bfloat16, eager and compiled: healthy, with a
planted fault, and against the clock. The models start from random weights, so nothing is downloaded.
"""

import argparse
import contextlib
import importlib.metadata
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import gradwatch

DEVICE_TESTS = Path(__file__).parents[1] / "tests" / "device"
ENGINE_TESTS = DEVICE_TESTS.with_name("engines") / "test_engines.py"
PLANTED_FACTOR = 1.5
MISCOMPILED_FACTOR = -1.0  # rounding piles up inside a compiled region, so only a larger fault shows there
MOST_OVERHEAD = 0.01
Batch = tuple[Tensor, Tensor]


class TransformerBlock(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.project = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.qkv(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.project(
            F.scaled_dot_product_attention(query, key, value, is_causal=True).transpose(1, 2).flatten(2)
        )
        return torch.add(x, self.mlp(x))


class GPT(nn.Module):
    def __init__(self, layers: int, width: int, heads: int, vocabulary: int, length: int) -> None:
        super().__init__()
        self.embed, self.position = nn.Embedding(vocabulary, width), nn.Parameter(torch.zeros(length, width))
        self.body = nn.Sequential(*(TransformerBlock(width, heads) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)
        nn.init.normal_(self.embed.weight, std=0.02)

    def forward(self, ids: Tensor) -> Tensor:
        return F.linear(self.norm(self.body(self.embed(ids) + self.position)), self.embed.weight).flatten(0, 1)


def normed_convolution(before: int, after: int, size: int, stride: int = 1) -> Any:
    return nn.Sequential(nn.Conv2d(before, after, size, stride, size // 2, bias=False), nn.BatchNorm2d(after))


class Bottleneck(nn.Module):
    def __init__(self, before: int, width: int, stride: int) -> None:
        super().__init__()
        self.narrow, self.mix = normed_convolution(before, width, 1), normed_convolution(width, width, 3, stride)
        self.widen = normed_convolution(width, 4 * width, 1)
        self.shortcut = nn.Identity() if before == 4 * width else normed_convolution(before, 4 * width, 1, stride)
        # Training recipes start this at or near zero. At one, bfloat16 rounding alone moves the gradients by 100%.
        nn.init.constant_(self.widen[1].weight, 0.05)

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu_(self.widen(self.mix(self.narrow(x).relu_()).relu_()) + self.shortcut(x))


class ResNet(nn.Module):
    def __init__(self, depths: Sequence[int], width: int, classes: int) -> None:
        super().__init__()
        self.body = nn.Sequential(normed_convolution(3, width, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1))
        channels = width
        for stage, depth in enumerate(depths):
            for block in range(depth):
                self.body.append(Bottleneck(channels, width << stage, 2 if stage and not block else 1))
                channels = 4 * width << stage
        self.head = nn.Linear(channels, classes)

    def forward(self, images: Tensor) -> Any:
        return self.head(self.body(images).mean((2, 3)))


def gpt2(small: bool) -> tuple[GPT, list[Batch]]:
    vocabulary, rows, length = (64, 2, 8) if small else (50257, 8, 512)
    model = GPT(1, 16, 2, vocabulary, length) if small else GPT(12, 768, 12, vocabulary, length)
    return model, [(ids[:, :-1], ids[:, 1:].flatten()) for ids in torch.randint(vocabulary, (4, rows, length + 1))]


def resnet50(small: bool) -> tuple[ResNet, list[Batch]]:
    classes, rows, side = (4, 4, 16) if small else (1000, 64, 224)
    model = ResNet([1], 4, classes) if small else ResNet([3, 4, 6, 3], 64, classes)
    return model, [(torch.randn(rows, 3, side, side), torch.randint(classes, (rows,))) for _ in range(4)]


@dataclass(frozen=True)
class Workload:
    name: str
    build: Callable[[bool], tuple[GPT | ResNet, list[Batch]]]
    activation: str
    """The operator whose gradient is made wrong in eager mode."""
    kernel: str
    derivative: Callable[..., Tensor]
    """What that kernel multiplies the incoming gradient by."""


def _gelu_slope(x: Tensor, approximate: str = "none") -> Any:
    return (1 + (x / 2**0.5).erf()) / 2 + x * (-x * x / 2).exp() / (2 * torch.pi) ** 0.5


WORKLOADS = [
    Workload("GPT-2", gpt2, "gelu", "gelu_backward", _gelu_slope),
    Workload("ResNet-50", resnet50, "relu", "threshold_backward", torch.gt),
]


class Miscompiled(torch.autograd.Function):
    """The identity, whose gradient is scaled in compiled code only. The factor is a tensor, to need no recompiling."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, factor: Tensor) -> Tensor:
        ctx.save_for_backward(factor)
        return x.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient * ctx.saved_tensors[0], None


class Job:
    def __init__(self, workload: Workload, device: torch.device, backend: str | None, small: bool) -> None:
        torch.manual_seed(0)
        model, batches = workload.build(small)
        self.workload, self.device, self.is_compiled = workload, device, backend is not None
        self.batches = [(inputs.to(device), targets.to(device)) for inputs, targets in batches]
        self.factor = torch.ones((), device=device)
        self.model: Any = model.to(device)
        if backend:
            model.body.register_forward_hook(self._miscompile)
            self.model = torch.compile(model, backend=backend)
        self.optimizer = torch.optim.AdamW(model.parameters(), 1e-4)

    def _miscompile(self, module: nn.Module, inputs: Any, output: Tensor) -> Any:
        return Miscompiled.apply(output, self.factor) if torch.compiler.is_compiling() else output  # type: ignore[no-untyped-call]

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        with torch.autocast(self.device.type, torch.bfloat16):
            return F.cross_entropy(model(batch[0]), batch[1])

    def run(self, steps: int, watch: Any = None, clips: bool = False) -> float:
        """Returns the seconds that a step took."""
        torch.accelerator.synchronize()
        start = time.perf_counter()
        for step in range(steps):
            batch = self.batches[step % len(self.batches)]
            self.optimizer.zero_grad()
            (watch.forward(self.loss, batch) if watch else self.loss(self.model, batch)).backward()
            if clips:
                nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
            self.optimizer.step()
        torch.accelerator.synchronize()
        return (time.perf_counter() - start) / steps

    @contextlib.contextmanager
    def watched(self, **options: Any) -> Iterator[Any]:
        with (
            tempfile.TemporaryDirectory() as folder,
            gradwatch.watch(self.model, self.optimizer, log_dir=folder, repro_bundles=False, **options) as watch,
        ):
            yield watch

    @contextlib.contextmanager
    def planted(self) -> Iterator[str]:
        """Gives the operation that should get the blame."""

        def wrong(gradient: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            factor = 1.0 if gradient.dtype == torch.float64 else PLANTED_FACTOR
            return gradient * self.workload.derivative(*args, **kwargs) * factor

        with contextlib.ExitStack() as undo:
            if self.is_compiled:
                self.factor.fill_(MISCOMPILED_FACTOR)
                undo.callback(self.factor.fill_, 1.0)
            else:
                library = undo.enter_context(torch.library._scoped_library("aten", "IMPL"))
                library.impl(self.workload.kernel, wrong, torch._C._dispatch_key_for_device(self.device.type))
            yield "torch.compile" if self.is_compiled else self.workload.activation


@dataclass(frozen=True)
class Row:
    passed: bool | None
    """None where there is nothing to judge."""
    details: str
    notes: Sequence[str] = ()


def healthy(job: Job, steps: int) -> Row:
    job.run(2)  # compiles, and lets cuDNN choose
    with job.watched() as watch:
        job.run(steps, watch)
    totals = watch.state_dict()
    coverage = totals["coverage_sum"] / max(totals["checks"], 1)
    is_sound = totals["checked_steps"] > 0 and all(notice.code != "internal_error" for notice in watch.notices)
    details = (
        f"{len(watch.alerts)} alerts; {totals['checked_steps']} of {steps} steps checked in "
        f"{totals['seconds']['own']:.1f} s; coverage {coverage:.0%}"
    )
    return Row(is_sound and not watch.alerts, details, [*map(str, watch.alerts[:2]), *watch.notices])


def planted(job: Job, steps: int) -> Row:
    with job.planted() as culprit, job.watched() as watch:
        for _ in range(steps):
            if not watch.alerts:
                job.run(1, watch)
    blamed = {alert.operation for alert in watch.alerts}
    if blamed != {culprit}:
        return Row(False, f"{culprit} is wrong; blamed {sorted(map(str, blamed)) or 'nothing'}", watch.notices)
    return Row(True, f"{culprit} named at step {watch.alerts[0].step}, on path {watch.alerts[0].path}")


def overhead(job: Job, steps: int, is_judged: bool) -> Row:
    """Of a step between checks, against bare steps before and after. Checks get what this leaves of the budget."""

    def seconds(watch: Any = None) -> list[float]:
        blocks = range(5 if is_judged else 1)
        return [statistics.median(job.run(max(steps // 4, 1), watch, clips) for _ in blocks) for clips in (False, True)]

    before = seconds()
    with job.watched(every_n_steps=10**9, paths=["update"], scope="operators") as watch:
        job.run(1, watch)
        watched = seconds(watch)
    after = seconds()
    alone, clipped = (2 * own / (first + last) - 1 for own, first, last in zip(watched, before, after, strict=True))
    details = (
        f"{alone:+.1%} of a {1000 * before[0]:.0f} ms step; {clipped:+.1%} with clipping; "
        f"bare steps drifted by {after[0] / before[0] - 1:+.1%}"
    )
    return Row(max(alone, clipped) <= MOST_OVERHEAD if is_judged else None, details)


def device_tests(pose: str) -> Row:
    return tests([str(DEVICE_TESTS)], GRADWATCH_TEST_DEVICE=pose)


def two_gpus() -> Row:
    """The engines that need only torch, with a rank on each."""
    chosen = "(data_parallel or model_parallel) and not megatron"
    return tests([str(ENGINE_TESTS), "-k", chosen], GRADWATCH_TEST_RANKS_ON="cuda")


def tests(arguments: Sequence[str], **variables: str) -> Row:
    command = [sys.executable, "-m", "pytest", "-q", "--disable-warnings", "--tb=short", *arguments]
    run = subprocess.run(command, env={**os.environ, **variables}, capture_output=True, text=True)
    lines = (run.stdout.strip() or run.stderr.strip()).splitlines() or ["no output"]
    if run.returncode:
        print(run.stdout, run.stderr, file=sys.stderr)
    return Row(run.returncode == 0, lines[-1], [line for line in lines if line.startswith(("FAILED", "ERROR"))])


def survived(name: str, measure: Callable[[], Row]) -> tuple[str, Row]:
    """An error is a row too: the table is most wanted where something is broken."""
    print(f"{name} ...", file=sys.stderr, flush=True)
    try:
        return name, measure()
    except Exception as error:
        traceback.print_exc()
        return name, Row(False, f"{type(error).__name__}: {error}".splitlines()[0][:200])


def job_rows(device: torch.device, small: bool, backend: str) -> Iterator[tuple[str, Row]]:
    steps = 2 if small else 40
    measures: dict[str, Callable[[Job, int], Row]] = {
        "healthy": healthy,
        "planted": planted,
        "overhead": partial(overhead, is_judged=not small),
    }
    for workload in WORKLOADS:
        for mode, compiler in (("eager", None), ("compiled", backend)):
            job = cache(partial(Job, workload, device, compiler, small))
            for name, measure in measures.items():
                yield survived(f"{workload.name}, {mode}, {name}", lambda: measure(job(), steps))  # noqa: B023


def heading(device: torch.device, pose: str, small: bool) -> str:
    name = getattr(torch.get_device_module(device), "get_device_name", lambda: device.type)()
    parts = [
        name if pose == "real" else f"SIMULATED device ({pose}), so this is no GPU result",
        f"gradwatch {importlib.metadata.version('gradwatch')}",
        f"torch {torch.__version__}",
        *([f"cuDNN {torch.backends.cudnn.version()}"] if torch.backends.cudnn.is_available() else []),
        f"Python {platform.python_version()}",
        f"{platform.system()} {platform.machine()} with {os.cpu_count()} cores",
        "bfloat16, toy sizes" if small else "bfloat16",
    ]
    return ", ".join(parts)


def table(rows: Sequence[tuple[str, Row]]) -> str:
    words = {True: "pass", False: "FAIL", None: "not judged"}
    lines = ["| Test | Result | Details |", "|---|---|---|"]
    lines += [f"| {name} | {words[row.passed]} | {row.details.replace('|', '/')} |" for name, row in rows]
    return "\n".join([*lines, "", *(f"- {name}: {' '.join(note.split())}" for name, row in rows for note in row.notes)])


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="toy sizes, which try only this script")
    parser.add_argument("--backend", default="inductor", help="for torch.compile")
    options = parser.parse_args(arguments)
    device = torch.accelerator.current_accelerator(check_available=True)
    if device is None:
        sys.exit(f"torch {torch.__version__} finds no accelerator. `make test-device` tests a simulated one.")
    pose, start = os.environ.get("GRADWATCH_TEST_DEVICE", "real"), time.perf_counter()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", gradwatch.GradientWarning)  # the table has them
        rows = [
            survived("device tests", partial(device_tests, pose)),
            *([survived("two GPUs with NCCL", two_gpus)] if pose == "real" and torch.cuda.device_count() > 1 else []),
            *job_rows(device, options.small, options.backend),
        ]
    print(
        heading(device, pose, options.small), table(rows), f"It took {time.perf_counter() - start:.0f} s.", sep="\n\n"
    )
    return int(any(row.passed is False for _, row in rows))


if __name__ == "__main__":
    sys.exit(main())
