"""The callback for Hugging Face's `Trainer`."""

import os
from typing import TYPE_CHECKING, Any

from torch import nn
from torch.optim import Optimizer

from gradwatch._core.monitor import Monitor, new_run_directory
from gradwatch._core.options import Options
from gradwatch.pytorch import team
from gradwatch.pytorch.loop import LoopWatch
from gradwatch.pytorch.sites import parameters_by_name
from gradwatch.pytorch.updates import innermost
from gradwatch._core.records import Alert, GradientError, Notice

if TYPE_CHECKING:
    TrainerCallback = object
else:
    from transformers import TrainerCallback

# Not the class's name: under that, the Trainer would rebuild the callback without its options.
_STATE_KEY = "gradwatch"


class GradWatchCallback(TrainerCallback):
    """Checks gradients while `Trainer.train` runs. docs/options.md lists the options."""

    def __init__(self, **options: Any) -> None:
        self._options = Options.parse(options)
        self.alerts: list[Alert] = []
        self.notices: list[Notice] = []
        self._watch: _TrainerWatch | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, model: nn.Module, **others: Any) -> None:
        self._close()  # the Trainer does not tell its callbacks about an error
        self._options.select(parameters_by_name(model))
        monitor = Monitor(self._options, _log_directory(args), team.rank())
        if state.global_step and (saved := state.stateful_callbacks.get(_STATE_KEY)):
            monitor.load_state_dict(saved["attributes"])
        self._watch = _TrainerWatch(model, innermost(others["optimizer"]), monitor, args)
        self.alerts, self.notices = monitor.alerts, monitor.notices

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._watch:
            self._watch.go_to(state.global_step)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._watch:
            control.should_training_stop |= self._watch.stopped
            if control.should_save:
                state.stateful_callbacks[_STATE_KEY] = {"args": {}, "attributes": self._watch.state_dict()}

    on_epoch_end = on_step_end

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._close()

    def _close(self) -> None:
        watch, self._watch = self._watch, None
        if watch:
            watch.close()


def _log_directory(args: Any) -> Any:
    """Where the Trainer's own curves go, or else beside them."""
    return (
        getattr(args, "logging_dir", None)
        or os.environ.get("TENSORBOARD_LOGGING_DIR")
        or new_run_directory(args.output_dir)
    )


class _TrainerWatch(LoopWatch):
    """The Trainer shows callbacks neither its batch nor its loss, so the model's own calls are watched."""

    def __init__(self, model: nn.Module, optimizer: Optimizer, monitor: Monitor, args: Any) -> None:
        super().__init__(model, [optimizer], monitor, unsupported="DeepSpeed" if args.deepspeed else None)
        self.stopped = False

    def go_to(self, step: int) -> None:
        self._step = step

    def _stop(self) -> None:
        self.stopped = True

    def _should_drop(self, optimizer: Optimizer) -> bool:
        try:
            return super()._should_drop(optimizer)
        except GradientError:
            self.close()
            raise
