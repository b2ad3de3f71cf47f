"""Runs the user's loss again, at training's precision, on stand-ins for the parameters."""

import copy
import weakref
from collections import UserDict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from gradwatch._core.errors import NotCheckable, foreign
from gradwatch._torch import devices
from gradwatch._torch.capture.backward import OwnHook
from gradwatch._torch.capture.recorder import Recorder, Scope
from gradwatch._torch.model import Model
from gradwatch._torch.recording import Recording
from gradwatch._torch.replay.calls import Roll
from gradwatch._torch.replay.paths import TRAINING, Path
from gradwatch._torch.replay.sandbox import Sandbox
from gradwatch._torch.tensors import uniform


@dataclass
class MicroBatch:
    """One call of `watch.forward`, or of a trainer's step."""

    compute: Callable[[Any], Any]
    """From a batch to the loss."""
    batch: Any
    reference: Callable[[Any], Any] | None = None
    autocast: devices.Autocast = field(default_factory=devices.Autocast.current)
    random_states: dict[torch.device, Tensor] = field(default_factory=dict)
    weight: Tensor | None = None
    """The gradient that reached the loss, where something needs it."""

    def note_weight(self, number: int) -> Callable[[Sequence[Tensor | None]], None]:
        """A hook for the loss's autograd node."""
        part = weakref.ref(self)  # the user may keep the loss, and must not keep the batch by that

        def note(gradients: Sequence[Tensor | None]) -> None:
            if (alive := part()) and (gradient := gradients[number]) is not None:
                alive.weight = gradient.detach().clone()

        return OwnHook(note)


def own_copy(batch: Any) -> Any:
    """A step may pop its labels from the batch."""
    return copy.copy(batch) if isinstance(batch, dict | list | UserDict) else batch


def loss_in(result: Any) -> Tensor | None:
    """A step returns its loss, a tuple that starts with it, or a mapping that has it as "loss"."""
    if isinstance(result, Mapping):
        result = result.get("loss")
    loss = result[0] if isinstance(result, tuple | list) and result else result
    return loss if isinstance(loss, Tensor) and loss.requires_grad else None


class Rerun:
    def __init__(self, model: Model, part: MicroBatch, unit: float = 0.0) -> None:
        self._model = model
        self._part = part
        self.unit = unit
        self._parameters = {name: each for name, each in model.parameters().items() if each.requires_grad}
        self.sandbox = Sandbox(model)
        self.loss = 0.0
        self.repairs_weights = False
        """Whether to replace the weights that a NaN has since reached."""

    def gradients(self, path: Path, roll: Roll, recorder: Recorder | None = None) -> dict[str, Tensor]:
        if not self._model.can_run_again:
            raise NotCheckable("a sharded model cannot be run again by one rank alone.")
        leaves = {name: nn.Parameter(self._value(each, path, roll)) for name, each in self._parameters.items()}
        stand_ins: dict[int, Tensor] = {id(self._parameters[name]): leaf for name, leaf in leaves.items()}
        if recorder:
            for name, leaf in leaves.items():
                recorder.nodes.autograd.name(leaf, name)

        def stand_in(tensor: Tensor) -> Tensor:
            if id(tensor) not in stand_ins and tensor.requires_grad:  # features from the live graph
                stand_ins[id(tensor)] = tensor.detach().requires_grad_()
            return stand_ins.get(id(tensor), tensor)

        sandbox = self.sandbox
        part = self._part
        sandbox.stand_in = stand_in
        sandbox.random_states = part.random_states
        sandbox.mutes_autocast = path.dtype is not None
        with sandbox.entered(recorder), foreign("running the step again"):
            with part.autocast.entered():
                loss = loss_in(part.compute(own_copy(part.batch)))
            if loss is None:
                raise NotCheckable("the step returns no loss that has a gradient.")
            loss = sandbox.replaced(loss)
            self.loss = float(loss.detach().sum())
            with devices.NO_AUTOCAST.entered():
                loss.backward(torch.ones_like(loss) if part.weight is None else part.weight.to(loss).expand_as(loss))
        return {name: leaf.grad for name, leaf in leaves.items() if leaf.grad is not None}

    def _value(self, parameter: Tensor, path: Path, roll: Roll) -> Tensor:
        value = roll.moved(parameter.detach().to(path.widen(parameter.dtype)))
        if self.repairs_weights:
            value = torch.where(value.isfinite(), value, 0.1 * uniform(value).to(value.dtype))
        return value

    def record(self, on_pass: Callable[[Recording], object]) -> None:
        recorder = Recorder(self._model, on_pass, lambda notice: None, Scope())
        try:
            self.gradients(TRAINING, Roll(), recorder)
        finally:
            recorder.finish()
