"""How the tensors that an optimizer holds relate to the model's parameters."""

import math
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from torch import Tensor
from torch.optim import Optimizer


@dataclass(eq=False)
class Part:
    """What this rank's optimizer holds of one parameter."""

    weight: Tensor
    """The model's tensor."""
    held: Tensor
    span: slice | None = None
    """Where the parameter lies in a flat `held`. It is empty if other ranks have all of it."""
    position: int | None = None
    """Among the parameters in `weight`, if that is flat too."""
    is_certain: bool = True
    """Not if it was matched by its values, and other parameters have the same."""


class Wrapper:
    """An engine's own optimizer, which reduces, unscales and clips the gradients before it calls torch's."""

    def __init__(self, optimizer: Any, loss_scale: Callable[[Any], float], clipping: Callable[[Any], float]) -> None:
        self.optimizer = weakref.ref(optimizer)
        self._loss_scale = loss_scale
        self._clipping = clipping
        self._scale = 1.0

    def begin_step(self) -> None:
        """The step may change the scale before it calls torch's optimizer."""
        self._scale = self._loss_scale(self.optimizer())

    def get_scale(self) -> float:
        return self._scale

    def factor(self) -> float:
        """What this step multiplies the reduced gradients by, or NaN if that is not known."""
        return self._clipping(self.optimizer()) / self._scale


@dataclass
class Layout:
    calls: list[list[Part]]
    """For each call of the optimizer in one update."""
    wrapper: Wrapper | None = None
    replicas: Sequence[int] = ()
    """The ranks that the engine gives the same whole weights."""
    shares: list["Share"] = field(default_factory=list)
    """One for each call, if the optimizer holds flat tensors."""

    @property
    def parts(self) -> list[Part]:
        return [part for call in self.calls for part in call]


class Share:
    """Takes an optimizer's place, and shows one tensor for each parameter, as a plain optimizer does.

    These stand-ins hold memory only during the update, since an engine may free or move its own.
    """

    def __init__(self, parts: Sequence[Part]) -> None:
        self.parts = list(parts)
        self.stand_ins = [torch.empty(0, device="cpu", requires_grad=True) for _ in parts]
        self.param_groups = [{"params": self.stand_ins}]
        self.state: dict[Tensor, Any] = {}
        self.optimizer: Optimizer | None = None
        """While it is about to step, or stepping."""

    @classmethod
    def named_after(cls, optimizer: Optimizer, parts: Sequence[Part]) -> "Share":
        """Messages call an optimizer by its class."""
        return cast(Share, type(type(optimizer).__name__, (cls,), {})(parts))

    def show_spans(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        for stand_in, part in zip(self.stand_ins, self.parts, strict=True):
            span = ... if part.span is None else part.span
            stand_in.data = part.held.detach()[span]
            if part.held.grad is not None:
                stand_in.grad = part.held.grad[span]

    def show_norms(self, norms: Sequence[Tensor | None]) -> None:
        """For gradients that are gone, of which only this much is known."""
        for stand_in, norm in zip(self.stand_ins, norms, strict=True):
            if norm is not None:
                stand_in.data = torch.zeros_like(norm)
                stand_in.grad = norm

    def show_overflow(self) -> None:
        self.show_norms([torch.full((1,), math.nan, device="cpu")] * len(self.parts))

    def clear(self) -> None:
        self.optimizer = None
        for stand_in in self.stand_ins:
            stand_in.grad = None
            stand_in.data = stand_in.new_empty(0)
