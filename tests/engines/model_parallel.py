"""Two ranks that share each batch: tensor parallelism by DTensor, by hand and by megatron-core, and pipelines."""

import contextlib
from importlib.util import find_spec
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from jobs import DEVICE, STEPS, WIDTH, WORDS, Layer, Speller, adam, job, loss_of, main, rows, train
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    loss_parallel,
    parallelize_module,
)

from gradwatch._torch.distributed import repeats, tangents

PLAIN = {"layers.*.wide": ColwiseParallel(), "layers.*.narrow": RowwiseParallel()}


class Gain(nn.Module):
    """It leaves DTensor, as a fused kernel makes one do, and must declare what its weight's gradient is."""

    def __init__(self, inner, mesh, placement):
        super().__init__()
        self.inner, self.placement = inner, placement
        self.gain = nn.Parameter(DTensor.from_local(torch.linspace(0.5, 1.5, WIDTH), mesh))

    def forward(self, x):
        return self.inner(x * self.gain.to_local(grad_placements=[self.placement]))


@job("kernel", "summed")
def dtensor(watched, fault):
    mesh = init_device_mesh(DEVICE, (2,))
    model = parallelize_module(Speller(fault), mesh, PLAIN)
    model.layers[1] = Gain(model.layers[1], mesh, Partial() if fault == "summed" else Replicate())
    return train(watched, model, part=0)


@job()
def dtensor_compiled(watched, fault):
    torch.compiler.reset()
    model = parallelize_module(Speller(), init_device_mesh(DEVICE, (2,)), PLAIN)
    model.layers[1].compile(backend="aot_eager")
    return train(watched, model, part=0, steps=2)


@job("not summed")
def sequence(watched, fault):
    mesh = init_device_mesh(DEVICE, (2,))
    plan = {
        "words": RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)),
        "layers.*.norm": SequenceParallel(),
        "layers.*.wide": ColwiseParallel(input_layouts=Shard(1)),
        "layers.*.narrow": RowwiseParallel(output_layouts=Shard(1)),
        "out": ColwiseParallel(input_layouts=Shard(1), output_layouts=Shard(-1), use_local_output=False),
    }
    model = parallelize_module(Speller(), mesh, plan)
    model.layers[1] = Gain(model.layers[1], mesh, Replicate() if fault else Partial())
    with loss_parallel():
        return train(watched, model, part=0)


def total(x, group):
    dist.all_reduce(x := x.clone(), group=group)
    return x


class Fork(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, group, is_wrong):
        ctx.group, ctx.is_wrong = group, is_wrong
        return x

    @staticmethod
    def backward(ctx, gradient):
        return gradient if ctx.is_wrong else total(gradient, ctx.group), None, None


class Merge(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, group, is_wrong):
        ctx.group, ctx.is_wrong = group, is_wrong
        return total(x, group)

    @staticmethod
    def backward(ctx, gradient):
        return total(gradient, ctx.group) if ctx.is_wrong else gradient, None, None


class Split(Layer):
    def __init__(self, group, fault):
        super().__init__()
        self.group, self.fault = group, fault
        self.wide.weight = nn.Parameter(self.wide.weight.detach().chunk(2)[dist.get_rank(group)].clone())
        self.wide.bias = nn.Parameter(torch.zeros(WIDTH))  # alike on both ranks, and no replica
        self.narrow.weight = nn.Parameter(self.narrow.weight.detach().chunk(2, 1)[dist.get_rank(group)].clone())

    def forward(self, x):
        hidden = self.wide(Fork.apply(self.norm(x), self.group, self.fault == "not summed")).tanh()
        return x + Merge.apply(self.narrow(hidden), self.group, self.fault == "summed")


def split_speller(group, fault, layers=2):
    model = Speller()
    model.layers = nn.Sequential(*(Split(group, fault if index == layers - 1 else "") for index in range(layers)))
    return model


@job("not summed", "summed")
def by_hand(watched, fault):
    return train(watched, split_speller(None, fault), part=0)


@job("summed")
def deep(watched, fault):
    """A check measures only some layers."""
    return train(watched, split_speller(None, fault, layers=5), part=0)


@job("not cleared", "not copied", "summed")
def masters(watched, fault):
    def collect(weight):
        weight.main_grad += weight.grad
        weight.grad = None

    model = split_speller(None, fault).bfloat16()
    pairs = [(each, each.detach().float().requires_grad_()) for each in model.parameters()]
    for weight, _ in pairs:
        weight.main_grad = torch.zeros(weight.shape)
        weight.register_post_accumulate_grad_hook(collect)
    optimizer = adam(master for _, master in pairs)
    with watched(model, optimizer):
        for step in range(STEPS):
            for part in range(2):
                words, targets = rows(step, part)
                (loss_of(model(words), targets) / 2).backward()
            for weight, master in pairs:
                master.grad = weight.main_grad * (0.7 - step / 10)  # as clipping would
                weight.main_grad.mul_(fault == "not cleared")
            optimizer.step()
            for weight, master in pairs[: -1 if fault == "not copied" else None]:
                weight.data.copy_(master)
    return [master for _, master in pairs]


def out_of_memory(*arguments):
    raise MemoryError


@job("out of memory", "absent")
def one_rank_fails(watched, fault):
    """Rank 1 cannot compute its tangents, or never comes to repeat a collective."""
    broken = {"out of memory": (tangents.Tangents, "_forward_mode"), "absent": (repeats.Repeats, "_run")}
    with contextlib.ExitStack() as stack:
        if fault == "absent":
            stack.enter_context(mock.patch.object(repeats, "PATIENCE_SECONDS", 2.0))
        if fault and dist.get_rank():
            stack.enter_context(mock.patch.object(*broken[fault], out_of_memory))
        return train(watched, split_speller(None, ""), part=0, steps=2)


class MegatronSpeller(nn.Module):
    def __init__(self, is_sequence_parallel):
        from megatron.core import ModelParallelConfig, parallel_state, tensor_parallel

        super().__init__()
        if not parallel_state.is_initialized():
            parallel_state.initialize_model_parallel(2, create_gloo_process_groups=False)
        torch.manual_seed(3)
        config = ModelParallelConfig(2, sequence_parallel=is_sequence_parallel, use_cpu_initialization=True)
        options = {"config": config, "init_method": lambda weight: nn.init.normal_(weight, std=0.3)}
        self.words = tensor_parallel.VocabParallelEmbedding(
            WORDS, WIDTH, reduce_scatter_embeddings=is_sequence_parallel, **options
        )
        self.norm = nn.LayerNorm(WIDTH)
        self.wide = tensor_parallel.ColumnParallelLinear(WIDTH, 2 * WIDTH, **options)
        self.narrow = tensor_parallel.RowParallelLinear(
            2 * WIDTH, WIDTH, bias=False, input_is_parallel=True, skip_bias_add=False, **options
        )
        self.out = tensor_parallel.ColumnParallelLinear(WIDTH, WORDS, bias=False, **options)
        self.cross_entropy = tensor_parallel.vocab_parallel_cross_entropy

    def forward(self, words, targets):
        x = self.words(words)
        x = x + self.narrow(F.gelu(self.wide(self.norm(x))[0]))[0]
        targets = targets.T.contiguous() if self.out.sequence_parallel else targets
        return self.cross_entropy(self.out(x)[0], targets).mean()


def megatron(watched, fault):
    with mock.patch.object(torch.cuda, "current_device", lambda: "cpu"):
        model = MegatronSpeller(is_sequence_parallel=False)
        model.wide.disable_grad_reduce = bool(fault)
        model.wide.allreduce_dgrad = not fault
        return train(watched, model, part=0, loss=model)


def megatron_sequence(watched, fault):
    def sum_norm():
        for each in () if fault == "norm not summed" else model.norm.parameters():
            dist.all_reduce(each.grad)
            each.grad /= 2 if fault else 1

    with mock.patch.object(torch.cuda, "current_device", lambda: "cpu"):
        model = MegatronSpeller(is_sequence_parallel=True)
        return train(watched, model, part=0, loss=model, after_backward=sum_norm)


if DEVICE == "cpu" and find_spec("megatron"):
    job("not summed")(megatron)
    job("norm averaged", "norm not summed")(megatron_sequence)


class Stage(nn.Module):
    def __init__(self, index, is_tied=True):
        super().__init__()
        whole = Speller()
        if is_tied:
            whole.out.weight = whole.words.weight
        torch.manual_seed(0)
        self.layer = Layer()  # both stages have this name for it, and the same values at first
        self.end = whole.out if index else whole.words
        self.index = index

    def forward(self, x):
        return self.end(self.layer(x)) if self.index else self.layer(self.end(x))


@job("untied", "divided", "clipped apart")
def pipeline(watched, fault):
    rank = dist.get_rank()
    is_tied = fault != "clipped apart"
    model = Stage(rank, is_tied)
    schedule = Schedule1F1B(PipelineStage(model, rank, 2, torch.empty(0).device), 2, loss_fn=loss_of)
    optimizer = adam(model.parameters())
    with watched(model, optimizer):
        for step in range(STEPS):
            words, targets = rows(step)
            optimizer.zero_grad()
            schedule.step(target=targets) if rank else schedule.step(words)
            if is_tied and fault != "untied":
                dist.all_reduce(model.end.weight.grad)
            squares = nn.utils.get_total_norm([each.grad for each in model.parameters()]).square()
            norm = (squares if fault == "clipped apart" else total(squares, None)).sqrt()
            nn.utils.clip_grads_with_norm_(model.parameters(), 0.1, norm)
            for each in model.layer.parameters() if (fault, rank) == ("divided", 0) else ():
                each.grad /= 2
            optimizer.step()
    return list(model.parameters())


@job("swapped")
def pipeline_by_hand(watched, fault):
    rank = dist.get_rank()
    model = Stage(rank, is_tied=False)
    optimizer = adam(model.parameters())
    with watched(model, optimizer):
        for step in range(STEPS):
            batches = [rows(step, part) for part in range(2)]
            passed = torch.empty(2, 4, 6, WIDTH)
            if rank:
                dist.recv(passed, 0)
                inputs = [each.clone().requires_grad_() for each in passed]
                for x, (_, targets) in zip(inputs, batches, strict=True):
                    (loss_of(model(x), targets) / 2).backward()
                dist.send(torch.stack([x.grad for x in inputs]), 0)
            else:
                outputs = [model(words) for words, _ in batches]
                dist.send(torch.stack(outputs).detach(), 1)
                dist.recv(passed, 1)
                for output, gradient in zip(outputs, passed.flip(0) if fault else passed, strict=True):
                    output.backward(gradient)
            optimizer.step()
            optimizer.zero_grad()
    return list(model.parameters())


if __name__ == "__main__":
    main()
