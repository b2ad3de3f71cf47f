"""What lasts from one check to the next: the tables' checks with their memory, and the choice of what to record."""

import math
from itertools import count

from torch.nn.parameter import is_lazy

from gradwatch._core.checks import Cadence, Request, Result, Row, Runner
from gradwatch._core.errors import NotCheckable
from gradwatch._core.options import Options
from gradwatch._core.records import list_names
from gradwatch._numerics.verdict import Unchecked
from gradwatch._torch import devices
from gradwatch._torch.aten.judge import Judge
from gradwatch._torch.capture.recorder import Recorder, Scope
from gradwatch._torch.capture.samples import Sampler
from gradwatch._torch.checks import AFTER_BACKWARD, AROUND_UPDATE, BEFORE_UPDATE
from gradwatch._torch.checks.applied import AppliedCheck
from gradwatch._torch.checks.crossings import CrossingsCheck
from gradwatch._torch.distributed.crossings import Crossings
from gradwatch._torch.model import Model
from gradwatch._torch.recipe.objective import Objective
from gradwatch._torch.recording import Kind, Recording
from gradwatch._torch.tensors import size_of

SMALL_STEP = 2**25  # bytes of weights, activations and gradients; up to here, "auto" also records the whole step
MANY_TENSORS = 1000  # replaying an operator takes a millisecond, whatever its size
LEAST_PATIENCE = 2.0  # seconds
_NO_MEMORY = "the whole step does not fit in the free memory, so its kernels were checked as they ran."


class Checker:
    def __init__(self, model: Model, options: Options, most_bytes: float | None = None) -> None:
        self.model = model
        self.options = options
        self.before_update = Runner(BEFORE_UPDATE)
        self.around_update = Runner(AROUND_UPDATE)
        self.patience = LEAST_PATIENCE
        """What a recorder may spend on work that leads to no backward pass, such as a validation or a rollout."""
        self._after_backward = Runner(AFTER_BACKWARD, gives_coverage=True)
        self.applied = AppliedCheck()
        """For an engine on one process. With several ranks, rank 0 has its own."""
        self.crossings: CrossingsCheck | None = None
        self._most_bytes = most_bytes or SMALL_STEP
        self._sampler = Sampler()
        self._sampler.every_call = options.wants("finite_difference")
        self._turns = count()
        self._is_too_large = False
        self._cpu_found_fault = False

    def measure_crossings(self, crossings: Crossings) -> None:
        """With several ranks."""
        check = self.crossings = CrossingsCheck(crossings)
        row = Row("crossings", lambda: check, Cadence.ALWAYS, 0.0, is_path=False)
        self._after_backward = Runner([*AFTER_BACKWARD, row], gives_coverage=True)

    def next_scope(self, thorough: bool) -> Scope:
        options = self.options
        self._sampler.begin()
        wants_cpu = options.wants("cpu") or (options.paths == "auto" and (thorough or self._cpu_found_fault))
        wants_float64 = options.paths == "auto" or options.wants("float64")
        judge = Judge(wants_float64, wants_cpu) if wants_float64 or wants_cpu else None
        objective = Objective(next(self._turns), thorough)
        crossings = self.crossings.crossings if self.crossings else None
        if options.scope == "step":
            return Scope(judge, self._sampler, objective=objective, crossings=crossings)
        is_complete = options.scope == "auto" and self._may_fit()
        return Scope(judge, self._sampler, is_complete, self._most_bytes, objective, crossings)

    def _may_fit(self) -> bool:
        parameters = self.model.parameters().values()
        if self._is_too_large or not self.model.can_run_again:
            return False
        if len(parameters) >= MANY_TENSORS and self._most_bytes < math.inf:
            return False
        sized = (each for each in parameters if each.requires_grad and not is_lazy(each))
        return sum(map(size_of, sized)) < self._most_bytes / 2

    def learn_from(self, recorder: Recorder) -> None:
        """From one that has ended, for the next."""
        self._is_too_large |= recorder.over_budget
        # A derivative inside the loss can be checked only in a whole recording, so that is worth its memory.
        if recorder.has_derivative and self._most_bytes < math.inf:
            self._most_bytes = math.inf
            self._is_too_large = False
        # A validation seldom comes twice in a row. If it does, every update may follow as long a rollout.
        self.patience = 4 * self.patience if recorder.gave_up else max(LEAST_PATIENCE, 2 * recorder.wasted)

    def check_pass(self, recording: Recording, request: Request, judge: Judge | None) -> Result:
        result = Result()
        if not recording.complete and self.options.scope == "step":
            result.verdicts.append(Unchecked(_NO_MEMORY))
        if recording.enclosing is None:
            result.verdicts += _idle_paths(recording, self.options)
        for each in (*_eager_runs(recording), recording):
            result.add(self._after_backward.run(each, request))
        self._cpu_found_fault |= any(fault.path == "cpu" for each in result.findings for fault in each.faults)
        if judge and judge.left_off_cpu:
            kernels = list_names(sorted(judge.left_off_cpu))
            reason = f"{kernels} cannot run on the CPU, or not at this size. The device's float64 was the reference."
            result.verdicts.append(Unchecked(reason, path="cpu"))
        return result


def _eager_runs(recording: Recording) -> list[Recording]:
    found = []
    for call in recording.calls_of(Kind.REGION):
        region = call.node.region
        if region is None:
            continue
        try:
            eager = region.record_backward(call.incoming, region.hooks)
        except NotCheckable as error:
            recording.live[call.node].eager = error
            continue
        activations = [source for source in call.node.sources if source and source[0].kind is not Kind.LEAF]
        eager.continues_in(recording, activations)
        recording.live[call.node].eager = eager
        found.append(eager)
    return found


def _idle_paths(recording: Recording, options: Options) -> list[Unchecked]:
    """Those that were asked for by name, and have nothing to compare."""
    nodes = recording.nodes
    reasons = {}
    if all(device == devices.CPU for node in nodes for device in node.devices):
        reasons["cpu"] = "training already runs there."
    if not any(node.kind is Kind.REGION or (node.kernel and node.kernel.is_graph) for node in nodes):
        reasons["eager"] = "nothing is compiled."
    return [Unchecked(reason, path=path) for path, reason in reasons.items() if path in options.named_paths]
