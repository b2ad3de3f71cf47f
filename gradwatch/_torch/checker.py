"""Records one step, and runs the table's checks on each backward pass as it ends."""

import time
from collections.abc import Callable, Hashable
from dataclasses import replace

from gradwatch._core.checks import Request, Result, Runner
from gradwatch._core.errors import NotCheckable, contained
from gradwatch._core.options import Options
from gradwatch._core.random_streams import unfollowed
from gradwatch._core.records import Notice, Skipped
from gradwatch._torch import devices
from gradwatch._torch.capture.recorder import Recorder
from gradwatch._torch.checks import AFTER_BACKWARD
from gradwatch._torch.checks.cpu import CpuCheck
from gradwatch._torch.model import Model
from gradwatch._torch.recording import Kind, Recording
from gradwatch._torch.sampling.rotation import SAMPLED, Rotation
from gradwatch._torch.tensors import is_ordinary

_NOT_YET = "the operators are sampled in turn, and some on their way have not had theirs. A larger budget= is quicker."
_TOO_LARGE = "an operator on their way is too large to copy, and cannot be cut into rows."
_NO_MEMORY = 'the whole step does not fit in the free memory. scope="auto" samples operators instead.'
STEP_PER_BACKWARD = 1.5
SECONDS_PER_OPERATOR = 1e-3  # in Python, to record and replay one of any size
OPERATORS_PER_TENSOR = 3


class Checker:
    """Call `begin`, let the step run, `take` the results at each update, and `end`."""

    def __init__(
        self,
        model: Model,
        options: Options,
        fits: Callable[[float], bool] = lambda seconds: True,
        on_recording: Callable[[Recording], object] = lambda recording: None,
    ) -> None:
        """`fits` says whether a check of so many seconds is affordable."""
        self._model, self._options, self._fits, self._on_recording = model, options, fits, on_recording
        self._runner, self.rotation = Runner(AFTER_BACKWARD), Rotation()
        self.recorder: Recorder | None = None
        self.request = Request(options, ())
        self.samples = options.scope == "operators"
        self.passes = 0
        self.backward_seconds = 0.0
        """How long the live pass has taken that is about to be handed over."""
        self.next_seconds = 0.0
        """The expected time of the next check, if this one was sampled and that will take the whole step."""
        self.trained: dict[str, None] = {}
        self._result, self._step, self._seconds, self._spent = Result(), 0, 0.0, 0.0
        self._out_of_memory = self._too_slow = self._must_sample = False
        self._lasting_gaps: dict[str, str] = {}

    def begin(self, step: int, thorough: bool) -> Recorder:
        parameters = self._model.parameters()
        if self._options.scope == "auto":
            self._must_sample = self._out_of_memory or not all(map(is_ordinary, parameters.values()))
            self._must_sample |= not self._fits(OPERATORS_PER_TENSOR * len(parameters) * SECONDS_PER_OPERATOR)
            self.samples = self._must_sample or self._too_slow
        names = dict.fromkeys(name for name in self._options.select(parameters) if parameters[name].requires_grad)
        self.request = Request(self._options, names, thorough)
        self._step, self.passes, self._spent, self.trained = step, 0, 0.0, {}
        if self.samples:
            self.rotation.begin()
        self.recorder = Recorder(self._model, self._on_pass, self._note, self.rotation, not self.samples)
        return self.recorder

    def end(self) -> None:
        recorder, self.recorder = self.recorder, None
        if recorder:
            self._seconds += recorder.seconds
            self._out_of_memory |= recorder.over_budget
            recorder.finish()

    @property
    def must_start_over(self) -> bool:
        """The whole step did not fit in memory. It counts as not recorded, and the next is sampled."""
        return (
            bool(self.recorder and self.recorder.over_budget and not self._out_of_memory)
            and self._options.scope == "auto"
        )

    def take(self) -> Result:
        result, self._result = self._result, Result()
        return result

    def take_seconds(self) -> float:
        """The time spent since the last call."""
        seconds, self._seconds = self._seconds, 0.0
        if self.recorder:
            seconds, self.recorder.seconds = seconds + self.recorder.seconds, 0.0
        return seconds

    @property
    def background(self) -> list[CpuCheck]:
        return [check for check in self._runner.checks if isinstance(check, CpuCheck)]

    def _note(self, notice: Notice) -> None:
        self._result.add(Result(notices=[notice], failed=True))

    def _on_pass(self, recording: Recording) -> None:
        if not recording.parameters and not any(node.kind in SAMPLED for node in recording.nodes):
            return
        if self.must_start_over:
            return
        for device in {device for node in recording.nodes for device in node.devices}:
            devices.wait(device)
        start = time.perf_counter()
        with contained("checking a backward pass", self._note), unfollowed():
            self._on_recording(recording)
            trained = {name: None for name, leaf in recording.parameters.items() if recording.live[leaf].reached}
            # Later micro-batches show little that is new, so they are left out once the time is up.
            if not self.passes or not trained.keys() <= self.trained.keys() or self._fits(2 * self._spent):
                self.passes += bool(trained)
                self.trained |= trained
                self._result.add(self._check(self._in_scope(recording)))
        self._seconds += time.perf_counter() - start
        self._spent += time.perf_counter() - start

    def _in_scope(self, recording: Recording) -> Recording:
        recording.step = self._step
        if self._options.scope == "auto":
            places = {device for node in recording.nodes for device in node.devices}
            is_moved = any(devices.for_float64(device) != device for device in places)
            cost = self._runner.cost(self.request) * (devices.CPU_REFERENCE_SLOWDOWN if is_moved else 1)
            seconds = STEP_PER_BACKWARD * self.backward_seconds * cost + len(recording.nodes) * SECONDS_PER_OPERATOR
            # Checkpointed blocks end before their step's length is known, so they go by the time spent on them.
            if recording.enclosing:
                self._too_slow |= not self._fits(self._spent)
            else:
                self._too_slow = not self._fits(seconds)
                self.next_seconds = 0.0 if self._too_slow or self._must_sample or recording.complete else seconds
            if self._too_slow and recording.complete:
                self.samples = True
                return self.rotation.sample(recording)
        self.samples |= not recording.complete
        return recording

    def _check(self, recording: Recording) -> Result:
        result, request = Result(), self.request if recording.complete else replace(self.request, thorough=True)
        if not recording.complete and self._options.scope == "step":
            result.skipped.append(Skipped(_NO_MEMORY))
        result.skipped += _idle_paths(recording, self._options) if recording.enclosing is None else []
        for eager in self._run_regions_eagerly(recording):
            result.add(self._runner.run(eager, self.request))
        if not recording.complete:
            result.covered = set()
        result.add(self._runner.run(recording, request))
        if not recording.complete:
            self.rotation.review(recording)
            self.rotation.faulty |= _blamed(recording, result)
            self._count_sampled(recording, result)
        return result

    def _run_regions_eagerly(self, recording: Recording) -> list[Recording]:
        found = []
        for call in recording.calls_of(Kind.REGION):
            if region := call.node.region:
                try:
                    eager = recording.live[call.node].eager = region.record_backward(call.incoming, region.hooks)
                except NotCheckable as error:
                    recording.live[call.node].eager = error
                    continue
                outside = [source for source in call.node.sources if source and source[0].kind is not Kind.LEAF]
                eager.beyond = [name for source in outside for name in recording.nearest(source)] or eager.beyond
                eager.step = recording.step
                found.append(eager)
        return found

    def _count_sampled(self, recording: Recording, result: Result) -> None:
        """A parameter is covered once every operator between it and the loss has had its turn."""
        self._lasting_gaps |= {name: gap.reason for gap in result.skipped for name in gap.parameters}
        waiting = [node for node in recording.nodes if node.kind in SAMPLED and node.key not in self.rotation.checked]
        result.uncovered |= dict.fromkeys(recording.behind(waiting), _NOT_YET)
        result.uncovered |= dict.fromkeys(
            recording.behind(n for n in waiting if n.key in self.rotation.too_large), _TOO_LARGE
        )
        result.uncovered |= self._lasting_gaps
        result.covered = set(recording.parameters) if self._options.has_independent_path else set()


def _idle_paths(recording: Recording, options: Options) -> list[Skipped]:
    """Those that were asked for by name, and have nothing to compare."""
    nodes, reasons = recording.nodes, {}
    if all(device == devices.CPU for node in nodes for device in node.devices):
        reasons["cpu"] = "training already runs there."
    if not any(node.kind is Kind.REGION or (node.kernel and node.kernel.is_graph) for node in nodes):
        reasons["eager"] = "nothing is compiled."
    return [Skipped(reason, path) for path, reason in reasons.items() if path in options.named_paths]


def _blamed(recording: Recording, result: Result) -> set[Hashable]:
    places = {
        (each.cause.module, each.cause.location)
        for each in result.findings
        if each.faults and not each.cause.deliberate
    }
    return {call.node.key for call in recording.calls if (call.node.site.module, call.node.site.location) in places}


def settled(result: Result) -> Result:
    """A parameter that one check or pass could not follow is not covered, whatever the others say."""
    missing = {*result.uncovered, *(name for gap in result.skipped for name in gap.parameters)}
    return replace(result, covered=set() if result.failed else result.covered - missing)
