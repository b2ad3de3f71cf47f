"""What gradwatch does at one call of an optimizer, on a checked step or not: read, check, agree, act."""

import zlib
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from gradwatch._core.checks import Result
from gradwatch._core.monitor import Monitor
from gradwatch._core.outcome import Outcome
from gradwatch._core.policy import Action
from gradwatch._core.records import Notice, list_names
from gradwatch._torch import private
from gradwatch._torch.buffers import BufferBackup
from gradwatch._torch.capture.graphs import Graph
from gradwatch._torch.capture.intercept import unheard
from gradwatch._torch.capture.steps import Scaler
from gradwatch._torch.checked_update import CheckedGradients, CheckedUpdate
from gradwatch._torch.checks.sentinel import Observation
from gradwatch._torch.distributed import digests
from gradwatch._torch.distributed.ranks import Message, Ranks
from gradwatch._torch.engines.layout import Wrapper
from gradwatch._torch.every_step import EveryStep
from gradwatch._torch.followers import FOLLOWING, Followers
from gradwatch._torch.model import Model

MOST_ATTEMPTS = 3
_GAVE_UP = "so much work without a backward pass came before their update that recording it was over the budget."
_BEGAN_LATE = "their forward pass came before the update ahead of theirs, where the recording starts."
_OTHER_THREAD = "their backward pass runs on another thread than the optimizer's step, or only the first step did."
_TOO_LATE = "the optimizers step inside the backward pass, so their updates were over before they could be dropped."
_NO_BACKWARD = "no backward pass ran before their update: it is compiled with the update, or .grad is set by hand."
_NOT_REACHED = (
    "no backward pass reached them. Their .grad is left from an earlier step, or copied from other tensors by an "
    "engine that gradwatch does not know."
)


@dataclass
class LoopState:
    """What lasts from one update to the next."""

    model: Model
    monitor: Monitor
    every_step: EveryStep
    buffers: BufferBackup | None
    followers: Followers = field(init=False)
    ranks: Ranks | None = None
    graphs: dict[Graph, bool] = field(default_factory=dict)
    """Those of the backward passes since the last update, and whether each was recorded."""
    waiting: list[Outcome] = field(default_factory=list)
    """What was found after an update, and acts at the next."""
    drops: bool = False
    """Whether the updates from the last backward pass are dropped."""
    failed_attempts: int = 0
    saw_other_thread: bool = False
    """It has run a backward pass since the last update."""
    wrappers: list[Any] | None = None


@dataclass
class Update:
    run: LoopState
    step: int
    optimizer: Any
    label: str
    listed: list[Tensor]
    scaler: Scaler | None
    check: CheckedUpdate | None
    """None on a step that is not recorded."""
    observations: list[Observation] = field(default_factory=list)
    checked: CheckedGradients | None = None
    overflows: bool = False
    """The loss scaler skips this update."""
    ends_check: bool = False
    """It was checked, or one attempt too many has failed."""

    def decide(self, is_scaled: bool, is_planned: bool) -> Action:
        """Before the optimizer steps. If the check `is_planned`, other ranks make it too."""
        self._read(is_scaled)
        outcomes = self._check()
        if self.run.ranks:
            outcomes = self._agree(self.run.ranks, outcomes, is_planned)
        return self._act(outcomes)

    def _read(self, is_scaled: bool) -> None:
        with (
            self.run.monitor.guard("reading the gradients"),
            private.without_function_modes(),
            private.without_dispatch_modes(),
        ):
            self.observations = self.run.every_step.read(
                self.step, self.optimizer, self.listed, self.scaler, is_scaled, at_once=self.check is not None
            )
        if self.observations:  # only the last can be this update's
            self.overflows = self.observations[-1].overflow and self.observations[-1].is_current

    def _check(self) -> list[Outcome]:
        run = self.run
        monitor = run.monitor
        result = Result()
        if self.check:
            with monitor.guard("checking a step", "check"):
                result = self._check_gradients(self.check)
            monitor.schedule.charge(self.check.take_seconds())
        with monitor.guard("following the gradient norms"), private.without_function_modes():
            for followed in run.followers.tell("before_update", self):
                result.add(followed)
            self._note_what_ran()
        outcomes = run.waiting
        run.waiting = []
        account = "check" if self.check else "sentinel"
        for each in self.observations:
            if each.spoiled or each.spike or each.notices:
                with unheard(), monitor.guard("explaining the gradient norm", account):
                    if each.is_current:
                        run.every_step.explain(each, result)
                    else:
                        outcomes.append(run.every_step.conclude_late(each))
        if self.checked or result.findings or result.notices:
            with monitor.guard("concluding a check", account):
                outcomes.append(self._conclude(result))
        run.graphs.clear()
        run.saw_other_thread = False
        if self.ends_check:
            run.failed_attempts = 0
            monitor.schedule.checked(self.step)
        return outcomes

    def _check_gradients(self, check: CheckedUpdate) -> Result:
        key = id(self.optimizer)
        check.follow(key, self.run.model.named(self.listed))
        if self.overflows:  # the loss scaler deals with that, and the check stays due
            return Result(notices=[each for each in check.take_news().notices if not each.is_suspicion])
        scale = self.scaler.get_scale() if self.scaler else 1.0
        factor = self.scaler.factor() if isinstance(self.scaler, Wrapper) else None
        self.checked = check.check_gradients(key, self.listed, scale, self.run.every_step.micro_batches, factor)
        if self.checked:
            self.ends_check = True
            return self.checked.result
        result = check.take_news()
        self._note_failed_attempt(check, result)
        return result

    def _note_failed_attempt(self, check: CheckedUpdate, result: Result) -> None:
        run = self.run
        run.failed_attempts += 1
        self.ends_check = run.failed_attempts >= MOST_ATTEMPTS * run.every_step.optimizers
        sentinel = run.every_step.sentinel_of(self.optimizer)
        names = sentinel.with_gradient()
        # Without a backward pass since the recording began, this one may just have come too early.
        is_early = check.backward_calls == 0 and not (run.saw_other_thread or self.ends_check)
        if not names or is_early or sentinel.log.checked_updates:
            return
        reason = self._why_unchecked(check, result)
        run.monitor.coverage.note_unchecked(names, reason)
        sentinel.failed_attempts += 1
        if sentinel.failed_attempts >= MOST_ATTEMPTS or self.ends_check:
            result.notices.append(Notice(f"{list_names(names)} not checked: {reason}", parameters=names, key=reason))

    def _why_unchecked(self, check: CheckedUpdate, result: Result) -> str:
        if check.recorder.failed:
            return next(map(str, result.notices), "the recording failed; the notices say why.")
        if check.recorder.gave_up:
            return _GAVE_UP
        if self.run.saw_other_thread:
            return _OTHER_THREAD
        if check.began_late:
            return _BEGAN_LATE
        return _NOT_REACHED if check.backward_calls else _NO_BACKWARD

    def _note_what_ran(self) -> None:
        for each in self.observations:
            each.note(is_checked=each.is_current and self.checked is not None)
        if not self.overflows:
            counts = self.check is not None and not (self.check.began_late or self.check.recorder.failed)
            for graph, is_recorded in self.run.graphs.items():
                self.run.monitor.note_backward(self.step, graph.operations, graph.hand_written, is_recorded and counts)

    def _conclude(self, result: Result) -> Outcome:
        monitor = self.run.monitor
        if not (self.checked and self.check):
            return monitor.conclude(self.step, result)
        outcome = monitor.conclude(self.step, result, self.checked.trained, self.check.request.names)
        kinds = sorted({kind for graph in self.run.graphs for kind in (*graph.operations, *graph.hand_written)})
        graph = zlib.crc32(repr(kinds).encode())
        return replace(outcome, coverage=outcome.coverage and replace(outcome.coverage, graph=graph))

    def _agree(self, ranks: Ranks, outcomes: list[Outcome], is_planned: bool) -> list[Outcome]:
        monitor = self.run.monitor
        with monitor.guard("hearing from the other ranks", "check" if self.checked else "sentinel"):
            forecast = monitor.schedule.forecast(self.step) if self.ends_check else 0
            message = Message(outcomes, self.ends_check, forecast, self.checked is not None, self._digests())
            saw_nan = any(each.spoiled for each in self.observations)
            reply = ranks.agree(self.step, message, is_planned or self.run.every_step.acts, saw_nan)
            if reply.checked and not self.ends_check:
                monitor.schedule.checked(self.step)
            return reply.outcomes
        return outcomes

    def _digests(self) -> digests.Digests | None:
        if not (self.checked and self.checked.gradients and self.check):
            return None
        with self.run.monitor.guard("comparing the ranks' gradients", "check"):
            if self.run.wrappers is None:
                self.run.wrappers = digests.wrappers_of(self.run.model)
            held = self.checked.window.parameters
            return digests.of_update(
                self.run.model, held, self.run.wrappers, self.checked.gradients, *self.check.take_calls()
            )
        return None

    def _act(self, outcomes: list[Outcome]) -> Action:
        run = self.run
        run.every_step.forget_micro_batches()
        action = run.monitor.settle(outcomes) if outcomes else Action.CONTINUE
        run.drops |= action is not Action.CONTINUE
        if run.drops and run.model.updates_in_backward:
            run.monitor.notice(_TOO_LATE)
        if run.buffers and (self.overflows or run.drops):
            with run.monitor.guard("restoring buffers"):
                run.buffers.repair()
        if self.check and self.checked and not run.drops:
            with run.monitor.guard("copying the optimizer", "check"):
                self._keep(self.check.copy_optimizer(id(self.optimizer), self.optimizer))
        return action

    def finish(self, evaluations: int) -> None:
        """After the optimizer has stepped. `evaluations` counts the calls of its closure."""
        monitor = self.run.monitor
        if delay := self.run.every_step.norms.join():
            monitor.schedule.charge(delay, "sentinel")
        if self.check:
            with monitor.guard("checking the update", "check"):
                self._keep(self.check.check_applied(evaluations))
        with monitor.guard(FOLLOWING):
            for result in self.run.followers.tell("after_update", self):
                self._keep(result)

    def _keep(self, result: Result) -> None:
        """What calls for an action waits for the next update."""
        if not (result.verdicts or result.notices):
            return
        monitor = self.run.monitor
        outcome = monitor.conclude(self.step, result)
        if monitor.rank or outcome.alerts or any(notice.is_suspicion for notice in outcome.notices):
            self.run.waiting.append(outcome)
        else:
            monitor.settle([outcome])
