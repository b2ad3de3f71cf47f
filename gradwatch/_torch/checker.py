"""Records one step, and runs the table's checks on each backward pass as it ends."""

import math
import time
from collections.abc import Callable

from torch.nn.parameter import is_lazy

from gradwatch._core.checks import Request, Result, Runner, failure
from gradwatch._core.errors import NotCheckable, contained
from gradwatch._core.options import Options
from gradwatch._core.random_streams import unfollowed
from gradwatch._core.records import Notice, list_names
from gradwatch._numerics.verdict import Unchecked
from gradwatch._torch import devices
from gradwatch._torch.aten.judge import Judge
from gradwatch._torch.capture.recorder import Recorder, Scope
from gradwatch._torch.capture.samples import Sampler
from gradwatch._torch.checks import AFTER_BACKWARD
from gradwatch._torch.model import Model
from gradwatch._torch.recording import Kind, Recording
from gradwatch._torch.tensors import is_ordinary, size_of

SMALL_STEP = 2**25  # bytes of weights, activations and gradients; up to here, "auto" also records the whole step
MANY_TENSORS = 1000  # replaying an operator takes a millisecond, whatever its size
_NO_MEMORY = "the whole step does not fit in the free memory, so its kernels were checked as they ran."


class Checker:
    """Call `begin`, let the step run, `take` the results at each update, and `end`."""

    def __init__(
        self,
        model: Model,
        options: Options,
        on_recording: Callable[[Recording], object] = lambda recording: None,
        most_bytes: float | None = None,
    ) -> None:
        self._model, self._options, self._on_recording = model, options, on_recording
        self._most_bytes = most_bytes or SMALL_STEP
        self._runner, self._sampler = Runner(AFTER_BACKWARD, gives_coverage=True), Sampler()
        self._sampler.every_call = options.wants("finite_difference")
        self._judge: Judge | None = None
        self.recorder: Recorder | None = None
        self.request = Request(options, ())
        self.passes = 0
        self.trained: dict[str, None] = {}
        self._result, self._seconds = Result(), 0.0
        self._is_too_large = self._cpu_found_fault = False

    def begin(self, thorough: bool) -> Recorder:
        options, parameters = self._options, self._model.parameters()
        names = dict.fromkeys(name for name in options.select(parameters) if parameters[name].requires_grad)
        self.request, self.passes, self.trained = Request(options, names, thorough), 0, {}
        self._sampler.begin()
        wants_cpu = options.wants("cpu") or (options.paths == "auto" and (thorough or self._cpu_found_fault))
        wants_float64 = options.paths == "auto" or options.wants("float64")
        self._judge = Judge(wants_float64, wants_cpu) if wants_float64 or wants_cpu else None
        most_bytes = math.inf if options.scope == "step" else self._most_bytes
        fits = not self._is_too_large and all(map(is_ordinary, parameters.values()))
        fits = fits and (most_bytes == math.inf or len(parameters) < MANY_TENSORS)
        sized = (each for each in parameters.values() if each.requires_grad and not is_lazy(each))
        fits = fits and sum(map(size_of, sized)) < most_bytes / 2
        is_complete = options.scope == "step" or (options.scope == "auto" and fits)
        scope = Scope(self._judge, self._sampler, is_complete, most_bytes)
        self.recorder = Recorder(self._model, self._on_pass, self._note, scope)
        return self.recorder

    def end(self) -> None:
        recorder, self.recorder = self.recorder, None
        if recorder:
            self._seconds += recorder.seconds
            self._is_too_large |= recorder.over_budget
            # A derivative inside the loss can be checked only in a whole recording, so that is worth its memory.
            if recorder.has_derivative and self._most_bytes < math.inf:
                self._most_bytes, self._is_too_large = math.inf, False
            recorder.finish()
        self._judge = None

    def take(self) -> Result:
        result, self._result = self._result, Result()
        return result

    def take_seconds(self) -> float:
        """The time spent since the last call."""
        seconds, self._seconds = self._seconds, 0.0
        if self.recorder:
            seconds, self.recorder.seconds = seconds + self.recorder.seconds, 0.0
        return seconds

    def _note(self, notice: Notice) -> None:
        self._result.add(failure(notice, self.request.names))

    def _on_pass(self, recording: Recording) -> None:
        if not recording.parameters and all(node.kind in (Kind.LEAF, Kind.UNRECORDED) for node in recording.nodes):
            return
        start = time.perf_counter()
        with contained("checking a backward pass", self._note), unfollowed():
            self._on_recording(recording)
            trained = {name: None for name, leaf in recording.parameters.items() if recording.live[leaf].reached}
            self.passes += bool(trained)
            self.trained |= trained
            self._result.add(self._check(recording))
        self._seconds += time.perf_counter() - start

    def _check(self, recording: Recording) -> Result:
        result = Result()
        if not recording.complete and self._options.scope == "step":
            result.verdicts.append(Unchecked(_NO_MEMORY))
        if recording.enclosing is None:
            result.verdicts += _idle_paths(recording, self._options)
        for each in (*_eager_runs(recording), recording):
            result.add(self._runner.run(each, self.request))
        self._cpu_found_fault |= any(fault.path == "cpu" for each in result.findings for fault in each.faults)
        if self._judge and self._judge.left_off_cpu:
            kernels = list_names(sorted(self._judge.left_off_cpu))
            reason = f"{kernels} cannot run on the CPU, or not at this size. The device's float64 was the reference."
            result.verdicts.append(Unchecked(reason, path="cpu"))
        return result


def _eager_runs(recording: Recording) -> list[Recording]:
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
            eager.further = [*recording.behind(source[0] for source in outside), *recording.further]
            found.append(eager)
    return found


def _idle_paths(recording: Recording, options: Options) -> list[Unchecked]:
    """Those that were asked for by name, and have nothing to compare."""
    nodes, reasons = recording.nodes, {}
    if all(device == devices.CPU for node in nodes for device in node.devices):
        reasons["cpu"] = "training already runs there."
    if not any(node.kind is Kind.REGION or (node.kernel and node.kernel.is_graph) for node in nodes):
        reasons["eager"] = "nothing is compiled."
    return [Unchecked(reason, path=path) for path, reason in reasons.items() if path in options.named_paths]
