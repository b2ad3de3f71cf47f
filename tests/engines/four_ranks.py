"""Two kinds of parallelism at once."""

import torch.distributed as dist
from jobs import STEPS, Speller, adam, job, loss_of, main, rows, train
from model_parallel import PLAIN, Stage, split_speller
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor.parallel import parallelize_module
from torch.nn.parallel import DistributedDataParallel


def meshes():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "model"))
    return mesh["data"], mesh["model"]


def shard(modules, mesh, divided=None):
    for module in modules:
        fully_shard(module, mesh=mesh)
        if module is divided:
            module.set_gradient_divide_factor(4.0)
            module.set_force_sum_reduction_for_comms(True)


@job("divided")
def fsdp_and_dtensor(watched, fault):
    data, tensor = meshes()
    model = parallelize_module(Speller(), tensor, PLAIN)
    shard([*model.layers, model], data, model.layers[0] if fault else None)
    return train(watched, model, part=data.get_local_rank(), steps=2)


@job("summed", "over all ranks")
def ddp_and_tensors_by_hand(watched, fault):
    def average(_, bucket):
        work = dist.all_reduce(bucket.buffer().div_(4), group=data.get_group(), async_op=True)
        return work.get_future().then(lambda done: done.value()[0])

    data, tensor = meshes()
    model = DistributedDataParallel(split_speller(tensor.get_group(), fault), process_group=data.get_group())
    if fault == "over all ranks":
        model.register_comm_hook(None, average)
    return train(watched, model, part=data.get_local_rank(), steps=2)


@job()
def two_models(watched, fault):
    """Each pair of ranks averages only its own gradients."""
    data, _ = meshes()
    return train(watched, DistributedDataParallel(Speller(), process_group=data.get_group()), steps=2)


@job("divided")
def fsdp_and_pipeline(watched, fault):
    data, stages = meshes()
    index = stages.get_local_rank()
    model = Stage(index, is_tied=False)
    shard([model.layer, model], data, model.layer if fault and not index else None)
    schedule = ScheduleGPipe(PipelineStage(model, index, 2, "cpu", group=stages.get_group()), 2, loss_fn=loss_of)
    optimizer = adam(model.parameters())
    with watched(model, optimizer):
        for step in range(STEPS - 1):
            words, targets = rows(step, data.get_local_rank())
            schedule.step(target=targets) if index else schedule.step(words)
            optimizer.step()
            optimizer.zero_grad()
    return list(model.parameters())


if __name__ == "__main__":
    main()
