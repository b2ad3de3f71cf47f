"""The check of the applied gradient: its cost, the smallest error that it shows, and its traffic. Linux only.

usage: torchrun --nproc-per-node 2 benchmarks/engines.py {cost,errors}
       python benchmarks/engines.py traffic
For the peak, set MALLOC_MMAP_THRESHOLD_=65536, which makes glibc return freed tensors at once, and each step slower.
"""

import argparse
import pickle
import tempfile
import time
import warnings
from functools import partial

import numpy as np
import torch
import torch.distributed as dist
from memory import peak, resident
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import gradwatch
from gradwatch._numerics.terms import Term
from gradwatch._torch.checks.ranks import RanksCheck
from gradwatch._torch.distributed.digests import Digests, Replica
from gradwatch._torch.distributed.gradients import Gradients, Measured, Origin

ERRORS = (0.005, 0.01, 0.02, 0.03, 0.05, 0.1, 0.2, 0.5)
CHECKS = 10


def watched(model, optimizer, paths="auto"):
    options = {"every_n_steps": 1, "trace": False, "repro_bundles": False, "paths": paths}
    return gradwatch.watch(model, optimizer, log_dir=tempfile.mkdtemp(), **options)


def with_fsdp(model):
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=init_device_mesh("cpu", (2,)))
    return model


def with_tensors_split(model):
    plan = {f"model.layers.*.*.{name}_proj": ColwiseParallel() for name in ("q", "k", "v", "gate", "up")}
    plan |= {f"model.layers.*.*.{name}_proj": RowwiseParallel() for name in ("o", "down")}
    return parallelize_module(model, init_device_mesh("cpu", (2,)), plan)


def cost():
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=4096, hidden_size=256, intermediate_size=768, num_hidden_layers=8, num_attention_heads=4
    )
    for wrap in (DistributedDataParallel, with_fsdp, with_tensors_split):
        yield f"{wrap.__name__}: {cost_of(wrap, partial(LlamaForCausalLM, config))}"


def cost_of(wrap, build):
    def step():
        start = time.process_time()
        tokens = torch.randint(4096, (4, 256), generator=rows)
        model(tokens, labels=tokens, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return time.process_time() - start

    idle = resident()
    torch.manual_seed(0)
    rows = torch.Generator().manual_seed(0 if wrap is with_tensors_split else dist.get_rank())
    model = wrap(build())
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, foreach=False)
    step()
    bare_peak, bare = map(min, zip(*(peak(step) for _ in range(5)), strict=True))
    with watched(model, optimizer) as watch:
        whole_peak, whole = peak(step)
    with watched(model, optimizer, paths=["update"]):  # the recording and the applied gradient, without the kernels
        applied = step()
    state = watch.state_dict()
    return (
        f"{applied / bare - 1:.1f} extra steps of {bare:.1f} s, and {whole / bare - 1:.1f} with the kernels; peak "
        f"{(whole_peak - idle) / (bare_peak - idle):.2f} times {bare_peak - idle:.0f} MiB; coverage "
        f"{state['coverage_sum'] / max(state['checks'], 1):.0%}; {len(watch.alerts)} alerts; notices {watch.notices}"
    )


class Summed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, error):
        ctx.error = error
        dist.all_reduce(x := x.clone())
        return x

    @staticmethod
    def backward(ctx, gradient):
        dist.all_reduce(gradient := gradient.clone())
        return gradient * (1 + ctx.error), None


def share_found(dtype, in_reduction, in_collective):
    def reduce(_, bucket):
        bucket.buffer().mul_((1 + in_reduction) / 2)
        return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(lambda done: done.value()[0])

    torch.manual_seed(0)
    model = DistributedDataParallel(nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 64)).to(dtype))
    model.register_comm_hook(None, reduce)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    torch.manual_seed(1 + dist.get_rank())
    with watched(model, optimizer) as watch:
        for _ in range(CHECKS):
            logits = model(torch.randn(32, 64, dtype=dtype))
            logits = logits + Summed.apply(logits, in_collective)
            nn.functional.cross_entropy(logits.float(), torch.randint(64, (32,))).backward()
            optimizer.step()
            optimizer.zero_grad()
    return len({alert.step for alert in watch.alerts})


def errors():
    """Of ten checks, those that give an alert."""
    for dtype in (torch.float32, torch.bfloat16):
        yield f"{dtype}, healthy: {share_found(dtype, 0.0, 0.0)}"
        yield f"{dtype}, in the reduction: { ({error: share_found(dtype, error, 0.0) for error in ERRORS[:5]}) }"
        yield f"{dtype}, in a collective: { ({error: share_found(dtype, 0.0, error) for error in ERRORS[2:]}) }"


def traffic(size=1024, tensors=300):
    """Made-up numbers of a healthy DDP job, in the real messages and before the real judge."""

    def measured(slopes):
        numbers = tuple(slopes.tolist())
        return Measured(Term(numbers, 1.0, (tuple((slopes * 2).tolist()), weight)), weight, 1.0, 1000)

    weight = (1.0, 2.0, 3.0, 4.0)
    names = [f"model.layers.{index}.self_attn.q_proj.weight" for index in range(tensors)]
    local = np.random.default_rng(0).normal(size=(size, tensors, 4))
    applied = {name: (measured(each), Origin.ENGINE) for name, each in zip(names, local.mean(0), strict=True)}
    replicas = {name: Replica(0, weight, each.term.slopes, 0) for name, (each, _) in applied.items()}
    messages = []
    for rank in range(size):
        own = dict(zip(names, map(measured, local[rank]), strict=True))
        gradients = Gradients(own, applied, factor=1.0, passes=1, losses=(1.0 + rank,))
        messages.append(pickle.dumps(Digests(gradients, replicas, has_ddp=True)))
    start = time.process_time()
    results = RanksCheck().run(list(map(pickle.loads, messages)))
    findings = sum(len(each.findings) for each in results.values())
    print(
        f"{size} ranks, {tensors} tensors: {len(messages[0]) / 1e3:.0f} kB from each, "
        f"{sum(map(len, messages)) / 1e6:.0f} MB in all; rank 0 takes {time.process_time() - start:.1f} s; "
        f"{findings} findings"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["cost", "errors", "traffic"])
    what = parser.parse_args().what
    if what == "traffic":
        traffic()
    else:
        warnings.simplefilter("ignore", gradwatch.GradientWarning)
        dist.init_process_group("gloo")
        for line in cost() if what == "cost" else errors():
            if not dist.get_rank():
                print(line, flush=True)
        dist.destroy_process_group()
