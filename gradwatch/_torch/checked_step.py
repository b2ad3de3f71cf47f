"""The checks of a run, stage by stage: after each backward pass, before each update, and after it."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from gradwatch._core.checks import Result, Runner
from gradwatch._core.errors import NotCheckable, contained
from gradwatch._core.monitor import Monitor
from gradwatch._core.outcome import Outcome
from gradwatch._torch import devices
from gradwatch._torch.capture.intercept import unheard
from gradwatch._torch.capture.steps import Scaler
from gradwatch._torch.capture.window import Window
from gradwatch._torch.checker import Checker
from gradwatch._torch.checks import AROUND_UPDATE, BEFORE_UPDATE
from gradwatch._torch.checks.update import Update
from gradwatch._torch.distributed import digests
from gradwatch._torch.model import Model
from gradwatch._torch.recording import Recording
from gradwatch._torch.replay.rerun import MicroBatch


class StepChecks:
    """Between `begin` and `end`, the step is recorded. Optimizers are known by their `id`."""

    def __init__(self, model: Model, monitor: Monitor) -> None:
        self._model, self._monitor = model, monitor
        self._checker = Checker(model, monitor.options, self._on_recording)
        self._before_update, self._around_update = Runner(BEFORE_UPDATE), Runner(AROUND_UPDATE)
        self._windows: dict[int, Window] = {}
        self._total = Result()
        """The step's verdicts and coverage so far."""
        self._afterwards: list[Callable[[], Result]] = []
        self._collectives: dict[Hashable, digests.Collective] = {}
        self._wrappers: list[Any] | None = None

    @property
    def is_recording(self) -> bool:
        return self._checker.recorder is not None

    @property
    def has_recorded(self) -> bool:
        return self.is_recording and self._checker.passes > 0

    def begin(self, parameters: Mapping[int, Mapping[str, Tensor]], just_updated: Sequence[int]) -> None:
        with unheard():
            self._windows = {key: self._window(own) for key, own in parameters.items()}
            for key in filter(self._windows.__contains__, just_updated):
                self._windows[key].start()
            recorder = self._checker.begin(self._monitor.rare_checks_are_due)
        recorder.patience = 2.0
        recorder.open()

    def _window(self, parameters: Mapping[str, Tensor]) -> Window:
        return Window(self._model, parameters, summed={} if self._monitor.options.wants("accumulation") else None)

    def end(self) -> None:
        self._checker.end()
        self.discard()
        self._monitor.schedule.charge(self._checker.take_seconds())
        self._windows, self._collectives, self._total = {}, {}, Result()

    def _on_recording(self, recording: Recording) -> None:
        for window in self._windows.values():
            window.add(recording)
        if self._monitor.rank is not None:
            self._collectives |= digests.collectives_in(recording)

    def around_backward(self, run: Callable[[], Any]) -> Any:
        self._on_windows(Window.before_backward)
        result = run()
        self._on_windows(Window.after_backward)
        return result

    def _on_windows(self, method: Callable[[Window], None]) -> None:
        for device in devices.accelerators(self._model.parameters().values()):
            devices.wait(device)
        with unheard(), self._monitor.guard("following the gradients", "check"):
            for window in self._windows.values():
                method(window)

    def before_unscale(self, key: int, scaler: Scaler) -> None:
        if window := self._windows.get(key):
            window.factor_while_scaled, window.unscaled_by = window.factor_since_backward(), scaler.get_scale()

    def before_update(
        self, key: int, listed: list[Tensor], scaler: Scaler | None, updated: set[int], parts: Sequence[MicroBatch]
    ) -> tuple[Result, digests.Digests | None]:
        """What has been found since the last update. Verdicts and coverage are kept for `conclude`."""
        recorder, result = self._checker.recorder, self._checker.take()
        assert recorder is not None
        window = self._windows.get(key) or self._window(dict(zip(self._model.names_of(listed), listed, strict=True)))
        window.listed, window.updated, window.micro_batches = listed, updated, list(parts)
        window.hidden, window.stale_cast, recorder.casts.stale = (
            recorder.with_hidden_parameters,
            recorder.casts.stale,
            None,
        )
        window.scale = scaler.get_scale() if scaler else 1.0
        factor = window.factor_since_backward()
        window.factor = factor and factor * window.unscaled_by
        if window.unscaled_by == 1:
            window.factor_while_scaled = factor
        result.add(self._before_update.run(window, self._checker.request))
        self._total.add(replace(result, findings=[], notices=[]))
        self._windows[key] = self._window(window.parameters)
        if self._monitor.rank is None:
            return result, None
        self._wrappers = digests.wrappers_of(self._model) if self._wrappers is None else self._wrappers
        collectives, self._collectives = self._collectives, {}
        return result, digests.of_window(window, self._wrappers, collectives)

    def discard(self) -> None:
        """Drops what has been found, as after an overflow, which the loss scaler takes care of. Gaps are still said."""
        for notice in self._checker.take().notices:
            if not notice.is_suspicion:
                self._monitor.notice(notice)
        self._checker.passes = 0

    def conclude(self, step: int, result: Result) -> Outcome:
        """The step's outcome, with its coverage. Of `result`, only the findings and the notices are new."""
        total, self._total = self._total, Result()
        total.findings, total.notices = result.findings, result.notices
        trained = [name for name in self._model.parameters() if name in self._checker.trained]
        outcome = self._monitor.conclude(step, total, trained, self._checker.request.names)
        self._monitor.schedule.charge(self._checker.take_seconds())
        return outcome

    @property
    def is_concluded(self) -> bool:
        return not self._total.verdicts

    def enter_update(self, key: int, optimizer: Optimizer | None) -> Result:
        update = Update(self._model, optimizer, self._windows[key].parameters, self._afterwards)
        return self._around_update.run(update, self._checker.request)

    def pause(self, parameters: list[Tensor]) -> None:
        """For the update of these parameters."""
        if recorder := self._checker.recorder:
            recorder.before_update(parameters)
            recorder.close()

    def resume(self) -> None:
        if (recorder := self._checker.recorder) and not recorder.is_open:
            recorder.open()

    def leave_update(self, evaluations: int) -> Result:
        result, afterwards, self._afterwards = Result(), self._afterwards, []
        for judge in afterwards:
            with contained("the update check", result.notices.append):
                if evaluations > 1:
                    raise NotCheckable("the optimizer evaluates the loss several times in a step.")
                result.add(judge())
        return result
