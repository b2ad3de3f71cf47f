"""One watched PyTorch run. The plain loop and each trainer's callback drive it through the same four calls."""

from collections import deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gradwatch.causes import Cause
from gradwatch.examination import Examination
from gradwatch.monitor import Monitor
from gradwatch.policy import Action
from gradwatch.pytorch import private
from gradwatch.pytorch.ambient import Modes, RandomStates, torch_generators
from gradwatch.pytorch.examine import examine
from gradwatch.pytorch.localise import nonfinite
from gradwatch.pytorch.localise.search import Scene
from gradwatch.pytorch.recorder import Entry, Forward, Recorder, Step, loss_in
from gradwatch.pytorch.replay import RecordedStep
from gradwatch.pytorch.sentinel import Reading
from gradwatch.pytorch.sites import parameters_by_name
from gradwatch.pytorch.snapshot import NotReady, Snapshot

KEPT_MICRO_BATCHES = 16
COLLAPSED_SCALE = 1.0  # gradients that overflow without any scaling are no matter for the scaler


@dataclass(frozen=True)
class _Memento:
    """The little that is kept of an unchecked forward call, in case its gradient turns out to be NaN."""

    step: Step
    batch: Any
    modes: Modes
    random: RandomStates
    loss: Tensor


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


class Session:
    """Call `begin`, then `forward` for each micro-batch, `before_update` for each optimizer, and `end`."""

    def __init__(self, model: nn.Module, monitor: Monitor) -> None:
        self.model, self.monitor = model, monitor
        self.step: int | None = None
        self.recorder: Recorder | None = None
        self._examined: set[int] = set()
        self._mementos: deque[_Memento] = deque(maxlen=KEPT_MICRO_BATCHES)
        self._unread: deque[tuple[int, Reading, torch.GradScaler | None]] = deque()
        self._nonfinite_steps = 0
        self._buffers: list[tuple[nn.Module, str, Tensor]] = []
        self._must_wait = monitor.options.response("nonfinite") in ("raise", "skip", "stop")
        self.replays_allowed = True

    def begin(self, step: int, batch: Any = None) -> None:
        """Further calls for the same step do nothing."""
        if step == self.step:
            return
        self.end()
        with self.monitor.guard("starting a step"):
            self.step = step
            if self.monitor.options.response("nonfinite") in ("skip", "stop"):
                self._save_buffers()
            if self.monitor.due(step, _shapes(batch)) and self.replays_allowed:
                timing = self.monitor.schedule.timing
                self.recorder = Recorder(self.model, parameters_by_name(self.model), lambda: timing("check"))

    def end(self) -> None:
        if self.recorder:
            self.recorder.close()
        self.step, self.recorder = None, None
        self._examined.clear()
        self._mementos.clear()

    def forward(self, step: Step, batch: Any, live: Callable[[], Any]) -> Any:
        if not torch.is_grad_enabled():
            return live()
        if self.recorder:
            return self.recorder.forward(step, batch, live)
        kept = None
        with self.monitor.guard("noting a step's random state"):
            kept = Modes.current(), RandomStates(torch_generators())
        result = live()
        if kept and (loss := loss_in(result)) is not None and loss.requires_grad:
            self._mementos.append(_Memento(step, batch, *kept, loss.detach()))
        return result

    def before_update(
        self, optimizer: Optimizer, scaler: torch.GradScaler | None = None, scaled: bool = False
    ) -> Action:
        """`scaler` will skip the update if it overflowed; `scaled` says that the gradients still carry its scale."""
        action = Action.CONTINUE
        assert self.step is not None
        with self.monitor.guard("reading the gradients"):
            parameters = parameters_of(optimizer)
            scale = scaler.scale(torch.ones((), device=parameters[0].device)) if scaler and scaled else None
            self._unread.append((self.step, Reading(parameters, scale), scaler))
        checking = self.recorder is not None and id(optimizer) not in self._examined
        while self._unread and (checking or self._must_wait or self._unread[0][1].ready):
            action = self._read(optimizer if checking and len(self._unread) == 1 else None, current=True)
        if self.recorder:
            self.recorder.begin_update()
        self._mementos.clear()
        if action is not Action.CONTINUE:
            with self.monitor.guard("restoring buffers"):
                self._restore_buffers()
        return action

    def after_update(self, optimizer: Optimizer) -> None:
        if self.recorder:
            self.recorder.end_update(parameters_of(optimizer))

    def close(self) -> None:
        try:
            while self._unread:
                self._read(None, current=False)
        finally:
            self.end()

    def _read(self, to_check: Optimizer | None, current: bool) -> Action:
        step, reading, scaler = self._unread.popleft()
        spoiled: list[Tensor] = []
        with self.monitor.guard("reading the gradients"):
            norm, spoiled = reading.result()
            overflow = bool(spoiled and scaler and scaler.get_scale() > COLLAPSED_SCALE)
            self.monitor.record_norm(step, norm, len(spoiled), overflow)
            if overflow:  # a check that was due stays due
                self._restore_buffers()
                return Action.CONTINUE
        if not (spoiled or to_check):
            return Action.CONTINUE
        examination = self.monitor.examination(step)
        with self.monitor.guard("checking a step", "check"):
            parameters = parameters_by_name(self.model)
            examination.names = self._names_to_check(to_check, parameters) if to_check else []
            if spoiled:
                self._report(examination, spoiled, parameters, replayable=current and not self._unread, scaler=scaler)
            if self.recorder and examination.names:
                examine(examination, self.model, parameters, self.recorder.window)
        return self.monitor.conclude(examination)

    def _names_to_check(self, optimizer: Optimizer, parameters: dict[str, nn.Parameter]) -> list[str]:
        assert self.recorder is not None and self.step is not None
        window, own = self.recorder.window, set(map(id, parameters_of(optimizer)))
        if isinstance(window.failure, NotReady) or not (window.entries or window.failure or window.outside):
            return []  # the check stays due
        self._examined.add(id(optimizer))
        chosen = [name for name in self.monitor.options.select(parameters) if parameters[name].requires_grad]
        names = [name for name in chosen if id(parameters[name]) in own]
        if not names:
            self.monitor.schedule.checked(self.step)
        if not chosen:
            self.monitor.notice("every parameter that params= selects is frozen, so only the sentinel runs.")
        return names

    def _report(
        self,
        examination: Examination,
        spoiled: Sequence[Tensor],
        parameters: dict[str, nn.Parameter],
        replayable: bool,
        scaler: torch.GradScaler | None,
    ) -> None:
        known = {id(parameter): name for name, parameter in parameters.items()}
        names = [known.get(id(each), f"a parameter of shape {tuple(each.shape)} outside the model") for each in spoiled]
        if self.recorder and replayable:  # it saw the gradients before clipping could spread the NaN
            names = nonfinite.among(self.recorder.window.gradients, names) or names
        self._nonfinite_steps += 1
        details = [f"the loss scale has fallen to {scaler.get_scale():g}, and still they overflow"] if scaler else []
        if replayable and not nonfinite.finite(parameters.values()):
            details.append("the weights were not finite before this step")
        elif replayable and (self._nonfinite_steps <= 8 or self._nonfinite_steps.bit_count() == 1):
            with examination.attempt():
                if scene := self._scene(parameters):
                    nonfinite.explain(examination, scene, names, details)
        examination.blame(examination.unmeasured(names), Cause(details=tuple(details)))

    def _scene(self, parameters: dict[str, nn.Parameter]) -> Scene | None:
        if self.recorder:
            window = self.recorder.window
            return (
                Scene(RecordedStep(window.entries, parameters), self.model, window.compiled) if window.entries else None
            )
        entries: list[Entry] = []
        for memento in self._mementos if self.replays_allowed else ():
            roots = [self.model, memento.batch, memento.step.function, *memento.step.roots]
            with memento.random.rewound():
                snapshot = Snapshot(roots, entries[-1].forward.snapshot if entries else None)
            forward = Forward(memento.step, memento.batch, snapshot, memento.modes, memento.loss)
            entries.append(Entry(forward, torch.ones_like(memento.loss)))
        return Scene(RecordedStep(entries, parameters), self.model, compiled=True) if entries else None

    def _save_buffers(self) -> None:
        self._buffers = [
            (module, name, buffer.detach().clone())
            for module in self.model.modules()
            for name, buffer in module.named_buffers(recurse=False)
            if buffer.is_floating_point() and not nn.parameter.is_lazy(buffer)
        ]

    def _restore_buffers(self) -> None:
        with torch.no_grad():
            for module, name, saved in self._buffers:
                buffer = getattr(module, name)
                if buffer.shape == saved.shape and not nonfinite.finite([buffer]):
                    buffer.copy_(saved)


def _shapes(batch: Any) -> Hashable:
    leaves: Iterable[Any] = private.tree_leaves(batch)[:8]
    return tuple(leaf.shape for leaf in leaves if isinstance(leaf, Tensor) and not leaf.is_nested)
