"""What one optimizer's gradient norms show, on every step: NaNs, spikes, and parameters that get no gradient."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from operator import is_
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from gradwatch._core import wiring
from gradwatch._core.optimizer_log import OptimizerLog
from gradwatch._core.policy import COLLAPSED_SCALE
from gradwatch._core.records import Notice
from gradwatch._core.spikes import Spikes, spike_notice
from gradwatch._torch.capture.norms import Reading
from gradwatch._torch.capture.steps import Scaler
from gradwatch._torch.model import Model
from gradwatch._torch.replay.rerun import MicroBatch
from gradwatch._torch.tensors import fingerprint, flatten, local_part, relative_distance

UNCHANGED_STEPS = 5


@dataclass
class Observation:
    step: int
    reading: Reading
    scaler: Scaler | None
    micro_batches: Sequence[MicroBatch]
    log: OptimizerLog
    names: list[str]
    is_current: bool = False
    """It is read before its update, not a step later."""
    norms: NDArray[np.float64] = field(init=False)
    norm: float = 0.0
    spoiled: list[str] = field(default_factory=list)
    overflow: bool = False
    """The loss scaler skips the update."""
    spike: Notice | None = None
    notices: list[Notice] = field(default_factory=list)

    @property
    def has_arrived(self) -> bool:
        return self.reading.transfer is None or self.reading.transfer.has_arrived

    def note(self, is_checked: bool) -> None:
        if self.log.names is not self.names and self.log.names != self.names:
            self.log.hold(self.names)
        if not self.overflow:
            self.log.note(self.step, self.norms, is_checked)


class Sentinel:
    def __init__(self, log: OptimizerLog) -> None:
        self.log = log
        self.parameters: list[Tensor] = []
        self.names: list[str] = []
        self.unread: deque[Observation] = deque()
        self.failed_attempts = 0
        """At checking this optimizer's update."""
        self._spikes = Spikes()
        self._wiring = wiring.Wiring([], bool)

    def holds(self, parameters: list[Tensor]) -> bool:
        return len(parameters) == len(self.parameters) and all(map(is_, parameters, self.parameters))

    def hold(self, model: Model, parameters: list[Tensor], has_trained: Callable[[str], bool]) -> None:
        self.parameters = parameters
        self.names = model.names_of(parameters)
        alternatives = {
            name for name, module in model.named_modules() if isinstance(module, nn.ModuleList | nn.ModuleDict)
        }
        weights = [
            wiring.Weight(name, *_shape_of(each), _siblings(name, alternatives))
            for name, each in zip(self.names, parameters, strict=True)
        ]
        # An empty shard has no norm, and a tensor that the model has dropped is `not_optimized`'s matter.
        self._wiring = wiring.Wiring(
            weights, lambda index: parameters[index].requires_grad and weights[index].size > 0, has_trained
        )

    def with_gradient(self) -> list[str]:
        return [name for name, each in zip(self.names, self.parameters, strict=True) if each.grad is not None]

    def read(self, is_current: bool) -> Observation:
        seen = self.unread.popleft()
        seen.is_current = is_current
        norms = seen.reading.norms()
        seen.norm = math.hypot(*norms.tolist())
        if not math.isfinite(seen.norm) and is_current and seen.reading.order is None:
            norms = self._exact_norms()  # the squares of finite values can overflow
            seen.norm = math.hypot(*norms)
        seen.norms = norms
        if not math.isfinite(seen.norm):
            seen.spoiled = list(dict.fromkeys(self.names[index] for index in np.flatnonzero(~np.isfinite(norms))))
            seen.overflow = bool(seen.scaler and seen.scaler.get_scale() > COLLAPSED_SCALE)
        else:
            seen.notices = self._wiring.observe(norms, np.array(seen.reading.present or True))
            if factor := self._spikes.factor(seen.norm):
                seen.spike = spike_notice(seen.step, factor, self.names, norms)
        return seen

    def _exact_norms(self) -> NDArray[np.float64]:
        return np.array([0.0 if p.grad is None else float(flatten(local_part(p.grad)).norm()) for p in self.parameters])


def _shape_of(parameter: Tensor) -> tuple[int, bool]:
    return (1, False) if nn.parameter.is_lazy(parameter) else (local_part(parameter).numel(), parameter.dim() > 1)


def _siblings(name: str, alternatives: set[str]) -> str | None:
    """The name without the innermost index into a ModuleList or a ModuleDict, such as an expert's number."""
    parts = name.split(".")
    index = next((i for i in reversed(range(len(parts) - 1)) if ".".join(parts[:i]) in alternatives), None)
    return None if index is None else ".".join([*parts[:index], "*", *parts[index + 1 :]])


class Unoptimized:
    """Finds parameters that get gradients and do not change. Something other than an optimizer may be training them."""

    def __init__(self) -> None:
        self._seen: dict[str, _Unheld] = {}

    def observe(self, model: Model, held: set[int], steps: int) -> list[Notice]:
        earlier = self._seen
        self._seen = {}
        stuck = []
        for name, parameter in model.parameters().items():
            if id(parameter) in held or parameter.grad is None or not fingerprint(parameter.grad).any():
                continue
            now = _Unheld(steps, fingerprint(parameter), fingerprint(parameter.grad))
            first = earlier.get(name, now)
            if relative_distance(now.weight, first.weight):
                first = now
            self._seen[name] = first
            # A model whose training is over keeps its last gradient.
            if steps - first.step >= UNCHANGED_STEPS and relative_distance(now.gradient, first.gradient):
                stuck.append(name)
        return [wiring.not_optimized(stuck, steps - self._seen[stuck[0]].step)] if stuck else []


class _Unheld(NamedTuple):
    step: int
    weight: Tensor
    gradient: Tensor
