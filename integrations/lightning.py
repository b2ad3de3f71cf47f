"""The callback for `lightning` and `pytorch_lightning`."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from typing_extensions import Unpack

from gradwatch._adapter import Adapter
from gradwatch._core.options import OptionKeywords
from gradwatch._core.patch import patch, patched
from gradwatch._reporting import new_run_directory
from gradwatch._torch import Model, TorchWatch

__all__ = ["GradWatchCallback"]

_PACKAGES = [name for name in ("lightning.pytorch", "pytorch_lightning") if find_spec(name.partition(".")[0])]
if not _PACKAGES:
    raise ModuleNotFoundError("GradWatchCallback needs Lightning: install gradwatch with the extra [lightning]")

if TYPE_CHECKING:
    _Callback = object
else:
    # Each package refuses the other's callbacks, so ours is a callback of both.
    _Callback = type("Callback", tuple(import_module(name).Callback for name in _PACKAGES), {})


class GradWatchCallback(Adapter[TorchWatch], _Callback):
    """Checks gradients while `Trainer.fit` runs. docs/options.md lists the options."""

    def __init__(self, **options: Unpack[OptionKeywords]) -> None:
        super().__init__(**options)
        self._state: dict[str, Any] = {}
        self._resumed = False
        self._updated = False
        self._is_accumulating = False
        """DeepSpeed accumulates by its own count, and Lightning calls its step after every batch."""
        self._unpatch: Callable[[], None] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_unpatch": None}

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        self._options.select(Model(pl_module).parameters())

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        quiet = partial(_quiet, trainer, pl_module)
        make = partial(TorchWatch, pl_module, trainer.optimizers, self._options, quiet=quiet)
        state = self._state if self._resumed else None
        self._resumed = False
        self._start(make, _log_directory(trainer), state, _mirror(trainer))

    def state_dict(self) -> dict[str, Any]:
        return self._watch.state_dict() if self._watch else self._state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._state = state_dict
        self._resumed = True

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        self._leave_batch()
        if watch := self._watch:
            # The step that Lightning logs against: unlike `global_step`, it counts once however many optimizers step.
            if not self._is_accumulating:
                watch.begin(trainer.fit_loop.epoch_loop._batches_that_stepped, batch)
            # There the batch and the model are as every other callback has left them.
            self._unpatch = patch(trainer.strategy, "training_step", partial(_training_step, watch, trainer))

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Any) -> None:
        if trainer.strategy.handles_gradient_accumulation:
            self._is_accumulating = not trainer.model.is_gradient_accumulation_boundary()
        self._updated = not self._is_accumulating

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        self._leave_batch()
        if self._watch and self._updated:
            self._watch.end()
            trainer.should_stop |= self._watch.stopped
        self._updated = False

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._finish()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._finish(exception)

    def _leave_batch(self) -> None:
        if self._unpatch:
            self._unpatch()

    def _finish(self, error: BaseException | None = None) -> None:
        self._leave_batch()
        self._is_accumulating = False
        watch = self._watch
        try:
            super()._finish(error)
        finally:
            if watch:
                self._state = watch.state_dict()


def _training_step(watch: TorchWatch, trainer: Any, live: Callable[..., Any], *args: Any) -> Any:
    def compute(batch: Any) -> Any:
        with trainer.precision_plugin.train_step_context():
            return trainer.lightning_module.training_step(batch, *args[1:])

    if not trainer.lightning_module.automatic_optimization:  # such a step updates weights, and cannot run again
        return live(*args)
    return watch.micro_batch(compute, args[0], lambda: live(*args))


def _package_of(trainer: Any) -> Any:
    return next(sys.modules[name] for name in _PACKAGES if isinstance(trainer, sys.modules[name].Trainer))


def _log_directory(trainer: Any) -> Any:
    boards = [each for each in trainer.loggers if isinstance(each, _package_of(trainer).loggers.TensorBoardLogger)]
    return boards[0].log_dir if boards else new_run_directory(trainer.default_root_dir)


def _mirror(trainer: Any) -> Callable[[int, Mapping[str, float]], None]:
    """Not for TensorBoard and W&B, to which gradwatch writes by itself."""
    known = _package_of(trainer).loggers

    def log(step: int, scalars: Mapping[str, float]) -> None:
        for logger in trainer.loggers:
            if not isinstance(logger, known.TensorBoardLogger | known.WandbLogger):
                logger.log_metrics(dict(scalars), step)

    return log


@contextmanager
def _quiet(trainer: Any, root: Any) -> Iterator[None]:
    """While `training_step` runs again, it logs and saves nothing."""
    modules = [each for each in root.modules() if isinstance(each, _package_of(trainer).LightningModule)]
    places = [(trainer, "save_checkpoint")]
    places += [(module, name) for module in modules for name in ("log", "print")]
    places += [(logger, "log_metrics") for logger in trainer.loggers]
    with ExitStack() as stack:
        for owner, name in places:
            stack.enter_context(patched(owner, name, lambda *args, **kwargs: None))
        yield
