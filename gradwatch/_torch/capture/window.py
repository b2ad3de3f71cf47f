"""What happens to `.grad` between two updates: the backward passes that add to it, and the edits in between."""

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from gradwatch._numerics.tolerances import FLOAT32_UNIT
from gradwatch._torch.capture.autocast_cache import StaleCast
from gradwatch._torch.model import Model, Site
from gradwatch._torch.recording import Node, Recording, add_to
from gradwatch._torch.replay.rerun import MicroBatch
from gradwatch._torch.tensors import dot, fingerprint, on_host

FOLLOWED_GRADIENTS = 32  # zeroing, clipping and unscaling treat all alike, so a few show them


@dataclass(frozen=True)
class Mean:
    """A loss term that is a mean over items."""

    site: Site
    weight: Tensor
    items: Tensor | int
    is_loss: bool
    """It is one of torch's loss functions, not a plain mean or sum."""


@dataclass
class Window:
    """One optimizer's gradients, from the last time that they were cleared."""

    model: Model
    parameters: Mapping[str, Tensor]
    passes: list[dict[Hashable, Mean]] = field(default_factory=list)
    """For each backward pass that added to them, its means by call."""
    received: set[str] = field(default_factory=set)
    carried: set[str] = field(default_factory=set)
    """Those that still hold the gradient of the update before."""
    summed: dict[str, Tensor] | None = None
    """What the passes sent to each parameter, if the accumulation path was asked for."""
    unit: float = FLOAT32_UNIT
    scale: float = 1.0
    """The loss scale."""
    unscaled_by: float = 1.0
    """The part of it that has been taken out of `.grad`."""
    factor_while_scaled: float | None = None
    """What the gradients were multiplied by before the loss scale was taken out."""
    factor: float | None = None
    """What they were multiplied by between backward and the update, apart from that."""
    may_be_averaged_later: bool = False
    """By a pipeline's schedule, or with a reduction by hand, in a way that `factor` does not show."""
    micro_batches: list[MicroBatch] = field(default_factory=list)
    hidden: list[Node] = field(default_factory=list)
    """The kernels that used parameters which were not among their inputs."""
    stale_cast: StaleCast | None = None
    updated: set[int] = field(default_factory=set)
    """The ids of the parameters that another optimizer has updated since the last backward pass."""
    listed: list[Tensor] = field(default_factory=list)
    """The optimizer's parameters, with any repeats."""
    was_cleared: bool = False
    """The gradients of the last backward pass were all gone by the update."""
    _last: dict[str, Tensor] = field(default_factory=dict)

    def start(self) -> None:
        """Right after an update."""
        self._last = self._fingerprints()
        self.carried = {name for name, each in self._last.items() if bool(each.any()) and self._is_own(name)}

    def _is_own(self, name: str) -> bool:
        """A master's gradient is overwritten, not added to."""
        part = self.model.parts.get(id(self.parameters[name]))
        return part is None or part.held is part.weight

    def before_backward(self) -> None:
        now = self._fingerprints()
        kept = {name for name, each in self._last.items() if name in now and torch.equal(now[name], each)}
        self.carried &= kept
        if not any(bool(each.any()) for each in now.values()):
            self.passes = []
            self.received = set()
            if self.summed is not None:
                self.summed = {}
        elif len(kept) < len(self._last):
            self.summed = None

    def add(self, recording: Recording) -> None:
        leaves = {name: recording.live[leaf] for name, leaf in recording.parameters.items() if name in self.parameters}
        self.received.update(name for name, live in leaves.items() if live.reached)
        self.unit = max([self.unit, *(node.unit for node in recording.nodes)])
        if not (leaves and recording.accumulates):
            return
        if self.summed is not None and recording.complete:
            add_to(self.summed, {name: live.incoming[0].float() for name, live in leaves.items() if live.incoming})
        else:
            self.summed = None
        if recording.enclosing is None:
            self.passes.append(_means_in(recording))

    def after_backward(self) -> None:
        self._last = self._fingerprints()

    def end(self, listed: list[Tensor], updated: set[int], scale: float) -> None:
        """Right before the update."""
        self.listed = listed
        self.updated = updated
        self.scale = scale
        now = self._fingerprints()
        had_any = any(each.any() for each in self._last.values())
        if had_any and all(each.isfinite().all() for each in self._last.values()):
            self.was_cleared = not any(each.any() for each in now.values())
        factor = self._factor_of(now)
        self.factor = factor and factor * self.unscaled_by
        if self.unscaled_by == 1:
            self.factor_while_scaled = factor

    def factor_since_backward(self) -> float | None:
        """None unless all gradients have been multiplied by one number."""
        return self._factor_of(self._fingerprints())

    def _factor_of(self, fingerprints: Mapping[str, Tensor]) -> float | None:
        pairs = [(now, self._last[name]) for name, now in fingerprints.items() if name in self._last]
        pairs = [(now, then) for now, then in pairs if now.shape == then.shape]
        square_now = sum(dot(now, now) for now, _ in pairs)
        square_then = sum(dot(then, then) for _, then in pairs)
        product = sum(dot(now, then) for now, then in pairs)
        is_parallel = product**2 >= 0.999 * square_now * square_then
        return product / square_then if square_then and is_parallel else None

    def _fingerprints(self) -> dict[str, Tensor]:
        present = [(name, each.grad) for name, each in self.parameters.items() if each.grad is not None]
        followed = [pair for pair in present if pair[0] in self._last] or present
        spacing = math.ceil(len(followed) / FOLLOWED_GRADIENTS) or 1
        return on_host({name: fingerprint(each) for name, each in followed[::spacing]})


def _means_in(recording: Recording) -> dict[Hashable, Mean]:
    means: dict[Hashable, Mean] = {}
    for node in recording.nodes:
        weight = recording.live[node].incoming.get(0)
        if node.items is not None and weight is not None:
            is_loss = node.operator.name not in ("mean", "sum")
            means[node.key, recording.site] = Mean(node.site, weight, node.items, is_loss)
    return means
