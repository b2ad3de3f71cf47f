"""Every `autograd.Function`, library operator, transform and compiled graph: is its backward the derivative?"""

import math
from collections.abc import Hashable
from contextlib import nullcontext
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
_TOO_ROUGH = "its forward pass is too rough, random or saturated for finite differences at this precision."


class KernelCheck:
    def __init__(self) -> None:
        self._deliberate: dict[Hashable, KernelVerdicts] = {}
        self._probed: set[Hashable] = set()
        """Without those that failed a probe, which stay in view."""

    def run(self, recording: Recording, request: Request) -> Result:
        result, wanted = Result(), recording.bits(request.names, others=True)
        for node in reversed(recording.nodes):
            if node.kernel and recording.live[node].overwrote:
                result.findings += _overwritten_gradient(recording, node, request)
        by_line: dict[Hashable, list[Call]] = {}
        for call in recording.calls_of(Kind.KERNEL):
            if recording.upstream[call.node] & wanted:
                by_line.setdefault((call.node.signature, call.hooked), []).append(call)
        sandbox = Sandbox(recording.model)
        with sandbox.protecting() if by_line else nullcontext():
            for calls in by_line.values():
                result.add(self._check_line(recording, [KernelProgram(call, sandbox) for call in calls], request))
        if recording.complete and request.options.has_independent_path:
            result.covered = {verdict.parameter for verdict in result.verdicts}
        return result

    def _check_line(self, recording: Recording, programs: list[KernelProgram], request: Request) -> Result:
        """The calls that one line makes for all layers. A fault in them has one cause."""
        result, signature, wrong = Result(), programs[0].call.node.signature, list[tuple[Call, KernelVerdicts]]()
        like = None if request.thorough and recording.complete else self._deliberate.get(signature)
        for program in programs:
            call = program.call
            try:
                judged = self._judge(recording, program, like)
            except NotCheckable as error:
                result.add(gap_behind(recording, call.node, str(error)))
                continue
            if judged.faults:
                wrong.append((call, judged))
                like = like or judged
            elif any(verdict.noise == math.inf for verdict in judged.verdicts):
                result.add(gap_behind(recording, call.node, _TOO_ROUGH))
            # What a deliberate backward sends on is still followed to the parameters.
            allowed = [
                replace(v, kind=None, gap=Gap(0.0, 0.0, 0.0)) if v.kind and judged.deliberate else v
                for v in judged.verdicts
            ]
            result.add(result_of(recording, call, request.names, [each for each in allowed if not each.kind], None))
        for deliberate in (False, True):
            if group := [(call, judged) for call, judged in wrong if judged.deliberate == deliberate]:
                result.add(_finding(recording, group, request))
                self._deliberate.update({signature: replace(group[0][1], right=None)} if deliberate else {})
        return result

    def _judge(self, recording: Recording, program: KernelProgram, like: KernelVerdicts | None) -> KernelVerdicts:
        call, node, kernel = program.call, program.call.node, program.call.node.kernel
        assert kernel is not None
        if kernel.communicates and kernel.computes:
            raise NotCheckable(_COMMUNICATES)
        is_spoiled = not is_finite([*call.incoming.values(), *(call.outgoing or {}).values()])
        if is_spoiled or kernel.communicates or is_checkpoint(kernel, recording.live[node]):
            return KernelVerdicts([])  # each has a check of its own
        judged = judge_kernel(program, like)
        if not judged.faults and node.signature not in self._probed and not kernel.is_graph and not like:
            probed = attempt(lambda: probe_kernel(program))
            judged = probed if probed and probed.faults else judged
            self._probed.update([] if judged.faults else [node.signature])
        return judged


def _finding(recording: Recording, wrong: list[tuple[Call, KernelVerdicts]], request: Request) -> Result:
    cause, right = (
        _cause(recording, *wrong[0]),
        {call.node: each.right for call, each in wrong if each.right is not None},
    )
    faults = [] if cause.deliberate else spread(recording, request.names, right, wrong[0][1].faults[0])
    measured = {fault.parameter for fault in faults}
    for call, judged in wrong:
        nearest = result_of(recording, call, request.names, judged.faults, None).verdicts
        faults += [fault for fault in nearest if fault.parameter not in measured]
    return Result([] if cause.deliberate else faults, [Finding(in_model_order(recording, faults), cause)])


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
    detail = (
        f"its backward overwrites the incoming gradient, which autograd has also handed to {victim}. Give it a copy."
    )
    return [Finding(in_model_order(recording, faults), cause_at(node, [detail, *definition_lines(node)]))]
