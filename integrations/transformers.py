"""The callback for Hugging Face's `Trainer`."""

import os
import sys
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import TYPE_CHECKING, Any

import transformers
from torch import nn

from gradwatch._adapter import Adapter
from gradwatch._core.patch import patch
from gradwatch._reporting import new_run_directory
from gradwatch._torch import TorchWatch

if TYPE_CHECKING:
    TrainerCallback = object
else:
    from transformers import TrainerCallback

__all__ = ["GradWatchCallback"]

# Not the class's name: under that, the Trainer would rebuild the callback without its options.
_STATE_KEY = "gradwatch"


class GradWatchCallback(Adapter[TorchWatch], TrainerCallback):
    """Checks gradients while `Trainer.train` runs. docs/options.md lists the options."""

    def on_train_begin(self, args: Any, state: Any, control: Any, model: nn.Module, **others: Any) -> None:
        trainer = _calling_trainer()
        wrapped = model if trainer is None else trainer.model_wrapped
        make = partial(TorchWatch, wrapped, [others["optimizer"]], self._options)
        saved = state.stateful_callbacks.get(_STATE_KEY) if state.global_step else None
        watch = self._start(make, _log_directory(args), saved and saved["attributes"])
        watch.closes_on_raise = True  # the Trainer does not tell its callbacks about an error
        if trainer is not None:
            watch.on_close.callback(patch(trainer, "compute_loss", partial(_compute_loss, watch)))

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._watch:
            self._watch.begin(state.global_step)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._watch:
            self._watch.end()
            control.should_training_stop |= self._watch.stopped
            if control.should_save:
                state.stateful_callbacks[_STATE_KEY] = {"args": {}, "attributes": self._watch.state_dict()}

    on_epoch_end = on_step_end

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._finish()


def _calling_trainer() -> Any:
    """The Trainer shows its callbacks neither itself, nor the model as it has wrapped it, nor its batch."""
    frame: FrameType | None = sys._getframe()
    while frame and not isinstance(frame.f_locals.get("self"), transformers.Trainer):
        frame = frame.f_back
    return frame and frame.f_locals["self"]


def _compute_loss(
    watch: TorchWatch, live: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any
) -> Any:
    def compute(batch: Any) -> Any:
        return live(model, batch, *args, **kwargs)

    return watch.micro_batch(compute, inputs)


def _log_directory(args: Any) -> Any:
    """Where the Trainer's own curves go, or else beside them."""
    return (
        getattr(args, "logging_dir", None)
        or os.environ.get("TENSORBOARD_LOGGING_DIR")
        or new_run_directory(args.output_dir)
    )
