"""`gradwatch.watch` for a Gluon Trainer. A step lasts from one update to the next."""

import enum
import math
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import compress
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
from gradwatch._gluon.capture import private
from gradwatch._gluon.capture.batches import Batches, MicroBatch, follow_backward
from gradwatch._gluon.capture.norms import Norms, Reading
from gradwatch._gluon.capture.private import Block, HostView, Parameter, Trainer
from gradwatch._gluon.capture.sightings import Sighted, Sightings
from gradwatch._gluon.capture.statistics import Statistics
from gradwatch._gluon.capture.updates import Rotation, Update
from gradwatch._gluon.checks import Checks
from gradwatch._gluon.idle import Idleness
from gradwatch._gluon.recipe import Recipe
from gradwatch._gluon.recorded import RecordedStep, Watched
from gradwatch._gluon.replay import isolation
from gradwatch._gluon.replay.rerun import micro_batch_of
from gradwatch._gluon.trace import GluonTracer

Returned = TypeVar("Returned")
OpenMonitor = Callable[[int | None], Monitor]

_DISTRIBUTED = (
    "training is distributed: each rank checks its own gradients before they are summed, and the sum is "
    'not checked. on_alert="skip" sends zeros from this rank; "raise" and "stop" end this rank only.'
)
_FOUND_LATE = 'found after the update; with on_alert={"nonfinite": "skip"} it is found and traced before'


def watch(model: Block, trainer: Trainer, options: Options, open_monitor: OpenMonitor) -> Watch:
    watching = GluonWatch(model, trainer, options, open_monitor)
    watching.begin_step()
    return watching


def trained_parameters(net: Block, trainer: Trainer, options: Options) -> tuple[dict[str, Parameter], list[str]]:
    """What the trainer updates, in the net's order, and the names among them that `params=` selects. Validates both."""
    if not isinstance(trainer, mx.gluon.Trainer):
        raise TypeError(f"a Gluon net is watched with its gluon.Trainer, not with {type(trainer).__name__}")
    in_net = private.parameters_of(net)
    trained = dict.fromkeys(private.trained_by(trainer))
    # The trainer may also update what is outside the net, such as a loss's own parameters.
    known = {**in_net, **{parameter.name: parameter for parameter in trained if parameter.name not in in_net}}
    parameters = {name: parameter for name, parameter in known.items() if parameter in trained}
    selected = [name for name in options.select(known) if name in parameters]
    if not selected or in_net.keys().isdisjoint(parameters):
        raise ValueError("the trainer updates none of the net's selected parameters; pass the net's own trainer")
    return parameters, selected


class Phase(enum.Enum):
    PASSES = enum.auto()
    """The loop runs forward and backward, any number of times."""
    DECIDED = enum.auto()
    """The gradients are judged. The loop may still clip them, or drop the update."""


@dataclass
class Step:
    """All that is known of one step. Whatever ends it, the next begins with a new one."""

    phase: Phase = Phase.PASSES
    recorded: RecordedStep | None = None
    sighted: Sighted = field(default_factory=Sighted)
    """What took part in the passes that were checked."""
    action: Action = Action.CONTINUE
    sampled: Update | None = None


class GluonWatch(Watch):
    """The methods follow a step: `begin_step`, the passes, `_reduce`, `_update` and `_end_step`."""

    def __init__(
        self, net: Block, trainer: Trainer, options: Options, open_monitor: OpenMonitor, in_estimator: bool = False
    ) -> None:
        """An Estimator's handler begins each step and ends the run once `stopped`, but never hears of an error."""
        parameters, selected = trained_parameters(net, trainer, options)
        # The monitor is given no rank: nothing gathers the ranks' findings here, so each must speak for itself.
        super().__init__(open_monitor(None))
        self._monitor.declare([name for name in selected if not private.is_statistic(parameters[name])])
        if options.scope == "operators":
            self._monitor.notice('scope="operators" has no effect in Gluon: a check always takes the whole step.')
        self.stopped = False
        self._watched = Watched(net, trainer, parameters, selected, Checks(), self._monitor)
        self._options = options
        self._in_estimator = in_estimator
        self._log = self._monitor.follow(type(private.optimizer_of(trainer)).__name__, list(parameters))
        self._step = private.updates_so_far(trainer)
        self._rank = private.distributed_rank(trainer)
        self._current = Step()
        self._rotation = Rotation()
        self._batches = Batches()
        self._sightings = Sightings()
        self._idleness = Idleness(trainer, parameters.values(), self._monitor)
        self._statistics = Statistics(private.parameters_of(net)) if options.response("nonfinite") == "skip" else None
        self._acts_on_norms = (
            options.rerun_spikes or options.response("nonfinite") != "warn" or any(map(options.acts_on, SUSPICIONS))
        )
        self._may_rerun = True
        self._views: dict[int, HostView] = {}
        self._late: tuple[int, Reading] | None = None
        self._pending: list[Outcome] = []
        """What was found after an update, and acts at the next."""
        self._tracer = GluonTracer(net, trainer, self._monitor)
        self._recipe = Recipe(net, trainer, self._monitor)
        self._hooks = ExitStack()
        self._hooks.callback(self._recipe.close)
        self._hooks.callback(self._tracer.close)
        self._hooks.callback(self._sightings.close)
        self._hooks.callback(private.patch_method(trainer, private.REDUCE, self._reduce))
        self._hooks.callback(private.patch_method(trainer, private.UPDATE, self._update))
        if options.rerun_spikes and not in_estimator:
            self._hooks.callback(follow_backward(self._batches))

    def _fingerprints(self) -> dict[str, Any]:
        return self._recipe.state_dict()

    def _expect(self, state: Mapping[str, Any]) -> None:
        self._recipe.load_state_dict(state)

    def begin_step(self, shapes: Hashable = None, follows_update: bool = False) -> None:
        self._tracer.begin_step(self._step)
        self._recipe.begin_step(self._step)
        if self._monitor.schedule.due(self._step, shapes) and self._current.recorded is None:
            self._note(self._sightings.take(), is_checked=False)  # it ran too early to be recorded
            self._current.recorded = RecordedStep(self._watched, follows_update, self._after_checked_pass)

    def forward(self, loss_fn: Callable[[Any, Any], Returned], batch: Any) -> Returned:
        net = self._watched.net
        if self._closed or isolation.is_aside() or not mx.autograd.is_recording():
            return loss_fn(net, batch)
        micro_batch = micro_batch_of(net, loss_fn, batch, mx.autograd.is_training())
        self.take_batch(micro_batch)
        try:
            result = loss_fn(net, batch)
        except BaseException:
            self._batches.drop(micro_batch)
            raise
        if self._options.rerun_spikes and not self._batches.is_partial:
            self._batches.losses += private.as_list(result[:1] if isinstance(result, tuple) else result)
        return result

    def take_batch(self, micro_batch: MicroBatch) -> None:
        """Keeps the means to run this part of the step again: for `reference=`, a NaN or a spike."""
        if self._current.phase is Phase.DECIDED:  # the loop reduced the last gradients, and then chose not to update
            self._end_step(self._step + 1)
        with self._monitor.guard("keeping the batch"):
            if not self._batches.kept:
                self.begin_step(_shapes(micro_batch.batch))
            self._batches.keep(micro_batch)
            self._idleness.passed()

    def _after_checked_pass(self) -> None:
        current = self._current
        if current.recorded and not current.recorded.checked.is_full:
            current.sighted.add(self._sightings.take())
        if not self._batches.kept:
            self._idleness.passed()

    def _reduce(self, reduce: Callable[[], None]) -> None:
        if isolation.is_aside():
            return
        with self._ending_on_error():
            if self._current.phase is Phase.DECIDED:  # as in `take_batch`, but the new passes have run already
                self._end_step(self._step + 1, begins_next=False)
            self._decide()
            if self._goes_ahead():
                with self._sampling():
                    reduce()

    def _update(self, update: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if isolation.is_aside():
            return
        with self._ending_on_error():
            if self._current.phase is Phase.PASSES:
                self._decide()
            if self._goes_ahead():
                self._check_window()
                with self._sampling():
                    update(*args, **kwargs)
                self._check_update()
            self._tracer.after_update()
        self._end_step(self._step + 1, follows_update=True)
        if self._monitor.after_update:
            self._monitor.after_update()

    @contextmanager
    def _ending_on_error(self) -> Iterator[None]:
        """A finding drops the update. After any other error the loop may try again, so the step keeps its number."""
        try:
            yield
        except GradientError:
            self._end_step(self._step + 1)
            if self._in_estimator:
                self.close()
            raise
        except BaseException:
            self._end_step(self._step)
            raise

    def _goes_ahead(self) -> bool:
        """Other ranks wait for this one, so it takes part with zeros."""
        return self._current.action is Action.CONTINUE or self._rank is not None

    def _decide(self) -> None:
        """Once a step, while the gradients are fresh and the weights are old."""
        current = self._current
        if current.recorded:
            current.recorded.stop_listening()
        self._read_late()
        self._tracer.before_update(self._step)
        self._read()
        with self._monitor.guard("following the loop"):
            if notices := self._recipe.before_update(self._step):
                self._pending.append(conclude(Result(notices=notices), self._options, self._step, self._rank))
        outcomes = self._pending
        self._pending = []
        if outcomes:
            current.action = self._monitor.settle(outcomes)
        current.phase = Phase.DECIDED
        if current.action is not Action.CONTINUE:
            with self._monitor.guard("dropping the update"):
                self._drop_update()
        if current.action is Action.STOP:
            self.stopped = True
            if not self._in_estimator:
                raise Stop([alert for each in outcomes for alert in each.alerts])

    def _read(self) -> None:
        """Reads the gradients' norms, now or, where that would make the host wait, a step later."""
        watched = self._watched
        recorded = self._current.recorded
        reading = None
        with self._monitor.guard("the NaN sentinel"):
            self._idleness.stepped()
            self._note_other_processes()
            # Waiting costs a CPU little, and with the old weights at hand a NaN can be explained.
            waits = bool(recorded) or self._acts_on_norms or not devices.on_accelerator(watched.parameters.values())
            scale = abs(float(private.optimizer_of(watched.trainer).rescale_grad))
            reading = Reading(watched.parameters, scale, self._views if waits else None)
        if reading is None:
            return
        if not reading.is_current:
            self._late = self._step, reading
            return
        self._views = reading.views
        self._judge(self._step, reading, recorded)

    def _read_late(self) -> None:
        if late := self._late:
            self._late = None
            self._judge(*late, recorded=None)

    def _judge(self, number: int, reading: Reading, recorded: RecordedStep | None) -> None:
        """Runs the checks of every step, and ends the check of a recorded one."""
        reading.wait(partial(self._monitor.schedule.timing, "sentinel"))
        norms = None
        with self._monitor.guard("the NaN sentinel"):
            norms = self._norms(number, reading, recorded)
        if norms is None:
            return  # a check that was due stays due
        is_checked = bool(recorded and recorded.has_passes)
        with self._monitor.guard("a check", "check" if recorded or norms.broken else "sentinel"):
            found = self._watched.checks.run(norms, Request(self._options, ()))
            self._log.note(number, norms.norms, is_checked)
            with_gradient = list(compress(norms.parameters, norms.norms)) if recorded else []
            if recorded and (recorded.checked.passes or recorded.unrecorded(with_gradient)):
                self._pending.append(recorded.outcome(number, self._rank, with_gradient, self._batches.kept, found))
                self._sample_update(recorded)
            else:  # as when `step` is tried again, or there is no gradient: a check that was due stays due
                recorded = None
                if found.findings or found.notices:
                    self._pending.append(conclude(found, self._options, number, self._rank))
        if recorded:
            self._monitor.schedule.checked(number)

    def _norms(self, number: int, reading: Reading, recorded: RecordedStep | None) -> Norms | None:
        """None for an update that the loss scaler skips."""
        watched = self._watched
        norms = reading.norms()
        total = math.sqrt(float(norms @ norms))
        broken = [] if math.isfinite(total) else list(compress(watched.parameters, ~np.isfinite(norms)))
        overflow = bool(broken) and (private.loss_scale(watched.trainer) or 0) > COLLAPSED_SCALE
        self._monitor.record_norm(number, total, len(broken), overflow)
        if overflow:
            return None
        cause = None if reading.is_current else Cause(details=(_FOUND_LATE,))
        if recorded:
            if recorded.recorder.kernel_draws:
                self._may_rerun = False
            cause = recorded.cause_of_nan
        return Norms(
            step=number,
            net=watched.net,
            trainer=watched.trainer,
            parameters=watched.parameters,
            norms=norms,
            present=reading.present,
            scale=reading.scale,
            total=total,
            broken=broken,
            batches=self._batches if self._may_rerun and reading.is_current else None,
            known_cause=cause,
        )

    def _note(self, sighted: Sighted, is_checked: bool) -> None:
        if sighted.operations:
            self._monitor.note_backward(self._step, sighted.operations, sighted.hand_written, is_checked)

    def _note_other_processes(self) -> None:
        if self._rank is None:  # a kvstore tells its rank only at the first update
            self._rank = private.distributed_rank(self._watched.trainer)
        if self._rank is not None:
            self._monitor.notice(_DISTRIBUTED)

    def _sample_update(self, recorded: RecordedStep) -> None:
        watched = self._watched
        if watched.checks.would_use(Update, recorded.checked.request):
            wanted = self._rotation.choose(watched.trainable(), watched.parameters)
            self._current.sampled = Update(watched.net, watched.trainer, wanted)

    def _drop_update(self) -> None:
        self._current.sampled = None
        if self._statistics:
            self._statistics.restore()
        # Other ranks wait for this one's gradient, and a layer that the next step leaves out would keep its own.
        if self._rank is not None or self._current.action is Action.SKIP:
            for parameter in self._watched.parameters.values():
                parameter.zero_grad()
                if self._rank is None:
                    private.mark_applied(parameter)

    def _check_window(self) -> None:
        """Not earlier: the loop may clip between `allreduce_grads` and `update`, which brings the batch size."""
        recorded = self._current.recorded
        if recorded and recorded.is_whole and recorded.checked.window and self._current.action is Action.CONTINUE:
            with self._monitor.guard("a check", "check"):
                result = self._watched.checks.run(recorded.checked.window, recorded.checked.request)
                if result.notices:
                    self._pending.append(conclude(result, self._options, self._step, self._rank))

    def _sampling(self) -> AbstractContextManager[None]:
        if self._current.sampled is None:
            return nullcontext()
        return self._current.sampled.recording(partial(self._monitor.guard, "copying the update", "check"))

    def _check_update(self) -> None:
        if (update := self._current.sampled) is None:
            return
        mx.nd.waitall()  # unguarded: the time and any error are training's own
        with self._monitor.guard("the update check", "check"):
            request = Request(self._options, self._watched.trainable())
            result = isolation.aside(partial(self._watched.checks.run, update, request))
            self._rotation.keep([fault.parameter for finding in result.findings for fault in finding.faults])
            self._pending.append(conclude(result, self._options, self._step, self._rank))
        self._monitor.schedule.checked(self._step)

    def _end_step(self, next_number: int, follows_update: bool = False, begins_next: bool = True) -> None:
        with self._monitor.guard("starting a step"):
            ended = self._current
            self._current = Step()
            # What ran after a checked step's last backward pass, such as validation, gave this update no gradient.
            self._note(self._sightings.take(), is_checked=bool(ended.recorded and ended.recorded.is_whole))
            self._note(ended.sighted, is_checked=bool(ended.recorded and ended.recorded.has_passes))
            self._step = next_number
            self._batches.clear()
            if ended.recorded:
                ended.recorded.stop_listening()
            if self._statistics:
                self._statistics.save()
            if begins_next and not (self._in_estimator or self._closed):
                self.begin_step(follows_update=follows_update)

    def _remove_hooks(self) -> None:
        self._hooks.close()
        if self._current.recorded:
            self._current.recorded.stop_listening()

    def _detach(self) -> None:
        self._remove_hooks()
        last = self._current
        self._current = Step()
        self._batches.clear()
        self._views = {}
        if not self._failed:
            self._read_late()
        with self._monitor.guard("ending the watch"):
            self._idleness.finish()
            self._watched.report_unreached()
            if last.recorded and last.phase is Phase.PASSES and last.recorded.checked.result.findings:
                # No update followed them.
                self._pending.append(conclude(last.recorded.checked.result, self._options, self._step, self._rank))
        outcomes = self._pending
        self._pending = []
        with suppress(GradientError) if self._failed else nullcontext():  # it must not hide the run's own error
            self._monitor.settle(outcomes)


def _shapes(batch: Any) -> Hashable:
    if isinstance(batch, dict):
        batch = list(batch.values())
    return tuple(map(_shapes, batch)) if isinstance(batch, list | tuple) else getattr(batch, "shape", None)
