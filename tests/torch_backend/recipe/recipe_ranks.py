"""Runs as each of two gloo ranks. Rank 0 stores the suspicions of each scenario, which test_ranks_recipe.py judges."""

import copy
import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_optimizer_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import gradwatch

WHOLE = StateDictOptions(full_state_dict=True)


class Net(nn.Sequential):
    def __init__(self, by_halves=False):
        torch.manual_seed(0)
        super().__init__(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 6))
        self.by_halves = by_halves

    def forward(self, x):
        return super().forward(x.chunk(2)[dist.get_rank()] if self.by_halves else x)


def sharded():
    return fully_shard(Net(), mesh=init_device_mesh("cpu", (2,)))


def tensor_parallel():
    return parallelize_module(Net(), init_device_mesh("cpu", (2,)), {"0": ColwiseParallel(), "2": RowwiseParallel()})


def train(model, seed, saved=None):
    optimizer = torch.optim.Adam(model.parameters())
    with gradwatch.watch(model, optimizer, every_n_steps=100) as watch:
        if saved := copy.deepcopy(saved):
            set_model_state_dict(model, dict(saved["model"]), options=WHOLE)
            set_optimizer_state_dict(model, optimizer, saved["optimizer"], options=WHOLE)
            watch.load_state_dict(saved["watch"])
        for x in torch.randn(6, 4, 6, generator=torch.Generator().manual_seed(seed)):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
        states = [watch.state_dict()]
    dist.broadcast_object_list(states)
    state = {
        "model": get_model_state_dict(model, options=WHOLE),
        "optimizer": get_optimizer_state_dict(model, optimizer, options=WHOLE),
        "watch": states[0],
    }
    return {notice.code: str(notice) for notice in watch.notices if notice.is_suspicion}, state


def main():
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    found = {}
    found["ddp"], _ = train(DistributedDataParallel(Net()), 0)
    found["fsdp"], _ = train(sharded(), 0)
    found["own rows"], whole = train(DistributedDataParallel(Net()), rank)
    found["tensor parallel"], _ = train(tensor_parallel(), 0)
    found["divided inside"], _ = train(DistributedDataParallel(Net(by_halves=True)), 0)
    found["to shards"], shards = train(sharded(), 2 + rank, whole)
    found["from shards"], _ = train(DistributedDataParallel(Net()), 4 + rank, shards)
    shards["model"]["2.weight"] = Net()[2].weight.detach()
    found["a lost shard"], _ = train(sharded(), 4 + rank, shards)
    if not rank:
        Path(sys.argv[1]).write_text(json.dumps(found))
    dist.destroy_process_group()
    os._exit(0)  # gloo's thread aborts the process if it frees the last collective's tensors while Python shuts down


if __name__ == "__main__":
    main()
