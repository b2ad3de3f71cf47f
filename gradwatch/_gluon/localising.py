"""After a disagreement: which operator is wrong first, and which single change puts it right."""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice

from gradwatch._core.causes import Cause
from gradwatch._numerics.gap import Gap, Gradients
from gradwatch._gluon import arrays, operators, paths
from gradwatch._gluon.kernels import FLOAT64, TRAINING, Way
from gradwatch._gluon.objectives import ProgramObjective, wrong_inputs
from gradwatch._gluon.program import Call
from gradwatch._gluon.replay import Replay, Step
from gradwatch._numerics.verdict import Verdict, floor

SEARCH_SECONDS = 20.0

_EVERY_INPUT = "when every input of this operator takes a gradient, into an empty buffer, it is right"
_BRIDGE = (
    "its backward method is right, but MXNet stops delivering the results at the first input that takes no "
    "gradient, and drops those for grad_req='add'"
)
_MIXED_MODES = (
    "its forward and backward passes ran in different modes: give backward() the same train_mode, "
    "or freeze BatchNorm with use_global_stats=True"
)


@dataclass
class Finding:
    faults: list[Verdict]
    cause: Cause
    wrong_reference: Call | None = None
    """Set where finite differences side with training: these are no faults."""


def agrees(gradients: Gradients, truth: Gradients, fault: Verdict, unit: float) -> bool:
    """Whether `gradients` are free of this fault."""
    gap = Gap.between(gradients.get(fault.parameter), truth.get(fault.parameter))
    return gap.error < floor(unit) / 2 or gap.error < min(fault.gap.error, 1.0) / 10


def explain_gaps(replay: Replay, faults: Sequence[Verdict], truth: Gradients) -> Iterator[Finding]:
    """For gradients that differ from `truth`, the float64 reference."""
    remaining = list(faults)
    for step in replay.walk(replay.anchors, lambda call: FLOAT64, {}):
        if not remaining:
            return
        if _reached(replay, step, list(step.gradients), remaining):
            wrong = _wrong_in(replay, step, TRAINING, remaining)
            if explained := _reached(replay, step, wrong, remaining):
                remaining = [fault for fault in remaining if fault not in explained]
                yield _blame_operator(replay, step, explained, truth)
    if remaining:
        yield Finding(remaining[::-1], _graph_cause(replay, remaining, truth))


def _graph_cause(replay: Replay, faults: Sequence[Verdict], truth: Gradients) -> Cause:
    """Every operator is right alone, so the fault is in how they are joined."""
    cures, name = tuple(_graph_cures(replay, faults, truth)), faults[-1].parameter
    readers = [call for call in replay.program.calls if any(value.parameter == name for value in call.inputs)]
    if not readers:
        return Cause(details=cures)
    cause = _cause(readers[-1], *cures)
    regions = [call.region for call in replay.program.calls if call.region]
    if paths.EAGER.cure in cures:
        return replace(cause, operation="CachedOp", module=(readers[-1].region or regions[-1]).block)
    if paths.ACCUMULATION.cure in cures:  # MXNet sums the gradients of a weight's several uses with add_n
        return cause if len(readers) == 1 else replace(cause, operation="add_n")
    return replace(cause, operation=None)


def _reached(replay: Replay, step: Step, positions: Sequence[int], faults: Sequence[Verdict]) -> list[Verdict]:
    """The faults behind these inputs, the nearest first."""
    names = frozenset[str]().union(*(replay.program.reach[step.call.inputs[position]] for position in positions))
    order = {leaf.parameter: index for index, leaf in enumerate(replay.program.leaves)}
    behind = [fault for fault in faults if fault.parameter in names]
    return sorted(behind, key=lambda fault: -order[fault.parameter])


def _wrong_in(replay: Replay, step: Step, way: Way, faults: Sequence[Verdict]) -> list[int]:
    """The inputs whose gradient, computed in this way, is off by enough to matter to the faults."""
    _, gradients = replay.kernels.backward(step.call, step.inputs, step.incoming, list(step.gradients), way)
    if way == TRAINING and replay.strays(step):
        return list(step.gradients)
    least = max(floor(replay.unit) / 2, min(min(fault.gap.error, 1.0) for fault in faults) / 10)
    gaps = {at: Gap.between(arrays.flat(array), arrays.flat(step.gradients[at])) for at, array in gradients.items()}
    return [position for position, gap in gaps.items() if not gap.error <= least]


def _blame_operator(replay: Replay, step: Step, faults: list[Verdict], truth: Gradients) -> Finding:
    call = step.call
    if replay.strays(step):
        # The user's kernel may assume float32, and return nonsense for anything else.
        if call.is_users and wrong_inputs(replay.kernels, step, TRAINING, forward=TRAINING) == []:
            return Finding(faults, _cause(call), wrong_reference=call)
        return Finding(faults, _cause(call, "its forward pass already differs from float64"))
    if wrong_inputs(replay.kernels, step) and wrong_inputs(replay.kernels, step, TRAINING) == []:
        return Finding(faults, _cause(call), wrong_reference=call)
    if call.operator in operators.DEPEND_ON_MODE and call.site.training != replay.program.train_mode:
        return Finding(faults, _cause(call, _MIXED_MODES))
    cure = islice(_operator_cures(replay, step, faults), 1)
    return Finding(faults, _cause(call, *cure, *_graph_cures(replay, faults, truth)))


def _operator_cures(replay: Replay, step: Step, faults: Sequence[Verdict]) -> Iterator[str]:
    """The changes to this operator alone that put it right, the smallest first."""
    call, alone = step.call, replace(replay.program, calls=[step.call])
    changes = [(path.route(call), path.cure) for path in paths.PATHS if path.route and path.applies(alone)]
    changes.insert(-1, (Way(every_input=True), _EVERY_INPUT if call.function is None else _BRIDGE))
    return (cure for way, cure in changes if not _wrong_in(replay, step, way, faults))


def _graph_cures(replay: Replay, faults: Sequence[Verdict], truth: Gradients) -> Iterator[str]:
    if any(fault.persistent is False for fault in faults):
        repeat = replay.whole()[0]
        if all(agrees(repeat, truth, fault, replay.unit) for fault in faults):
            return  # any second run puts it right
    for path in paths.PATHS:
        if path.rerun and path.applies(replay.program):
            try:
                gradients = path.rerun(replay)
            except Exception:  # not every operator can give every input a gradient
                arrays.discard_pending_errors()
                continue
            if all(agrees(gradients, truth, fault, replay.unit) for fault in faults):
                yield path.cure


def explain_slopes(replay: Replay, objective: ProgramObjective, faults: Sequence[Verdict]) -> Iterator[Finding]:
    """For gradients that are not the slope of the loss. MXNet's faults come first: the user's may be meant."""
    deadline, remaining = time.monotonic() + SEARCH_SECONDS, list(faults)
    meant: list[Finding] = []
    for step in replay.walk(objective.values, lambda call: FLOAT64, {}):
        if not remaining:
            return
        in_time = time.monotonic() < deadline or may_be_meant(step.call)
        if in_time and _reached(replay, step, list(step.gradients), remaining):
            explained = _reached(replay, step, wrong_inputs(replay.kernels, step) or [], remaining)
            finding = Finding(explained, _slope_cause(step.call))
            if explained and finding.cause.deliberate:
                meant.append(finding)
            elif explained:
                remaining = [fault for fault in remaining if fault not in explained]
                yield finding
    yield from meant


def may_be_meant(call: Call) -> bool:
    return call.is_users or call.operator in operators.ALTER_GRADIENTS


def _slope_cause(call: Call) -> Cause:
    details = ["its backward pass is not the derivative of its forward pass, in float64 too"]
    if call.operator in operators.LOSS_LAYERS:
        details.append(f"{call.operator} ignores the gradient that reaches it: compute the loss with gluon.loss")
    return replace(_cause(call, *details), deliberate=may_be_meant(call))


def _cause(call: Call, *details: str) -> Cause:
    return Cause(call.name, call.site.block, call.site.location, details)


def explain_nonfinite(replay: Replay) -> Cause | None:
    """Where a NaN or Inf gradient comes from. None if the replay has none."""
    values, program = replay.anchors, replay.program
    broken = (
        step.call
        for step in replay.walk(values, lambda call: TRAINING, {})
        if not all(map(arrays.is_finite, step.gradients.values()))
    )
    if (call := next(broken, None)) is None:
        return None
    producers = {value: each for each in program.calls for value in each.outputs if value.data is None}
    if all(arrays.is_finite(values[value]) for value in (*call.inputs, *call.outputs) if value in values):
        return _cause(call, "it arose in the backward pass: this operator's inputs and outputs are finite")
    while (source := next((v for v in call.inputs if not arrays.is_finite(values[v])), None)) is not None:
        if source not in producers:
            if source.parameter:
                return Cause(details=(f"the weights were already NaN or infinite, {source.parameter} among them",))
            return _cause(call, "it came with the batch: an input that no trained weight affects is not finite")
        call = producers[source]
    return _cause(call, "it arose in the forward pass, from finite inputs")


def explain_stray_nonfinite(replay: Replay, names: Sequence[str]) -> Cause:
    """For a NaN that a replay does not give. A kernel that reads uninitialised memory is then wrong in other ways."""
    faults = [Verdict(name, "", Gap(math.inf, 1.0, math.inf), 0.0, 0.0, "nonfinite", False) for name in names]
    cause = next(explain_gaps(replay, faults, {})).cause
    remark = "it arose in the backward pass, and a repeat is finite: suspect uninitialised memory or the hardware"
    return replace(cause, details=(*cause.details, remark)) if cause.operation else Cause(details=(remark,))
