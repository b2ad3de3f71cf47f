"""Every `autograd.Function`, library operator, transform and compiled graph: is its backward the derivative?"""

import math
import time
from collections.abc import Hashable
from dataclasses import replace

import torch
from torch import Tensor

from gradwatch._core.causes import Cause, shorten
from gradwatch._core.checks import Finding, Request, Result
from gradwatch._core.errors import NotCheckable, attempt
from gradwatch._numerics.gap import Gap
from gradwatch._numerics.slopes import PATH
from gradwatch._numerics.tolerances import kernel_floor
from gradwatch._numerics.verdict import Fault
from gradwatch._torch.checks.crossings import crosses_ranks
from gradwatch._torch.checks.lines import Lines
from gradwatch._torch.distributed.exchange import current_rank
from gradwatch._torch.engines.table import is_engines_hook
from gradwatch._torch.localize import bundle, regions
from gradwatch._torch.localize.causes import NOT_THE_DERIVATIVE, cause_at, definition_lines, hook_cause, input_name
from gradwatch._torch.localize.kernel import KernelVerdicts, judge_kernel, probe_kernel
from gradwatch._torch.localize.nonfinite import has_finite_gradients
from gradwatch._torch.localize.reach import Bearing, blame, by_input, in_model_order, passed_on
from gradwatch._torch.localize.recomputation import is_checkpoint
from gradwatch._torch.recording import Call, Kind, Node, Recording
from gradwatch._torch.replay.kernel import KernelProgram, OutOfTime
from gradwatch._torch.replay.sandbox import Sandbox

LONGEST_SECONDS = 30.0  # for the kernels of one backward pass; a Function may hold a whole ODE solver
_TOO_SLOW = (
    "testing it takes too long while training waits. `gradwatch run --steps 1` or every_n_steps= takes the time."
)
_COMMUNICATES = "it computes while it communicates with other ranks, so it cannot be run again."


class KernelCheck:
    def __init__(self) -> None:
        self._lines = Lines()
        self._probed: set[Hashable] = set()
        """Without those that failed a probe, which stay in view."""
        self._too_slow: set[Hashable] = set()

    def run(self, recording: Recording, request: Request) -> Result:
        result = Result()
        reached = recording.reached(request.names)
        for node in reached:
            if node.region:
                for graph in node.region.graphs:  # its eager run has its own checks
                    self._lines.note(graph, [])
            if node.kernel:
                result.findings += _overwritten_gradient(recording, node, request)
        nodes = [node for node in reached if _is_tested_here(recording, node)]
        bearings: list[Bearing] = []
        if calls := [recording.call_of[node] for node in nodes if node in recording.call_of]:
            sandbox = Sandbox(recording.model)
            with sandbox.protecting():
                result.add(self._test(recording, request, calls, sandbox, bearings))
        result.add(self._lines.stand_in(recording, [node for node in nodes if node not in recording.call_of], bearings))
        result.add(passed_on(recording, request.names, bearings))
        return result

    def _test(
        self, recording: Recording, request: Request, calls: list[Call], sandbox: Sandbox, bearings: list[Bearing]
    ) -> Result:
        """It adds the calls' verdicts to `bearings`, and returns the findings and the gaps."""
        result = Result()
        wrong: dict[Hashable, list[tuple[Call, KernelVerdicts]]] = {}
        deadline = time.monotonic() + LONGEST_SECONDS
        tested: set[Hashable] = set()
        for call in calls:
            line = call.node.signature
            if line in tested and time.monotonic() > deadline and not request.options.wants(PATH):
                result.add(self._lines.stand_in(recording, [call.node], bearings))
                continue
            is_limited = request.is_budgeted and line not in tested
            tested.add(line)
            try:
                judged = self._judge_in_time(call, sandbox, deadline if is_limited else math.inf)
            except NotCheckable as error:
                self._lines.note_refusal(call.node, str(error))
                result.add(self._lines.stand_in(recording, [call.node], bearings))
                continue
            self._lines.note(call.node, judged.verdicts)
            bearings += by_input(call.node, judged.verdicts)
            if judged.faults:
                wrong.setdefault((line, call.hooked, judged.deliberate), []).append((call, judged))
        for group in wrong.values():
            result.add(_finding(recording, group, request))
        return result

    def _judge_in_time(self, call: Call, sandbox: Sandbox, deadline: float) -> KernelVerdicts:
        if call.node.signature in self._too_slow:
            raise NotCheckable(_TOO_SLOW)
        start = time.monotonic()
        try:
            return self._judge(KernelProgram(call, sandbox, deadline))
        except OutOfTime:
            if time.monotonic() - start > LONGEST_SECONDS / 2:  # or else other kernels have used the time up
                self._too_slow.add(call.node.signature)
            raise NotCheckable(_TOO_SLOW) from None

    def _judge(self, program: KernelProgram) -> KernelVerdicts:
        call = program.call
        node = program.call.node
        kernel = program.call.node.kernel
        assert kernel is not None
        if kernel.communicates and kernel.computes:
            raise NotCheckable(_COMMUNICATES)
        if kernel.communicates or not has_finite_gradients(call):
            return KernelVerdicts([])  # each has a check of its own
        if is_engines_hook(kernel.custom) or (current_rank() is not None and _passes_through(call)):
            return KernelVerdicts([])  # it is there for its side effects, which must not happen again
        judged = judge_kernel(program)
        if not judged.faults and node.signature not in self._probed and not kernel.is_graph:
            probed = attempt(lambda: probe_kernel(program))
            if probed and probed.faults:
                return probed
            self._probed.add(node.signature)
        return judged


def _is_tested_here(recording: Recording, node: Node) -> bool:
    """A checkpoint's recomputation, and a call that crosses ranks, have checks of their own."""
    if node.kernel is None or node.kind is not Kind.KERNEL or is_checkpoint(node.kernel, recording.live[node]):
        return False
    return not (recording.measures_crossings and crosses_ranks(node))


def _passes_through(call: Call) -> bool:
    """It has returned its inputs, and their gradients, as it got them."""
    outputs = [(call.outputs[index], gradient) for index, gradient in call.incoming.items() if call.outputs]
    inputs = [(call.inputs[index], gradient) for index, gradient in (call.outgoing or {}).items()]
    kernel = call.node.kernel
    if not (kernel and kernel.custom) or kernel.computes or not len(inputs) == len(outputs) == len(call.wanted):
        return False
    return call.body is not None and all(any(all(map(_equal, one, other)) for other in outputs) for one in inputs)


def _equal(one: Tensor, other: Tensor | None) -> bool:
    return other is not None and one.layout == other.layout == torch.strided and torch.equal(one, other.to(one.device))


def _finding(recording: Recording, wrong: list[tuple[Call, KernelVerdicts]], request: Request) -> Result:
    """The calls that one line makes for all layers. A fault in them has one cause."""
    bearings = [each for call, judged in wrong for each in by_input(call.node, judged.faults)]
    right = {call.node: judged.right for call, judged in wrong if judged.right is not None}
    return blame(recording, request.names, bearings, _cause(recording, *wrong[0]), right or None)


def _cause(recording: Recording, call: Call, judged: KernelVerdicts) -> Cause:
    node = call.node
    kernel = call.node.kernel
    assert kernel is not None
    if call.hooked:
        return hook_cause(call)
    if kernel.is_graph:
        return replace(regions.of_graph(recording, call, judged.verdicts), deliberate=judged.deliberate)
    inputs = ", ".join(input_name(node, int(fault.parameter)) for fault in judged.faults[:4])
    place = f", in {judged.faults[0].detail}" if judged.faults[0].detail else ""
    details = [f"{judged.detail or NOT_THE_DERIVATIVE}, for {inputs}{place}", *definition_lines(node)]
    writer = None if judged.deliberate else bundle.of_kernel(call, judged.right or {}, recording.model)
    return cause_at(node, details, writer, judged.deliberate)


def _overwritten_gradient(recording: Recording, node: Node, request: Request) -> list[Finding]:
    edge, distance = recording.live[node].overwrote or (None, 0.0)
    if edge is None or distance <= kernel_floor(node.unit):
        return []
    names = [name for name in recording.behind([edge[0]]) if name in request.names] or recording.nearest(edge)
    faults = [Fault(name, PATH, Gap(math.nan, 1.0, distance), persistent=True) for name in names]
    victim = f"{edge[0].name or edge[0].operator.name} ({shorten(edge[0].site.location or 'a parameter')})"
    detail = (
        f"its backward overwrites the incoming gradient, which autograd has also handed to {victim}. Give it a copy."
    )
    return [Finding(in_model_order(recording, faults), cause_at(node, [detail, *definition_lines(node)]))]
