"""Finds a spike in the gradient norm. On request it runs the step again, to tell the data from the machine."""

import math
from functools import partial
from itertools import compress

from gradwatch._core.causes import Cause
from gradwatch._core.checks import Finding, Request, Result
from gradwatch._core.errors import NotCheckable, contained, foreign
from gradwatch._core.spikes import Spikes, spike_notice
from gradwatch._gluon import arrays
from gradwatch._gluon.capture import private
from gradwatch._gluon.capture.norms import Norms
from gradwatch._gluon.replay import isolation
from gradwatch._gluon.replay.rerun import rerun
from gradwatch._numerics.gap import Gap, norm
from gradwatch._numerics.tolerances import FLOOR
from gradwatch._numerics.verdict import Fault

PATH = "repeat"
MOST_MASKS = 12
ALIKE = 3  # a spike has come again if it is at most so many times larger than its repeat


class SpikeCheck:
    def __init__(self) -> None:
        self._spikes = Spikes()

    def run(self, recording: Norms, request: Request) -> Result:
        result = Result()
        if factor := self._spikes.factor(recording.total * recording.scale):
            result.notices.append(spike_notice(recording.step, factor, list(recording.parameters), recording.norms))
            if request.options.rerun_spikes:
                with contained("running a spike again", result.notices.append):
                    result.findings += isolation.aside(partial(_transient, recording))
        return result


def _transient(norms: Norms) -> list[Finding]:
    """Finds nothing if the spike comes again."""
    if not (norms.batches and norms.batches.kept) or norms.batches.is_partial or norms.batches.losses:
        raise NotCheckable(
            "compute the whole loss, scaling included, through watch.forward, and call backward on that."
        )
    live = {
        name: sum(map(arrays.flat, private.gradient_arrays(norms.parameters[name])))
        for name in compress(norms.parameters, norms.present)
    }
    for seed in range(MOST_MASKS):  # other dropout masks may hide the feature that carries the spike
        with foreign("the step"):
            again = rerun(norms.net, norms.batches.kept, seed)
        gaps = {name: Gap.between(live[name], again.gradients[name]) for name in live if name in again.gradients}
        size = math.hypot(*(gap.norm for gap in gaps.values()))
        size_again = math.hypot(*map(norm, again.gradients.values()))
        if size <= ALIKE * size_again:
            return []
        if again.is_random:
            raise NotCheckable("the step draws random numbers, which may be its cause. Draw them in the data loader.")
        calls = [call for ended in again.passes for call in ended.recording.calls]
        if not any(call.label == "Dropout" or call.lost_dropout or call.seeded for call in calls):
            break
    wrong = [name for name, gap in gaps.items() if gap.scale > ALIKE]
    faults = [Fault(name, PATH, gaps[name], allowance=FLOOR, kind=gaps[name].kind, persistent=False) for name in wrong]
    return [Finding(faults, Cause())]
