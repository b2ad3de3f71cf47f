"""One watched PyTorch run. The plain loop and each trainer's callback drive it through the same calls."""

from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gradwatch.examination import Findings
from gradwatch.monitor import Monitor
from gradwatch.policy import COLLAPSED_SCALE, Action
from gradwatch.pytorch import parallel, private
from gradwatch.pytorch.checker import Checker
from gradwatch.pytorch.council import Council
from gradwatch.pytorch.localise import nonfinite
from gradwatch.pytorch.nans import BufferBackup, NanReporter
from gradwatch.pytorch.sentinel import Reading, Sentinel
from gradwatch.pytorch.sites import parameters_by_name
from gradwatch.pytorch.window import Step


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return list(chain.from_iterable(group["params"] for group in optimizer.param_groups))


@dataclass
class _Update:
    """What this process has found by the time of one update."""

    findings: list[Findings] = field(default_factory=list)
    checked: bool = False
    overflow: bool = False
    saw_nan: bool = False
    nan_is_own: bool = False


class Session:
    """Call `begin`, then `forward` for each micro-batch, `before_update` for each optimizer, and `end`."""

    def __init__(
        self, model: nn.Module, monitor: Monitor, wrapper: nn.Module | None = None, unsupported: str | None = None
    ) -> None:
        """`wrapper` is what a trainer has put around the model, and `unsupported` names a strategy of its own."""
        self.step: int | None = None
        self.due = False
        self._model, self._monitor = model, monitor
        self._checker, self._nans, self._sentinel = Checker(model, monitor), NanReporter(model), Sentinel()
        self._council = Council(monitor, wrapper or model) if monitor.rank is not None else None
        self._unread: deque[tuple[int, Reading, torch.GradScaler | None]] = deque()
        self._examined: set[int] = set()
        self._buffers: BufferBackup | None = None
        self._depth = 0
        self._nan_response = monitor.options.response("nonfinite")
        monitor.declare(monitor.options.select(parameters_by_name(model)))
        self._unsupported = unsupported or parallel.unsupported(wrapper or model)
        if self._unsupported:
            monitor.notice(f"{self._unsupported} is not supported, so only the NaN sentinel runs. DDP and FSDP2 are.")

    def begin(self, step: int, batch: Any = None) -> None:
        """Further calls for the same step do nothing."""
        if step == self.step:
            return
        self.end()
        with self._monitor.guard("starting a step"):
            self.step = step
            self.due = self._monitor.due(step, _shapes(batch)) and not self._unsupported
            if self._nan_response in ("skip", "stop"):
                self._buffers = BufferBackup(self._model)
        with self._monitor.guard("preparing a check", "check"):
            self._checker.begin(self.due)

    def end(self) -> None:
        self._checker.end()
        self._nans.forget()
        self._examined.clear()
        self.step, self.due = None, False

    def forward(self, step: Step, batch: Any, live: Callable[[], Any]) -> Any:
        result = None
        try:
            self.open(step, batch)
            result = live()
        finally:
            self.finish(result)
        return result

    def open(self, step: Step, batch: Any) -> None:
        self._depth += 1
        if self._depth == 1 and torch.is_grad_enabled():
            with self._monitor.guard("recording a step", "check" if self.due else "sentinel"):
                self._nans.open(step, batch)
                self._checker.open(step, batch)

    def finish(self, result: Any) -> None:
        self._depth = max(self._depth - 1, 0)
        if not self._depth:
            with self._monitor.guard("recording a step", "check" if self.due else "sentinel"):
                self._checker.finish(result)
                self._nans.finish(result)

    def before_update(
        self, optimizer: Optimizer, scaler: torch.GradScaler | None = None, scaled: bool = False
    ) -> Action:
        """`scaler` will skip the update if it overflowed; `scaled` says that the gradients still carry its scale."""
        assert self.step is not None
        monitor, update = self._monitor, _Update()
        checking = self.due and id(optimizer) not in self._examined
        acts = self._nan_response in ("raise", "skip", "stop")
        with self._checker.paused(), monitor.guard("reading the gradients"):
            self._checker.time_step()
            reading = self._sentinel.read(parameters_of(optimizer), scaler if scaled else None)
            self._unread.append((self.step, reading, scaler))
            # Ranks must all read at the same step, so they cannot go by what their own device has finished.
            at_once = checking or acts or reading.immediate
            while self._unread and (at_once or len(self._unread) > 1):
                self._read(update, current=len(self._unread) == 1)
        if self._checker.pending:
            with monitor.guard("finishing a check", "check"):
                update.findings += self._checker.finished(wait=False)
        if checking and not update.overflow:  # else it stays due
            with monitor.guard("checking a step", "check"), self._checker.paused():
                self._check(optimizer, update)
        self._checker.begin_update()
        self._nans.forget()
        if self._council:
            self._confer(optimizer, update, planned=checking or acts)
        elif update.checked:
            monitor.schedule.checked(self.step)
        if update.checked:
            self._examined.add(id(optimizer))
        action = monitor.settle(update.findings) if update.findings else Action.CONTINUE
        if self._buffers and (update.overflow or action is not Action.CONTINUE):
            with monitor.guard("restoring buffers"):
                self._buffers.repair()
        return action

    def after_update(self, optimizer: Optimizer) -> None:
        if self.due:
            self._checker.end_update(parameters_of(optimizer))

    def close(self, failed: bool = False) -> None:
        """Finishes what is pending, unless the run has `failed`."""
        update = _Update()
        try:
            self.end()
            with self._monitor.guard("finishing the last checks", "check"):
                while self._unread:
                    self._read(update, current=False)
                update.findings += self._checker.finished(wait=not failed)
                if self._council:
                    update.findings = self._council.adjourn(update.findings, failed)
            self._monitor.settle(update.findings)
        finally:
            self._sentinel.close()
            self._checker.close()

    def _read(self, update: _Update, current: bool) -> None:
        step, reading, scaler = self._unread.popleft()
        norm, spoiled = reading.result(current)
        overflow = bool(spoiled and scaler and scaler.get_scale() > COLLAPSED_SCALE)
        self._monitor.record_norm(step, norm, len(spoiled), overflow)
        update.overflow = overflow and current
        if spoiled and not overflow:
            examination, window = self._monitor.examination(step), self._checker.window if current else None
            replayable = current and self._checker.replayable and not self._unsupported
            details = (
                [f"the loss scale has fallen to {scaler.get_scale():g}, and still they overflow"] if scaler else []
            )
            parameters = parameters_by_name(self._model)
            own = self._nans.report(examination, spoiled, parameters, window, replayable, details)
            update.findings.append(examination.findings())
            update.saw_nan, update.nan_is_own = True, own

    def _check(self, optimizer: Optimizer, update: _Update) -> None:
        assert self.step is not None
        if not self._checker.ready:
            return
        update.checked = True
        parameters, own = parameters_by_name(self._model), set(map(id, parameters_of(optimizer)))
        chosen = [name for name in self._monitor.options.select(parameters) if parameters[name].requires_grad]
        if not chosen:
            self._monitor.notice("every parameter that params= selects is frozen, so only the sentinel runs.")
        if names := [name for name in chosen if id(parameters[name]) in own]:
            examination = self._monitor.examination(self.step, names)
            if update.saw_nan and (window := self._checker.window):  # reported already
                examination.dismiss(examination.unmeasured(nonfinite.among(window.gradients, names)))
            update.findings.append(self._checker.check(examination, parameters))

    def _confer(self, optimizer: Optimizer, update: _Update, planned: bool) -> None:
        assert self._council is not None and self.step is not None
        with self._monitor.guard("hearing from the other ranks", "check" if self.due else "sentinel"):
            window = self._checker.window
            reduced = parameters_of(optimizer) if update.checked else []
            message = self._council.message(self.step, update.checked, reduced, window.gradients if window else {})
            message = replace(
                message, findings=update.findings, pending=self._checker.pending, nan_is_own=update.nan_is_own
            )
            update.findings, update.checked = self._council.confer(self.step, message, planned, update.saw_nan)


def _shapes(batch: Any) -> Hashable:
    leaves = private.tree_leaves(batch)[:8]
    return tuple(leaf.shape for leaf in leaves if isinstance(leaf, Tensor) and not leaf.is_nested)
