"""Reference kernels, named outright: the flags that would choose them are process-wide."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """dropout(softmax(scale * Q K^T + mask)) V, with zeros for a query that sees no key."""
    if enable_gqa:
        key, value = (each.repeat_interleave(query.shape[-3] // each.shape[-3], -3) for each in (key, value))
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu(1)
        scores = scores.masked_fill(future, -math.inf)
    if attn_mask is None:
        weights = scores.softmax(-1)
    else:
        scores = scores.masked_fill(~attn_mask, -math.inf) if attn_mask.dtype == torch.bool else scores + attn_mask
        sees_nothing = scores.isneginf().all(-1, keepdim=True)
        weights = scores.masked_fill(sees_nothing, 0).softmax(-1).masked_fill(sees_nothing, 0)
    return torch.dropout(weights, dropout_p, True).to(value.dtype) @ value


def grouped_mm(
    left: Tensor, right: Tensor, offs: Tensor | None = None, bias: None = None, out_dtype: Any = None
) -> Tensor:
    """One matrix product for each group. `offs` holds where each group ends, along the dimension that 2D inputs cut."""
    if offs is None:
        return left @ right
    ends = offs.tolist()
    groups = [slice(start, end) for start, end in zip([0, *ends], ends, strict=False)]
    if left.dim() == right.dim():
        return torch.stack([left[:, group] @ right[group] for group in groups])
    if left.dim() == 2:
        rows = [left[group] @ matrix for group, matrix in zip(groups, right, strict=True)]
        return torch.cat([*rows, left.new_zeros(len(left) - ends[-1], right.shape[-1])])
    columns = [matrix @ right[:, group] for group, matrix in zip(groups, left, strict=True)]
    return torch.cat([*columns, left.new_zeros(left.shape[1], right.shape[1] - ends[-1])], 1)


FORMULAS: dict[str, Callable[..., Tensor]] = {"scaled_dot_product_attention": attention, "_grouped_mm": grouped_mm}


def with_defaults(name: str, args: tuple[Any, ...], kwargs: dict[str, Any], unit: float) -> dict[str, Any]:
    """Spells out the thresholds that torch takes from the dtype, as they were in training."""
    eps = 2 * min(unit, 2.0**-24)
    if name == "rms_norm" and len(args) < 4 and kwargs.get("eps") is None:
        return {**kwargs, "eps": eps}
    if name == "linalg_pinv" and len(args) == 1 and kwargs.keys() <= {"hermitian"}:
        return {**kwargs, "rtol": eps * max(args[0].shape[-2:])}
    return kwargs
