"""The private torch APIs of this package. The tests in tests/torch_backend/recipe pin what they do."""

from collections.abc import Hashable, Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.optim.lr_scheduler import LRScheduler, SequentialLR
from torch.utils.data.dataloader import DataLoader, _BaseDataLoaderIter

from gradwatch._core.instances import instances_of


class _LastingHandles(dict[object, object]):
    """A checkpoint forgets a recomputed tensor as it hands it out, by setting its handle to None."""

    def __setitem__(self, key: object, handle: object) -> None:
        if handle is not None:
            super().__setitem__(key, handle)


def is_torchs_own(function: Node) -> bool:
    """Not a Function in Python or C++, which may communicate or overwrite what it saved."""
    return getattr(torch._C._functions, type(function).__name__, None) is type(function)


def allow_second_call(function: Node) -> bool:
    """Call it before the node runs. False if a hook packed its saved tensors, and would notice a second reading."""
    for name in _saved_names(type(function)):
        saved: Any = getattr(function, name)
        for each in saved if isinstance(saved, tuple) else [saved]:
            if each is None or each.unpack_hook is None:
                continue
            if getattr(each.unpack_hook, "__module__", "") != "torch.utils.checkpoint":
                return False
            each.data.handles = _LastingHandles(each.data.handles)
    return True


@cache
def _saved_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def right_factor(function: Node) -> tuple[int, Tensor] | None:
    """For the node of an unscaled product of two matrices: which of its inputs that factor is, and its value."""
    slot = {"MmBackward0": 1, "AddmmBackward0": 2}.get(function.name())
    if slot is None or function.next_functions[slot - 1][0] is None:  # then it has not been saved
        return None
    saved: Any = function
    return (slot, saved._saved_mat2) if getattr(saved, "_saved_alpha", 1) == 1 else None


def saved_buffers(module: nn.Module) -> dict[str, Tensor]:
    """Its own that a `state_dict` holds."""
    named = module.named_buffers(recurse=False)
    return {name: buffer for name, buffer in named if name not in module._non_persistent_buffers_set}


def loaders_in_use() -> Iterator[tuple[DataLoader[Any], Hashable]]:
    """Each that has an iterator, with how far that has come."""
    loaders = instances_of(DataLoader)
    for iterator in instances_of(_BaseDataLoaderIter):
        state = vars(iterator)  # another thread may be building it
        for loader in loaders:
            samplers = (vars(loader).get("batch_sampler"), vars(loader).get("sampler"))
            if "_num_yielded" in state and any(each is state["_index_sampler"] for each in samplers):
                yield loader, (id(iterator), state["_num_yielded"])


def children_of_sequence(scheduler: LRScheduler) -> list[LRScheduler]:
    return scheduler._schedulers if isinstance(scheduler, SequentialLR) else []
