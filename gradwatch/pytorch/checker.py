"""Carries out one run's checks: by replaying the whole step where that fits, and else by sampling operators."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor, nn

from gradwatch.examination import RARE_CHECKS, Examination, Findings
from gradwatch.monitor import Monitor
from gradwatch.pytorch import parallel
from gradwatch.pytorch.examine import examine
from gradwatch.pytorch.operators.probe import Probe
from gradwatch.pytorch.operators.rotation import Rotation
from gradwatch.pytorch.recorder import Recorder
from gradwatch.pytorch.sites import parameters_by_name
from gradwatch.pytorch.snapshot import NotReady
from gradwatch.pytorch.window import Step, Window

STEPS_PER_CHECK = 4  # a repeat and a float64 pass, until a check has been timed
STEPS_PER_RARE_PATHS = 8  # finite differences: one more float64 pass, and five forward ones
SMALL_MODEL = 2**20  # parameters; a first step of this size is replayed however long it took to warm up


class Checker:
    def __init__(self, model: nn.Module, monitor: Monitor) -> None:
        self._model, self._monitor = model, monitor
        self._timing = partial(monitor.schedule.timing, "check")
        self._distributed = monitor.rank is not None
        self._rotation = Rotation(model, self._timing, self._distributed)
        self._recorder: Recorder | None = None
        self._probe: Probe | None = None
        self._postponed: Examination | None = None
        self._backlog: list[Findings] = []
        self._began: tuple[float, float] = (0.0, 0.0)
        self._step_seconds: float | None = None
        self._steps_per_check: float = STEPS_PER_CHECK
        self._last_replay_seconds = math.inf
        self._replays_until_rare = 0
        self.replayable = not any(map(parallel.is_sharded, model.parameters()))
        if not self.replayable and monitor.options.scope == "step":
            monitor.notice("a sharded model cannot be replayed as a whole, so operators are sampled instead.")

    @property
    def window(self) -> Window | None:
        return self._recorder.window if self._recorder else None

    @property
    def pending(self) -> bool:
        return self._rotation.pending or bool(self._backlog)

    def begin(self, due: bool) -> None:
        self._began = time.perf_counter(), self._monitor.schedule.own_seconds
        if not due:
            return
        parameters, scope = parameters_by_name(self._model), self._monitor.options.scope
        sizes = [0 if nn.parameter.is_lazy(each) else each.numel() for each in parameters.values()]
        # Nothing has been timed before the first step, so a large model's is prepared for both kinds of check.
        undecided = scope == "auto" and self._step_seconds is None and sum(sizes) > SMALL_MODEL
        replaying = self.replayable and (scope == "step" or (scope == "auto" and self._replay_fits()))
        if replaying:
            self._recorder = Recorder(self._model, parameters, self._timing, self._distributed)
        if not replaying or (undecided and not self._monitor.options.every_n_steps):
            self._probe = self._rotation.probe(self._monitor.options.select(parameters))

    def _replay_fits(self) -> bool:
        """A step can be slow just once, as when it compiles, and so can a replay. Either being quick is enough."""
        expected = self._steps_per_check * (self._step_seconds or 0.0)
        return self._monitor.schedule.fits(min(expected, self._last_replay_seconds))

    def open(self, step: Step, batch: Any) -> None:
        if self._recorder:
            self._recorder.open(step, batch)
        if self._probe:
            self._probe.open()

    def finish(self, result: Any) -> None:
        if self._probe:
            self._probe.finish()
        if self._recorder:
            self._recorder.finish(result)
        postponed, self._postponed = self._postponed, None
        if postponed and self._probe:
            self._backlog.append(self._submit(postponed))

    def paused(self) -> AbstractContextManager[None]:
        """Under manual optimization the sampler is still on during an update."""
        return self._probe.paused() if self._probe and self._probe.is_open else nullcontext()

    def begin_update(self) -> None:
        if self._recorder:
            self._recorder.begin_update()

    def end_update(self, parameters: Sequence[Tensor]) -> None:
        if self._recorder:
            self._recorder.end_update(parameters)

    def time_step(self) -> None:
        own = self._monitor.schedule.own_seconds - self._began[1]
        self._step_seconds = time.perf_counter() - self._began[0] - own

    @property
    def ready(self) -> bool:
        """False while there is nothing to check yet, so that the check stays due."""
        if window := self.window:
            return not (window.empty or isinstance(window.failure, NotReady))
        return self._probe is None or self._probe.sampler.survey.places > 0 or self._probe.cut_short

    def check(self, examination: Examination, parameters: Mapping[str, Tensor]) -> Findings:
        window, options = self.window, self._monitor.options
        if window and (self._probe is None or window.compiled or self._replay_fits()):
            self._replay(examination, parameters, window)
            if examination.needs_operators and options.scope == "auto":
                self.replayable = False
                examination.notice("single operators are checked from here on, in place of whole steps.")
            if self.replayable or self._probe is None:
                self._monitor.coverage_accumulates = False
                return examination.findings()
        self._monitor.schedule.next_costs_more = 0.0
        if self._probe is None:  # the worker is behind
            return replace(examination.findings(), coverage=None)
        if options.scope == "auto" and self.replayable:
            examination.notice(
                "replaying a whole step would not fit in the budget, so single operators are checked in rotation. "
                "That leaves out finite differences; for them, raise budget= or pass scope='step'."
            )
        if options.strict or options.reference:
            examination.skip("operators are compared with float64 only. Pass scope='step' for the other paths.")
        if self._probe.is_open:  # manual optimization: more of the step is to come
            self._postponed = self._postponed or self._monitor.examination(examination.step)
            self._postponed.names += examination.names
            return replace(examination.findings(), coverage=None)
        return self._submit(examination)

    def _replay(self, examination: Examination, parameters: Mapping[str, Tensor], window: Window) -> None:
        schedule, step_seconds = self._monitor.schedule, self._step_seconds or 0.0
        rare = self._monitor.options.paths == "auto" and self._replays_until_rare <= 0
        # If they would overrun the start-up allowance they go to the next check, which waits for the budget.
        too_dear = self._probe is not None and not schedule.fits(
            (STEPS_PER_CHECK + STEPS_PER_RARE_PATHS) * step_seconds
        )
        examination.takes_rare_paths = rare and not too_dear
        self._replays_until_rare = (RARE_CHECKS if examination.takes_rare_paths else self._replays_until_rare) - 1
        schedule.next_costs_more = STEPS_PER_RARE_PATHS * step_seconds * (rare and too_dear)
        start = time.perf_counter()
        examine(examination, self._model, parameters, window)
        self._last_replay_seconds = time.perf_counter() - start
        if step_seconds > 0 and not (examination.takes_rare_paths or examination.alerts):
            self._steps_per_check = self._last_replay_seconds / step_seconds

    def _submit(self, examination: Examination) -> Findings:
        assert self._probe is not None
        probe, self._probe = self._probe, None
        try:
            self._rotation.submit(probe, examination, self._monitor.examination(examination.step, examination.names))
        finally:
            probe.close()
        return self._of_rotation(examination, final=not self._rotation.pending)

    def _of_rotation(self, examination: Examination, final: bool = True) -> Findings:
        self._monitor.coverage_accumulates = True
        worth_plotting = final or examination.alerts
        return replace(examination.findings(), coverage=self._rotation.coverage if worth_plotting else None)

    def finished(self, wait: bool) -> Iterator[Findings]:
        """What the worker has found since the last call."""
        while self._backlog:
            yield self._backlog.pop(0)
        for examination, seconds in self._rotation.finished(wait):
            self._monitor.schedule.charge(seconds)
            yield self._of_rotation(examination)

    def end(self) -> None:
        for part in (self._probe, self._recorder):
            if part:
                part.close()
        self._probe = self._recorder = None

    def close(self) -> None:
        self.end()
        self._rotation.close()
        if dropped := self._rotation.dropped:
            self._monitor.notice(f"{dropped} checks were dropped because the CPU was behind. Check less often.")
