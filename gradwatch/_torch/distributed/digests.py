"""The few numbers by which ranks compare their gradients."""

import gc
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from gradwatch._core.causes import Cause
from gradwatch._torch import private
from gradwatch._torch.capture.window import Window
from gradwatch._torch.localize.causes import cause_at, definition_lines
from gradwatch._torch.model import Model
from gradwatch._torch.recording import OUTSIDE, Kind, Recording
from gradwatch._torch.tensors import digest, flatten, is_inexact

MOST_COLUMNS = 16
Numbers = list[float]


@dataclass(frozen=True)
class Replica:
    shard: Hashable
    """The same on ranks that may hold the same numbers."""
    weight: Numbers
    gradient: Numbers
    """As it is applied."""
    local: Numbers | None
    """As this rank's backward passes gave it."""
    reduced: Numbers | None
    """For a shard along the rows: its part of the whole gradient's digest, before clipping."""


@dataclass(frozen=True)
class Collective:
    """For a linear y = A x across ranks, the sums over ranks of  <gradient of y, y>  and  <gradient of x, x>  agree."""

    of_outputs: Numbers
    of_inputs: Numbers
    magnitude: float
    """What rounding alone may contribute."""
    names: list[str]
    cause: Cause


@dataclass
class Digests:
    replicas: dict[str, Replica] = field(default_factory=dict)
    collectives: dict[Hashable, Collective] = field(default_factory=dict)
    clipping: float | None = None
    """The factor that this rank's shards were multiplied by."""
    must_agree: bool = False
    """A wrapper promises equal gradients for equal weights."""
    exact: bool = False


def wrappers_of(model: Model) -> list[DistributedDataParallel]:
    """Also those that the user did not pass: the model may have been given as `ddp.module`."""
    own = set(map(id, model.modules()))
    found = (each for each in gc.get_objects() if issubclass(type(each), DistributedDataParallel))
    return [each for each in found if hasattr(each, "reducer") and not own.isdisjoint(map(id, each.modules()))]


def of_window(
    window: Window, wrappers: list[DistributedDataParallel], collectives: dict[Hashable, Collective]
) -> Digests:
    groups: dict[int, Hashable] = {}
    for ddp in wrappers:
        first, averages = dist.get_process_group_ranks(ddp.process_group)[0], private.averages_every_step(ddp)
        for name, parameter in ddp.module.named_parameters():
            is_own = not averages or name in ddp.parameters_to_ignore
            groups[id(parameter)] = ("rank", dist.get_rank()) if is_own else first
    is_sharded = any(hasattr(each, "placements") for each in window.parameters.values())
    digests = Digests(
        {}, collectives, window.factor if is_sharded else None, bool(wrappers) or is_sharded, bool(wrappers)
    )
    factor = (window.factor or 0.0) / window.unscaled_by
    for name, parameter in window.parameters.items():
        gradient: Any = parameter.grad
        if gradient is None or any(each.is_partial() for each in getattr(gradient, "placements", ())):
            continue
        offsets = private.shard_offsets(parameter) if hasattr(parameter, "placements") else ()
        weight, applied = (digest(private.local_shard(t), offsets[0] if offsets else 0) for t in (parameter, gradient))
        by_rows = bool(offsets and factor) and private.local_shard(parameter).shape[1:] == parameter.shape[1:]
        local = window.digests.get(name)
        digests.replicas[name] = Replica(
            (groups.get(id(parameter)), offsets, tuple(private.local_shard(parameter).shape)),
            weight.tolist(),
            applied.tolist(),
            None if local is None else local.tolist(),
            (applied / factor).tolist() if by_rows else None,
        )
    return digests


def collectives_in(recording: Recording) -> dict[Hashable, Collective]:
    found = {}
    for call in recording.calls_of(Kind.KERNEL):
        node = call.node
        if node.kernel and node.kernel.communicates and not node.kernel.computes and call.outgoing is not None:
            outputs = [(y, g) for index, g in call.incoming.items() if (y := call.outputs[index]) is not None]
            inputs = [(call.inputs[index], g) for index, g in call.outgoing.items()]
            names = [name for source in node.sources for name in recording.nearest(source)] or [OUTSIDE]
            widths = {value.shape[-1:] for value, _ in (*outputs, *inputs)}
            (ours, size), (theirs, _) = (
                _products(dict(enumerate(pairs)), len(widths) == 1) for pairs in (outputs, inputs)
            )
            detail = "summed over ranks, its backward is not the derivative of its forward: other ranks' share is lost"
            cause = cause_at(node, [detail, *definition_lines(node)])
            found[node.key] = Collective(ours, theirs, node.unit * size, names, cause)
    return found


def _products(pairs: Mapping[int, tuple[Tensor, Tensor]], by_column: bool) -> tuple[Numbers, float]:
    """A collective that keeps the last dimension treats each column apart, which gives more than one equation."""
    total, size = torch.zeros(MOST_COLUMNS, dtype=torch.float64, device="cpu"), 0.0
    for value, gradient in pairs.values():
        if is_inexact(value) and not value.is_complex() and value.numel():
            products = (flatten(value) * flatten(gradient)).reshape(
                -1, value.shape[-1] if by_column and value.dim() else 1
            )
            columns = products.sum(0).cpu()
            total.index_add_(0, torch.arange(len(columns), device="cpu") % MOST_COLUMNS, columns)
            size += float(products.norm())
    return total.tolist(), size
