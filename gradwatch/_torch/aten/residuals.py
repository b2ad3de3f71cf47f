"""Measures a call's outputs against the exact ones, a tile at a time: a quick score, or all that a verdict needs."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

from gradwatch._core.errors import NotCheckable, foreign
from gradwatch._numerics import tolerances
from gradwatch._numerics.stability import Profile, Residual
from gradwatch._numerics.tolerances import BFLOAT16_UNIT, FLOAT32_UNIT, MASKED, UNDERFLOW, floor
from gradwatch._torch import devices
from gradwatch._torch.aten import freivalds
from gradwatch._torch.aten.call import AtenCall
from gradwatch._torch.aten.rules import Rule, rule_for
from gradwatch._torch.aten.tiles import Region, product, tiles
from gradwatch._torch.tensors import is_inexact, map_leaves, uniform

HOST_TILE = 2**18  # numbers; in float64 a few such tiles stay in the processor's cache
DEVICE_TILE = 2**23  # large enough to keep a GPU busy between launches
SMALL_PRODUCT = 2**22  # multiplications; below this, computing it again is quicker than Freivalds' test
COORDINATE_ROUNDINGS = 3  # between a grid's value and a pixel's index
ARITHMETIC_ERROR = 4 * FLOAT32_UNIT  # of the first input, which shows where a float32 formula subtracts it from itself


@dataclass(frozen=True)
class _Pair:
    """A part of one output."""

    index: int
    region: Region
    observed: Tensor
    exact: list[Tensor]
    """The exact values, and then those for each jitter."""


def tile_size(device: torch.device) -> int:
    if device.type == "cpu":
        return HOST_TILE
    return int(max(min(DEVICE_TILE, devices.recently_free_bytes(device) / 256), 2**10))


def results(call: AtenCall) -> list[int]:
    """The positions of the outputs that are judged."""
    rule = rule_for(call.kernel)
    present = [i for i, each in enumerate(call.outputs[: rule.outputs]) if each is not None and each.numel()]
    inexact = [index for index in present if is_inexact(call.outputs[index])]  # type: ignore[arg-type]
    return inexact[:1] if rule.factors else inexact


def scores(call: AtenCall, unit: float, device: torch.device) -> tuple[list[int], Tensor]:
    """A row for each tile of each output, and that output's position. The host does not wait for them.

    A row holds the sums of the squared error and of the squared exact values, their inner product, a sum that is
    finite if the observed values are, and the worst line's squared error over what passes at once.
    """
    rule = rule_for(call.kernel)
    limit = tile_size(device)
    if rule.family and call.inputs[0].device != device:
        call = call.mapped(lambda each: each.to(device))
    is_plain = call.is_dense and not call.inputs[-1].is_complex() and all(each.numel() for each in call.tensors)
    if rule.axes is product and is_plain and _multiplications(call) > SMALL_PRODUCT:
        sides = freivalds.product_pairs(call, limit)
        return [0, 0], torch.stack([_score(*pair, unit, is_projected=True) for pair in sides])
    if rule.family == "conv" and is_plain:
        call = freivalds.projected_convolution(call, limit)
    indices = []
    rows = []
    for pair in _pairs(call, rule, limit, device):
        indices.append(pair.index)
        rows.append(_score(pair.observed, pair.exact[0], unit, is_projected=rule.family == "conv"))
    return indices, torch.stack(rows)


def _multiplications(call: AtenCall) -> int:
    *_, left, right = call.inputs
    return left.numel() * right.shape[-1]


def _score(observed: Tensor, exact: Tensor, unit: float, is_projected: bool) -> Tensor:
    observed = _real(observed, exact.device)
    exact = _real(exact, exact.device).double()
    error = torch.empty_like(exact).copy_(observed).sub_(exact)
    flat_error, flat_exact = _in_memory_order(error, exact)
    distance = flat_error @ flat_error
    total = distance
    if not (error.is_cpu and math.isfinite(distance)):  # only the host can ask first without a wait
        total = observed.sum(dtype=torch.float64)
        exact = exact.nan_to_num(0, 0, 0)
        flat_error, flat_exact = _in_memory_order(error.nan_to_num_(0, 0, 0), exact)
        distance = flat_error @ flat_error
    size = flat_exact @ flat_exact
    across = flat_error @ flat_exact
    allowed = floor(unit) ** 2
    if unit <= FLOAT32_UNIT:  # so small an error could not reach the floor even if one line held it all
        worst = distance * max(_matrix_shape(error)) / (allowed * size + UNDERFLOW**2)
    else:
        errors = error.square_().reshape(_matrix_shape(error))
        sizes = exact.square().reshape(errors.shape)
        worst = distance / ((2 * unit) ** 2 * size + UNDERFLOW**2) if is_projected else distance.new_zeros(())
        for dim in (1,) if is_projected else (0, 1):
            lines = sizes.sum(dim).add_(size / errors.shape[1 - dim] + UNDERFLOW**2)
            worst = worst.maximum(errors.sum(dim).div_(lines).max() / allowed / 4)
    return torch.stack([distance, size, across, total, worst])


def residuals(call: AtenCall, unit: float, device: torch.device, rolls: int) -> dict[int, Residual]:
    """By output. The exact values are rounded to the output's dtype, since no kernel can do better."""
    rule = rule_for(call.kernel)
    limit = 8 * HOST_TILE if device.type == "cpu" else tile_size(device) // rolls
    first = next(filter(is_inexact, call.inputs)).to_dense().abs().float()
    arithmetic = ARITHMETIC_ERROR * float(torch.where(first < MASKED, first, 0).square().mean().sqrt().nan_to_num(0))
    sums: dict[int, _Sums] = {}
    for pair in _pairs(call, rule, limit, device, (-1, *range(1, rolls + 1)), unit):
        output: Any = call.outputs[pair.index]
        observed, exact, *moved = (_real(each, device).double() for each in (pair.observed, *pair.exact))
        usable = observed.isfinite() & (exact.abs() < MASKED**3)
        shifts = [(each - exact).nan_to_num_(0, 0, 0).square_() for each in moved]
        noise = (
            reduce(torch.maximum, shifts) + (min(unit, BFLOAT16_UNIT) * exact).square() + arithmetic**2 + UNDERFLOW**2
        )
        rounded = exact if rule.factors else exact.to(output.dtype.to_real()).double()
        shape = pair.observed.shape if rule.factors else output.shape
        squares = observed.square(), exact.square(), (observed - rounded).nan_to_num_(0, 0, 0).square_(), noise
        if pair.index not in sums:
            sums[pair.index] = _Sums(torch.Size([*shape, 2]) if pair.observed.is_complex() else shape, device)
        sums[pair.index].add(pair.region, [torch.where(usable, each, 0) for each in squares])
    return {index: each.residual() for index, each in sums.items()}


class _Sums:
    """The squares of the observed values, the exact ones, the error and the noise, by row and by column."""

    def __init__(self, shape: torch.Size, device: torch.device) -> None:
        self._rank = len(shape)
        shape = shape if len(shape) > 1 else torch.Size([1, 1])
        self._rows = torch.zeros(4, *shape[:-1], dtype=torch.float64, device=device)
        self._columns = torch.zeros(4, shape[-1], dtype=torch.float64, device=device)

    def add(self, region: Region, squares: list[Tensor]) -> None:
        region = (*region, *[slice(None)] * (self._rank - len(region)))
        for rows, columns, each in zip(self._rows, self._columns, squares, strict=True):
            if self._rank > 1:
                rows[region[:-1]] += each.sum(-1)
                columns[region[-1]] += each.flatten(0, -2).sum(0)
            else:
                rows += each.sum()
                columns += each.sum()

    def residual(self) -> Residual:
        sides = zip(self._rows.flatten(1).cpu().numpy(), self._columns.cpu().numpy(), strict=True)
        observed, exact, error, noise = (Profile(*pair) for pair in sides)
        return Residual(observed.norm, exact, error, noise)


def exact_outputs(call: AtenCall, device: torch.device) -> list[Tensor | None]:
    """Of a call that is small enough to widen whole."""
    rule = rule_for(call.kernel)
    with foreign(f"{call.name} in float64"):
        return rule.reference(widened(call, device))


def _pairs(
    call: AtenCall,
    rule: Rule,
    limit: int,
    device: torch.device,
    jitters: tuple[int, ...] = (),
    unit: float = 0.0,
) -> Iterator[_Pair]:
    judged = results(call)
    totals: dict[int, list[Tensor]] = {}
    for tile in tiles(call, rule.axes if call.is_dense else None, limit):
        variants = (widened(tile.call, device, jitter, unit) for jitter in (0, *jitters))
        with foreign(f"{call.name} in float64"):
            if rule.factors:
                products = [rule.factors(each) for each in variants]
                yield _Pair(judged[0], (), products[0][0], [each[1] for each in products])
                return
            references = [rule.reference(each) for each in variants]
            exact = {index: [_required(each[index]) for each in references] for index in judged}
        for index, values in exact.items():
            if index not in tile.partial:
                yield _Pair(index, tile.regions[index], tile.call.outputs[index], values)  # type: ignore[arg-type]
            elif index in totals:
                totals[index] = [total + each for total, each in zip(totals[index], values, strict=True)]
            else:
                totals[index] = values
    for index, values in totals.items():
        yield _Pair(index, (), call.outputs[index], values)  # type: ignore[arg-type]


def widened(call: AtenCall, device: torch.device, jitter: int = 0, unit: float = 0.0) -> AtenCall:
    """With copies of its floats in float64. Each `jitter` moves its inputs by one rounding; its negative, back."""
    rule = rule_for(call.kernel)

    def widen(name: str, jitter: int, value: Any) -> Any:
        if isinstance(value, Tensor):
            # A number that lives on the host may be given to a device's kernel as it is.
            value = value if value.is_cpu and not value.dim() else value.to(device)
            if not is_inexact(value) or name == rule.narrow:
                return value
            wide = value.to(rule.widest.to_complex() if value.is_complex() else rule.widest, copy=True)
            if not jitter:
                return wide
            size = math.copysign(_input_unit(value, rule, unit), jitter)
            if name == rule.coordinates:
                return wide + COORDINATE_ROUNDINGS * size * (1 + wide.abs())
            return _jittered(wide, size, (name, abs(jitter)))
        if isinstance(value, torch.dtype) and (value.is_floating_point or value.is_complex):
            return rule.widest.to_complex() if value.is_complex else rule.widest
        return device if isinstance(value, torch.device) else value

    arguments = {name: map_leaves(partial(widen, name, jitter), value) for name, value in call.arguments.items()}
    outputs = map_leaves(partial(widen, "", 0), call.outputs) if rule.factors or rule.reads_outputs else call.outputs
    return AtenCall(call.kernel, arguments, outputs)


def _input_unit(tensor: Tensor, rule: Rule, unit: float) -> float:
    """A product rounds its factors to what it multiplies in."""
    return tolerances.jitter(unit if rule.family else torch.finfo(tensor.dtype).eps / 2)


def _jittered(values: Tensor, size: float, seed: object) -> Tensor:
    """Masks stay as they are, and a probability stays one: a device's kernel may end the process otherwise."""
    if values.layout != torch.strided:
        return values
    factors = 1 + size * uniform(values, seed).to(values.dtype.to_real())
    sizes = values.abs()
    stays = (sizes > MASKED) | ((sizes <= 1) & (sizes * factors > 1))
    return values.mul_(torch.where(stays, 1, factors))


def _real(tensor: Tensor, device: torch.device) -> Tensor:
    tensor = tensor.to(device).to_dense()
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _matrix_shape(tensor: Tensor) -> tuple[int, int]:
    return (tensor.shape[:-1].numel(), tensor.shape[-1]) if tensor.dim() > 1 else (1, tensor.numel())


def _in_memory_order(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Both flat, in the order in which the first one lies, so that a transposed pair is not copied."""
    if not first.is_contiguous():
        order = sorted(range(first.dim()), key=first.stride().__getitem__, reverse=True)
        first = first.permute(order)
        second = second.permute(order)
    return first.reshape(-1), second.reshape(-1)


def _required(output: Tensor | None) -> Tensor:
    if output is None:
        raise NotCheckable("it gives other outputs in float64.")
    return output
