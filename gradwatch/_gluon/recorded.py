"""The recording of a step that is due for a check, from its first operator to the outcome."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from gradwatch._core.causes import Cause, shorten
from gradwatch._core.checks import Request, Result
from gradwatch._core.monitor import Monitor
from gradwatch._core.outcome import Outcome, conclude
from gradwatch._core.records import Notice
from gradwatch._gluon.capture import interception, private
from gradwatch._gluon.capture.batches import MicroBatch
from gradwatch._gluon.capture.private import Block, Parameter, Trainer
from gradwatch._gluon.capture.recorder import Recorder
from gradwatch._gluon.capture.recording import BackwardPass
from gradwatch._gluon.capture.window import Window
from gradwatch._gluon.checks import Checks
from gradwatch._gluon.checks.second_loss import TwoLosses
from gradwatch._gluon.replay import isolation
from gradwatch._gluon.replay.rerun import micro_batch_of
from gradwatch._gluon.step import TOO_MANY_PASSES, CheckedStep
from gradwatch._numerics.verdict import Unchecked

_EARLY_FORWARD = (
    "their forward pass ran before the last update, or before the watch began, so it was not recorded. "
    "Run it after that update."
)
_UNHEARD = (
    "no backward pass on the thread that steps the Trainer gave their gradient. "
    "Run forward, backward and the update on one thread."
)
_NO_BATCH = "it needs the batch: compute the loss through watch.forward"


@dataclass(frozen=True)
class Watched:
    """What all steps of a watch share."""

    net: Block
    trainer: Trainer
    parameters: Mapping[str, Parameter]
    """All that the trainer holds."""
    selected: Sequence[str]
    checks: Checks
    monitor: Monitor
    reached: dict[tuple[str, str | None], bool] = field(default_factory=dict)
    """For each recorded line that calls a hand-written operator, whether a checked backward pass went through it."""

    def trainable(self) -> list[str]:
        """The loop may freeze or thaw parameters at any time."""
        return [name for name in self.selected if self.parameters[name].grad_req != "null"]

    def report_unreached(self) -> None:
        """Such an operator does not look new on a step whose loss does use it, so no check is sent there."""
        for (name, location), is_reached in self.reached.items():
            if not is_reached:
                text = (
                    f"the backward of {name} ({shorten(location or 'line unknown')}) was not tested: it ran under "
                    "autograd.record, but no checked backward pass went through it. If the loss uses it on other "
                    "steps, call it only on those, or give that loss to gradwatch.check."
                )
                self.monitor.notice(Notice(text))


class RecordedStep:
    """It listens from when it is made, and checks each backward pass as it ends."""

    def __init__(self, watched: Watched, follows_update: bool, after_pass: Callable[[], None]) -> None:
        self._watched = watched
        self._after_pass = after_pass
        self._follows_update = follows_update
        self._left_over = {name for name, each in watched.parameters.items() if private.has_fresh_gradient(each)}
        monitor = watched.monitor
        window = Window(watched.trainer, watched.parameters, follows_update or not self._left_over)
        request = Request(monitor.options, watched.selected, monitor.rare_checks_are_due)
        self.checked = CheckedStep(watched.checks, request, window)
        self.recorder = Recorder(watched.parameters, self._check_pass, partial(monitor.schedule.timing, "check"))
        self.stop_listening = interception.listen(self.recorder)

    def _check_pass(self, ended: BackwardPass) -> None:
        with self._watched.monitor.guard("a check", "check"):
            isolation.aside(partial(self.checked.add, ended, self._watched.trainable()))
            self._note_reached(ended)
            self._after_pass()
        if self.checked.is_full:
            self.stop_listening()

    def _note_reached(self, ended: BackwardPass) -> None:
        if not self.recorder.hand_written:
            return
        reached = self._watched.reached
        for line in self.recorder.hand_written:
            reached.setdefault(line, False)
        for call in ended.recording.differentiated:
            if call.is_users:
                reached[call.name, call.site.location] = True

    @property
    def has_passes(self) -> bool:
        return self.checked.passes > 0 and not self.recorder.failure

    @property
    def is_whole(self) -> bool:
        return self.has_passes and not self.checked.is_full

    @property
    def cause_of_nan(self) -> Cause | None:
        if not self.is_whole:
            return None
        return self.checked.nonfinite or Cause(details=("the gradient was finite when the backward pass ended",))

    def unrecorded(self, with_gradient: Sequence[str]) -> list[str]:
        """Those whose gradient is this step's, and came from no recorded pass."""
        # An update on a kvstore, or one that a loss scaler skips, leaves every gradient marked as fresh.
        is_own = self._follows_update and not self.checked.passes
        return [
            name
            for name in with_gradient
            if name not in self.checked.trained and (is_own or name not in self._left_over)
        ]

    def outcome(
        self, number: int, rank: int | None, with_gradient: Sequence[str], batches: Sequence[MicroBatch], found: Result
    ) -> Outcome:
        """`found` is what the sentinel has to add."""
        watched = self._watched
        unrecorded = self.unrecorded(with_gradient)
        reached = self.checked.trained.union(unrecorded)
        trained = [name for name in watched.parameters if name in reached]
        result = self.checked.result
        result.add(found)
        result.add(self._gaps(trained, unrecorded))
        if watched.monitor.options.reference is not None and self.has_passes and not self.checked.nonfinite:
            result.add(self._against_reference(batches))
        outcome = conclude(result, watched.monitor.options, number, rank, None, trained, watched.selected)
        assert outcome.coverage is not None
        if not (self.checked.passes or self.recorder.failure):  # no graph was seen, so any later check covers them
            for gap in outcome.coverage.uncovered:
                watched.monitor.coverage.note_unchecked(gap.parameters, gap.reason)
            return replace(outcome, coverage=None)
        return replace(outcome, coverage=replace(outcome.coverage, graph=frozenset(self.checked.operations)))

    def _gaps(self, trained: Sequence[str], unrecorded: Sequence[str]) -> Result:
        if failure := self.recorder.failure:
            gap = Unchecked(failure, tuple(trained), quiet=True)
            if failure.code == "unchecked":
                return Result([gap, Unchecked(failure)])
            return Result([gap], notices=[failure])
        if self.checked.is_full:
            return Result([Unchecked(TOO_MANY_PASSES, tuple(unrecorded), quiet=True)])
        early = tuple(name for name in unrecorded if name in self.recorder.began_earlier)
        unheard = tuple(name for name in unrecorded if name not in early)
        gaps = [(_EARLY_FORWARD, early), (_UNHEARD, unheard)]
        return Result([Unchecked(reason, names) for reason, names in gaps if names])

    def _against_reference(self, batches: Sequence[MicroBatch]) -> Result:
        watched = self._watched
        reference = watched.monitor.options.reference
        if reference is None or not batches:
            return Result([Unchecked(_NO_BATCH, path="reference")])
        losses = TwoLosses(watched.net, batches[0], micro_batch_of(watched.net, reference, batches[0].batch))
        request = replace(self.checked.request, names=watched.trainable())
        return isolation.aside(partial(watched.checks.run, losses, request))
