"""`reference=`: compares the gradients of two spellings of one loss."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import mxnet as mx

from gradwatch._core.causes import Cause
from gradwatch._core.checks import Finding, Request, Result
from gradwatch._core.errors import NotCheckable, foreign
from gradwatch._gluon import arrays
from gradwatch._gluon.capture.batches import MicroBatch
from gradwatch._gluon.capture.private import Block
from gradwatch._gluon.capture.recording import Recording
from gradwatch._gluon.checks.skipping import skipping
from gradwatch._gluon.localize.search import blame
from gradwatch._gluon.localize.slopes import explain_slopes
from gradwatch._gluon.replay import paths
from gradwatch._gluon.replay.engine import Replay
from gradwatch._gluon.replay.objectives import LossObjective
from gradwatch._gluon.replay.paths import PathTrial
from gradwatch._gluon.replay.replayed import replay_of
from gradwatch._gluon.replay.rerun import rerun
from gradwatch._numerics.verdict import Explained, Verdict, judge

PATH = "reference"


@dataclass(frozen=True)
class TwoLosses:
    """Both are run again, so that they start from the same state and draws."""

    net: Block
    own: MicroBatch
    second: MicroBatch


class SecondLossCheck:
    def __init__(self) -> None:
        self._explained = Explained()

    def run(self, recording: TwoLosses, request: Request) -> Result:
        result = Result()
        with skipping(PATH, result):
            own, second = (_record(recording.net, each) for each in (recording.own, recording.second))
            with replay_of(own) as replay, replay_of(second) as other:
                if any(call.drawn_once or call.seeded for call in (*own.calls, *second.calls)):
                    raise NotCheckable("the two losses draw random numbers that cannot be matched. Use nn.Dropout.")
                if _masks(own) != _masks(second):
                    raise NotCheckable("the two losses get different dropout masks. Call the net alike in both.")
                trial = PathTrial(replace(paths.COMBINED, name=PATH), replay, other=other)
                result.verdicts = judge(trial, request.names, self._explained)
                faults = [verdict for verdict in result.verdicts if verdict.kind]
                result.add(blame(faults, _explain(replay, other, faults)))
        return result


def _record(net: Block, micro_batch: MicroBatch) -> Recording:
    """The sum of its backward passes, into empty buffers."""
    with foreign("running the loss again"):
        parts = [ended.recording for ended in rerun(net, [micro_batch]).passes]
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


def _explain(replay: Replay, other: Replay, faults: Sequence[Verdict]) -> Iterator[Finding]:
    totals = [sum(arrays.flat(each.anchors[head]).sum() for head in each.recording.heads) for each in (replay, other)]
    if math.isclose(*totals, rel_tol=1e-3):
        for each, remark in (replay, ()), (other, ("that operator is in the reference, not in training's loss",)):
            for finding in explain_slopes(each, LossObjective(each), faults):
                if (cause := finding.cause).operation:  # the user asked for this comparison, so it is an alert
                    yield Finding(finding.faults, replace(cause, details=(*cause.details, *remark), deliberate=False))
    detail = f"the loss sums to {totals[0]:.6g}, and the reference to {totals[1]:.6g}"
    yield Finding(list(faults)[::-1], Cause(details=(detail,)))
