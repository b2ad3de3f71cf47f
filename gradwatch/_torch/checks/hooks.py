"""Notices a tensor hook that changes the gradient. The other checks go on from what the hook returned."""

import math

from gradwatch._core.causes import Cause
from gradwatch._core.checks import Finding, Request, Result
from gradwatch._numerics.gap import Gap
from gradwatch._numerics.tolerances import floor
from gradwatch._numerics.verdict import Fault
from gradwatch._torch.localize.reach import in_model_order
from gradwatch._torch.model import Site
from gradwatch._torch.recording import OUTSIDE, Edge, Recording
from gradwatch._torch.tensors import flatten


class HookCheck:
    def run(self, recording: Recording, request: Request) -> Result:
        result = Result()
        unknown = {source for node in recording.nodes if not recording.live[node].wired for source in node.sources}
        for node in reversed(recording.nodes):
            live = recording.live[node]
            for index, site in node.hooks.items():
                before = live.before_hooks.get(index)
                after = live.after_hooks.get(index)
                if before is None or after is None or before.shape != after.shape or (node, index) in unknown:
                    continue
                gap = Gap.between(flatten(after), flatten(before))
                if gap.error > floor(node.unit) and math.isfinite(gap.norm):
                    result.findings += _changed_by_hook(recording, request, (node, index), site, gap)
        return result


def _changed_by_hook(recording: Recording, request: Request, edge: Edge, site: Site, gap: Gap) -> list[Finding]:
    names = [name for name in recording.nearest(edge) if name in request.names or name == OUTSIDE]
    faults = [Fault(name, "finite_difference", gap, allowance=floor(edge[0].unit), kind=gap.kind) for name in names]
    cause = Cause("a tensor's gradient hook", site.module, site.location, ("it changes the gradient",), deliberate=True)
    return [Finding(in_model_order(recording, faults), cause)] if faults else []
