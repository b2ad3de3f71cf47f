"""`reference=`: compares the gradients of two spellings of one loss."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import mxnet as mx

from gradwatch._core.causes import Cause
from gradwatch._core.checks import Finding, Request, Result
from gradwatch._core.errors import NotCheckable, foreign
from gradwatch._core.options import TWIN
from gradwatch._gluon import arrays
from gradwatch._gluon.capture.batches import MicroBatch
from gradwatch._gluon.capture.private import Block
from gradwatch._gluon.capture.recording import Recording
from gradwatch._gluon.checks.finite_difference import judge_formulas
from gradwatch._gluon.checks.reference import compare
from gradwatch._gluon.checks.skipping import skipping
from gradwatch._gluon.localize.audit import Audit, Replayed
from gradwatch._gluon.localize.search import blame
from gradwatch._gluon.replay import paths
from gradwatch._gluon.replay.engine import Replay
from gradwatch._gluon.replay.kernels import FLOAT64
from gradwatch._gluon.replay.replayed import replay_of
from gradwatch._gluon.replay.rerun import rerun
from gradwatch._numerics.gap import Gap, Gradients, difference, norm
from gradwatch._numerics.verdict import Compared, Fault, decide

PATH = "reference"


@dataclass(frozen=True)
class TwoLosses:
    """Both are run again, so that they start from the same state and draws."""

    net: Block
    own: MicroBatch
    second: MicroBatch


class SecondLossCheck:
    def run(self, recording: TwoLosses, request: Request) -> Result:
        result = Result()
        with skipping(PATH, result):
            own, second = (_record(recording.net, each) for each in (recording.own, recording.second))
            with replay_of(own) as replay, replay_of(second) as other:
                if any(call.drawn_once or call.seeded for call in (*own.calls, *second.calls)):
                    raise NotCheckable("the two losses draw random numbers that cannot be matched. Use nn.Dropout.")
                if _masks(own) != _masks(second):
                    raise NotCheckable("the two losses get different dropout masks. Call the net alike in both.")
                result.verdicts += _judge(replay, other, request)
                faults = [each for each in result.verdicts if isinstance(each, Fault)]
                result.add(blame(faults, _explain(replay, other, faults, request)))
                if request.options.named_paths and not request.options.wants("float64"):
                    step = Replayed(replay, replay.repeat, is_first=True)
                    result.add(compare(replace(paths.COMBINED, name=PATH), step, request.names))
        return result


def _judge(replay: Replay, other: Replay, request: Request) -> Iterator[Compared]:
    """Both run in float64. Some kernels have none, so the noise is what training's precision does to either."""
    ours, theirs = (_in_float64(each) for each in (replay, other))
    for name in request.names:
        gap = Gap.between(ours.get(name), theirs.get(name))
        if not (name in ours or name in theirs) or not math.isfinite(gap.distance):
            continue
        verdict = decide(name, PATH, gap, replay.unit)
        if verdict.kind:
            noise = norm(difference(replay.stepwise.get(name), ours.get(name)))
            noise += norm(difference(other.stepwise.get(name), theirs.get(name)))
            verdict = decide(name, PATH, gap, replay.unit, noise)
        yield verdict.with_sample(ours.get(name), theirs.get(name)) if isinstance(verdict, Fault) else verdict


def _in_float64(replay: Replay) -> Gradients:
    return replay.gradients(replay.unanchored(FLOAT64), lambda call: FLOAT64)


def _record(net: Block, micro_batch: MicroBatch) -> Recording:
    """The sum of its backward passes, into empty buffers."""
    with foreign("running the loss again"):
        passes = rerun(net, [micro_batch]).passes
    if passes and not any(ended.trained for ended in passes):
        raise NotCheckable(TWIN)
    parts = [ended.recording for ended in passes]
    if not parts:
        raise NotCheckable("a loss depends on no trainable parameter. Look for detach() or asnumpy().")
    return replace(
        parts[0],
        calls=list(dict.fromkeys(call for part in parts for call in part.calls)),
        heads=[head for part in parts for head in part.heads],
        head_gradients=[gradient for part in parts for gradient in part.head_gradients],
        elements=sum(part.elements for part in parts),
        before={leaf: mx.nd.zeros_like(array) for part in parts for leaf, array in part.before.items()},
    )


def _masks(recording: Recording) -> list[bytes]:
    masks = [call.inputs[1].data for call in recording.calls if call.label == "Dropout"]
    return [(arrays.flat(mask) != 0).tobytes() for mask in masks]


def _explain(replay: Replay, other: Replay, faults: Sequence[Fault], request: Request) -> Iterator[Finding]:
    totals = [sum(arrays.flat(each.anchors[head]).sum() for head in each.recording.heads) for each in (replay, other)]
    if math.isclose(*totals, rel_tol=1e-3):
        remarks = {replay: (), other: ("that operator is in the reference, not in training's loss",)}
        for each, remark in remarks.items():
            for finding in judge_formulas(Audit(each), request).findings:
                behind = {fault.parameter for fault in finding.faults}
                # The user asked for this comparison, so it is an alert.
                cause = replace(finding.cause, details=(*finding.cause.details, *remark), deliberate=False)
                yield Finding([fault for fault in reversed(faults) if fault.parameter in behind], cause)
    detail = f"the loss sums to {totals[0]:.6g}, and the reference to {totals[1]:.6g}"
    yield Finding(list(faults)[::-1], Cause(details=(detail,)))
