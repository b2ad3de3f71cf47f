"""The callback for `lightning` and `pytorch_lightning`."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.optim import Optimizer

from gradwatch._core.monitor import Monitor, new_run_directory
from gradwatch._core.options import Options
from gradwatch._core.policy import Action
from gradwatch.pytorch import team
from gradwatch.pytorch.session import Session
from gradwatch.pytorch.sites import parameters_by_name
from gradwatch.pytorch.updates import UpdateHooks, innermost
from gradwatch.pytorch.window import Step, loss_in
from gradwatch._core.records import Alert, GradientError, Notice
from gradwatch.taps import overridden

_PACKAGES = [name for name in ("lightning.pytorch", "pytorch_lightning") if find_spec(name.partition(".")[0])]
if not _PACKAGES:
    raise ModuleNotFoundError("GradWatchCallback needs Lightning: install gradwatch with the extra [lightning]")

if TYPE_CHECKING:
    _Callback = object
else:
    # Each package refuses the other's callbacks, so ours is a callback of both.
    _Callback = type("Callback", tuple(import_module(name).Callback for name in _PACKAGES), {})


class GradWatchCallback(_Callback):
    """Checks gradients while `Trainer.fit` runs. docs/options.md lists the options."""

    def __init__(self, **options: Any) -> None:
        self._options = Options(**options)  # spelled so, LightningCLI can see the options
        self.alerts: list[Alert] = []
        self.notices: list[Notice] = []
        self._fit: _Fit | None = None
        self._resumed: dict[str, Any] = {}
        self._final_state: dict[str, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_fit": None}

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        self._options.select(parameters_by_name(pl_module))

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._finish()
        monitor = Monitor(self._options, _log_directory(trainer), team.rank(), mirror=_mirror(trainer))
        if self._resumed:
            monitor.load_state_dict(self._resumed)
        self._fit, self._resumed = _Fit(trainer, pl_module, monitor), {}
        self.alerts, self.notices = monitor.alerts, monitor.notices

    def state_dict(self) -> dict[str, Any]:
        return self._fit.monitor.state_dict() if self._fit else self._resumed or self._final_state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._resumed = state_dict

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        if self._fit:
            self._fit.begin(batch)

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Optimizer) -> None:
        if self._fit:
            self._fit.before_update(innermost(optimizer))

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if self._fit:
            self._fit.end_batch()

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._finish()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._finish(failed=not isinstance(exception, GradientError))

    def _finish(self, failed: bool = False) -> None:
        fit, self._fit = self._fit, None
        if fit:
            try:
                fit.close(failed)
            finally:
                self._final_state = fit.monitor.state_dict()


def _package_of(trainer: Any) -> Any:
    return next(sys.modules[name] for name in _PACKAGES if isinstance(trainer, sys.modules[name].Trainer))


def _log_directory(trainer: Any) -> Any:
    boards = [each for each in trainer.loggers if isinstance(each, _package_of(trainer).loggers.TensorBoardLogger)]
    if boards and "://" not in boards[0].log_dir:
        return boards[0].log_dir
    return new_run_directory("." if "://" in trainer.default_root_dir else trainer.default_root_dir)


def _mirror(trainer: Any) -> Callable[[int, Mapping[str, float]], None]:
    """TensorBoard gets an event file of gradwatch's own; the trainer's other loggers get the scalars."""
    board = _package_of(trainer).loggers.TensorBoardLogger

    def log(step: int, scalars: Mapping[str, float]) -> None:
        for logger in trainer.loggers:
            if not isinstance(logger, board):
                logger.log_metrics(dict(scalars), step)

    return log


def _unsupported_strategy(trainer: Any) -> str | None:
    strategy, known = trainer.strategy, _package_of(trainer).strategies
    supported = isinstance(strategy, known.SingleDeviceStrategy | known.DDPStrategy | known.ModelParallelStrategy)
    return None if supported and not isinstance(strategy, known.DeepSpeedStrategy) else type(strategy).__name__


class _Fit:
    def __init__(self, trainer: Any, module: Any, monitor: Monitor) -> None:
        self.monitor = monitor
        self._trainer, self._module = trainer, module
        self._session = Session(module, monitor, trainer.strategy.model, _unsupported_strategy(trainer))
        self._hooks: dict[int, UpdateHooks] = {}
        self._batch_scope = ExitStack()
        self._dropping = self._updated = self._after_clipping = False
        self._scales: list[float] = []

    @property
    def _scaler(self) -> Any:
        scaler = getattr(self._trainer.precision_plugin, "scaler", None)
        return scaler if scaler is not None and scaler.is_enabled() else None

    def begin(self, batch: Any) -> None:
        trainer, strategy = self._trainer, self._trainer.strategy
        self._batch_scope.close()
        # The step that Lightning logs against: unlike `global_step`, it counts once however many optimizers step.
        self._session.begin(trainer.fit_loop.epoch_loop._batches_that_stepped, batch)
        with self.monitor.guard("attaching to the trainer"):
            for optimizer in map(innermost, trainer.optimizers):
                if id(optimizer) not in self._hooks:
                    self._hooks[id(optimizer)] = UpdateHooks(optimizer, self._should_drop, self._session.after_update)
            # Here the batch and the model are as every other callback has left them.
            training_step, backward = strategy.training_step, strategy.backward
            self._batch_scope.enter_context(overridden(strategy, "training_step", self._watched(training_step)))
            if self._session.due and not self._module.automatic_optimization:
                self._batch_scope.enter_context(overridden(strategy, "backward", self._noting_scale(backward)))

    def end_batch(self) -> None:
        self._batch_scope.close()
        if self._updated:
            self._updated = False
            self._session.end()

    def before_update(self, optimizer: Optimizer) -> None:
        self._updated = True
        clips = self._trainer.gradient_clip_val and self._trainer.gradient_clip_algorithm in (None, "norm")
        # Clipping is about to compute the very norm that the sentinel needs. A scaler may skip the optimizer's hooks.
        self._after_clipping = bool(clips) and not (self._session.due or self._scaler)
        if not self._after_clipping:
            self._decide(optimizer)

    def _decide(self, optimizer: Optimizer) -> None:
        if self._session.step is None:
            return
        fused = bool(getattr(optimizer, "_step_supports_amp_scaling", False))  # these unscale as they step
        action = self._session.before_update(optimizer, self._scaler, scaled=fused)
        self._dropping = action is not Action.CONTINUE
        if action is Action.STOP:
            self._trainer.should_stop = True

    def _should_drop(self, optimizer: Optimizer) -> bool:
        if self._after_clipping:
            self._after_clipping = False
            self._decide(optimizer)
        return self._dropping

    def close(self, failed: bool) -> None:
        self._batch_scope.close()
        for hooks in self._hooks.values():
            hooks.remove()
        try:
            self._session.close(failed)
        finally:
            self.monitor.close()

    def _watched(self, training_step: Callable[..., Any]) -> Callable[..., Any]:
        def watched(*args: Any) -> Any:
            scales = self._scales = []
            trainer, progress = self._trainer, self._trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress
            roots = [*trainer.optimizers, *(each.scheduler for each in trainer.lr_scheduler_configs), progress]
            roots += [type(self._module).training_step, self.monitor.options.reference]
            step = Step(
                self._replayed_step, roots, loss_in, lambda update: self._inert(update, scales), lambda args: args[0]
            )
            return self._session.forward(step, args, lambda: training_step(*args))

        return watched

    def _noting_scale(self, backward: Callable[..., Any]) -> Callable[..., Any]:
        def noting(*args: Any, **kwargs: Any) -> Any:
            self._scales.append(self._scaler.get_scale() if self._scaler else 1.0)
            return backward(*args, **kwargs)

        return noting

    def _replayed_step(self, args: tuple[Any, ...]) -> Any:
        with self._trainer.precision_plugin.train_step_context():
            return self._module.training_step(*args)

    @contextmanager
    def _inert(self, update: Callable[..., Any], scales: list[float]) -> Iterator[None]:
        trainer, package, remaining = self._trainer, _package_of(self._trainer), iter(scales)

        def backward(loss: Tensor, optimizer: object, *args: Any, **kwargs: Any) -> None:
            scale = next(remaining, 1.0)
            self._module.backward(loss if scale == 1 else loss * loss.new_tensor(scale).float(), *args, **kwargs)

        replacements = [
            (trainer.strategy, "backward", backward),
            (trainer.strategy, "optimizer_step", lambda optimizer, closure, *_, **__: update(closure)),
            (trainer, "_loggers", [package.loggers.logger.DummyLogger() for _ in trainer.loggers]),
            (trainer, "save_checkpoint", _nothing),
        ]
        for module in self._module.modules():
            if isinstance(module, package.LightningModule):
                replacements += [(module, "log", _nothing), (module, "print", _nothing)]
        with ExitStack() as stack:
            for replacement in replacements:
                stack.enter_context(overridden(*replacement))
            yield


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass
