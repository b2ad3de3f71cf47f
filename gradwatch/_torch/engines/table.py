"""The table of engines. All that gradwatch knows of their private attributes is here, and tests/engines pins it.

DDP, ZeroRedundancyOptimizer and torch's pipelines need no row, since their optimizers hold the model's own tensors.
"""

import math
import sys
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from gradwatch._core.instances import instances_of
from gradwatch._torch.engines.layout import Layout, Part, Share, Wrapper
from gradwatch._torch.tensors import fingerprint, is_distributed, is_ordinary

Weights = Callable[[], Sequence[Tensor]]
"""Gives the parameters of modules, which may take a search."""
Row = Callable[[Optimizer, list[Tensor], Weights], Layout | None]


def layout_of(optimizer: Optimizer, held: list[Tensor], weights: Weights) -> Layout | None:
    """None for a plain optimizer, and for an engine without a row."""
    layout = next(filter(None, (row(optimizer, held, weights) for row in ENGINES)), None)
    if layout and any(part.span is not None for part in layout.parts):
        layout.shares = [Share.named_after(optimizer, call) for call in layout.calls]
    return layout


def is_managed(parameter: Tensor) -> bool:
    """Whether an engine's hooks gather, free or reduce it, so that its model cannot run again."""
    return is_fsdps(parameter) or any(hasattr(parameter, mark) for mark in ("ds_id", "_hp_mapping", "main_grad"))


def is_fsdps(parameter: Tensor) -> bool:
    """FSDP1's, which outside a pass is a shard without a shape."""
    return hasattr(parameter, "_fsdp_flattened") or is_flat(parameter)


def is_engines_hook(function: type | None) -> bool:
    """An identity through which an engine hears of the backward pass, to gather weights or reduce gradients."""
    home = getattr(function, "__module__", "")
    return home.startswith(
        ("torch.distributed.fsdp", "deepspeed.runtime.zero.parameter_offload", "deepspeed.runtime.utils")
    )


def is_declared_shard(parameter: Tensor) -> bool:
    """Megatron and DeepSpeed mark tensor-parallel weights and experts, which may start alike on all ranks."""
    return bool(getattr(parameter, "tensor_model_parallel", False)) or getattr(parameter, "allreduce", True) is False


def bypasses_autograd(parameter: Tensor) -> bool:
    """Megatron's fused kernel has added its gradient to `main_grad`, and given autograd a dummy."""
    return bool(getattr(parameter, "grad_added_to_main_grad", False))


def is_dry_run() -> bool:
    """torch's pipelines first run each stage on uninitialised memory, to learn its shapes."""
    if "torch.distributed.pipelining" not in sys.modules:
        return False
    frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name.endswith("_inference"))
    return any(frame.f_globals["__name__"].startswith("torch.distributed.pipelining") for frame in frames)


def _deepspeed(optimizer: Optimizer, held: list[Tensor], weights: Weights) -> Layout | None:
    base = getattr(sys.modules.get("deepspeed.runtime.base_optimizer"), "DeepSpeedOptimizer", None)
    if base is None or (held and all(each.dim() > 1 or isinstance(each, torch.nn.Parameter) for each in held)):
        return None
    wrapper = next((each for each in instances_of(base) if vars(each).get("optimizer") is optimizer), None)
    if wrapper is None:
        return None
    has = vars(wrapper).__contains__
    if has("single_partition_of_fp32_groups"):  # ZeRO 1 and 2
        calls = list(map(_fragments, wrapper.bit16_groups, wrapper.single_partition_of_fp32_groups))
    elif has("fp32_partitioned_groups_flat"):  # ZeRO 3
        pairs = zip(wrapper.fp16_groups, wrapper.fp32_partitioned_groups_flat, strict=True)
        calls = [_partitions(group, flat, dist.get_rank(wrapper.dp_process_group)) for group, flat in pairs]
    elif has("fp32_groups_flat_partition"):  # bfloat16 with float32 accumulation
        groups = map(_fragments, wrapper.bf16_groups, wrapper.fp32_groups_flat_partition)
        calls = [[part for group in groups for part in group]]
    elif has("fp32_groups_flat"):  # 16 bits without ZeRO
        groups = map(_concatenated, wrapper.fp16_groups, wrapper.fp32_groups_flat)
        calls = [[part for group in groups for part in group]]
    elif has("fp32_groups"):  # the same, for an optimizer that is not fused
        pairs = zip(wrapper.fp16_groups, wrapper.fp32_groups, strict=True)
        return Layout([[part for group, masters in pairs for part in map(Part, group, masters)]])
    else:
        return None
    group = None if has("fp32_partitioned_groups_flat") else vars(wrapper).get("dp_process_group")
    replicas = dist.get_process_group_ranks(group) if group else ()
    return Layout(list(filter(None, calls)), Wrapper(wrapper, _deepspeed_scale, _deepspeed_clipping), replicas)


def _fragments(group: Sequence[Any], flat: Tensor) -> list[Part]:
    parts = []
    for weight in group:
        place = weight._hp_mapping and weight._hp_mapping.hp_fragment_address
        parts.append(Part(weight, flat, slice(place.start, place.start + place.numel) if place else slice(0, 0)))
    return parts


def _partitions(group: Sequence[Any], flat: Tensor, rank: int) -> list[Part]:
    """Each rank has an equal piece of every parameter. The last pieces end in padding."""
    sizes = [weight.partition_numel() for weight in group]
    return [
        Part(weight, flat, slice(start, start + min(size, max(weight.ds_numel - rank * size, 0))))
        for weight, size, start in zip(group, sizes, accumulate(sizes, initial=0), strict=False)
    ]


def _concatenated(group: Sequence[Tensor], flat: Tensor) -> list[Part]:
    starts = accumulate(map(Tensor.numel, group), initial=0)
    return [Part(each, flat, slice(start, start + each.numel())) for each, start in zip(group, starts, strict=False)]


def _deepspeed_scale(wrapper: Any) -> float:
    scaler = getattr(wrapper, "loss_scale_config", wrapper)
    return float(getattr(wrapper, "loss_scale", None) or getattr(scaler, "cur_scale", 1.0))


def _deepspeed_clipping(wrapper: Any) -> float:
    if vars(wrapper).get("offload_optimizer"):  # its CPU kernel may unscale and clip as it reads
        return math.nan
    if not wrapper.clip_grad or not wrapper._global_grad_norm:
        return 1.0
    return min(1.0, float(wrapper.clip_grad) / float(wrapper._global_grad_norm))


def _fsdp(optimizer: Optimizer, held: list[Tensor], weights: Weights) -> Layout | None:
    """FSDP1, FSDP2 and DTensor. During a pass the modules hold other tensors than the optimizer does."""
    if not any(is_distributed(each) or is_fsdps(each) for each in held):
        return None
    return Layout([[part for each in held for part in _parts_of_flat(each)]])


def _parts_of_flat(tensor: Any) -> Iterator[Part]:
    if not is_flat(tensor):
        yield Part(tensor, tensor)
        return
    for position, shard in enumerate(tensor._shard_param_infos):
        start = shard.offset_in_shard or 0
        yield Part(tensor, tensor, slice(start, start + (shard.numel_in_shard or 0)), position)


def is_flat(tensor: Tensor) -> bool:
    """FSDP1's concatenation of a block's parameters."""
    return hasattr(tensor, "_param_infos")


def names_in_flat(flat: Any, module_names: Mapping[int, str]) -> list[str]:
    places = ((module_names.get(id(each.module), each.module_name), each.param_name) for each in flat._param_infos)
    return [".".join(filter(None, place)) for place in places]


def pieces_of_flat(flat: Any, pieces: Sequence[Tensor]) -> list[Tensor]:
    """Of those that FSDP1 has split it into, the ones that are no padding."""
    if len(pieces) == len(flat._param_infos):
        return list(pieces)
    return [piece for piece, is_padding in zip(pieces, flat._is_padding_mask, strict=True) if not is_padding]


def _masters(optimizer: Optimizer, held: list[Tensor], weights: Weights) -> Layout | None:
    """Wider copies of the weights, or copies on another device. Megatron links them; the rest have the same values."""
    wide = [each for each in held if each.dtype == torch.float32 and is_ordinary(each) and not is_lazy(each)]
    if not wide:
        return None
    known = weights()
    own = set(map(id, known))
    copies = [each for each in wide if id(each) not in own]
    if not copies:
        return None
    taken = set(map(id, held))
    others = [each for each in known if id(each) not in taken and each.requires_grad and not is_lazy(each)]
    parts = {id(main): Part(each, main) for each in others if (main := getattr(each, "main_param", None)) is not None}
    by_shape = defaultdict[torch.Size, list[Tensor]](list)
    for weight in filter(is_ordinary, others):
        by_shape[weight.shape].append(weight)
    alike: set[int] = set()
    for master in copies:
        candidates = by_shape[master.shape]
        if id(master) not in parts and (equal := [each for each in candidates if _is_copy(master, each)]):
            if len(equal) > 1:
                alike.update(map(id, equal))
            parts[id(master)] = Part(equal[0], master, is_certain=id(equal[0]) not in alike)
            by_shape[master.shape] = [each for each in candidates if each is not equal[0]]
    found = [parts[id(each)] for each in copies if id(each) in parts]
    return Layout([found]) if found else None


def _is_copy(master: Tensor, weight: Tensor) -> bool:
    if (master.dtype, master.device) == (weight.dtype, weight.device) or not weight.is_floating_point():
        return False
    return torch.equal(fingerprint(master).to(weight), fingerprint(weight))


ENGINES: list[Row] = [_deepspeed, _fsdp, _masters]
