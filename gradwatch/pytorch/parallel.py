"""What kind of parallelism a model uses, and so what can be checked."""

import sys
from typing import Any

import torch
from torch import nn

from gradwatch.memory import NeedsOperators
from gradwatch.pytorch import private

_UNSUPPORTED = ("FullyShardedDataParallel", "DeepSpeedEngine", "XlaFullyShardedDataParallel")


def unsupported(model: nn.Module) -> str | None:
    """The name of a wrapper under which only the sentinel can run."""
    for module in model.modules():
        if type(module).__name__ in _UNSUPPORTED or (
            isinstance(module, nn.DataParallel) and len(module.device_ids) > 1
        ):
            return type(module).__name__
    return "XLA" if any(each.device.type == "xla" for each in model.parameters()) else None


def is_sharded(tensor: torch.Tensor) -> bool:
    tensors = sys.modules.get("torch.distributed.tensor")
    return tensors is not None and isinstance(tensor, tensors.DTensor)


def replicated_ids(model: nn.Module) -> set[int]:
    """The parameters whose gradients DDP makes equal on all ranks."""
    return {
        id(parameter)
        for module in model.modules()
        if isinstance(module, nn.parallel.DistributedDataParallel) and private.reduces_over_all_ranks(module)
        for name, parameter in module.module.named_parameters()
        if name not in module.parameters_to_ignore
    }


class NoCollectives(private.TorchDispatchMode):
    """A replay runs on one rank alone, where a collective would hang or pair up with the wrong one."""

    supports_higher_order_operators = True

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if "c10d" in getattr(func, "namespace", ""):
            raise NeedsOperators("the step communicates with other ranks, which a replay must not.")
        return func(*args, **kwargs or {})
