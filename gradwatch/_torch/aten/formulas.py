"""References for the kernels that have no float64 twin, or whose twin would prove nothing.

Each takes a call whose tensors have been widened, and returns the exact outputs by position.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from gradwatch._torch.aten.call import AtenCall, outputs_of

Outputs = list[Tensor | None]
SCORES_AT_ONCE = 2**20
FEWEST_QUERIES = 64  # at once; a CPU takes no more, so that their scores stay in its cache
aten = torch.ops.aten


def twin(call: AtenCall) -> Outputs:
    """The kernel itself. What a fused cast or softmax would convert to is float64 already."""
    arguments = call.arguments
    if arguments.get("half_to_float"):
        arguments = {**arguments, "half_to_float": False}
    return outputs_of(call.kernel(**arguments))


def converted(call: AtenCall) -> Outputs:
    source = call.arguments["self"]
    output = call.outputs[0]
    return [source.to(torch.complex128) if output is not None and output.is_complex() else source.real]


def dropout(call: AtenCall) -> Outputs:
    """Given the mask that it drew."""
    arguments = call.arguments
    mask = call.outputs[1]
    kept = 1 - arguments["p"] if arguments.get("train") is not False else 1
    return [arguments["input"] * mask / (kept or 1)]


def embedding(call: AtenCall) -> Outputs:
    return [call.arguments["weight"][call.arguments["indices"]]]


def nll_loss(call: AtenCall) -> Outputs:
    """Of the scores it reads one in each row, so only those are widened."""
    arguments = call.arguments
    scores = arguments["self"]
    target = arguments["target"].long()
    counts = target != arguments["ignore_index"]
    classes = torch.where(counts, target, 0)
    dim = min(scores.dim() - 1, 1)
    weights = counts.double() if arguments.get("weight") is None else arguments["weight"][classes] * counts
    losses = torch.where(counts, -weights * scores.gather(dim, classes.unsqueeze(dim)).squeeze(dim), 0)
    by_reduction = {0: losses, 1: losses.sum() / weights.sum(), 2: losses.sum()}  # none, mean and sum
    return [by_reduction[arguments["reduction"]]]


def vendor_batch_norm(call: AtenCall) -> Outputs:
    return outputs_of(aten.native_batch_norm(*call.arguments.values()))


def vendor_batch_norm_backward(call: AtenCall) -> Outputs:
    names = "grad_output", "input", "weight", "running_mean", "running_var", "save_mean", "save_var"
    tensors = [call.arguments[name] for name in names]
    return outputs_of(aten.native_batch_norm_backward(*tensors, True, call.arguments["epsilon"], [True] * 3))


def attention(call: AtenCall) -> Outputs:
    query = call.arguments["query"].contiguous()
    key = _per_query_head(call, "key")
    value = _per_query_head(call, "value")
    return [torch.cat([weights @ value[..., seen, :] for _, seen, weights in _attention_weights(call, query, key)], -2)]


def attention_backward(call: AtenCall) -> Outputs:
    """The weights are computed anew: the saved logsumexp loses log(length) beside a finite mask."""
    arguments = call.arguments
    query = arguments["query"].contiguous()
    key = _per_query_head(call, "key")
    value = _per_query_head(call, "value")
    incoming = next(iter(arguments.values())).contiguous()
    expected = (incoming * arguments["out"]).sum(-1, keepdim=True)
    to_query = []
    to_bias = []
    to_key = torch.zeros_like(key)
    to_value = torch.zeros_like(value)
    wants_bias = len(call.outputs) > 3 and call.outputs[3] is not None
    for rows, seen, weights in _attention_weights(call, query, key):
        gradient = incoming[..., rows, :]
        to_scores = (gradient @ value[..., seen, :].mT).sub_(expected[..., rows, :]).mul_(weights)
        to_query.append(to_scores @ key[..., seen, :])
        to_key[..., seen, :].add_(to_scores.mT @ query[..., rows, :])
        to_value[..., seen, :].add_(weights.mT @ gradient)
        if wants_bias:
            to_bias.append(torch.nn.functional.pad(to_scores, (0, key.shape[-2] - seen.stop)))
    heads = arguments["key"].shape[-3]
    scale = _scale(call)
    return [
        torch.cat(to_query, -2).mul_(scale),
        _per_key_head(to_key, heads).mul_(scale),
        _per_key_head(to_value, heads),
        torch.cat(to_bias, -2).sum_to_size(arguments["attn_bias"].shape) if wants_bias else None,
    ]


def _scale(call: AtenCall) -> float:
    scale = call.arguments.get("scale")
    return float(call.arguments["query"].shape[-1] ** -0.5 if scale is None else scale)


def _per_query_head(call: AtenCall, name: str) -> Tensor:
    tensor: Tensor = call.arguments[name]
    sharing = call.arguments["query"].shape[-3] // tensor.shape[-3]
    return tensor.unsqueeze(-3).expand(-1, -1, sharing, -1, -1).flatten(-4, -3).contiguous()


def _per_key_head(tensor: Tensor, heads: int) -> Tensor:
    return tensor if tensor.shape[-3] == heads else tensor.unflatten(-3, (heads, -1)).sum(-3)


def _attention_weights(call: AtenCall, query: Tensor, key: Tensor) -> Iterator[tuple[slice, slice, Tensor]]:
    """softmax(scale * Q K^T + mask) for some queries at a time, with zeros for a query that sees no key.

    Each block comes with its queries and its keys. Those that are in the future of all its queries are left out.
    """
    arguments = call.arguments
    mask = arguments.get("attn_mask", arguments.get("attn_bias"))
    is_causal = arguments.get("is_causal")
    queries = query.shape[-2]
    keys = key.shape[-2]
    # FlashAttention aligns a causal mask with the last key, and the other kernels with the first.
    shift = keys - queries if "flash" in call.name and "cpu" not in call.name else 0
    count = FEWEST_QUERIES if query.is_cpu else max(SCORES_AT_ONCE // key.shape[:-1].numel(), FEWEST_QUERIES)
    for start in range(0, queries, count):
        rows = slice(start, start + count)
        seen = slice(0, min(max(rows.stop + shift, 1), keys) if is_causal else keys)
        scores = (query[..., rows, :] * _scale(call)) @ key[..., seen, :].mT
        if mask is not None:
            part = mask.expand(*mask.shape[:-2], queries, keys)[..., rows, seen]
            scores = scores.masked_fill_(~part, -math.inf) if part.dtype == torch.bool else scores.add_(part)
        if is_causal:
            future = scores.new_ones(scores.shape[-2:], dtype=torch.bool).triu_(1 + start + shift)
            scores.masked_fill_(future, -math.inf)
        yield rows, seen, scores.softmax(-1).nan_to_num_(0)


# A decomposition has many right results, so what is compared is the matrix that its factors multiply to.


def svd_factors(call: AtenCall) -> Any:
    left, values, right = _present(call)
    if not left.numel():
        return values, twin(call)[1]
    rank = values.shape[-1]
    return left[..., :rank] * values.unsqueeze(-2) @ right[..., :rank, :], call.arguments["A"]


def eigh_factors(call: AtenCall) -> Any:
    values, vectors = _present(call)
    if not vectors.numel():
        return values, twin(call)[0]
    triangle = torch.triu if call.arguments.get("UPLO") == "U" else torch.tril
    return triangle(vectors * values.unsqueeze(-2) @ vectors.mH), triangle(call.arguments["A"])


def eig_factors(call: AtenCall) -> Any:
    values, vectors = _present(call)
    return vectors * values.unsqueeze(-2), call.arguments["self"].to(vectors.dtype) @ vectors


def qr_factors(call: AtenCall) -> Any:
    q, r = _present(call)
    matrix = call.arguments["A"]
    return (q @ r, matrix) if q.numel() else (r.mH @ r, matrix.mH @ matrix)


def lu_factors(call: AtenCall) -> Any:
    factors = _present(call)
    order, lower, upper = torch.lu_unpack(factors[0], factors[1]) if call.name == "linalg_lu_factor_ex" else factors
    return order @ lower @ upper if order.numel() else lower @ upper, call.arguments["A"]


def _present(call: AtenCall) -> list[Tensor]:
    return [each for each in call.outputs if each is not None]
