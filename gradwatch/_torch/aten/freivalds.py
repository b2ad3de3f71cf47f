"""Freivalds' test (1977): if C = A B, then C r = A (B r) for any r. That costs n^2, and sees every element."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache

import torch
from torch import Tensor

from gradwatch._torch.aten.call import AtenCall

PROBES = 2


def product_pairs(call: AtenCall, limit: int) -> Iterator[tuple[Tensor, Tensor]]:
    """The observed and the exact projections of  beta * bias + alpha * A B:  one for its rows, one for its columns."""
    *bias, left, right = call.inputs
    output = call.outputs[0]
    assert output is not None
    of_rows = _probe(output.shape[-1], output.device)
    of_columns = _probe(output.shape[-2], output.device)
    if left.numel() < right.numel():  # the larger factor is read only once
        inner = _both_ways(left, None, of_columns, limit)[1]
        through, columns = _both_ways(right, of_rows, inner, limit)
        rows = _both_ways(left, through, None, limit)[0]
    else:
        inner = _both_ways(right, of_rows, None, limit)[0]
        rows, through = _both_ways(left, inner, of_columns, limit)
        columns = _both_ways(right, None, through, limit)[1]
    alpha = call.arguments.get("alpha", 1)
    beta = call.arguments.get("beta", 1)
    exact = [rows, columns] if alpha == 1 else [alpha * rows, alpha * columns]
    if bias and beta:
        added = _both_ways(bias[0].expand_as(output), of_rows, of_columns, limit)
        exact = [each + beta * more for each, more in zip(exact, added, strict=True)]
    return zip(_both_ways(output, of_rows, of_columns, limit), exact, strict=True)


def _both_ways(matrix: Tensor, right: Tensor | None, left: Tensor | None, limit: int) -> tuple[Tensor, Tensor]:
    """M right  and  M^T left  in float64, widening a part at a time. An empty tensor stands for one not asked for."""
    if matrix.stride(-2) < matrix.stride(-1):
        return _both_ways(matrix.mT, left, right, limit)[::-1]
    if right is not None:
        right = right.mT.contiguous().mT  # a CPU multiplies by a few columns three times faster in this layout
    count = max(limit * matrix.shape[-2] // matrix.numel(), 1)
    rows = []
    columns = matrix.new_zeros(0)
    for start in range(0, matrix.shape[-2], count):
        part = matrix[..., start : start + count, :].double()
        if right is not None:
            rows.append(part @ right)
        if left is not None:
            term = left[..., start : start + count, :].mT @ part
            columns = columns.add_(term) if start else term
    by_rows = torch.cat(rows, -2) if rows else columns
    return by_rows, columns if left is None else columns.mT


def projected_convolution(call: AtenCall, limit: int) -> AtenCall:
    """The same for a convolution: a call with its channels combined into a few, in float64 where they were."""
    arguments = dict(call.arguments)
    outputs = list(call.outputs)
    groups = arguments["groups"]
    is_backward = call.name == "convolution_backward"
    # A weight's first dimension runs over all groups, and its second within one.
    dim = int(is_backward != arguments["transposed"])
    channels = arguments["weight"].shape[dim] // (1 if dim else groups)
    if channels <= PROBES:
        return call
    probe = _probe(channels, arguments["weight"].device)
    arguments["weight"] = _combined(arguments["weight"], dim, probe, limit)
    if is_backward:
        arguments["input"] = _combined(arguments["input"], 1, probe, limit)
        outputs[1] = None if outputs[1] is None else _combined(outputs[1], dim, probe, limit)
    elif arguments["bias"] is not None:
        arguments["bias"] = _combined(arguments["bias"], 0, probe, limit)
    outputs[0] = None if outputs[0] is None else _combined(outputs[0], 1, probe, limit)
    return replace(call, arguments=arguments, outputs=outputs)


def _combined(tensor: Tensor, dim: int, probe: Tensor, limit: int) -> Tensor:
    grouped = tensor.unflatten(dim, (-1, len(probe)))
    parts = grouped.split(max(limit * len(grouped) // grouped.numel(), 1))
    flat = (part.reshape(math.prod(part.shape[: dim + 1]), len(probe), -1) for part in parts)
    combined = torch.cat([probe.mT @ part.double() for part in flat])
    return combined.reshape(*tensor.shape[:dim], -1, *tensor.shape[dim + 1 :])


@lru_cache(256)
def _probe(length: int, device: torch.device) -> Tensor:
    """No entry is near zero, so that no row or column can hide."""
    draws = torch.rand(length, PROBES, generator=torch.Generator().manual_seed(length), device="cpu") * 2 - 1
    return (draws + draws.sign()).double().to(device, non_blocking=True)
