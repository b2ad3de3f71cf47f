"""`gradwatch compare` on pretrained models: false differences, the smallest change that is placed, and the cost.

usage: python benchmarks/compare.py {healthy,smallest,cost} [--models NAME ...] [--folder DIR]

Runs that are in the folder already are not repeated. No step is checked, so that only the trace is measured.
"""

import argparse
import bisect
import contextlib
import io
import logging
import os
import tempfile
import time
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
import transformers
from sklearn.datasets import load_sample_images
from torch import nn
from torch.utils._debug_mode import DebugMode

import gradwatch
from gradwatch._core.schedule import Schedule

MODELS = {
    "minilm": ("sentence-transformers/all-MiniLM-L6-v2", "SequenceClassification"),
    "distilgpt2": ("distilbert/distilgpt2", "CausalLM"),
    "t5": ("google-t5/t5-small", "Seq2SeqLM"),
    "dinov2": ("facebook/dinov2-small", "ImageClassification"),
    "resnet50": ("microsoft/resnet-50", "ImageClassification"),
}
TEXT = (
    "The loss went down for a week, and the model still came out worse than the one from spring. Nobody had touched "
    "the code, or so they said. We trained it again with the old libraries, and then with half of the new ones, and "
    "wrote down every number. On the ninth day somebody noticed that a mask had changed its meaning between releases. "
)
ROWS = 4
LADDER = [1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.03, 0.06, 0.1, 0.2, 0.3, 0.5, 1.0]


@dataclass(frozen=True)
class Job:
    model: str
    attention: str = "sdpa"
    precision: str = "float32"
    parts: int = 1
    ranks: int = 1
    compiler: str = ""
    change: str = ""
    size: float = 0.0
    steps: int = 3
    length: int = 12

    def __str__(self):
        return "-".join(map(str, vars(self).values()))


def pairs_of(name):
    base = Job(name)
    half = replace(base, precision="bfloat16")
    pairs = {
        "bfloat16 autocast": (base, half),
        "bfloat16 weights": (base, replace(base, precision="bfloat16 weights")),
        "accumulation": (base, replace(base, parts=2)),
        "two ranks": (base, replace(base, ranks=2)),
        "compiled": (base, replace(base, compiler="inductor" if name == "minilm" else "aot_eager")),
    }
    if name not in ("resnet50", "t5"):
        pairs["eager attention"] = base, replace(base, attention="eager")
        pairs["eager attention, bfloat16"] = half, replace(half, attention="eager")
    return pairs


def build(job):
    """In eval mode, since dropout and batch statistics do differ with the split of a batch."""
    repository, task = MODELS[job.model]
    torch.manual_seed(0)
    options = {} if job.model in ("resnet50", "t5") else {"attn_implementation": job.attention}
    model = getattr(transformers, f"AutoModelFor{task}").from_pretrained(repository, dtype=torch.float32, **options)
    dtype = torch.bfloat16 if job.precision == "bfloat16 weights" else torch.float32
    labels = torch.arange(ROWS) % 2
    if task == "ImageClassification":
        photo = torch.tensor(load_sample_images().images[0].copy()).permute(2, 0, 1) / 128 - 1
        side = 7 * job.length
        crops = torch.stack([photo[:, 20 * n : 20 * n + side, 35 * n : 35 * n + side] for n in range(3 * ROWS)])
        batches = [{"pixel_values": each.to(dtype), "labels": labels} for each in crops.split(ROWS)]
    else:
        tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(repository)(TEXT * 30).input_ids)
        rows = tokens[: 3 * ROWS * job.length].view(3, ROWS, -1)
        batches = [{"input_ids": each, "labels": labels if "Class" in task else each} for each in rows]
    return model.to(dtype).eval(), batches


def plant(job, model):
    """Scales the output of the model's middle linear layer, or the gradient of that output. Returns its name."""
    layers = [(name, each) for name, each in model.named_modules() if isinstance(each, nn.Linear)]
    name, layer = layers[len(layers) // 2]
    if job.change == "forward":
        layer.register_forward_hook(lambda _, inputs, output: (output.float() * (1 + job.size)).to(output.dtype))
    if job.change == "gradient":
        layer.weight.register_hook(lambda gradient: gradient * (1 + job.size))
    return name


def passes(job, model, batch, rank=0):
    dtype = {"bfloat16": torch.bfloat16, "float16": torch.float16}.get(job.precision)
    for part in range(job.parts):
        rows = {key: each.chunk(job.ranks)[rank].chunk(job.parts)[part] for key, each in batch.items()}
        with torch.autocast("cpu", dtype, enabled=dtype is not None):
            loss = model(**rows).loss
        (loss / job.parts).backward()


def train(rank, job, folder, trace=True):
    """Returns the processor time of its steps."""
    if job.ranks > 1:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        dist.init_process_group("gloo", f"file://{folder}.store", rank=rank, world_size=job.ranks)
    model, batches = build(job)
    plant(job, model)
    rate = 1e-5 * (1 + job.size * (job.change == "update"))
    optimizer = torch.optim.AdamW(model.parameters(), rate)
    wrapped = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True) if job.ranks > 1 else model
    wrapped = torch.compile(wrapped, backend=job.compiler) if job.compiler else wrapped
    logging.getLogger("gradwatch").setLevel(logging.ERROR)
    with (
        mock.patch.object(Schedule, "due", return_value=False),
        contextlib.redirect_stderr(io.StringIO()),
        gradwatch.watch(model, optimizer, log_dir=folder, trace=trace),
    ):
        start = time.process_time()
        for batch in batches[: job.steps]:
            optimizer.zero_grad()
            passes(job, wrapped, batch, rank)
            optimizer.step()
        seconds = time.process_time() - start
    if job.ranks > 1:
        dist.destroy_process_group()
    return seconds


def run(job, root):
    folder = root / str(job)
    if not any(folder.glob("gradwatch/trace-*")):
        if job.ranks > 1:
            mp.spawn(train, (job, folder), job.ranks)
        else:
            train(0, job, folder)
    return folder


def debug_log(job):
    """Of the first update's passes, as the first rank runs them."""
    model, batches = build(job)
    wrapped = torch.compile(model, backend="aot_eager") if job.compiler else model
    with DebugMode() as mode, DebugMode.log_tensor_hashes():
        passes(job, wrapped, batches[0])
    return mode.logs


def debug_verdict(logs, other):
    try:
        return "differs" if DebugMode.check_hash_mismatches(logs, debug_log(other)) else "same"
    except ValueError:
        return "refuses"


def healthy(names, root, with_debug_mode):
    verdicts = []
    for name in names:
        logs = {}
        for label, (a, b) in pairs_of(name).items():
            result = gradwatch.compare(run(a, root), run(b, root))
            nearest = max(result.places, key=lambda each: each.distance / (each.explained or torch.inf))
            line = f"{name}, {label}: {result.verdict}, at most {nearest.distance / nearest.explained:.2f} of the limit"
            line += f" (step {nearest.step}, {nearest.stage}, {nearest.name})"
            if with_debug_mode:
                logs[a] = logs.get(a) or debug_log(a)
                line += f"; DebugMode {debug_verdict(logs[a], b)}"
            print(line, flush=True)
            verdicts.append(result.verdict)
    print(f"{verdicts.count('same')} of {len(verdicts)} healthy pairs are the same")


def is_placed(base, root, change, size):
    changed = replace(base, attention="eager", change=change, size=size)
    first = gradwatch.compare(run(base, root), run(changed, root)).first
    layer = "" if change == "update" else plant(base, build(base)[0])
    return first is not None and first.stage == change and (first.name or "").startswith(layer)


def smallest(names, root):
    """Beside another attention kernel, so that the two runs round differently."""
    for name in names:
        for precision in ("float32", "float16", "bfloat16"):
            base = Job(name, precision=precision, steps=1)
            for change in ("forward", "gradient", "update"):
                index = bisect.bisect(LADDER, False, key=partial(is_placed, base, root, change))
                print(f"{name}, {precision}, {change}: {LADDER[index] if index < len(LADDER) else 'none'}", flush=True)


def cost(names, root):
    for name in names:
        job = Job(name, length=16)
        times = [[train(0, job, root / f"cost-{name}", trace) for trace in (False, True)] for _ in range(2)]
        bare, traced = map(min, zip(*times, strict=True))
        size = (root / f"cost-{name}/gradwatch/trace-0.json.gz").stat().st_size
        tensors = len(list(build(job)[0].parameters()))
        print(f"{name}: {traced / bare - 1:.2f} extra steps an update; {size / 1e6:.2f} MB for {tensors} tensors")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("group", choices=["healthy", "smallest", "cost"])
    parser.add_argument("--models", nargs="+", choices=MODELS)
    parser.add_argument("--folder", type=Path, help="keeps the runs")
    parser.add_argument("--no-debug-mode", action="store_true", help="leave out torch's DebugMode")
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as scratch:
        folder = (arguments.folder or Path(scratch)).absolute()
        folder.mkdir(exist_ok=True)
        if arguments.group == "healthy":
            healthy(arguments.models or MODELS, folder, not arguments.no_debug_mode)
        elif arguments.group == "smallest":
            smallest(arguments.models or ["minilm"], folder)
        else:
            cost(arguments.models or MODELS, folder)
