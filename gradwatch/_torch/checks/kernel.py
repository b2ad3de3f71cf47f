"""Every `autograd.Function`, library operator, transform and compiled graph: is its backward the derivative?"""

import math
from collections.abc import Hashable
from contextlib import ExitStack
from dataclasses import replace

from gradwatch._core.causes import Cause, shorten
from gradwatch._core.checks import Finding, Request, Result
from gradwatch._core.errors import NotCheckable, attempt
from gradwatch._numerics.differences import PATH
from gradwatch._numerics.gap import Gap
from gradwatch._numerics.tolerances import kernel_floor
from gradwatch._numerics.verdict import Verdict
from gradwatch._torch.localize import bundle, regions
from gradwatch._torch.localize.causes import (
    cause_at,
    definition_lines,
    gap_behind,
    in_model_order,
    input_name,
    result_of,
    spread,
)
from gradwatch._torch.localize.kernel import KernelVerdicts, judge_kernel, probe_kernel
from gradwatch._torch.localize.operator import NOT_THE_DERIVATIVE, hook_cause
from gradwatch._torch.localize.recomputation import is_checkpoint
from gradwatch._torch.recording import Call, Kind, Node, Recording
from gradwatch._torch.replay.kernel import KernelProgram
from gradwatch._torch.replay.sandbox import Sandbox
from gradwatch._torch.replay.trial import named
from gradwatch._torch.tensors import is_finite

_COMMUNICATES = "it computes while it communicates with other ranks, so it cannot be run again."
_TOO_ROUGH = "its slopes cannot be measured in this precision. gradwatch.check in float32 can."


class KernelCheck:
    def __init__(self) -> None:
        self._deliberate: set[Hashable] = set()
        self._probed: set[Hashable] = set()
        """Without those that failed a probe, which stay in view."""

    def run(self, recording: Recording, request: Request) -> Result:
        result, wanted = Result(), recording.bits(request.names, others=True)
        for node in reversed(recording.nodes):
            if node.kernel and recording.live[node].overwrote:
                result.findings += _overwritten_gradient(recording, node, request)
        calls = [call for call in recording.calls_of(Kind.KERNEL) if recording.upstream[call.node] & wanted]
        with ExitStack() as stack:
            sandbox = Sandbox(recording.model)
            if calls:
                stack.enter_context(sandbox.protecting())
            for call in calls:
                try:
                    result.add(self._check(recording, KernelProgram(call, sandbox), request))
                except NotCheckable as error:
                    result.add(gap_behind(recording, call.node, str(error)))
        if recording.complete and request.options.has_independent_path:
            result.covered = {verdict.parameter for verdict in result.verdicts}
        return result

    def _check(self, recording: Recording, program: KernelProgram, request: Request) -> Result:
        call, node, kernel = program.call, program.call.node, program.call.node.kernel
        assert kernel is not None
        if kernel.communicates and kernel.computes:
            raise NotCheckable(_COMMUNICATES)
        is_spoiled = not is_finite([*call.incoming.values(), *(call.outgoing or {}).values()])
        if is_spoiled or kernel.communicates or is_checkpoint(kernel, recording.live[node]):
            return Result()  # each has a check of its own
        judged = judge_kernel(program, node.signature in self._deliberate and not request.thorough)
        if not judged.faults and node.signature not in self._probed and not kernel.is_graph:
            probed = attempt(lambda: probe_kernel(program))
            judged = probed if probed and probed.faults else judged
            self._probed.update([] if judged.faults else [node.signature])
        self._deliberate.update([node.signature] if judged.deliberate else [])
        cause = _cause(recording, call, judged) if judged.faults else None
        result = result_of(recording, call, request.names, judged.verdicts, cause)
        if cause and cause.deliberate:  # what reaches the parameters from here on is still compared
            allowed = [replace(v, kind=None, gap=Gap(0.0, 0.0, 0.0), noise=math.nan) for v in judged.faults]
            result.add(result_of(recording, call, request.names, allowed, None))
        elif cause and judged.right is not None:
            if faults := spread(recording, request.names, node, judged.right, judged.faults[0]):
                nearest = [each for each in result.verdicts if each.parameter not in {f.parameter for f in faults}]
                result = Result(nearest + faults, [Finding(in_model_order(recording, faults), cause)])
        elif any(verdict.noise == math.inf for verdict in judged.verdicts):
            result.add(gap_behind(recording, node, _TOO_ROUGH))
        return result


def _cause(recording: Recording, call: Call, judged: KernelVerdicts) -> Cause:
    node, kernel = call.node, call.node.kernel
    assert kernel is not None
    if call.hooked:
        return hook_cause(call)
    if kernel.is_graph:
        return replace(regions.of_graph(recording, call, judged.verdicts), deliberate=judged.deliberate)
    inputs = ", ".join(input_name(node, int(fault.parameter)) for fault in judged.faults[:4])
    details = [f"{judged.detail or NOT_THE_DERIVATIVE}, for {inputs}", *definition_lines(node)]
    writer = None if judged.deliberate else bundle.of_kernel(call, named(judged.right or {}))
    return cause_at(node, details, writer, judged.deliberate)


def _overwritten_gradient(recording: Recording, node: Node, request: Request) -> list[Finding]:
    edge, distance = recording.live[node].overwrote or (None, 0.0)
    if edge is None or distance <= kernel_floor(node.unit):
        return []
    names = [name for name in recording.behind([edge[0]]) if name in request.names] or recording.nearest(edge)
    faults = [Verdict(name, PATH, Gap(math.nan, 1.0, distance), math.nan, 0.0, "diverged", True) for name in names]
    victim = f"{edge[0].name or edge[0].operator.name} ({shorten(edge[0].site.location or 'a parameter')})"
    detail = f"its backward overwrites the incoming gradient, which autograd has also handed to {victim}. Give it a copy."
    return [Finding(in_model_order(recording, faults), cause_at(node, [detail, *definition_lines(node)]))]
