"""The little that is done on every step: reading the gradient norms, and keeping what explains a NaN or a spike."""

import weakref
from collections import deque
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, TypeVar

from torch import Tensor

from gradwatch._core.causes import Cause
from gradwatch._core.checks import Finding, Result, unmeasured
from gradwatch._core.errors import contained
from gradwatch._core.monitor import Monitor
from gradwatch._core.outcome import Outcome
from gradwatch._core.policy import worth_explaining
from gradwatch._core.records import KINDS, SUSPICIONS, list_names
from gradwatch._torch import devices, private
from gradwatch._torch.capture.norms import Norms
from gradwatch._torch.checks.sentinel import Observation, Sentinel
from gradwatch._torch.localize import unrecorded
from gradwatch._torch.model import Model
from gradwatch._torch.replay.rerun import MicroBatch, loss_in

Value = TypeVar("Value")
KEPT_MICRO_BATCHES = 16
KEPT_LATE_STEPS = 4  # whose batches are held while the host runs ahead of the device


class EveryStep:
    def __init__(self, model: Model, monitor: Monitor, can_record: bool) -> None:
        options = monitor.options
        self.norms = Norms()
        self.micro_batches: deque[MicroBatch] = deque(maxlen=KEPT_MICRO_BATCHES)
        self.acts = options.acts_on("nonfinite") or options.acts_on("spike") or options.rerun_spikes
        """Whether a reading can change its own update, so that every step must wait for it."""
        self.acts_only_at_checks = not self.acts and any(map(options.acts_on, KINDS + SUSPICIONS))
        self._model = model
        self._monitor = monitor
        self._can_record = can_record
        self._sentinels: weakref.WeakKeyDictionary[Any, Sentinel] = weakref.WeakKeyDictionary()
        self._labels: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
        self._local_norms: unrecorded.LocalNorms | None = None
        self._devices = [devices.CPU]
        self._generator_of = cache(devices.generator)
        self._nans = 0
        self._find_devices()

    def _find_devices(self) -> None:
        self._devices = [devices.CPU, *devices.accelerators(self._model.parameters().values())]

    def wait_for_devices(self) -> None:
        """The work that they finish is the training's."""
        with self._monitor.schedule.waiting():
            for device in self._devices:
                devices.wait(device)

    @property
    def optimizers(self) -> int:
        """How many have stepped."""
        return len(self._sentinels)

    def optimized(self) -> Iterator[Tensor]:
        return (each for sentinel in self._sentinels.values() for each in sentinel.parameters)

    def run_micro_batch(self, part: MicroBatch, live: Callable[[], Value], is_checked: bool) -> Value:
        reruns_spikes = self._monitor.options.rerun_spikes
        with self._monitor.guard("noting a micro-batch"):
            part.random_states = {device: self._generator_of(device).get_state() for device in self._devices}
            if reruns_spikes and self._local_norms is None:
                with private.without_function_modes():
                    self._local_norms = unrecorded.LocalNorms(self._model.parameters())
        result = live()
        if (is_checked or reruns_spikes) and (loss := loss_in(result)) is not None and loss.grad_fn:
            loss.grad_fn.register_prehook(part.note_weight(loss.output_nr))
        self.micro_batches.append(part)
        return result

    def forget_micro_batches(self) -> None:
        self.micro_batches = deque(maxlen=KEPT_MICRO_BATCHES)
        if self._local_norms:
            self._local_norms.remove()
            self._local_norms = None

    def label_of(self, optimizer: Any, listed: list[Tensor]) -> str:
        """By its parameters' names, so that an optimizer which is made anew for each step stays the same one."""
        label = self._labels.get(optimizer)
        if label is None:
            label = f"{type(optimizer).__name__} of {list_names(self._model.names_of(listed), 1)}"
            self._labels[optimizer] = label
        return label

    def sentinel_of(self, optimizer: Any) -> Sentinel:
        return self._sentinels[optimizer]

    def read(
        self, step: int, optimizer: Any, listed: list[Tensor], scaler: Any, scaled: bool, at_once: bool
    ) -> list[Observation]:
        """This update's reading, or on an accelerator those of earlier ones that have arrived."""
        seen = []
        sentinel = self._sentinels.get(optimizer)
        if sentinel is None:
            sentinel = Sentinel(self._monitor.follow(self.label_of(optimizer, listed), ()))
            self._sentinels[optimizer] = sentinel
        if not sentinel.holds(listed):
            self._find_devices()
            seen = [self._read_oldest(sentinel, is_current=False) for _ in range(len(sentinel.unread))]
            sentinel.hold(self._model, listed, self._monitor.has_had_gradient)
        unread = sentinel.unread
        reading = self.norms.read(listed, scaler.scale if scaled and scaler else None)
        micro_batches = self.micro_batches if len(unread) < KEPT_LATE_STEPS else ()
        unread.append(Observation(step, reading, scaler, micro_batches, sentinel.log, sentinel.names))
        at_once = at_once or self.acts or reading.transfer is None
        # Ranks must all read at the same step, so they cannot go by what their own device has finished.
        waits = at_once or self._monitor.rank is not None
        while len(unread) > (0 if at_once else 1) and (waits or unread[0].has_arrived):
            seen.append(self._read_oldest(sentinel, is_current=len(unread) == 1))
        return seen

    def _read_oldest(self, sentinel: Sentinel, is_current: bool) -> Observation:
        if transfer := sentinel.unread[0].reading.transfer:
            with self._monitor.schedule.waiting():
                transfer.wait()
        seen = sentinel.read(is_current)
        self._monitor.record_norm(seen.step, seen.norm, len(seen.spoiled), seen.overflow)
        return seen

    def read_the_rest(self) -> Iterator[Outcome]:
        for sentinel in self._sentinels.values():
            while sentinel.unread:
                self.wait_for_devices()
                seen = self._read_oldest(sentinel, is_current=False)
                seen.note(is_checked=False)
                yield self.conclude_late(seen)

    def conclude_late(self, seen: Observation) -> Outcome:
        """For a reading that arrives after its own update."""
        result = Result()
        self.explain(seen, result)
        return self._monitor.conclude(seen.step, result)

    def explain(self, seen: Observation, result: Result) -> None:
        """Adds to `result`, which holds what the checks of the same step have found."""
        result.notices += seen.notices
        if seen.spike:
            result.notices.append(seen.spike)
            if self._local_norms and seen.is_current:
                with contained("running a spiking step again", result.notices.append):
                    finding = unrecorded.explain_spike(self._model, self._local_norms, seen.micro_batches)
                    if finding:
                        result.findings.append(finding)
        if seen.spoiled and not seen.overflow:
            self._nans += 1
            nans = list(filter(_is_nan, result.findings)) or [self._explain_unrecorded(seen, result)]
            if seen.scaler:
                detail = f"the loss scale has fallen to {seen.scaler.get_scale():g}, and still they overflow"
                nans = [each.with_detail(detail) for each in nans]
            result.findings = nans + [each for each in result.findings if not _is_nan(each)]

    def _explain_unrecorded(self, seen: Observation, result: Result) -> Finding:
        monitor = self._monitor
        finding = Finding(unmeasured(seen.spoiled), Cause())
        if worth_explaining(self._nans) and self._can_record:
            with contained("explaining a NaN", result.notices.append):
                finding = unrecorded.explain_nan(self._model, seen.spoiled, seen.micro_batches, not seen.is_current)
            # The weights stay finite, so the next step may show the same NaN while it is recorded.
            if not finding.cause.operation and monitor.rank is None and monitor.options.response("nonfinite") == "skip":
                monitor.schedule.demand()
        return finding


def _is_nan(finding: Finding) -> bool:
    return any(fault.kind == "nonfinite" for fault in finding.faults)
