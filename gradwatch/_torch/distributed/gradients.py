"""Follows each parameter's gradient on one rank, from where autograd hands it over to where the optimizer takes it."""

import enum
import math
import statistics
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from gradwatch._numerics.terms import DIRECTIONS, Term
from gradwatch._numerics.tolerances import BFLOAT16_UNIT
from gradwatch._torch import private
from gradwatch._torch.distributed import terms
from gradwatch._torch.model import Model
from gradwatch._torch.recording import Kind, Recording, parameter_of
from gradwatch._torch.tensors import Key, dot, fingerprint, is_recordable, on_host, relative_distance


class Origin(enum.IntEnum):
    """Who had the gradient between the backward pass and the update. The later ones may mean to change it."""

    ENGINE = enum.auto()
    COPY = enum.auto()
    """The script has copied it from another buffer."""
    SCRIPT = enum.auto()
    GUESSED = enum.auto()
    """It is a master that may belong to another weight of the same values, until they differ."""


class Measured(NamedTuple):
    """A gradient, and the weight that it belongs to."""

    term: Term
    weight: tuple[float, ...]
    """Its slopes along its own directions. Those of its shards add up to them."""
    weight_norm: float
    numel: int


class Arrival(NamedTuple):
    """At a leaf, on the device."""

    rows: Tensor
    place: tuple[Hashable, float]
    numel: int
    dtype: torch.dtype


def arrival(gradient: Tensor, weight: Tensor, dtype: torch.dtype | None = None) -> Arrival | None:
    """`dtype` is the one that the forward pass used."""
    if not is_recordable(gradient):
        return None
    place = terms.place_of(terms.placements_of(weight), gradient)
    local, value = map(private.unwrapped, (gradient, weight))
    if place is None or not terms.is_measurable(local, value):
        return None
    return Arrival(terms.measure(local, value, dtype or value.dtype), place, value.numel(), weight.dtype)


@dataclass
class Gradients:
    """What one rank tells of one update."""

    local: dict[str, Measured | None] = field(default_factory=dict)
    """The sum of its backward passes. None where more than those went into the gradient."""
    applied: dict[str, tuple[Measured, Origin]] = field(default_factory=dict)
    factor: float | None = None
    """What the gradients were multiplied by after the backward pass, if that is known."""
    passes: int = 0
    unit: float = 0.0
    embeddings: set[str] = field(default_factory=set)
    losses: tuple[float, ...] = ()
    """Empty on a pipeline's earlier stages."""
    are_losses_pooled: bool = False
    """Their values may have been reduced over ranks, or be parts of one, so they do not tell the ranks apart."""
    has_hook: bool = False
    """DDP has a communication hook, which may compress the gradients on purpose."""
    loss_weight: float = 1.0
    """What the script multiplies the mean loss by."""
    sent: list[Measured] = field(default_factory=list)
    received: list[tuple[Measured, list[str]]] = field(default_factory=list)
    """The activations at a pipeline stage's two ends, with their gradients and the parameters behind."""


class GradientSums:
    """For one check. Its methods stand in the order of their calls."""

    def __init__(self, model: Model, missed_passes: bool) -> None:
        self._model = model
        self._sums: dict[str, Arrival | None] = dict.fromkeys(model.parameters() if missed_passes else ())
        self._after_backward: dict[str, Tensor] = {}
        self._early: dict[str, Arrival | None] = {}
        self._passes: list[tuple[set[str], list[Tensor], float]] = []
        """For each, the parameters that it reached, its losses, and the weight of its mean."""
        self._embeddings: set[str] = set()
        self._sent: list[Arrival] = []
        self._received: list[tuple[Arrival, list[str]]] = []
        self._unit = 0.0
        self._has_applied = False

    def before_backward(self) -> None:
        now = self._fingerprints(self._visible())
        if self._has_applied:  # as in a GAN, where the rest is cleared, or not, out of sight
            self._sums |= dict.fromkeys(self._sums.keys() - self._after_backward.keys())
            self._has_applied = False
        for name in {*now, *self._after_backward}:
            then = self._after_backward.get(name)
            if name not in now or not now[name].any():
                if then is not None and then.any():
                    self._sums.pop(name, None)
            elif then is None or not torch.equal(then, now[name]):
                self._sums[name] = None
        self._passes = [each for each in self._passes if not each[0].isdisjoint(self._sums)]

    def add(self, recording: Recording) -> None:
        reached = set()
        for leaf in recording.leaves:  # under FSDP1, each forward pass makes new ones
            if leaf.name and recording.live[leaf].reached:
                reached.add(leaf.name)
                self._add(leaf.name, recording.live[leaf].arrival if recording.accumulates else None)
        self._unit = min(max([self._unit, *(node.unit for node in recording.nodes)]), BFLOAT16_UNIT)
        lookups = (node for node in recording.nodes if "embedding" in node.operator.name)
        self._embeddings |= {parameter_of(edge[0]) or "" for node in lookups for edge in node.sources if edge}
        if recording.enclosing is None and recording.accumulates:
            self._passes.append((reached, _losses(recording), _weight_of_mean(recording)))
            self._received += [(each, recording.nearest(edge)) for edge, each in recording.handed_in.items()]
            inputs = (recording.live[leaf].arrival for leaf in recording.leaves if leaf.name is None)
            self._sent += filter(None, inputs)

    def _add(self, name: str, new: Arrival | None) -> None:
        if name not in self._sums or new is None:
            self._sums[name] = new
        elif (old := self._sums[name]) is not None:
            rows = torch.stack([old.rows[0] + new.rows[0], new.rows[1]])
            self._sums[name] = new._replace(rows=rows) if old.place == new.place else None

    def after_backward(self) -> None:
        self._after_backward = self._fingerprints(self._visible())

    def _visible(self) -> dict[str, Tensor]:
        """An engine with an optimizer of its own moves `.grad` away whenever it likes."""
        layouts = (each for each in self._model.layouts.values() if each.wrapper)
        hidden = {id(part.weight) for layout in layouts for part in layout.parts}
        return {name: each for name, each in self._model.parameters().items() if id(each) not in hidden}

    def before_early_update(self, held: Mapping[str, Tensor]) -> None:
        """Inside the backward pass."""
        self._early |= {name: arrival(each.grad, each) for name, each in held.items() if each.grad is not None}

    def take(self, held: Mapping[str, Tensor], engine_factor: float | None, scale: float) -> Gradients:
        """Before an update of these. An engine says what it has multiplied the gradients by."""
        held = {name: each for name, each in held.items() if each.grad is not None}
        factor, origins = self._origins(held)
        if engine_factor is not None:
            factor = None if math.isnan(engine_factor) else engine_factor
            origins = dict.fromkeys(held, Origin.ENGINE)
        applied = {name: self._applied(name, each) for name, each in held.items()}
        passes = [each for each in self._passes if not each[0].isdisjoint(held)]
        gradients = Gradients(factor=factor, passes=len(passes), unit=self._unit, embeddings=self._embeddings)
        gradients.local = _measured(self._sums)
        gradients.applied = {name: (each, origins[name]) for name, each in _measured(applied).items() if each}
        gradients.losses = tuple(float(loss) for _, losses, _ in passes for loss in losses)
        gradients.loss_weight = sum(weight for *_, weight in passes) / scale
        gradients.sent = list(filter(None, _measured(dict(enumerate(self._sent))).values()))
        received = _measured({index: each for index, (each, _) in enumerate(self._received)})
        gradients.received = [(each, self._received[index][1]) for index, each in received.items() if each]
        return gradients

    def forget(self, names: Mapping[str, Tensor]) -> None:
        """They have been applied. If they are not cleared, the next pass finds them in place."""
        self._sums = {name: each for name, each in self._sums.items() if name not in names}
        self._after_backward = {name: each for name, each in self._after_backward.items() if name not in names}
        self._early = {}
        self._has_applied = True

    def _applied(self, name: str, held: Tensor) -> Arrival | None:
        if name in self._early:
            return self._early[name]
        local = self._sums.get(name)
        assert held.grad is not None
        return arrival(held.grad, held, local.dtype if local else None)

    def _origins(self, held: Mapping[str, Tensor]) -> tuple[float | None, dict[str, Origin]]:
        """The common factor since the backward pass, and who may have changed each gradient in another way."""
        parts = {name: self._model.parts.get(id(each)) for name, each in held.items()}
        flats = {name: part.held for name, part in parts.items() if part and part.position is not None}
        whole = {**held, **flats}
        now = self._fingerprints(whole)
        ratios = {name: _ratio(now[name], then) for name, then in self._after_backward.items() if name in now}
        clean = [each for each in ratios.values() if each is not None and not math.isnan(each)]
        factor = statistics.median_low(clean) if clean and len(clean) > list(ratios.values()).count(None) else None
        origins = {}
        for name, each in held.items():
            part = parts[name]
            if part and not part.is_certain:
                origins[name] = Origin.GUESSED
            elif name in self._early:
                origins[name] = Origin.SCRIPT
            elif name not in ratios:  # under a pipeline, FSDP reduces only after the last backward pass
                origins[name] = Origin.SCRIPT if part and part.held is part.weight else Origin.COPY
            elif (ratio := ratios[name]) is None or not factor or abs(ratio / factor - 1) > 0.005:
                origins[name] = Origin.SCRIPT
            else:
                origins[name] = Origin.SCRIPT if private.post_accumulate_hooks(each) else Origin.ENGINE
        return factor, origins

    def _fingerprints(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        gradients = {name: each.grad for name, each in tensors.items() if each.is_leaf}
        return on_host({name: fingerprint(each) for name, each in gradients.items() if each is not None})


def _ratio(now: Tensor, then: Tensor) -> float | None:
    """None unless it has been multiplied by one number. NaN if any number would do."""
    if now.shape != then.shape or not then.is_floating_point():
        return None
    if not then.any():
        return None if now.any() else math.nan
    ratio = dot(now, then) / dot(then, then)
    rounding = max(torch.finfo(each.dtype).eps for each in (now, then))
    return ratio if relative_distance(now, then.double() * ratio) <= max(rounding, 1e-5) else None


def _losses(recording: Recording) -> list[Tensor]:
    return [each for each in recording.losses if each.numel() == 1]


def _weight_of_mean(recording: Recording) -> float:
    means = [node for node in recording.nodes if node.kind is Kind.OPERATOR and node.items is not None]
    weights = [weight for node in means if (weight := recording.live[node].incoming.get(0)) is not None]
    return max((abs(float(each)) for each in weights), default=1.0)


def _measured(arrivals: Mapping[Key, Arrival | None]) -> dict[Key, Measured | None]:
    rows = on_host({key: each.rows for key, each in arrivals.items() if each})
    found: dict[Key, Measured | None] = dict.fromkeys(arrivals)
    for key, each in arrivals.items():
        if each:
            *weight, square = rows[key][1, : DIRECTIONS + 1].tolist()
            found[key] = Measured(terms.term_of(rows[key], *each.place), tuple(weight), square**0.5, each.numel)
    return found
