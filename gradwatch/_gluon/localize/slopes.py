"""For float64 gradients that are not the slope of the loss."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace

from gradwatch._core.causes import Cause
from gradwatch._core.checks import Finding
from gradwatch._gluon import operators
from gradwatch._gluon.capture.recording import Call
from gradwatch._gluon.localize.causes import cause_in, kernel_cause
from gradwatch._gluon.localize.gaps import faults_behind
from gradwatch._gluon.operators import Trait
from gradwatch._gluon.replay.engine import OperatorBackward, Replay
from gradwatch._gluon.replay.kernels import FLOAT64
from gradwatch._gluon.replay.objectives import LossObjective, wrong_inputs
from gradwatch._numerics.verdict import Verdict

SEARCH_SECONDS = 20.0


def explain_slopes(replay: Replay, objective: LossObjective, faults: Sequence[Verdict]) -> Iterator[Finding]:
    """A gradient that may be altered on purpose comes last, so that it hides no fault behind it."""
    deadline, remaining = time.monotonic() + SEARCH_SECONDS, list(faults)
    tests, meant = replay.kernel_tests(), []
    for step in replay.walk(objective.values, lambda call: FLOAT64, {}):
        if not remaining:
            return
        call = step.call
        in_time = time.monotonic() < deadline or call in tests or _alters(call)
        if in_time and faults_behind(replay, call, list(step.gradients), remaining):
            positions, cause = _wrong_at(replay, step)
            explained = faults_behind(replay, call, positions, remaining)
            if explained and cause.deliberate:
                meant.append(Finding(explained, cause))
            elif explained:
                remaining = [fault for fault in remaining if fault not in explained]
                yield Finding(explained, cause)
    yield from meant


def _alters(call: Call) -> bool:
    return operators.has(call.operator, Trait.ALTERS_GRADIENT)


def _wrong_at(replay: Replay, step: OperatorBackward) -> tuple[list[int], Cause]:
    call = step.call
    if test := replay.kernel_tests().get(call):
        return [each.position for each in test.mismatches if each.in_this_step], kernel_cause(call, test)
    details = ["its backward pass is not the derivative of its forward pass, in float64 too"]
    if operators.has(call.operator, Trait.LOSS_LAYER):
        details.append(f"{call.operator} ignores the gradient that reaches it: compute the loss with gluon.loss")
    return wrong_inputs(replay.kernels, step) or [], replace(cause_in(call, *details), deliberate=_alters(call))
