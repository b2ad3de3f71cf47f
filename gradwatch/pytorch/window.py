"""The record of one update: which forward calls went into it, and with what gradient."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from torch import Tensor

from gradwatch.pytorch import private
from gradwatch.pytorch.ambient import Modes
from gradwatch.pytorch.intercept import distinct, tensors_in
from gradwatch.pytorch.snapshot import Snapshot

Resets = dict[str, Tensor | None]
"""What `.grad` held as a backward pass began, for the parameters where the previous pass had left something else."""


def loss_in(result: Any) -> list[Tensor]:
    """The loss of a step that returns one, or nothing."""
    if isinstance(result, Mapping):
        result = result.get("loss")
    elif isinstance(result, tuple | list) and result:
        result = result[0]
    return [result] if isinstance(result, Tensor) and result.requires_grad else []


def outputs_in(result: Any) -> list[Tensor]:
    """Everything in a model's result that a loss could be made of."""
    parts = [
        leaf if isinstance(leaf, Tensor) else getattr(leaf, "__dict__", None) for leaf in private.tree_leaves(result)
    ]
    return [tensor for tensor in distinct(tensors_in(parts)) if tensor.requires_grad]


@dataclass(frozen=True)
class Step:
    """How to run the user's step. An integration makes one for each forward call."""

    function: Callable[[Any], Any]
    """Takes the batch."""
    roots: Sequence[Any] = ()
    """What the step uses besides the model and the batch."""
    outputs: Callable[[Any], list[Tensor]] = loss_in
    inert: Callable[[Callable[..., Any]], AbstractContextManager[object]] = lambda update: nullcontext()
    """Silences the trainer for a replay. It is given the function that stands in for an optimizer's step."""
    user_batch: Callable[[Any], Any] = lambda batch: batch
    """What `reference=` should be given."""


@dataclass
class InnerBackward:
    resets: Resets
    roots: list[Tensor]


@dataclass(eq=False)
class Forward:
    """One call of the user's step. Under manual optimization it holds backward passes and updates of its own."""

    step: Step
    batch: Any
    snapshot: Snapshot
    modes: Modes
    outputs: list[Tensor] = field(default_factory=list)
    stream_position: bytes = b""
    backwards: list[InnerBackward] = field(default_factory=list)
    updates: list[dict[int, Tensor]] = field(default_factory=list)
    number: int = field(default_factory=count().__next__)


@dataclass
class Entry:
    """A forward call whose gradient is part of the window."""

    forward: Forward
    factors: dict[int, Tensor] = field(default_factory=dict)
    """The gradient that arrived at each of its outputs; none if all its backward passes were inside it."""
    resets: Resets = field(default_factory=dict)


@dataclass
class Window:
    entries: list[Entry] = field(default_factory=list)
    gradients: dict[str, Tensor] = field(default_factory=dict)
    leftovers: set[str] = field(default_factory=set)
    """Parameters that began with a gradient."""
    outside: bool = False
    """Some gradient did not come from the recorded outputs, or was changed on its way to `.grad`."""
    compiled: bool = False
    failure: Exception | None = None

    @property
    def empty(self) -> bool:
        return not (self.entries or self.failure or self.outside)
