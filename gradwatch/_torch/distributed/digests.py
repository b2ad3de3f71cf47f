"""The few numbers by which ranks compare their weights and gradients."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from gradwatch._core.instances import instances_of
from gradwatch._torch import private
from gradwatch._torch.distributed.crossings import Crossed, Unseen
from gradwatch._torch.distributed.gradients import Gradients
from gradwatch._torch.distributed.terms import placements_of
from gradwatch._torch.engines.table import is_declared_shard, is_fsdps
from gradwatch._torch.model import Model
from gradwatch._torch.tensors import digest, fingerprint, is_recordable

Numbers = tuple[float, ...]


@dataclass(frozen=True)
class Replica:
    shard: Hashable
    """The same on ranks that may hold the same numbers."""
    weight: Numbers
    gradient: Numbers | None
    """As it is applied. None if this rank's optimizer does not hold all of it."""
    group: int | None = None
    """The first of the ranks among which a wrapper keeps it the same."""


@dataclass
class Digests:
    """What one rank tells rank 0 of a checked update."""

    gradients: Gradients
    replicas: dict[str, Replica] = field(default_factory=dict)
    crossed: dict[Hashable, Crossed] = field(default_factory=dict)
    unseen: dict[Hashable, Unseen] = field(default_factory=dict)
    is_sharded: bool = False
    has_ddp: bool = False


def wrappers_of(model: Model) -> list[DistributedDataParallel]:
    """Also those that the user did not pass: the model may have been given as `ddp.module`."""
    own = set(map(id, model.modules()))
    found = instances_of(DistributedDataParallel)
    return [each for each in found if hasattr(each, "reducer") and not own.isdisjoint(map(id, each.modules()))]


def of_update(
    model: Model,
    held: Mapping[str, Tensor],
    wrappers: list[DistributedDataParallel],
    gradients: Gradients,
    crossed: dict[Hashable, Crossed],
    unseen: dict[Hashable, Unseen],
) -> Digests:
    gradients.has_hook = any(map(private.has_communication_hook, wrappers))
    parts = filter(None, map(model.parts.get, map(id, held.values())))
    is_sharded = any(placements_of(part.held) or is_fsdps(part.held) for part in parts)
    return Digests(gradients, _replicas(model, held, wrappers), crossed, unseen, is_sharded, bool(wrappers))


def _replicas(model: Model, held: Mapping[str, Tensor], wrappers: list[DistributedDataParallel]) -> dict[str, Replica]:
    """Those that an optimizer holds, and those that another rank's optimizer sends here."""
    groups, own = _groups_under(wrappers)
    weights = {name: each for name, each in model.parameters().items() if id(each) in groups and each.requires_grad}
    gradients = {}
    engine_ranks = next((layout.replicas for layout in model.layouts.values() if layout.replicas), ())
    for name, tensor in held.items():
        part = model.parts.get(id(tensor))
        is_whole = part is None or (part.held is tensor and not is_fsdps(tensor))
        if part and engine_ranks:
            groups[id(part.weight)] = engine_ranks[0]
        if is_whole or engine_ranks:
            weights[name] = part.weight if part else tensor
        if is_whole and tensor.grad is not None and tensor.shape == weights[name].shape:
            gradients[name] = tensor.grad
    weights = {name: each for name, each in weights.items() if id(each) not in own and _may_be_copied(each)}
    values = {name: _digest(each) for name, each in weights.items()}
    siblings = _siblings_of_constants(weights, values)
    replicas = {}
    for name, weight in weights.items():
        group = groups.get(id(weight))
        shard = siblings.get(name)
        if placements_of(weight):
            group = int(weight.device_mesh.mesh.min())  # type: ignore[attr-defined]
            shard = private.shard_offsets(weight)
        elif group is not None:
            shard = group
        gradient = gradients.get(name)
        is_final = gradient is not None and placements_of(gradient) == placements_of(weight)
        replicas[name] = Replica(shard, values[name], _digest(gradient) if is_final else None, group)
    return replicas


def _groups_under(wrappers: list[DistributedDataParallel]) -> tuple[dict[int, int], set[int]]:
    """By parameter, the first rank of its group; and the parameters that each rank trains for itself."""
    groups = {}
    own = set()
    for ddp in wrappers:
        averages = private.averages_every_step(ddp)
        first_rank = dist.get_process_group_ranks(ddp.process_group)[0]
        for name, parameter in ddp.module.named_parameters():
            if averages and name not in ddp.parameters_to_ignore:
                groups[id(parameter)] = first_rank
            else:
                own.add(id(parameter))
    return groups, own


def _may_be_copied(weight: Tensor) -> bool:
    return is_recordable(weight) and not is_declared_shard(weight) and private.unwrapped(weight).numel() > 0


def _siblings_of_constants(weights: Mapping[str, Tensor], values: Mapping[str, Numbers]) -> dict[str, Any]:
    """A bias that starts at zero is alike on all ranks. It is a replica only where the rest of its module is."""
    samples = {name: fingerprint(each) for name, each in weights.items()}
    constants = {name for name, sample in samples.items() if sample.eq(sample.max()).all()}
    by_module = {name.rpartition(".")[0]: values[name] for name in weights if name not in constants}
    return {name: by_module.get(name.rpartition(".")[0]) for name in constants}


def _digest(tensor: Any) -> Numbers:
    return tuple(digest(private.unwrapped(tensor)).tolist())
