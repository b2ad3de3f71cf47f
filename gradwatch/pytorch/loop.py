"""`gradwatch.watch` for PyTorch."""

import atexit
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, cast

import torch
from torch import nn
from torch.optim import Optimizer

from gradwatch.monitor import Monitor
from gradwatch.options import Options
from gradwatch.policy import Action
from gradwatch.pytorch import team
from gradwatch.pytorch.session import Session, parameters_of
from gradwatch.pytorch.sites import parameters_by_name
from gradwatch.pytorch.updates import UpdateHooks, innermost
from gradwatch.pytorch.window import Step, outputs_in
from gradwatch.replaying import is_replaying
from gradwatch.taps import Tap
from gradwatch.watching import Result, Stop, Watch

# A scaler that skips an update never calls the optimizer, so only its own step shows that one has ended.
_scaler_steps = Tap(torch.GradScaler, "step")


def watch(model: nn.Module, optimizer: Any, options: Options) -> Watch:
    optimizers = [innermost(each) for each in (optimizer if isinstance(optimizer, list | tuple) else [optimizer])]
    if not optimizers:
        raise ValueError("the list of optimizers is empty")
    options.select(parameters_by_name(model))
    return LoopWatch(model, optimizers, Monitor(options, rank=team.rank()))


class _ModelHook:
    """Stays out of compiled code and replays. A copy or a pickle of the model gets one that does nothing."""

    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function

    def __call__(self, *args: Any) -> None:
        if not (torch.compiler.is_compiling() or is_replaying()):
            self._function(*args)

    def __reduce__(self) -> Any:
        return partial, (sys.audit, "gradwatch.detached")  # takes any arguments, and loads without gradwatch


class LoopWatch(Watch):
    """Until the loop calls `forward`, calls of the model stand in for it, and only the loss goes unchecked."""

    def __init__(self, model: nn.Module, optimizers: list[Optimizer], monitor: Monitor, **session: Any) -> None:
        super().__init__(monitor)
        self._model, self._optimizers = model, optimizers
        self._session = Session(model, monitor, **session)
        self._scaler: torch.GradScaler | None = None
        self._seen_update = self._seen_forward = False
        self._hooks = [UpdateHooks(each, self._should_drop, self._updated) for each in optimizers]
        _scaler_steps.add(self._on_scaler_step)
        atexit.register(self._close_at_exit)
        if set(map(id, model.parameters())).isdisjoint(id(p) for each in optimizers for p in parameters_of(each)):
            monitor.notice("the optimizer holds none of the model's parameters, so only the NaN sentinel runs.")
        self._model_hooks = ExitStack()
        if not isinstance(model, torch.jit.ScriptModule):
            opened, finished = (_ModelHook(torch.compiler.disable(each)) for each in (self._open, self._finish))
            self._model_hooks.enter_context(model.register_forward_pre_hook(opened, prepend=True, with_kwargs=True))
            self._model_hooks.enter_context(model.register_forward_hook(finished, always_call=True))

    def forward(self, loss_fn: Callable[[Any, Any], Result], batch: Any) -> Result:
        model = self._model
        self._model_hooks.close()
        if self._closed or is_replaying() or not torch.is_grad_enabled():
            return loss_fn(model, batch)
        self._begin(batch)
        step = Step(lambda batch: loss_fn(model, batch), [loss_fn, self._monitor.options.reference, *self._optimizers])
        return cast(Result, self._session.forward(step, batch, lambda: loss_fn(model, batch)))

    def _open(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if torch.is_grad_enabled():
            self._begin((args, kwargs))
        self._session.open(Step(lambda batch: model(*batch[0], **batch[1]), outputs=outputs_in), (args, dict(kwargs)))

    def _finish(self, model: nn.Module, args: tuple[Any, ...], result: Any) -> None:
        self._session.finish(result)

    def _begin(self, batch: Any) -> None:
        self._seen_forward = True
        for hooks in self._hooks:
            hooks.reset()
        self._session.begin(self._step, batch)

    def _should_drop(self, optimizer: Optimizer) -> bool:
        self._seen_update = True
        self._session.begin(self._step)
        if not self._seen_forward:
            self._monitor.notice(
                "the loop calls neither watch.forward nor, outside compiled code, the model that was given, "
                "so only the NaN sentinel runs. Compute the loss through watch.forward."
            )
        scaled = getattr(optimizer, "grad_scale", None) is not None
        action = self._session.before_update(optimizer, self._scaler, scaled)
        if action is Action.STOP:
            self._stop()
        return action is not Action.CONTINUE

    def _stop(self) -> None:
        raise Stop([alert for alert in self.alerts if alert.step == self.alerts[-1].step])

    def _updated(self, optimizer: Optimizer) -> None:
        self._session.after_update(optimizer)
        if optimizer is self._optimizers[-1]:
            self._session.end()
            self._step += 1

    def _on_scaler_step(
        self, proceed: Callable[..., Any], scaler: torch.GradScaler, optimizer: Any, *args: Any, **kwargs: Any
    ) -> Any:
        inner = innermost(optimizer) if isinstance(optimizer, Optimizer) else None
        if is_replaying() or not scaler.is_enabled() or inner is None or inner not in self._optimizers:
            return proceed(scaler, optimizer, *args, **kwargs)
        try:
            self._scaler, self._seen_update = scaler, False
            result = proceed(scaler, optimizer, *args, **kwargs)
            if not self._seen_update:
                self._should_drop(inner)
                self._updated(inner)
        finally:
            self._scaler = None
        return result

    def _close_at_exit(self) -> None:
        """For a watch that was never closed: its pending checks still finish."""
        self._failed = hasattr(sys, "last_value")
        self.close()

    def _detach(self) -> None:
        atexit.unregister(self._close_at_exit)
        _scaler_steps.remove(self._on_scaler_step)
        self._model_hooks.close()
        for hooks in self._hooks:
            hooks.remove()
        self._session.close(self._failed)
