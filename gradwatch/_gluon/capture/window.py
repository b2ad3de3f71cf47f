"""What the loop does with the gradient buffers between two updates."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from gradwatch._gluon import arrays
from gradwatch._gluon.capture import private
from gradwatch._gluon.capture.private import Array, Parameter, Trainer
from gradwatch._gluon.capture.recording import BackwardPass
from gradwatch._numerics.gap import ratio


@dataclass(frozen=True)
class Mean:
    """A loss that is a mean over `items`, and the gradient that reaches it."""

    weight: float
    items: int
    location: str | None


@dataclass
class Window:
    trainer: Trainer
    parameters: Mapping[str, Parameter]
    follows_update: bool
    """Whether it has seen every backward pass since the last update."""
    passes: list[list[Mean]] = field(default_factory=list)
    """Of each backward pass, the main loss on each context, where that is a mean and the pass accumulates."""
    _never_cleared: dict[str, bool] = field(default_factory=dict)
    _norms: dict[str, float] = field(default_factory=dict)
    """On the first context, as the last backward pass left them."""

    def add(self, ended: BackwardPass, means: list[Mean]) -> None:
        before = {leaf: _norm(each) for leaf, each in ended.recording.before.items() if leaf.grad_req == "add"}
        on_first_context = [leaf for leaf in before if leaf.buffer is self._first_buffer(leaf.parameter or "")]
        filled = [leaf for leaf in on_first_context if self._norms.get(leaf.parameter or "")]
        if filled and not any(before[leaf] for leaf in filled):  # the loop has cleared them, to try the step again
            self.passes.clear()
        self.passes.append(means)
        for leaf in ended.recording.leaves:
            name = leaf.parameter or ""
            is_held = before.get(leaf, 0) > 0
            self._never_cleared[name] = is_held and self._never_cleared.get(name, True)
            if leaf.buffer is self._first_buffer(name):
                self._norms[name] = _norm(leaf.buffer)

    @property
    def received(self) -> list[str]:
        return [name for name in self.parameters if name in self._never_cleared]

    @property
    def carried(self) -> list[str]:
        """The parameters whose buffers still hold what the last update applied."""
        return [name for name in self.received if self._never_cleared[name] and self.follows_update]

    @property
    def contexts(self) -> int:
        return max(len(private.weight_arrays(parameter)) for parameter in self.parameters.values())

    def shrinkage(self) -> float:
        """The gradient's norm now, over that after the last backward pass. Summing over contexts also raises it."""
        now = [_norm(buffer) for buffer in map(self._first_buffer, self._norms) if buffer is not None]
        return ratio(math.hypot(*now), math.hypot(*self._norms.values()))

    def _first_buffer(self, name: str) -> Array:
        return next(iter(private.gradient_arrays(self.parameters[name])), None)


def _norm(array: Array) -> float:
    return math.sqrt(float(arrays.squared_norm(array).asnumpy().sum()))
