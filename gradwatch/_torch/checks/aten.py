"""Reports what the judge has found of each aten kernel as it ran: on the `float64` path, and on the `cpu` path."""

from collections.abc import Hashable, Iterator
from dataclasses import replace

from gradwatch._core.causes import Cause
from gradwatch._core.checks import Finding, Request, Result
from gradwatch._numerics.tolerances import MARGIN, precision_name
from gradwatch._numerics.verdict import Fault, Passed
from gradwatch._torch.aten.confirm import NARROW_SUM
from gradwatch._torch.aten.judge import CPU_PATH, UNDERFLOWS, Judged
from gradwatch._torch.localize.causes import cause_at, cures, is_closer
from gradwatch._torch.localize.reach import Bearing, blame, in_model_order, passed_on, unchecked_behind
from gradwatch._torch.recording import Gradients, Kind, Node, Recording


class AtenCheck:
    def run(self, recording: Recording, request: Request) -> Result:
        result = Result()
        bearings: list[Bearing] = []
        wrong: dict[Hashable, list[tuple[Judged, Bearing]]] = {}
        unchecked: dict[tuple[Hashable, str], list[Node]] = {}
        for node in recording.reached(request.names):
            if node.kind is Kind.UNRECORDED:
                unchecked.setdefault((None, node.name or ""), []).append(node)
            for judged in (*node.judged, *recording.live[node].judged):
                # An opaque operator is judged as a whole, which stands in for the kernels that could not be.
                if judged.refusal and not node.opaque:
                    unchecked.setdefault((node.signature, judged.refusal), []).append(node)
                for bearing in _bearings(node, judged, request):
                    bearings.append(bearing)
                    if bearing.verdict.kind:
                        wrong.setdefault((node.signature, judged.is_backward), []).append((judged, bearing))
        for (_, reason), nodes in unchecked.items():
            result.add(unchecked_behind(recording, nodes, reason))
        for calls in wrong.values():
            judged = calls[0][0]
            # A wrong output spoils the inputs of later operators, so the replay cannot measure its effect.
            right: dict[Node, Gradients] | None = {} if judged.is_backward else None
            cause = _cause(recording, calls)
            result.add(blame(recording, request.names, [each for _, each in calls], cause, right))
        result.add(_lost_to_underflow(recording, request, bearings))
        result.add(passed_on(recording, request.names, bearings))
        return result


def _lost_to_underflow(recording: Recording, request: Request, bearings: list[Bearing]) -> Result:
    """Underflow is only precision loss, unless it leaves a parameter with no gradient at all."""
    emptied = [each for each in bearings if each.verdict.detail == UNDERFLOWS and not each.verdict.gap.norm]
    for node, verdict, _ in sorted(emptied, key=lambda each: -each.node.order):
        totals = {name: recording.live[recording.parameters[name]].total for name in recording.behind([node])}
        zeros = [name for name, total in totals.items() if total is not None and total == 0]
        if names := [name for name in zeros if name in request.names]:
            faults = [Fault(name, verdict.path, verdict.gap, kind="zero", persistent=True) for name in names]
            cause = cause_at(node, [f"it has {UNDERFLOWS}"])
            return Result(list(faults), [Finding(in_model_order(recording, faults), cause)])
    return Result()


def _bearings(node: Node, judged: Judged, request: Request) -> Iterator[Bearing]:
    for index, verdict in judged.verdicts.items():
        if request.options.paths == "auto" or request.options.wants(verdict.path):
            if isinstance(verdict, Fault) and not judged.is_backward:
                verdict = replace(verdict, kind="diverged")
            elif isinstance(verdict, Passed) and not judged.is_backward and (index or verdict.noise > 1 / MARGIN):
                verdict = replace(verdict, advisory=verdict.blind)  # a statistic, or a mean that is zero in truth
            yield Bearing(node, verdict, judged.reaches.get(index))


def _cause(recording: Recording, calls: list[tuple[Judged, Bearing]]) -> Cause:
    judged, (node, fault, inputs) = calls[0]
    precision = precision_name(fault.unit)
    if fault.detail == NARROW_SUM:
        finding = f"its kernel {judged.name} has {NARROW_SUM}: the error goes when the terms are summed in parts"
    else:
        finding = f"its kernel {judged.name} is wrong in {precision}" + (f", in {fault.detail}" if fault.detail else "")
    details = [finding]
    if not judged.is_backward:
        details.append("its forward result is wrong already; the figures are that result's")
    call = recording.call_of.get(node)
    if fault.path == CPU_PATH:
        details.append("it goes away on the cpu path, not on float64")
    elif call and call.outgoing and judged.is_backward and isinstance(fault, Fault) and fault.persistent:
        details += cures(call, is_closer(call, min(inputs or call.wanted)))
    writer = next((each.write_bundle for each, _ in calls if each.write_bundle), None)
    return cause_at(node, details, writer)
