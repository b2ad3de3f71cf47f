"""Recomputes sampled operators in float64 on the CPU, off the training thread.

Nothing here may touch process-wide state or run the user's code, so it only screens. Suspects are confirmed on the
training thread.
"""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gradwatch.gap import Gap
from gradwatch.pytorch.calls import Slot, outputs_of
from gradwatch.pytorch.intercept import map_leaves
from gradwatch.pytorch.operators.sampler import Sample
from gradwatch.pytorch.routes import Route
from gradwatch.pytorch.trials import flatten

_REFERENCE = Route(torch.float64, cpu=True)


@dataclass(frozen=True)
class Screened:
    gaps: list[dict[str, Gap] | None]
    """For each sample; None where the CPU could not compute it."""
    seconds: float


def can_screen(sample: Sample) -> bool:
    call = sample.call
    return not (sample.random or call.hand_written or call.name == "multi_head_attention_forward")


def screen(samples: Sequence[Sample]) -> Screened:
    start = time.perf_counter()
    return Screened([_screen(sample) for sample in samples], time.perf_counter() - start)


def _screen(sample: Sample) -> dict[str, Gap] | None:
    call = sample.call
    try:
        tensors = [_REFERENCE.convert(tensor, copy=True) for tensor in call.inputs]
        leaves = [tensors[int(name)].requires_grad_() for name in sample.affected]

        def fill(value: Any) -> Any:
            if type(value) is Slot:
                return tensors[value.index].clone() if value.index == 0 else tensors[value.index]
            return _REFERENCE.widen(value) if isinstance(value, torch.dtype) else value

        args, kwargs = map_leaves(fill, call.arguments)
        function = _attention if call.name == "scaled_dot_product_attention" else call.function
        outputs = outputs_of(call.name, args, function(*args, **kwargs))
        roots = [outputs[index] for index in call.incoming]
        factors = [_REFERENCE.convert(factor) for factor in call.incoming.values()]
        gradients = torch.autograd.grad(roots, leaves, factors, allow_unused=True)
        pairs = zip(sample.affected, gradients, strict=True)
        return {name: Gap.between(_flat(call.outgoing.get(name)), _flat(gradient)) for name, gradient in pairs}
    except Exception:
        return None


def _flat(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else flatten(tensor.cpu())


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Written out, because the switch that turns the fused kernel off is process-wide."""
    if enable_gqa:
        key, value = (each.repeat_interleave(query.shape[-3] // each.shape[-3], -3) for each in (key, value))
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool).tril()
    if attn_mask is not None:
        scores = scores.masked_fill(~attn_mask, -math.inf) if attn_mask.dtype == torch.bool else scores + attn_mask
    blind = scores.isneginf().all(-1, keepdim=True)
    return scores.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0) @ value
