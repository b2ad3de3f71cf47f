"""Where the flat shards of DeepSpeed and FSDP1 lie in their parameters.

The tests that compare those engines with one process pin these private attributes.
"""

from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor

from gradwatch._torch.engines.layout import Part
from gradwatch._torch.model import Model
from gradwatch._torch.trace.values import Piece


def pieces_of(model: Model, held: Sequence[Tensor]) -> dict[int, Piece]:
    """By `id`, for those of an optimizer's tensors that are flat."""
    pieces = {id(each): piece for each in held if (piece := _piece_of(model.parts.get(id(each))))}
    for module in model.modules():
        flat: Any = getattr(vars(module).get("_handle"), "flat_param", None)
        for position, original in enumerate(getattr(flat, "_params", None) or ()):  # with use_orig_params
            pieces[id(original)] = _piece_in_flat(flat, position)
    return pieces


def _piece_of(part: Part | None) -> Piece | None:
    if part is None or part.span is None:
        return None
    weight: Any = part.weight
    if part.position is not None:
        return _piece_in_flat(weight, part.position)
    if hasattr(weight, "ds_shape"):  # ZeRO 3
        return Piece(weight.ds_shape, dist.get_rank(weight.ds_process_group) * weight.partition_numel())
    mapping = getattr(weight, "_hp_mapping", None)  # ZeRO 1 and 2
    return Piece(weight.shape, mapping.lp_fragment_address.start if mapping else 0)


def _piece_in_flat(flat: Any, position: int) -> Piece:
    return Piece(flat._shapes[position], flat._shard_param_infos[position].intra_param_start_idx or 0)
