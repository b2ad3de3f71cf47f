"""`resume`: are the weights, buffers and optimizer state those that were saved beside gradwatch's own state?"""

import weakref
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.optim import Optimizer

from gradwatch._core import resume
from gradwatch._core.monitor import Monitor
from gradwatch._core.records import Notice
from gradwatch._core.resume import Fingerprints
from gradwatch._core.stages import RULED_OUT
from gradwatch._torch.model import Model, parameters_of
from gradwatch._torch.recipe.fingerprints import fingerprints_of
from gradwatch._torch.recipe.follower import FirstCall, RecipeFollower
from gradwatch._torch.recipe.private import saved_buffers

if TYPE_CHECKING:
    from gradwatch._torch.update import Update


class Resume(RecipeFollower):
    def __init__(self, model: Model, monitor: Monitor) -> None:
        super().__init__(model, monitor)
        self._optimizers: weakref.WeakKeyDictionary[Optimizer, str] = weakref.WeakKeyDictionary()
        """With their labels."""
        self._comparison: resume.ModelComparison | None = None
        self._saved_step = 0
        self._saved_states: dict[str, dict[str, Fingerprints]] = {}
        self._first_call = FirstCall(model, monitor, self._before_forward)

    def state_dict(self) -> dict[str, Any]:
        states = {label: self._state_of(optimizer) for optimizer, label in self._optimizers.items()}
        return {"fingerprints": {**self._of_model(), "optimizers": states, "rank": self.monitor.rank or 0}}

    def _of_model(self) -> dict[str, Fingerprints]:
        buffers = {
            f"{prefix}.{name}".removeprefix("."): buffer
            for prefix, module in self.model.named_modules()
            for name, buffer in saved_buffers(module).items()
        }
        return {"weights": fingerprints_of(self.model.parameters()), "buffers": fingerprints_of(buffers)}

    def _state_of(self, optimizer: Optimizer) -> dict[str, Fingerprints]:
        states = {}
        for name, parameter in self.model.named(parameters_of(optimizer)).items():
            state = optimizer.state.get(parameter) or {}
            found = fingerprints_of({str(key): each for key, each in state.items() if isinstance(each, Tensor)})
            if found or (parameter.numel() and not state):
                states[name] = found
        return states

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        saved = state.get("fingerprints")
        if saved is None:
            self.monitor.note_examined({"resume": resume.NO_FINGERPRINTS})
        elif saved["rank"] == (self.monitor.rank or 0):  # another rank may rightly hold other values
            self._comparison = resume.ModelComparison(saved, self._of_model)
            self._saved_step = state.get("step", 0)
            self._saved_states = dict(saved["optimizers"])
            self._first_call.start()

    def _before_forward(self, arguments: object) -> bool:
        if self._comparison:
            self._comparison.before_forward()
        return True

    def suspect(self, update: "Update") -> Iterator[Notice]:
        if comparison := self._comparison:
            self._comparison = None
            self._first_call.stop()
            if abs(update.step - self._saved_step) <= 1:
                yield from comparison.conclude()
                gap = RULED_OUT if self._saved_states else "the weights came back, but no optimizer's state was seen"
                self.monitor.note_examined({"resume": comparison.examined or gap})
            else:
                self._saved_states = {}
                self.monitor.note_examined({"resume": "gradwatch's state is from another step than the trainer's"})
        optimizer = update.optimizer
        if isinstance(optimizer, Optimizer) and (self._saved_states or optimizer not in self._optimizers):
            self._optimizers[optimizer] = update.label
            if saved := self._saved_states.pop(update.label, None):
                yield from resume.lost_state(type(optimizer).__name__, saved, self._state_of(optimizer))

    def close(self) -> None:
        self._first_call.stop()
