"""Run by torchrun: one job in each way of spreading it over two ranks."""

import sys
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from compared_jobs import Layer, run
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.optim import AdamW


def own_rows(batch):
    return [batch[dist.get_rank() :: 2]]


def shard(model):
    for module in (*model.layers, model):
        fully_shard(module)


def flattened(model, **options):
    policy = ModuleWrapPolicy([Layer])
    return FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=torch.device("cpu"), **options)


def split_features(model):
    for layer in model.layers:
        parallelize_module(layer.feed, init_device_mesh("cpu", (2,)), {"0": ColwiseParallel(), "3": RowwiseParallel()})


def summed(model, optimizer, step):
    for each in model.parameters():
        dist.all_reduce(each.grad)


JOBS = {
    "ddp": {"wrap": nn.parallel.DistributedDataParallel, "split": own_rows},
    "fsdp": {"edit": shard, "split": own_rows, "steps": 6},
    "tensor parallel": {"edit": split_features, "optimizer": lambda parameters: AdamW(parameters, 1e-2, foreach=False)},
    "fsdp1": {"engine": flattened, "split": own_rows},
    "fsdp1 with its parameters": {"engine": partial(flattened, use_orig_params=True), "split": own_rows},
    "summed": {"before_update": summed, "split": own_rows},
    "not reduced": {"split": own_rows},
    "same rows": {"wrap": nn.parallel.DistributedDataParallel, "split": lambda batch: [batch[::2]]},
}

if __name__ == "__main__":
    dist.init_process_group("gloo")
    for name, job in JOBS.items():
        run(**job, log_dir=Path(sys.argv[1], str(dist.get_rank()), name))  # as on machines that share no disk
    dist.destroy_process_group()
