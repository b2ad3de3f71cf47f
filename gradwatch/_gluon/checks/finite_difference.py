"""Tests each operator's float64 backward against its float64 forward. It finds what is wrong in every precision."""

from collections.abc import Hashable

from gradwatch._core.checks import Request, Result
from gradwatch._gluon import operators
from gradwatch._gluon.capture.recording import Call
from gradwatch._gluon.checks.kernel import wrong_derivatives
from gradwatch._gluon.checks.skipping import skipping
from gradwatch._gluon.localize.audit import Audit, Replayed, weakest
from gradwatch._gluon.localize.derivative import Derivative, judge_formula
from gradwatch._gluon.operators import Trait
from gradwatch._gluon.replay import paths
from gradwatch._gluon.replay.engine import OperatorBackward
from gradwatch._gluon.replay.kernels import TRAINING
from gradwatch._numerics.slopes import PATH
from gradwatch._numerics.verdict import Unchecked

_NOT_TRAININGS = 'finite differences test the float64 gradient, not training\'s own. Add "float64" to paths=.'
_WIDTHS = {"num_filter", "num_hidden"}


class FiniteDifferenceCheck:
    def run(self, recording: Replayed, request: Request) -> Result:
        result = Result()
        options = request.options
        on_cpu = options.wants("cpu") and paths.CPU.applies(recording.replay.recording)
        if options.named_paths and not (options.wants("float64") or on_cpu):
            result.verdicts.append(Unchecked(_NOT_TRAININGS, tuple(request.names), quiet=True))
        if recording.is_first:
            with skipping(PATH, result, request.names):
                result.add(judge_formulas(recording.audit, request))
        return result


def judge_formulas(audit: Audit, request: Request) -> Result:
    """A call that has passed stands for the others of its kind."""
    replay = audit.replay
    recording = replay.recording
    result = Result()
    derivatives: dict[Call, Derivative] = {}
    right: dict[Hashable, Derivative] = {}
    for step in replay.walk(replay.anchors, lambda call: TRAINING, {}):
        call = step.call
        if operators.has(call.operator, Trait.LOSS_LAYER) and call.outputs[0] in recording.heads:
            reason = f"{call.name} never computes the loss that it differentiates. Use gluon.loss."
            result.verdicts.append(Unchecked(reason, path=PATH))
        elif call in audit.derivatives:
            derivatives[call] = audit.derivatives[call]
        else:
            kind = _kind(step)
            derivatives[call] = right.get(kind) or judge_formula(replay.kernels, step)
            if not any(each.kind or each.blind for each in derivatives[call].verdicts):
                right[kind] = derivatives[call]
    result.add(wrong_derivatives(recording, derivatives, request))
    result.verdicts += weakest(recording, {call: each.verdicts for call, each in derivatives.items()}, request.names)
    return result


def _kind(step: OperatorBackward) -> Hashable:
    """Dense and convolutional layers are costly, and their formulas are the same at any size."""
    call = step.call
    attributes = frozenset(item for item in call.attributes.items() if item[0] not in _WIDTHS)
    shapes = tuple(each.shape for each in step.inputs) if _WIDTHS.isdisjoint(call.attributes) else ()
    return call.operator, attributes, shapes, tuple(step.gradients), call.site.training, *map(id, call.subgraphs)
