"""`gradwatch.watch` for a Gluon Trainer. A step lasts from one update to the next."""

import math
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import mxnet as mx
import numpy as np

from gradwatch._core.causes import Cause
from gradwatch._core.checks import Request, Result
from gradwatch._core.monitor import Monitor
from gradwatch._core.options import Options
from gradwatch._core.outcome import Outcome, conclude
from gradwatch._core.policy import COLLAPSED_SCALE, Action
from gradwatch._core.records import SUSPICIONS, GradientError
from gradwatch._core.watch import Stop, Watch
from gradwatch._gluon import devices
from gradwatch._gluon.capture import interception, private
from gradwatch._gluon.capture.batches import Batches, MicroBatch, follow_backward
from gradwatch._gluon.capture.norms import Norms, Reading
from gradwatch._gluon.capture.private import Block, HostView, Parameter, Trainer
from gradwatch._gluon.capture.recorder import Recorder
from gradwatch._gluon.capture.recording import BackwardPass
from gradwatch._gluon.capture.statistics import Statistics
from gradwatch._gluon.capture.updates import Rotation, Update
from gradwatch._gluon.capture.window import Window
from gradwatch._gluon.checks import Checks
from gradwatch._gluon.checks.second_loss import TwoLosses
from gradwatch._gluon.idle import Idleness
from gradwatch._gluon.replay import isolation
from gradwatch._gluon.replay.rerun import micro_batch_of
from gradwatch._gluon.step import CheckedStep
from gradwatch._numerics.verdict import Unchecked

Returned = TypeVar("Returned")
OpenMonitor = Callable[[int | None], Monitor]

_NOTHING_SEEN = (
    "no backward pass reached the net's parameters between two updates. "
    "Start watching before the forward pass, and run forward, backward and the update on one thread."
)
_DISTRIBUTED = (
    "training is distributed: each rank checks its own gradients before they are summed, and the sum is "
    'not checked. on_alert="skip" sends zeros from this rank; "raise" and "stop" end this rank only.'
)
_NO_BATCH = "it needs the batch: compute the loss through watch.forward"
_FOUND_LATE = 'found after the update; with on_alert={"nonfinite": "skip"} it is found and traced before'


def watch(model: Block, trainer: Trainer, options: Options, open_monitor: OpenMonitor) -> Watch:
    watching = GluonWatch(model, trainer, options, open_monitor)
    watching.begin_step()
    return watching


def trained_parameters(net: Block, trainer: Trainer, options: Options) -> tuple[dict[str, Parameter], list[str]]:
    """What the trainer updates, in the net's order, and the names among them that `params=` selects. Validates both."""
    if not isinstance(trainer, mx.gluon.Trainer):
        raise TypeError(f"a Gluon net is watched with its gluon.Trainer, not with {type(trainer).__name__}")
    in_net, trained = private.parameters_of(net), dict.fromkeys(private.trained_by(trainer))
    # The trainer may also update what is outside the net, such as a loss's own parameters.
    known = {**in_net, **{parameter.name: parameter for parameter in trained if parameter.name not in in_net}}
    parameters = {name: parameter for name, parameter in known.items() if parameter in trained}
    selected = [name for name in options.select(known) if name in parameters]
    if not selected or in_net.keys().isdisjoint(parameters):
        raise ValueError("the trainer updates none of the net's selected parameters; pass the net's own trainer")
    return parameters, selected


@dataclass
class _Recorded:
    """A step that is being checked."""

    step: CheckedStep
    recorder: Recorder
    stop_listening: Callable[[], object]


class GluonWatch(Watch):
    def __init__(
        self, net: Block, trainer: Trainer, options: Options, open_monitor: OpenMonitor, in_estimator: bool = False
    ) -> None:
        """An Estimator's handler begins each step and ends the run once `stopped`, but never hears of an error."""
        self._net, self._trainer, self._options, self._in_estimator = net, trainer, options, in_estimator
        self._parameters, self._selected = trained_parameters(net, trainer, options)
        # The monitor is given no rank: nothing gathers the ranks' findings here, so each must speak for itself.
        super().__init__(open_monitor(None))
        self._monitor.declare(self._trainable())
        if options.scope == "operators":
            self._monitor.notice('scope="operators" has no effect in Gluon: a check always takes the whole step.')
        self.stopped = False
        self._step, self._rank = private.updates_so_far(trainer), private.distributed_rank(trainer)
        self._checks, self._rotation, self._batches = Checks(), Rotation(), Batches()
        self._idleness = Idleness(trainer, self._parameters.values(), self._monitor.notice)
        self._statistics = Statistics(private.parameters_of(net)) if options.response("nonfinite") == "skip" else None
        self._acts_on_norms = options.rerun_spikes or options.response("nonfinite") != "warn"
        self._acts_on_norms |= any(map(options.acts_on, SUSPICIONS))
        self._may_rerun = True
        self._views: dict[int, HostView] = {}
        self._recorded: _Recorded | None = None
        self._sampled: Update | None = None
        self._late: tuple[int, Reading, float] | None = None
        self._pending: list[Outcome] = []
        """What was found after an update, and acts at the next."""
        self._action: Action | None = None
        self._hooks = ExitStack()
        self._hooks.callback(private.patch_method(trainer, private.REDUCE, self._reduce))
        self._hooks.callback(private.patch_method(trainer, private.UPDATE, self._update))
        if options.rerun_spikes and not in_estimator:
            self._hooks.callback(follow_backward(self._batches))

    def forward(self, loss_fn: Callable[[Any, Any], Returned], batch: Any) -> Returned:
        if self._closed or isolation.is_aside() or not mx.autograd.is_recording():
            return loss_fn(self._net, batch)
        self.take_batch(micro_batch_of(self._net, loss_fn, batch, mx.autograd.is_training()))
        result = loss_fn(self._net, batch)
        if self._options.rerun_spikes and not self._batches.is_partial:
            self._batches.losses += private.as_list(result[:1] if isinstance(result, tuple) else result)
        return result

    def take_batch(self, micro_batch: MicroBatch) -> None:
        """Keeps the means to run this part of the step again: for `reference=`, a NaN or a spike."""
        if self._action is not None:  # the loop reduced the last gradients, and then chose not to update
            self._end_step(begin_next=False)
        with self._monitor.guard("keeping the batch"):
            if not self._batches.kept:
                self.begin_step(_shapes(micro_batch.batch))
            self._batches.keep(micro_batch)
            self._idleness.passed()

    def begin_step(self, shapes: Hashable = None, follows_update: bool = False) -> None:
        if self._monitor.schedule.due(self._step, shapes) and self._recorded is None and (names := self._trainable()):
            follows_update = follows_update or not any(map(private.has_fresh_gradient, self._parameters.values()))
            request = Request(self._options, names, self._monitor.rare_checks_are_due)
            step = CheckedStep(self._checks, request, Window(self._trainer, self._parameters, follows_update))
            recorder = Recorder(self._parameters, self._check_pass, partial(self._monitor.schedule.timing, "check"))
            self._recorded = _Recorded(step, recorder, interception.listen(recorder))

    def _check_pass(self, ended: BackwardPass) -> None:
        if recorded := self._recorded:
            with self._monitor.guard("a check", "check"):
                isolation.aside(partial(recorded.step.add, ended, self._trainable()))
                if not self._batches.kept:
                    self._idleness.passed()
            if recorded.step.is_full:
                recorded.stop_listening()

    def _trainable(self) -> list[str]:
        """The loop may freeze or thaw parameters at any time."""
        return [name for name in self._selected if self._parameters[name].grad_req != "null"]

    def _reduce(self, reduce: Callable[[], None]) -> None:
        if isolation.is_aside():
            return
        if self._action is not None:
            self._end_step(begin_next=False)
        if self._decide() is Action.CONTINUE or self._rank is not None:
            with self._sampling():
                reduce()

    def _update(self, update: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if isolation.is_aside():
            return
        action = self._decide()
        try:
            if action is Action.CONTINUE:
                self._check_window()
            if action is Action.CONTINUE or self._rank is not None:
                with self._sampling():
                    update(*args, **kwargs)
                self._check_update()
        finally:
            self._end_step()

    def _sampling(self) -> AbstractContextManager[None]:
        guard = partial(self._monitor.guard, "copying the update", "check")
        return self._sampled.recording(guard) if self._sampled else nullcontext()

    def _check_window(self) -> None:
        """Not earlier: the loop may clip between `allreduce_grads` and `update`, which brings the batch size."""
        recorded = self._recorded
        if recorded and (window := recorded.step.window) and not (recorded.recorder.failure or recorded.step.is_full):
            with self._monitor.guard("a check", "check"):
                if (result := self._checks.run(window, recorded.step.request)).notices:
                    self._pending.append(conclude(result, self._options, self._step, self._rank))

    def _check_update(self) -> None:
        if (update := self._sampled) is None:
            return
        mx.nd.waitall()  # unguarded: the time and any error are training's own
        with self._monitor.guard("the update check", "check"):
            result = isolation.aside(partial(self._checks.run, update, Request(self._options, self._trainable())))
            self._rotation.keep([fault.parameter for finding in result.findings for fault in finding.faults])
            self._pending.append(conclude(result, self._options, self._step, self._rank))
        self._monitor.schedule.checked(self._step)

    def _decide(self) -> Action:
        """Once a step, while the gradients are fresh and the weights are old."""
        if self._action is None:
            if self._recorded:
                self._recorded.stop_listening()
            try:
                self._action = self._conclude()
            except GradientError:
                self._end_step()
                if self._in_estimator:
                    self.close()
                raise
        return self._action

    def _conclude(self) -> Action:
        self._read_late()
        reading, scale, waits = None, 1.0, True
        with self._monitor.guard("the NaN sentinel"):
            self._idleness.stepped()
            self._note_other_processes()
            # Waiting costs a CPU little, and with the old weights at hand a NaN can be explained.
            waits = bool(self._recorded) or self._acts_on_norms or not devices.on_accelerator(self._parameters.values())
            reading = Reading(self._parameters, self._views if waits else None)
            scale = abs(float(private.optimizer_of(self._trainer).rescale_grad))
        if reading and waits:
            self._views = reading.views
            self._take(self._step, reading, scale, self._recorded)
        elif reading:
            self._late = self._step, reading, scale
        outcomes, self._pending = self._pending, []
        action = self._monitor.settle(outcomes) if outcomes else Action.CONTINUE
        if action is not Action.CONTINUE:
            with self._monitor.guard("dropping the update"):
                self._drop_update(action)
        if action is Action.STOP:
            self.stopped = True
            if not self._in_estimator:
                raise Stop([alert for each in outcomes for alert in each.alerts])
        return action

    def _read_late(self) -> None:
        if late := self._late:
            self._late = None
            self._take(*late, None, is_late=True)

    def _take(
        self, step: int, reading: Reading, scale: float, recorded: _Recorded | None, is_late: bool = False
    ) -> None:
        """Runs the checks of every step, and ends the check of a recorded one."""
        reading.wait(partial(self._monitor.schedule.timing, "sentinel"))
        found = None
        with self._monitor.guard("the NaN sentinel"):
            norms = reading.norms()
            total = math.sqrt(float(norms @ norms))
            broken = [] if math.isfinite(total) else np.array(list(self._parameters))[~np.isfinite(norms)].tolist()
            overflow = bool(broken) and (private.loss_scale(self._trainer) or 0) > COLLAPSED_SCALE
            self._monitor.record_norm(step, total, len(broken), overflow)
            if overflow:
                return  # the scaler skips this update, and a check that was due stays due
            self._may_rerun &= not (recorded and recorded.recorder.kernel_draws)
            batches = self._batches if self._may_rerun and not is_late else None
            cause = Cause(details=(_FOUND_LATE,)) if is_late else _known_cause(recorded)
            values = norms, reading.present, scale, total, broken, batches, cause
            found = Norms(step, self._net, self._trainer, self._parameters, *values)
        with self._monitor.guard("a check", "check" if recorded or (found and found.broken) else "sentinel"):
            result = self._checks.run(found, Request(self._options, ())) if found else Result()
            if recorded:
                self._pending.append(self._finish_check(recorded, reading, result))
            elif result.findings or result.notices:
                self._pending.append(conclude(result, self._options, step, self._rank))
        if recorded:
            self._monitor.schedule.checked(step)

    def _finish_check(self, recorded: _Recorded, reading: Reading, of_norms: Result) -> Outcome:
        step, failure, options = recorded.step, recorded.recorder.failure, self._options
        result, trained = step.result, set(step.trained)
        result.add(of_norms)
        if failure or not step.passes:
            trained.update(name for name, present in zip(self._parameters, reading.present, strict=True) if present)
            result.verdicts.append(Unchecked(failure or _NOTHING_SEEN, tuple(self._parameters), quiet=True))
            if failure and failure.code != "unchecked":
                result.notices.append(failure)
            else:
                result.verdicts.append(Unchecked(failure or _NOTHING_SEEN))
        elif options.reference is not None and not step.nonfinite:
            if self._batches.kept:
                own = self._batches.kept[0]
                losses = TwoLosses(self._net, own, micro_batch_of(self._net, options.reference, own.batch))
                result.add(isolation.aside(partial(self._checks.run, losses, step.request)))
            else:
                result.verdicts.append(Unchecked(_NO_BATCH, path="reference"))
        trainable = self._trainable()
        if self._checks.take(Update, step.request):
            self._sampled = Update(self._net, self._trainer, self._rotation.choose(trainable, self._parameters))
        in_order = [name for name in self._parameters if name in trained] or trainable
        return conclude(result, options, self._step, self._rank, None, in_order, self._selected)

    def _drop_update(self, action: Action) -> None:
        self._sampled = None
        if self._statistics:
            self._statistics.restore()
        # Other ranks wait for this one's gradient, and a layer that the next step leaves out would keep its own.
        if self._rank is not None or action is Action.SKIP:
            for parameter in self._parameters.values():
                parameter.zero_grad()
                if self._rank is None:
                    private.mark_applied(parameter)

    def _note_other_processes(self) -> None:
        if self._rank is None:  # a kvstore tells its rank only at the first update
            self._rank = private.distributed_rank(self._trainer)
        if self._rank is not None:
            self._monitor.notice(_DISTRIBUTED)

    def _end_step(self, begin_next: bool = True) -> None:
        self._step += 1
        self._action = self._recorded = self._sampled = None
        self._batches.clear()
        with self._monitor.guard("starting a step"):
            if self._statistics:
                self._statistics.save()
            if begin_next and not (self._in_estimator or self._closed):
                self.begin_step(follows_update=True)

    def _remove_hooks(self) -> None:
        self._hooks.close()
        if self._recorded:
            self._recorded.stop_listening()

    def _detach(self) -> None:
        recorded, self._recorded = self._recorded, None
        self._hooks.close()
        self._batches.clear()
        self._views = {}
        if recorded:
            recorded.stop_listening()
        if not self._failed:
            self._read_late()
        with self._monitor.guard("ending the watch"):
            self._idleness.finish()
            if recorded and self._action is None and recorded.step.result.findings:  # no update followed them
                self._pending.append(conclude(recorded.step.result, self._options, self._step, self._rank))
        outcomes, self._pending = self._pending, []
        with suppress(GradientError) if self._failed else nullcontext():  # it must not hide the run's own error
            self._monitor.settle(outcomes)


def _known_cause(recorded: _Recorded | None) -> Cause | None:
    if recorded and recorded.step.passes and not recorded.step.is_full and not recorded.recorder.failure:
        return recorded.step.nonfinite or Cause(details=("the gradient was finite when the backward pass ended",))
    return None


def _shapes(batch: Any) -> Hashable:
    if isinstance(batch, dict):
        batch = list(batch.values())
    return tuple(map(_shapes, batch)) if isinstance(batch, list | tuple) else getattr(batch, "shape", None)
