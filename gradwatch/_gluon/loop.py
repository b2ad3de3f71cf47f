"""`gradwatch.watch` for a Gluon Trainer. A step lasts from one update to the next."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, TypeVar

import mxnet as mx

from gradwatch._core.causes import Cause
from gradwatch.examination import Examination
from gradwatch._gluon import interception, internals, isolation, sentinel
from gradwatch._gluon.inspection import Inspection, nonfinite_cause, nonfinite_names
from gradwatch._gluon.internals import Block, Trainer
from gradwatch._gluon.recorder import Pass, Recorder
from gradwatch._gluon.rehearsal import Rerun, rehearse, rerun_of
from gradwatch._core.monitor import Monitor
from gradwatch._core.options import Options
from gradwatch._core.policy import COLLAPSED_SCALE, Action, worth_explaining
from gradwatch._core.records import Alert, GradientError
from gradwatch._core.replaying import is_replaying
from gradwatch._core.watch import Stop, Watch

Result = TypeVar("Result")

KEPT_BATCHES = 64  # of one step, to explain a NaN


def watch(model: Block, trainer: Trainer, options: Options) -> Watch:
    watching = GluonWatch(model, trainer, options)
    watching.begin_step()
    return watching


class GluonWatch(Watch):
    def __init__(self, net: Block, trainer: Trainer, options: Options, in_estimator: bool = False) -> None:
        """An Estimator's handler begins each step and ends the run on `stop_alerts`, but never hears of an error."""
        if not isinstance(trainer, mx.gluon.Trainer):
            raise TypeError(f"a Gluon net is watched with its gluon.Trainer, not with {type(trainer).__name__}")
        self._net, self._trainer, self._options = net, trainer, options
        parameters, trained = internals.parameters_of(net), set(internals.trained_by(trainer))
        self._selected = [name for name in options.select(parameters) if parameters[name] in trained]
        if not self._selected:
            raise ValueError("the trainer updates none of the net's selected parameters; pass the net's own trainer")
        # The trainer may also update what is outside the net, such as a loss's own parameters.
        self._parameters = {name: parameter for name, parameter in parameters.items() if parameter in trained}
        outside = trained.difference(parameters.values())
        self._parameters.update({each.name: each for each in internals.trained_by(trainer) if each in outside})
        # The monitor is given no rank: nothing gathers the ranks' findings here, so each must speak for itself.
        super().__init__(Monitor(options))
        self._rank = internals.distributed_rank(trainer)
        if options.scope == "operators":
            self._monitor.notice('scope="operators" has no effect in Gluon: a check always takes the whole step.')
        self.stop_alerts: list[Alert] = []
        self._in_estimator = in_estimator
        self._step = internals.updates_so_far(trainer)
        self._statistics = sentinel.Statistics(parameters) if options.response("nonfinite") == "skip" else None
        self._reruns: list[tuple[Rerun, Any]] = []
        self._check: tuple[Inspection, Recorder] | None = None
        self._late: tuple[int, sentinel.Reading] | None = None
        self._action: Action | None = None
        self._nans = 0
        self._recording, self._hooks = ExitStack(), ExitStack()
        self._hooks.enter_context(internals.patched(trainer, internals.REDUCE, self._reduce))
        self._hooks.enter_context(internals.patched(trainer, internals.UPDATE, self._update))

    def forward(self, loss_fn: Callable[[Any, Any], Result], batch: Any) -> Result:
        if mx.autograd.is_recording() and not (self._closed or is_replaying()):
            self.take_batch(batch, rerun_of(self._net, loss_fn, batch, mx.autograd.is_training()))
        return loss_fn(self._net, batch)

    def take_batch(self, batch: Any, rerun: Rerun) -> None:
        """Keeps the means to run this part of the step again, for `reference=` and to explain a NaN."""
        if self._action is not None:  # the loop reduced the last gradients, and then chose not to update
            self._end_step()
        with self._monitor.guard("keeping the batch"):
            if not self._reruns:
                self.begin_step(_shapes(batch))
            if len(self._reruns) < KEPT_BATCHES:
                self._reruns.append((rerun, batch))

    def begin_step(self, shapes: Hashable = None) -> None:
        if self._monitor.due(self._step, shapes) and self._check is None and (names := self._trainable()):
            recorder = Recorder(self._parameters, self._examine, lambda: self._monitor.schedule.timing("check"))
            self._check = Inspection(self._examination(self._step, names)), recorder
            self._recording.enter_context(interception.listening(recorder))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._recording.close()  # the check that has begun bears the old step number
        self._check = None
        self.begin_step()

    def _examination(self, step: int, names: Sequence[str] = ()) -> Examination:
        return Examination(self._options, self._monitor.history, step, names, self._rank)

    def _examine(self, ended: Pass) -> None:
        if self._check:
            inspection = self._check[0]
            with self._monitor.guard("a check", "check"):
                inspection.examination.names = self._trainable() or inspection.examination.names
                isolation.aside(lambda: inspection.examine(ended))

    def _trainable(self) -> list[str]:
        """The loop may freeze or thaw parameters at any time."""
        return [name for name in self._selected if self._parameters[name].grad_req != "null"]

    def _reduce(self, reduce: Callable[[], None]) -> None:
        if is_replaying():
            return
        if self._action is not None:
            self._end_step(begin_next=False)
        if self._decide() is Action.CONTINUE or self._rank is not None:
            reduce()

    def _update(self, update: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if is_replaying():
            return
        action = self._decide()
        try:
            if action is Action.CONTINUE or self._rank is not None:
                update(*args, **kwargs)
        finally:
            self._end_step()

    def _decide(self) -> Action:
        """Once a step, while the gradients are fresh and the weights are old."""
        if self._action is None:
            self._recording.close()
            try:
                self._action = self._conclude()
                if self._action is Action.STOP and not self._in_estimator:
                    raise Stop(self.stop_alerts)
            except GradientError:
                self._end_step()
                if self._in_estimator:
                    self.close()
                raise
        return self._action

    def _conclude(self) -> Action:
        self._read_late()
        reading, waits = None, self._check is not None or self._must_wait()
        with self._monitor.guard("the NaN sentinel"):
            self._note_other_processes()
            reading = sentinel.Reading(self._parameters, before_update=waits)
        if not waits:
            self._late = (self._step, reading) if reading else None
            return Action.CONTINUE
        if reading:
            reading.wait()  # unguarded: the time and any error are training's own
        examination = self._check[0].examination if self._check else None
        with self._monitor.guard("the NaN sentinel"):
            norm, broken = reading.result() if reading else (math.nan, [])
            if self._record(self._step, norm, broken):
                return Action.CONTINUE  # the scaler skips this update, and a check that was due stays due
            if broken:
                examination = examination or self._examination(self._step)
                examination.blame(examination.unmeasured(broken), self._nonfinite_cause())
        if self._check:
            with self._monitor.guard("a check", "check"):
                self._finish_check(*self._check)
        if examination is None:
            return Action.CONTINUE
        # A kvstore tells its rank only at the first update, after that step's check has begun.
        examination.alerts[:] = [replace(alert, rank=self._rank or 0) for alert in examination.alerts]
        action = self._monitor.conclude(examination)
        if action is not Action.CONTINUE:
            self.stop_alerts = examination.alerts if action is Action.STOP else []
            with self._monitor.guard("dropping the update"):
                self._drop_update()
        return action

    def _must_wait(self) -> bool:
        """Waiting costs a CPU little, and with the old weights at hand a NaN can be explained."""
        acts = self._options.response("nonfinite") != "warn"
        return acts or not on_accelerator(self._parameters)

    def _record(self, step: int, norm: float, broken: list[str]) -> bool:
        """Returns whether this is an overflow that the loss scaler deals with."""
        overflow = bool(broken) and (internals.loss_scale(self._trainer) or 0) > COLLAPSED_SCALE
        self._monitor.record_norm(step, norm, len(broken), overflow)
        return overflow

    def _read_late(self) -> None:
        if self._late is None:
            return
        (step, reading), self._late = self._late, None
        reading.wait()
        with self._monitor.guard("the NaN sentinel"):
            norm, broken = reading.result()
            if not self._record(step, norm, broken) and broken:
                examination = self._examination(step)
                advice = 'found after the update; with on_alert={"nonfinite": "skip"} it is found and traced before'
                examination.blame(examination.unmeasured(broken), Cause(details=(advice,)))
                self._monitor.conclude(examination)

    def _nonfinite_cause(self) -> Cause:
        if self._check and self._check[0].nonfinite:
            return self._check[0].nonfinite
        self._nans += 1
        if self._check and self._check[0].passes:
            return Cause(details=("the gradient was finite when the backward pass ended",))
        if not self._reruns:
            return Cause(details=("to learn where it arose, compute the loss through watch.forward",))
        if not worth_explaining(self._nans):
            return Cause()

        def search() -> Cause:
            for rerun, _ in self._reruns:
                for ended in rehearse(self._net, rerun):
                    if nonfinite_names(ended.gradients):
                        return nonfinite_cause(ended)
            return Cause(details=("running the batch again, with other random numbers, did not show it",))

        with self._monitor.guard("explaining a NaN", "check"):
            return isolation.aside(search)
        return Cause()

    def _finish_check(self, inspection: Inspection, recorder: Recorder) -> None:
        examination = inspection.examination
        if recorder.failure or not inspection.passes:
            examination.skip(recorder.failure or _NOTHING_SEEN)
        if inspection.nonfinite or recorder.failure:
            return
        if (second := self._options.reference) is not None:
            if self._reruns:
                rerun, batch = self._reruns[0]
                own, other = rerun, rerun_of(self._net, second, batch)
                passes = (lambda: rehearse(self._net, own)), (lambda: rehearse(self._net, other))
                isolation.aside(lambda: inspection.compare_losses(*passes))
            else:
                examination.skip("it needs the batch: compute the loss through watch.forward", "reference")
        isolation.aside(inspection.differentiate)

    def _drop_update(self) -> None:
        if self._statistics:
            self._statistics.restore()
        if self._rank is not None:  # the other ranks wait for this one's gradient
            for parameter in self._parameters.values():
                parameter.zero_grad()

    def _note_other_processes(self) -> None:
        self._rank = internals.distributed_rank(self._trainer)
        if self._rank is not None:
            self._monitor.notice(
                "training is distributed: each rank checks its own gradients before they are summed, and the sum is "
                'not checked. on_alert="skip" sends zeros from this rank; "raise" and "stop" end this rank only.'
            )

    def _end_step(self, begin_next: bool = True) -> None:
        self._step += 1
        self._action, self._check, self._reruns = None, None, []
        with self._monitor.guard("starting a step"):
            if self._statistics:
                self._statistics.save()
            if begin_next and not (self._in_estimator or self._closed):
                self.begin_step()

    def _detach(self) -> None:
        self._recording.close()
        self._hooks.close()
        self._check, self._reruns = None, []
        with self._monitor.guard("the NaN sentinel"):
            self._read_late()


_NOTHING_SEEN = (
    "no backward pass reached the net's parameters between two updates. "
    "Start watching before the forward pass, and run forward, backward and the update on one thread."
)


def on_accelerator(parameters: dict[str, internals.Parameter]) -> bool:
    first = next((array for each in parameters.values() for array in internals.weight_arrays(each)), None)
    return first is not None and first.context.device_type == "gpu"


def _shapes(batch: Any) -> Hashable:
    if isinstance(batch, dict):
        batch = list(batch.values())
    return tuple(map(_shapes, batch)) if isinstance(batch, list | tuple) else getattr(batch, "shape", None)
