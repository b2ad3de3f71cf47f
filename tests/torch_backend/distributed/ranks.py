"""Runs as each of two gloo ranks, and stores what every scenario found. test_distributed.py judges it."""

import contextlib
import json
import math
import os
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import pytorch_lightning as pl
import torch
import torch.distributed as dist
import torch.nn.functional as F
from functorch.compile import make_boxed_func
from gradwatch.integrations.lightning import GradWatchCallback
from torch._dynamo.backends.common import aot_autograd
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.nn.functional import all_gather
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader
from torch_cases import Net, net_batches, net_loss

import gradwatch
from gradwatch._torch.checks import aten
from gradwatch._torch.distributed import ranks
from gradwatch._torch.model import Model

STEPS = 6
RESULTS = {}


def batches(faults, steps=STEPS):
    """Faults strike rank 1 only."""
    rank = dist.get_rank()
    return [(x + rank, y, factor) for x, y, factor in net_batches(steps, faults if rank else None)]


def ddp(model, **options):
    return DistributedDataParallel(model, **options)


def fsdp(model):
    mesh = init_device_mesh("cpu", (2,))
    for part in (model.stem, model.body[3], model):
        fully_shard(part, mesh=mesh)
    return model


class Block(torch.nn.Module):
    """Dynamo does not compile torch's own modules alone."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x).tanh()


def compiled_blocks(factor, model):
    """Each block is compiled and then sharded, as torchtitan does. Its backward graph gives `factor` times too much."""

    def backward(graph, _):
        return make_boxed_func(lambda *given: [each if each is None else factor * each for each in graph(*given)])

    torch.compiler.reset()
    model.body[3] = Block(model.body[3])
    model.body[3].compile(
        backend=aot_autograd(fw_compiler=lambda graph, _: make_boxed_func(graph), bw_compiler=backward)
    )
    return fsdp(model)


def weights(model):
    values = [each.full_tensor() if hasattr(each, "full_tensor") else each for each in model.state_dict().values()]
    return torch.cat([each.flatten().double() for each in values]).tolist()


def loop(wrap, faults, watching, loss_fn=net_loss, accumulate=False, after_backward=None, steps=STEPS):
    data, model = batches(faults, steps), wrap(Net())
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    watch, steps, error = gradwatch.watch(model, optimizer, **watching) if watching else None, 0, None
    try:
        with watch or contextlib.nullcontext():
            for batch in data:
                for sync in (False, True) if accumulate else (True,):
                    with contextlib.nullcontext() if sync else model.no_sync():
                        loss = watch.forward(loss_fn, batch) if watch else loss_fn(model, batch)
                        (loss / (1 + accumulate)).backward()
                if after_backward:
                    after_backward(model, steps)
                optimizer.step()
                optimizer.zero_grad(set_to_none=not accumulate)
                steps += 1
    except gradwatch.GradientError as raised:
        error = str(raised)
    return weights(model), watch, {"steps": steps, "error": error}


class Module(Net, pl.LightningModule):
    def training_step(self, batch):
        loss = net_loss(self, batch)
        self.log("loss", loss, sync_dist=True, on_step=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.01)


class Sharded(Module):
    def configure_model(self):
        fsdp(self)


def lightning(strategy, faults, watching, module=Module):
    model, callback = module(), GradWatchCallback(**watching) if watching else None
    quiet = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
    options = {"accelerator": "cpu", "devices": 2, "max_epochs": 1, "logger": False, "use_distributed_sampler": False}
    trainer = pl.Trainer(strategy=strategy(), callbacks=[callback] * bool(callback), **options, **quiet)
    trainer.fit(model, DataLoader(batches(faults), batch_size=None))
    return weights(model), callback, {"steps": trainer.global_step}


def scenario(name, train, wrap, faults=None, compare=True, train_options=None, **options):
    watching = {"every_n_steps": 2, "log_dir": Path(sys.argv[1], name), **options}
    trained, watcher, result = train(wrap, faults, watching, **train_options or {})
    if compare:
        result["unchanged"] = trained == train(wrap, faults, None, **train_options or {})[0]
    result["alerts"] = sorted({(a.step, a.rank, a.kind, a.parameter) for a in watcher.alerts})
    RESULTS[name] = {**result, "notices": watcher.notices, "finite": all(map(math.isfinite, trained))}
    RESULTS[name]["codes"] = sorted({notice.code for notice in watcher.notices})


def gathering(model, batch, gather=all_gather):
    logits = model(batch[0], float(batch[2]))
    return F.cross_entropy(logits, batch[1]) + (logits @ torch.cat(gather(logits)).T).logsumexp(1).mean()


class OwnShare(torch.autograd.Function):
    """An all-gather whose backward drops what the other ranks' losses send."""

    @staticmethod
    def forward(ctx, x):
        dist.all_gather(parts := [torch.empty_like(x) for _ in range(2)], x)
        return tuple(parts)

    @staticmethod
    def backward(ctx, *gradients):
        return gradients[dist.get_rank()]


def fail(*arguments):
    raise MemoryError


def wrong_reduce_scatter(model):
    """The stem's is a sum where the others' is a mean."""
    fsdp(model).stem.set_all_reduce_hook(lambda shard: shard.mul_(2))
    return model


def clip_own_shards(model, step):
    shards = [each.grad.to_local() for each in model.parameters()]
    torch._foreach_mul_(shards, 0.01 / torch.nn.utils.get_total_norm(shards))


def clip_whole(model, step):
    torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01)


def joining(wrap, faults, watching):
    """Each rank runs out of data first in one of two epochs."""
    model = wrap(Net())
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with gradwatch.watch(model, optimizer, **watching) as watch:
        for epoch in (0, 1):
            with model.join():
                for batch in batches({0: -1} if epoch else None, 2 + 3 * (dist.get_rank() == epoch)):
                    optimizer.zero_grad()
                    net_loss(model, batch).backward()
                    optimizer.step()
    return weights(model), watch, {}


def corrupt_reduction(model, step):
    if step == 2 and dist.get_rank():
        model.module.stem.weight.grad.neg_()


def main():
    dist.init_process_group("gloo")
    flip, nan = {2: -1}, {3: math.nan}
    scenario("ddp", loop, ddp, flip)
    scenario("ddp operators", loop, ddp, flip, scope="operators")
    views = {"gradient_as_bucket_view": True, "find_unused_parameters": True}
    scenario("no_sync and views", loop, lambda model: ddp(model, **views), flip, train_options={"accumulate": True})
    scenario("fsdp", loop, fsdp, flip)
    scenario("compiled block", loop, partial(compiled_blocks, 1.0))
    scenario("wrong compiled block", loop, partial(compiled_blocks, 1.09), compare=False)
    scenario("all_gather", loop, ddp, flip, train_options={"loss_fn": gathering})
    scenario("lightning ddp", lightning, lambda: "ddp", flip)
    scenario("lightning fsdp", lightning, pl.strategies.ModelParallelStrategy, flip, train_options={"module": Sharded})
    scenario("budget", loop, ddp, every_n_steps=None)
    with mock.patch.object(aten, "passed_on", fail if dist.get_rank() else aten.passed_on):
        scenario("failing check", loop, ddp)
    scenario("bypassed", loop, ddp, compare=False, train_options={"loss_fn": lambda m, b: net_loss(m.module, b)})
    scenario("unwrapped", loop, lambda model: model, compare=False)
    scenario("own share", loop, ddp, train_options={"loss_fn": partial(gathering, gather=OwnShare.apply)})
    scenario("reduce-scatter", loop, wrong_reduce_scatter)
    scenario("shard clipping", loop, fsdp, train_options={"after_backward": clip_own_shards})
    scenario("whole clipping", loop, fsdp, train_options={"after_backward": clip_whole})
    scenario(
        "spike",
        loop,
        fsdp,
        {24: 1e5},
        compare=False,
        train_options={"steps": 26},
        every_n_steps=99,
        on_alert={"spike": "skip"},
    )
    scenario("join", joining, ddp, compare=False)
    scenario("reduction", loop, ddp, train_options={"after_backward": corrupt_reduction})
    scenario("nan", loop, ddp, nan, compare=False, every_n_steps=100)
    for action in ("skip", "stop", "raise"):
        scenario(action, loop, ddp, flip, compare=False, on_alert=action)
    for name, wrap in (("skip nan", ddp), ("skip nan fsdp", fsdp)):
        scenario(name, loop, wrap, nan, compare=False, on_alert="skip")
    with mock.patch.object(Model, "unsupported", lambda _: "XLA"):
        scenario("unsupported", loop, ddp, nan, compare=False, on_alert="skip")
    ranks.SHORT_PATIENCE_SECONDS = 0.2
    if dist.get_rank():
        loop(ddp, None, None)
    else:
        scenario("alone", loop, ddp, compare=False)
    Path(sys.argv[1], f"rank{dist.get_rank()}.json").write_text(json.dumps(RESULTS))
    dist.destroy_process_group()
    os._exit(0)  # gloo's thread aborts the process if it frees the last collective's tensors while Python shuts down


if __name__ == "__main__":
    main()
