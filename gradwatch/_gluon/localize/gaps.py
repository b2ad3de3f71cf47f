"""For gradients that differ from the float64 reference."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice

from gradwatch._core.causes import Cause
from gradwatch._core.checks import Finding
from gradwatch._core.errors import attempt
from gradwatch._gluon import arrays, operators
from gradwatch._gluon.capture.recording import Call
from gradwatch._gluon.localize.buffers import dirty_parameters
from gradwatch._gluon.localize.causes import cause_in
from gradwatch._gluon.operators import Trait
from gradwatch._gluon.replay import paths
from gradwatch._gluon.replay.engine import OperatorBackward, Replay
from gradwatch._gluon.replay.kernels import FLOAT64, TRAINING, Settings
from gradwatch._gluon.replay.objectives import wrong_inputs
from gradwatch._numerics.gap import Gap, Gradients
from gradwatch._numerics.tolerances import floor
from gradwatch._numerics.verdict import Verdict

_EVERY_INPUT = "when every input of this operator takes a gradient, into an empty buffer, it is right"
_BRIDGE = (
    "its backward method is right, but MXNet stops delivering the results at the first input that takes no "
    "gradient, and drops those for grad_req='add'"
)
_MIXED_MODES = (
    "its forward and backward passes ran in different modes: give backward() the same train_mode, "
    "or freeze BatchNorm with use_global_stats=True"
)


def agrees(gradients: Gradients, truth: Gradients, fault: Verdict, unit: float) -> bool:
    """Whether `gradients` are free of this fault."""
    gap = Gap.between(gradients.get(fault.parameter), truth.get(fault.parameter))
    return gap.error < floor(unit) / 2 or gap.error < min(fault.gap.error, 1.0) / 10


def faults_behind(replay: Replay, call: Call, positions: Sequence[int], faults: Sequence[Verdict]) -> list[Verdict]:
    """The faults behind these inputs of a call, the nearest first."""
    names = replay.recording.behind(call.inputs[position] for position in positions)
    order = {leaf.parameter: index for index, leaf in enumerate(replay.recording.leaves)}
    return sorted((fault for fault in faults if fault.parameter in names), key=lambda fault: -order[fault.parameter])


def explain_gaps(replay: Replay, faults: Sequence[Verdict], truth: Gradients) -> Iterator[Finding | Call]:
    """A call among the findings is one that is right in training and wrong in float64, by finite differences."""
    remaining = list(faults)
    for step in replay.walk(replay.anchors, lambda call: FLOAT64, {}):
        if not remaining:
            return
        behind = partial(faults_behind, replay, step.call, faults=remaining)
        if not behind(list(step.gradients)):
            continue
        if explained := behind(_wrong_in(replay, step, TRAINING, remaining)):
            cause = _operator_cause(replay, step, explained, truth)
        else:
            dirty, cause = dirty_parameters(replay, step)
            explained = [fault for fault in behind(list(step.gradients)) if fault.parameter in dirty]
        if explained:
            remaining = [fault for fault in remaining if fault not in explained]
            yield Finding(explained, cause) if cause else step.call
    if remaining:
        yield Finding(remaining[::-1], _graph_cause(replay, remaining, truth))


def _graph_cause(replay: Replay, faults: Sequence[Verdict], truth: Gradients) -> Cause:
    """Every operator is right alone, so the fault is in how they are joined."""
    cures, name = tuple(_graph_cures(replay, faults, truth)), faults[-1].parameter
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


def _wrong_in(replay: Replay, step: OperatorBackward, settings: Settings, faults: Sequence[Verdict]) -> list[int]:
    """The inputs whose gradient, with these settings, is off by enough to matter to the faults."""
    _, gradients = replay.kernels.backward(step.call, step.inputs, step.incoming, list(step.gradients), settings)
    if settings == TRAINING and replay.strays(step):
        return list(step.gradients)
    least = max(floor(replay.unit) / 2, min(min(fault.gap.error, 1.0) for fault in faults) / 10)
    gaps = {at: Gap.between(arrays.flat(array), arrays.flat(step.gradients[at])) for at, array in gradients.items()}
    return [position for position, gap in gaps.items() if not gap.error <= least]


def _operator_cause(replay: Replay, step: OperatorBackward, faults: list[Verdict], truth: Gradients) -> Cause | None:
    """None if it is the reference that is wrong."""
    call = step.call
    if replay.strays(step):
        return cause_in(call, "its forward pass already differs from float64")
    if wrong_inputs(replay.kernels, step) and wrong_inputs(replay.kernels, step, TRAINING) == []:
        return None
    if operators.has(call.operator, Trait.DEPENDS_ON_MODE) and call.site.training != replay.recording.train_mode:
        return cause_in(call, _MIXED_MODES)
    cure = islice(_operator_cures(replay, step, faults), 1)
    return cause_in(call, *cure, *_graph_cures(replay, faults, truth))


def _operator_cures(replay: Replay, step: OperatorBackward, faults: Sequence[Verdict]) -> Iterator[str]:
    """The changes to this operator alone that put it right, the smallest first."""
    call, alone = step.call, replace(replay.recording, calls=[step.call])
    changes = [(path.settings_of(call), path.cure) for path in paths.PATHS if path.settings_of and path.applies(alone)]
    changes.insert(-1, (Settings(every_input=True), _EVERY_INPUT if call.function is None else _BRIDGE))
    return (cure for settings, cure in changes if not _wrong_in(replay, step, settings, faults))


def _graph_cures(replay: Replay, faults: Sequence[Verdict], truth: Gradients) -> Iterator[str]:
    def cures(gradients: Gradients | None) -> bool:
        return gradients is not None and all(agrees(gradients, truth, fault, replay.unit) for fault in faults)

    if any(fault.persistent is False for fault in faults) and cures(replay.whole()[0]):
        return  # any second run puts it right
    for path in paths.PATHS:
        # Not every operator can give every input a gradient, so a path may refuse.
        if path.whole and path.applies(replay.recording) and cures(attempt(partial(path.whole, replay))):
            yield path.cure
