"""One check of an update, from the first operator of its forward pass to the optimizer's last write."""

import enum
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from torch import Tensor
from torch.optim import Optimizer

from gradwatch._core.checks import Request, Result, failure
from gradwatch._core.errors import NotCheckable, contained
from gradwatch._core.random_streams import unfollowed
from gradwatch._core.records import Notice
from gradwatch._torch.capture.recorder import Recorder
from gradwatch._torch.capture.window import Window
from gradwatch._torch.checker import Checker
from gradwatch._torch.checks.update import OptimizerStep
from gradwatch._torch.distributed.crossings import Crossed, Unseen
from gradwatch._torch.distributed.gradients import Gradients, GradientSums
from gradwatch._torch.distributed.job import Job
from gradwatch._torch.engines.layout import Share
from gradwatch._torch.model import parameters_of
from gradwatch._torch.recording import Kind, Recording
from gradwatch._torch.replay.rerun import MicroBatch
from gradwatch._torch.tensors import local_part


class Phase(enum.Enum):
    RECORDING = enum.auto()
    """Forward and backward passes run, and each backward pass is checked as it ends."""
    APPLYING = enum.auto()
    """The optimizer steps, unrecorded."""
    CLOSED = enum.auto()


@dataclass
class _Pass:
    result: Result
    reached: set[str] = field(default_factory=set)
    """The parameters."""
    began_earlier: bool = False
    applied_by: set[int] = field(default_factory=set)


@dataclass
class CheckedGradients:
    result: Result
    trained: list[str]
    """The optimizer's parameters that a recorded pass has reached."""
    window: Window
    gradients: Gradients | None = None
    """With several ranks, or under an engine."""


class CheckedUpdate:
    """The methods stand in the order of their calls. Optimizers are known by their `id`.

    Where a step has several optimizers, as a GAN's does, one's forward pass may come before another's update. So after
    APPLYING the phase goes back to RECORDING, until `close`.
    """

    def __init__(self, checker: Checker, thorough: bool, is_budgeted: bool = False) -> None:
        self.phase = Phase.RECORDING
        self.backward_calls = 0
        self.began_late = False
        """The last update's forward pass had started before the recording did."""
        self.missed_passes = False
        """Some have run since the last update, and may have left gradients in an engine's buffers."""
        self._unseen: dict[Hashable, Unseen] = {}
        self.request = Request(checker.options, (), thorough, is_budgeted)
        self._checker = checker
        self._scope = checker.next_scope(thorough)
        self.recorder = Recorder(checker.model, self._on_pass, self._on_failure, self._scope)
        self._windows: dict[int, Window] = {}
        self._passes: list[_Pass] = []
        self._sums: GradientSums | None = None
        self._early = Result()
        """Of the updates inside the last backward pass."""
        self._updated: dict[int, set[int]] = {}
        """By optimizer, the ids of the parameters that it has updated since the last backward pass."""
        self._afterwards: list[Callable[[], Result]] = []
        self._seconds = 0.0

    def follow(self, key: int, parameters: Mapping[str, Tensor]) -> Window:
        """An optimizer's parameters, as they are now: the loop may replace them at any time."""
        if key not in self._windows:
            summed: dict[str, Tensor] | None = {} if self._checker.options.wants("accumulation") else None
            self._windows[key] = Window(self._checker.model, parameters, summed=summed)
        self._windows[key].parameters = parameters
        return self._windows[key]

    def before_backward(self) -> None:
        self.backward_calls += 1
        self._updated = {}
        if self._sums is None and (self._scope.crossings or self._checker.model.has_engine):
            self._checker.model.match_masters_again()
            self._sums = GradientSums(self._checker.model, self.missed_passes)
            self.recorder.nodes.measures_arrivals = True
        if self._sums:
            self._sums.before_backward()
        for window in self._windows.values():
            window.before_backward()
        # A loop that throws its NaN gradients away, as a hand-written loss scaler does, has dealt with them.
        self._passes = [each for each in self._passes if not any(map(self._is_cleared, _spoiled_in(each)))]

    def _is_cleared(self, name: str) -> bool:
        """Not asked of a window: an optimizer that has yet to step may have none."""
        parameter = self._checker.model.parameters().get(name)
        return parameter is not None and (parameter.grad is None or not local_part(parameter.grad).any())

    def _on_failure(self, notice: Notice) -> None:
        self._select()
        self._passes.append(_Pass(failure(notice, self.request.names)))

    def _on_pass(self, recording: Recording) -> None:
        if not recording.parameters and all(node.kind in (Kind.LEAF, Kind.UNRECORDED) for node in recording.nodes):
            return
        start = time.perf_counter()
        with contained("checking a backward pass", self._on_failure), unfollowed():
            self._select()
            for window in self._windows.values():
                window.add(recording)
            if self._sums:
                self._sums.add(recording)
            if self.recorder.collectives:
                self._unseen.update(self.recorder.collectives.found_in(recording))
            reached = {name for name, leaf in recording.parameters.items() if recording.live[leaf].reached}
            ended = _Pass(Result(), reached, recording.began_earlier)
            self._passes.append(ended)  # first, so that a check which fails leaves the pass on record
            ended.result = self._checker.check_pass(recording, self.request, self._scope.judge)
        self._seconds += time.perf_counter() - start

    def _select(self) -> None:
        """Frozen parameters too, since the loop may thaw them for one pass."""
        names = filter(self._checker.options.selects, self._checker.model.parameters())
        self.request = replace(self.request, names=dict.fromkeys(names))

    def before_early_update(self, optimizer: Optimizer) -> None:
        """It steps inside the backward pass, which is still being recorded."""
        held = self._checker.model.named(parameters_of(optimizer))
        self.recorder.before_write(list(held.values()))
        if self._sums:
            self._sums.before_early_update(held)
        self._select()
        step = OptimizerStep(self._checker.model, optimizer, held, self._afterwards)
        self._early.add(self._checker.around_update.run(step, self.request))

    def after_early_update(self) -> None:
        self._early.add(self.check_applied(0))

    def after_backward(self) -> None:
        if self._sums:
            self._sums.after_backward()
        for window in self._windows.values():
            window.after_backward()

    def before_unscale(self, key: int, scale: float) -> None:
        if window := self._windows.get(key):
            window.factor_while_scaled = window.factor_since_backward()
            window.unscaled_by = scale

    def check_gradients(
        self,
        key: int,
        listed: list[Tensor],
        scale: float,
        micro_batches: Sequence[MicroBatch],
        engine_factor: float | None = None,
    ) -> CheckedGradients | None:
        """None if the passes that this optimizer applies were not recorded whole. `follow` it first."""
        window = self._windows[key]
        waiting = [each for each in self._passes if key not in each.applied_by]
        own = [each for each in waiting if not each.reached.isdisjoint(window.parameters)]
        self.began_late = any(each.began_earlier for each in own)
        if self.began_late or not own:
            return None
        result = self.take_news()
        for each in waiting:
            if not each.reached or not each.reached.isdisjoint(window.parameters):
                result.verdicts += each.result.verdicts
        window.micro_batches = list(micro_batches)
        window.hidden = self.recorder.with_hidden_parameters
        window.stale_cast = self.recorder.casts.stale
        self.recorder.casts.stale = None
        window.end(listed, {each for other, ids in self._updated.items() if other != key for each in ids}, scale)
        gradients = self._take_gradients(window, engine_factor, result)
        result.add(self._checker.before_update.run(window, self.request))
        result.add(self._early)
        self._early = Result()
        reached = set[str]().union(*(each.reached for each in own))
        return CheckedGradients(result, [name for name in window.parameters if name in reached], window, gradients)

    def _take_gradients(self, window: Window, engine_factor: float | None, result: Result) -> Gradients | None:
        """One process judges them itself."""
        if self._sums is None:
            return None
        with contained("measuring the applied gradient", result.notices.append):
            held = {name: each for name, each in window.parameters.items() if name in self.request.names}
            gradients = self._sums.take(held, engine_factor, window.scale)
            if self.recorder.collectives:
                gradients.are_losses_pooled = self.recorder.collectives.are_losses_pooled
                window.may_be_averaged_later = not gradients.factor or (bool(gradients.sent) and gradients.factor != 1)
            else:
                result.add(self._checker.applied.run(Job([gradients]))[0])
            return gradients
        return None

    def take_calls(self) -> tuple[dict[Hashable, Crossed], dict[Hashable, Unseen]]:
        """Those that have crossed ranks since the last meeting."""
        unseen = self._unseen
        self._unseen = {}
        return self._checker.crossings.take() if self._checker.crossings else {}, unseen

    def take_news(self) -> Result:
        """The findings and notices of all passes since the last call, whichever optimizer applies them."""
        news = Result()
        for each in self._passes:
            news.add(replace(each.result, verdicts=[]))
            each.result = Result(each.result.verdicts)
        return news

    def copy_optimizer(self, key: int, optimizer: object) -> Result:
        model = self._checker.model
        parameters = self._windows[key].parameters
        if not isinstance(optimizer, Share):
            step = OptimizerStep(
                model, optimizer if isinstance(optimizer, Optimizer) else None, parameters, self._afterwards
            )
        elif optimizer.optimizer:
            parts = {name: model.parts[id(each)] for name, each in parameters.items() if each.numel()}
            held = {name: part.held for name, part in parts.items()}
            spans = {name: part.span for name, part in parts.items() if part.span}
            step = OptimizerStep(model, optimizer.optimizer, held, self._afterwards, spans)
        else:  # its updates are over
            return Result()
        return self._checker.around_update.run(step, self.request)

    def start_applying(self, key: int, listed: list[Tensor]) -> None:
        self.phase = Phase.APPLYING
        window = self._windows.pop(key, None)
        if self._sums and window:
            self._sums.forget(window.parameters)
        self._updated[key] = set(map(id, listed))
        for each in self._passes:
            each.applied_by.add(key)
        self.recorder.before_update(listed)
        self.recorder.close()

    def check_applied(self, evaluations: int) -> Result:
        result = Result()
        while self._afterwards:
            judge = self._afterwards.pop()
            with contained("the update check", result.notices.append):
                if evaluations > 1:
                    raise NotCheckable("the optimizer evaluates the loss several times in a step.")
                result.add(judge())
        return result

    def record(self) -> None:
        """At the start, and after each update."""
        self.phase = Phase.RECORDING
        if not (self.recorder.is_open or self.recorder.gave_up):
            self.recorder.open()

    def take_seconds(self) -> float:
        """The time spent inside forward and backward passes since the last call."""
        seconds = self._seconds + self.recorder.seconds
        self._seconds = self.recorder.seconds = 0.0
        return seconds

    def take_leftovers(self) -> Result:
        """What was found in passes that no update has applied. A NaN among those has done no harm."""
        self._passes = [each for each in self._passes if not _spoiled_in(each)]
        return self.take_news()

    def close(self) -> None:
        """In any phase."""
        if self.phase is not Phase.CLOSED:
            self.phase = Phase.CLOSED
            self._windows.clear()
            self._afterwards.clear()
            self._checker.learn_from(self.recorder)
            self.recorder.finish()
            self._sums = None
            if self._scope.objective:
                self._scope.objective.release()


def _spoiled_in(ended: _Pass) -> set[str]:
    faults = (fault for finding in ended.result.findings for fault in finding.faults)
    return {fault.parameter for fault in faults if fault.kind == "nonfinite"}
