"""For gradients that differ from the float64 reference."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice

from gradwatch._core.causes import Cause
from gradwatch._core.checks import Finding
from gradwatch._core.errors import attempt
from gradwatch._gluon import operators
from gradwatch._gluon.localize.audit import Audit, passed_on
from gradwatch._gluon.localize.buffers import dirty_parameters
from gradwatch._gluon.localize.causes import cause_in
from gradwatch._gluon.localize.operator import NARROW_SUM, OUTPUT, judge_operator
from gradwatch._gluon.operators import Trait
from gradwatch._gluon.replay import paths
from gradwatch._gluon.replay.engine import OperatorBackward, Replay
from gradwatch._gluon.replay.kernels import TRAINING, Settings
from gradwatch._numerics.gap import Gap, Gradients
from gradwatch._numerics.tolerances import floor, precision_name
from gradwatch._numerics.verdict import Fault

OWN_FIGURES = "the figures are those of this operator's result"
_EVERY_INPUT = "when every input of this operator takes a gradient, into an empty buffer, it is right"
_BRIDGE = (
    "its backward method is right, but MXNet stops delivering the results at the first input that takes no "
    "gradient, and drops those for grad_req='add'"
)
_MIXED_MODES = (
    "its forward and backward passes ran in different modes: give backward() the same train_mode, "
    "or freeze BatchNorm with use_global_stats=True"
)


def agrees(gradients: Gradients, truth: Gradients, fault: Fault, unit: float) -> bool:
    """Whether `gradients` are free of this fault."""
    gap = Gap.between(gradients.get(fault.parameter), truth.get(fault.parameter))
    return gap.error < floor(unit) / 2 or gap.error < min(fault.gap.error, 1.0) / 10


def explain_gaps(audit: Audit, faults: Sequence[Fault]) -> Iterator[Finding]:
    """By a wrong operator, then by one that reads its buffers, and last by how they are joined."""
    replay = audit.replay
    recording = replay.recording
    by_name = {fault.parameter: fault for fault in faults}
    remaining = {name: by_name[name] for name in recording.nearest_first if name in by_name}

    def take(names: Collection[str]) -> list[Fault]:
        return [remaining.pop(name) for name in list(remaining) if name in names]

    for step, own in audit.wrong:
        behind = {each.parameter for each in passed_on(recording, step.call, own, remaining)}
        if explained := take(behind):
            is_subtle = explained[0].detail == OWN_FIGURES
            details = [OWN_FIGURES] if is_subtle else _graph_cures(replay, explained, audit.gradients)
            yield Finding(explained, _operator_cause(replay, step, own, *details))
    for step in replay.walk(replay.anchors, lambda call: TRAINING, {}):
        if not remaining:
            return
        dirty, cause = dirty_parameters(replay, step)
        if explained := take(dirty):
            yield Finding(explained, cause)
    if rest := list(remaining.values()):
        yield Finding(rest, _graph_cause(replay, rest[::-1], audit.gradients))


def _graph_cause(replay: Replay, faults: Sequence[Fault], truth: Gradients) -> Cause:
    """Every operator is right alone, so the fault is in how they are joined."""
    cures = tuple(_graph_cures(replay, faults, truth))
    name = faults[-1].parameter
    readers = [call for call in replay.recording.calls if any(value.parameter == name for value in call.inputs)]
    if not readers:
        return Cause(details=cures)
    cause = cause_in(readers[-1], *cures)
    regions = [call.region for call in replay.recording.calls if call.region]
    if paths.EAGER.cure in cures:
        return replace(cause, operation="CachedOp", module=(readers[-1].region or regions[-1]).block)
    if paths.ACCUMULATION.cure in cures:  # MXNet sums the gradients of a weight's several uses with add_n
        return cause if len(readers) == 1 else replace(cause, operation="add_n")
    return replace(cause, operation=None)


def _operator_cause(replay: Replay, step: OperatorBackward, faults: Sequence[Fault], *details: str) -> Cause:
    """`faults` are the operator's own, its outputs first."""
    call = step.call
    fault = faults[0]
    is_forward = fault.parameter.startswith(OUTPUT)
    result = "its forward pass" if is_forward else f"the gradient of its input {fault.parameter} (counting from 0)"
    if fault.detail == NARROW_SUM:
        return cause_in(call, f"{result} has {NARROW_SUM}: the error goes when fewer terms are summed", *details)
    finding = f"{result} is wrong in {precision_name(fault.unit)}" + (f", in {fault.detail}" if fault.detail else "")
    if is_forward:
        return cause_in(call, finding, *details)
    if operators.has(call.operator, Trait.DEPENDS_ON_MODE) and call.site.training != replay.recording.train_mode:
        return cause_in(call, _MIXED_MODES)
    return cause_in(call, finding, *islice(_operator_cures(replay, step), 1), *details)


def _operator_cures(replay: Replay, step: OperatorBackward) -> Iterator[str]:
    """The changes to this operator alone that put it right, the smallest first."""
    call = step.call
    alone = replace(replay.recording, calls=[call])
    changes = [(path.settings_of(call), path.cure) for path in paths.PATHS if path.settings_of and path.applies(alone)]
    changes.insert(-1, (Settings(every_input=True), _EVERY_INPUT if call.function is None else _BRIDGE))
    for settings, cure in changes:
        if not any(each.kind for each in judge_operator(replay.kernels, step, settings)):
            yield cure


def _graph_cures(replay: Replay, faults: Sequence[Fault], truth: Gradients) -> Iterator[str]:
    def cures(gradients: Gradients | None) -> bool:
        return gradients is not None and all(agrees(gradients, truth, fault, replay.unit) for fault in faults)

    if any(fault.persistent is False for fault in faults) and cures(replay.repeat):
        return  # any second run puts it right
    for path in paths.PATHS:
        # Not every operator can give every input a gradient, so a path may refuse.
        if path.whole and path.applies(replay.recording) and cures(attempt(partial(path.whole, replay))):
            yield path.cure
