"""Two ranks with their own rows: DDP and its variants, FSDP, and losses that look at other ranks' rows."""

import contextlib
import math
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.nn.functional as differentiable
import torch.nn.functional as F
from jobs import DEVICE, STEPS, Speller, adam, job, loss_of, main, rows, train
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from gradwatch._torch.distributed import ranks


def accumulate(watched, model, holding):
    """`holding(True)` is the context in which gradients stay on their rank."""
    optimizer = adam(model.parameters())
    with watched(model, optimizer):
        for step in range(STEPS):
            for part in range(3):
                words, targets = rows(step, part, dist.get_rank())
                with holding(part < 2):
                    (loss_of(model(words), targets) / 3).backward()
            getattr(model, "clip_grad_norm_", lambda most: torch.nn.utils.clip_grad_norm_(model.parameters(), most))(
                0.1
            )
            optimizer.step()
            optimizer.zero_grad()
    return list(model.parameters())


@job("divided")
def hook(watched, fault):
    def compress(state, bucket):
        bucket.buffer().div_(2 if fault else 1)
        return bf16_compress_hook(state, bucket)

    model = DistributedDataParallel(Speller())
    model.register_comm_hook(None, compress)
    return accumulate(watched, model, lambda holds: model.no_sync() if holds else contextlib.nullcontext())


@job("divided")
def by_hand(watched, fault):
    def reduce():
        for each in model.parameters():
            dist.all_reduce(each.grad)
            each.grad /= 4 if fault else 2

    return train(watched, model := Speller(), after_backward=reduce)


@job()
def clipped_by_value(watched, fault):
    model = DistributedDataParallel(Speller())
    return train(watched, model, after_backward=lambda: torch.nn.utils.clip_grad_value_(model.parameters(), 0.01))


@job("not sent")
def zero(watched, fault):
    model = DistributedDataParallel(Speller())
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=0.01)
    if fault:
        optimizer._sync_params = lambda: None
    return train(watched, model, optimizer)


class Ascent(torch.optim.SGD):
    def step(self):
        for group in self.param_groups:
            for each in group["params"]:
                each.data.add_(each.grad, alpha=0.1 if each.dtype == torch.float32 else -0.1)


@job("kernel", "nan", "optimizer")
def in_backward(watched, fault):
    def step(weight):
        dist.all_reduce(weight.grad.div_(2))
        optimizers[weight].step()
        optimizers[weight].zero_grad()

    model = Speller(fault)
    kind = Ascent if fault == "optimizer" else torch.optim.AdamW
    optimizers = {each: kind([each], 0.01) for each in model.parameters()}
    for each in optimizers:
        each.register_post_accumulate_grad_hook(step)
    with watched(model, list(optimizers.values()), every_n_steps=99 if fault == "nan" else 1):
        for index in range(STEPS):
            words, targets = rows(index, dist.get_rank())
            (loss_of(model(words), targets) * (math.nan if (fault, index) == ("nan", 2) else 1)).backward()
    return list(model.parameters())


def old_fsdp(fault, **options):
    model = Speller(fault)
    policy = ModuleWrapPolicy([type(model.layers[0])])
    return FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=torch.empty(0).device, **options)


@job("kernel", "divided")
def fsdp1(watched, fault):
    model = old_fsdp(fault, mixed_precision=MixedPrecision(torch.bfloat16, torch.float32))
    if fault == "divided":
        model.layers[0]._gradient_postdivide_factor *= 2
    return accumulate(watched, model, lambda holds: contextlib.nullcontext())


@job("kernel")
def fsdp1_original(watched, fault):
    model = old_fsdp(fault, use_orig_params=True)
    return accumulate(watched, model, lambda holds: model.no_sync() if holds else contextlib.nullcontext())


@job("one divided", "all divided")
def fsdp2(watched, fault):
    model = Speller()
    for layer in model.layers:
        layer.forward = lambda x, forward=layer.forward: checkpoint(forward, x, use_reentrant=False)
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    for module in (*model.layers, model):
        fully_shard(module, mesh=init_device_mesh(DEVICE, (2,)), mp_policy=policy)
        if fault == "all divided" or (fault and module is model.layers[0]):
            module.set_gradient_divide_factor(4.0)
            module.set_force_sum_reduction_for_comms(True)
    return accumulate(watched, model, lambda holds: contextlib.nullcontext(model.set_requires_gradient_sync(not holds)))


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.tanh().mul(2).round()

    @staticmethod
    def backward(ctx, gradient):
        return gradient


@job("kernel", "straight through")
def compiled(watched, fault):
    """A sharded block has no eager run, so its graph must show whether a Function means to alter the gradient."""
    torch.compiler.reset()
    model = Speller(fault)
    if fault == "straight through":
        model.layers[1].activation = StraightThrough.apply
    model.layers[1].compile(backend="aot_eager")
    for module in (*model.layers, model):
        fully_shard(module, mesh=init_device_mesh(DEVICE, (2,)))
    return train(watched, model, steps=1)


@job()
def one_rank_skips(watched, fault):
    """Rank 1 goes on to its next backward pass, while rank 0 waits for it at the update."""
    model = DistributedDataParallel(Speller(layers=1))
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    with mock.patch.object(ranks, "PATIENCE_SECONDS", 1.0), watched(model, optimizer):
        for step in range(4):
            words, targets = rows(step, dist.get_rank())
            optimizer.zero_grad()
            loss_of(model(words), targets).backward()
            if (step, dist.get_rank()) != (1, 1):
                optimizer.step()
    return list(model.parameters())


def contrast(watched, gather, is_global=False, times=1):
    """With `is_global`, all ranks compute the loss of all rows."""

    def loss(words, _):
        queries, keys = F.normalize(model(words).flatten(0, 1), dim=-1).unflatten(0, (2, -1))
        labels = torch.arange(len(queries)) + len(queries) * dist.get_rank()
        if is_global:
            queries, labels = gather(queries), torch.arange(2 * len(queries))
        return F.cross_entropy(5 * queries @ gather(keys).T, labels) * times

    return train(watched, model := DistributedDataParallel(Speller(layers=1)), loss=loss)


def unseen_gather(x):
    dist.all_gather(parts := [torch.empty_like(x) for _ in range(2)], x.contiguous())
    parts[dist.get_rank()] = x
    return torch.cat(parts)


@job()
def gathered(watched, fault):
    return contrast(watched, lambda x: torch.cat(differentiable.all_gather(x)), is_global=True)


@job()
def gathered_functionally(watched, fault):
    return contrast(watched, lambda x: functional.all_gather_tensor_autograd(x, 0, dist.group.WORLD))


@job("not made up for", "own rows")
def gathered_unseen(watched, fault):
    return contrast(watched, unseen_gather, is_global=fault != "own rows", times=1 if fault else 2)


class TimesRanks(torch.autograd.Function):
    """Every rank has the whole gradient, so it takes its own rows, and makes up for DDP's mean."""

    @staticmethod
    def forward(ctx, x, times):
        ctx.times = times
        return unseen_gather(x)

    @staticmethod
    def backward(ctx, gradient):
        return gradient.chunk(2)[dist.get_rank()] * ctx.times, None


@job("not made up for")
def own_rows(watched, fault):
    return contrast(watched, lambda x: TimesRanks.apply(x, 1 if fault else 2), is_global=True)


@job("statistics")
def logged(watched, fault):
    """Collectives for the log are no part of the loss."""

    def loss(words, targets):
        logits = model(words)
        unseen_gather(logits).mean().item()
        if fault:
            dist.all_reduce(mean := logits.mean((0, 1)) / 2)
            return loss_of(logits - mean, targets)
        dist.all_reduce(total := loss_of(logits, targets))
        return total

    return train(watched, model := DistributedDataParallel(Speller(layers=1)), loss=loss)


if __name__ == "__main__":
    main()
