"""`gradwatch.watch` for PyTorch."""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import nn
from torch.optim import Optimizer

from gradwatch.monitor import Monitor
from gradwatch.options import Options
from gradwatch.policy import Action
from gradwatch.pytorch.recorder import Step
from gradwatch.pytorch.session import Session
from gradwatch.pytorch.sites import parameters_by_name
from gradwatch.pytorch.updates import UpdateHooks, innermost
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
    return LoopWatch(model, optimizers, Monitor(options))


class LoopWatch(Watch):
    def __init__(self, model: nn.Module, optimizers: list[Optimizer], monitor: Monitor) -> None:
        super().__init__(monitor)
        self._model, self._optimizers = model, optimizers
        self._session = Session(model, monitor)
        self._step = 0
        self._scaler: torch.GradScaler | None = None
        self._seen_update = self._uses_forward = False
        self._hooks = [UpdateHooks(each, self._should_drop, self._updated) for each in optimizers]
        _scaler_steps.add(self._on_scaler_step)

    def forward(self, loss_fn: Callable[[Any, Any], Result], batch: Any) -> Result:
        model = self._model
        if self._closed or is_replaying() or not torch.is_grad_enabled():
            return loss_fn(model, batch)
        self._uses_forward = True
        for hooks in self._hooks:
            hooks.reset()
        self._session.begin(self._step, batch)
        step = Step(lambda batch: loss_fn(model, batch), [loss_fn, self._monitor.options.reference, *self._optimizers])
        return cast(Result, self._session.forward(step, batch, lambda: loss_fn(model, batch)))

    def _should_drop(self, optimizer: Optimizer) -> bool:
        self._seen_update = True
        self._session.begin(self._step)
        if not self._uses_forward:
            self._monitor.notice("the loop does not call watch.forward, so only the NaN sentinel runs.")
        scaled = getattr(optimizer, "grad_scale", None) is not None
        action = self._session.before_update(optimizer, self._scaler, scaled)
        if action is Action.STOP:
            raise Stop([alert for alert in self.alerts if alert.step == self._step])
        return action is Action.SKIP

    def _updated(self, optimizer: Optimizer) -> None:
        self._session.after_update(optimizer)
        if optimizer is self._optimizers[-1]:
            self._session.end()
            self._step += 1
            if not self._uses_forward:
                self._session.begin(self._step)

    def _on_scaler_step(
        self, proceed: Callable[..., Any], scaler: torch.GradScaler, optimizer: Any, *args: Any, **kwargs: Any
    ) -> Any:
        inner = getattr(optimizer, "optimizer", optimizer)
        if is_replaying() or not scaler.is_enabled() or not any(inner is each for each in self._optimizers):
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

    def _detach(self) -> None:
        _scaler_steps.remove(self._on_scaler_step)
        for hooks in self._hooks:
            hooks.remove()
        self._session.close()
