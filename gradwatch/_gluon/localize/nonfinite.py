"""Where a NaN or Inf gradient comes from."""

from collections.abc import Sequence
from dataclasses import replace

from gradwatch._core.causes import Cause
from gradwatch._core.checks import unmeasured
from gradwatch._gluon import arrays
from gradwatch._gluon.capture.recording import BackwardPass
from gradwatch._gluon.localize.audit import Audit
from gradwatch._gluon.localize.causes import cause_in
from gradwatch._gluon.localize.gaps import explain_gaps
from gradwatch._gluon.replay.engine import Replay
from gradwatch._gluon.replay.kernels import TRAINING
from gradwatch._gluon.replay.replayed import replay_of


def explain_nonfinite(ended: BackwardPass) -> Cause:
    with replay_of(ended.recording) as replay:
        return _origin(replay) or _stray(replay, ended.nonfinite)


def broken_weights(name: str) -> Cause:
    return Cause(details=(f"the weights were already NaN or infinite, {name} among them",))


def _origin(replay: Replay) -> Cause | None:
    """None if the replay has no NaN or Inf."""
    values = replay.anchors
    broken = (
        step.call
        for step in replay.walk(values, lambda call: TRAINING, {})
        if not all(map(arrays.is_finite, step.gradients.values()))
    )
    if (call := next(broken, None)) is None:
        return None
    producers = {value: each for each in replay.recording.calls for value in each.outputs if value.data is None}
    if all(arrays.is_finite(values[value]) for value in (*call.inputs, *call.outputs) if value in values):
        return cause_in(call, "it arose in the backward pass: this operator's inputs and outputs are finite")
    while sources := [value for value in call.inputs if not arrays.is_finite(values[value])]:
        source = sources[0]
        if source not in producers:
            if source.parameter:
                return broken_weights(source.parameter)
            return cause_in(call, "it came with the batch: an input that no trained weight affects is not finite")
        call = producers[source]
    return cause_in(call, "it arose in the forward pass, from finite inputs")


def _stray(replay: Replay, names: Sequence[str]) -> Cause:
    """For a NaN that a replay does not give. A kernel that reads uninitialised memory is then wrong in other values."""
    faults = [replace(each, persistent=False) for each in unmeasured(names)]
    first = next(explain_gaps(Audit(replay), faults), None)
    remark = "a repeat is finite: suspect uninitialised memory or the hardware"
    if first and first.cause.operation:
        return replace(first.cause, details=(*first.cause.details, remark))
    return Cause(details=(remark,))
