"""A few values of each tensor, from the same places however it is sharded."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from gradwatch._core.resume import Fingerprints, fingerprint_of, places_in
from gradwatch._torch import private
from gradwatch._torch.capture.intercept import unheard
from gradwatch._torch.tensors import address, on_host


def fingerprints_of(tensors: Mapping[str, Tensor]) -> Fingerprints:
    """Without those whose values cannot be read here, such as quantised ones or ZeRO-3's."""
    sampled = {}
    is_held = {}
    with unheard():
        for name, tensor in tensors.items():
            if is_lazy(tensor) or not tensor.numel():
                continue
            local = private.local_shard(tensor).detach()
            is_plain = not local.is_complex() and (local.element_size() > 1 or local.dtype == torch.bool)
            if is_plain and local.numel() and address(local):
                places, is_held[name] = _local_places(tensor, local)
                sampled[name] = local.reshape(-1)[torch.tensor(places, dtype=torch.long).to(local.device)]
        values = {name: iter(each.tolist()) for name, each in on_host(sampled).items()}
        return {
            name: fingerprint_of(tensors[name].shape, [next(each) if held else None for held in is_held[name]])
            for name, each in values.items()
        }


def _local_places(tensor: Tensor, local: Tensor) -> tuple[list[int], list[bool]]:
    places = places_in(tensor.shape)
    if local.shape == tensor.shape:
        return places, [True] * len(places)
    inside = np.transpose(np.unravel_index(places, tensor.shape)) - private.shard_offsets(tensor)
    is_held: Any = ((inside >= 0) & (inside < local.shape)).all(1)
    return np.ravel_multi_index(tuple(inside[is_held].T), local.shape).tolist(), is_held.tolist()
