"""Explains a NaN or a spike on a step that was not recorded, by running its micro-batches again."""

import math
from collections.abc import Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from gradwatch._core.causes import Cause
from gradwatch._core.checks import Finding, unmeasured
from gradwatch._core.errors import NotCheckable, attempt
from gradwatch._numerics.gap import Gap
from gradwatch._numerics.tolerances import FLOOR, MARGIN
from gradwatch._numerics.verdict import Fault
from gradwatch._torch.localize import nonfinite
from gradwatch._torch.model import Model
from gradwatch._torch.recording import Recording
from gradwatch._torch.replay.calls import Roll
from gradwatch._torch.replay.paths import TRAINING
from gradwatch._torch.replay.rerun import MicroBatch, Rerun
from gradwatch._torch.tensors import flatten, local_part

_NO_CALLABLE = (
    "this step was not recorded; compute the loss through watch.forward, and it is run again to find the line"
)
_LATE = "it was found a step late, and looked for with the weights that it had spoiled replaced"


def explain_nan(model: Model, names: list[str], parts: Sequence[MicroBatch], is_late: bool) -> Finding:
    is_late |= model.updates_in_backward
    if not is_late and not nonfinite.has_finite_weights(model):
        return Finding(unmeasured(names), Cause(details=(nonfinite.SPOILED_WEIGHTS,)))
    found: list[Finding] = []

    def look(recording: Recording) -> None:
        if spoiled := nonfinite.spoiled(recording):
            found.append(nonfinite.explain(recording, spoiled))

    for part in parts:
        rerun = Rerun(model, part)
        rerun.repairs_weights = is_late
        try:
            rerun.record(look)
        except NotCheckable as error:
            return Finding(unmeasured(names), Cause(details=(f"it could not be looked for: {error}",)))
        if found:
            return found[0].with_detail(_LATE) if is_late else found[0]
    if not parts:
        return Finding(unmeasured(names), Cause(details=(_NO_CALLABLE,)))
    detail = "an eager run of this rank's step is finite: suspect compiled code, overflow, another rank or the hardware"
    return Finding(unmeasured(names), Cause(details=() if is_late else (detail,)))


class LocalNorms:
    """For `rerun_spikes`: the norms of this rank's own gradients, before any reduction or clipping."""

    def __init__(self, parameters: Mapping[str, Tensor]) -> None:
        self.norms: dict[str, list[Tensor]] = {}
        trained = ((name, each) for name, each in parameters.items() if each.requires_grad)
        self._handles = [each.register_hook(partial(self._note, name)) for name, each in trained]

    def _note(self, name: str, gradient: Tensor | None) -> None:
        if gradient is not None:
            self.norms.setdefault(name, []).append(
                torch.linalg.vector_norm(local_part(gradient).detach().abs().float())
            )

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()


def explain_spike(model: Model, live: LocalNorms, parts: Sequence[MicroBatch]) -> Finding | None:
    """None if the spike repeats, and so comes from the data."""
    again: dict[str, float] = {}
    for part in parts:
        gradients = attempt(partial(Rerun(model, part).gradients, TRAINING, Roll()))
        if gradients is None:
            raise NotCheckable("the step cannot be run again.")
        for name, gradient in gradients.items():
            again[name] = again.get(name, 0.0) + float(flatten(gradient).norm())
    norms = {name: float(torch.stack(each).sum()) for name, each in live.norms.items() if name in again}
    total = math.hypot(*again.values())
    if not parts or math.hypot(*norms.values()) <= MARGIN * total:
        return None
    gaps = {name: Gap(norm, again[name], norm - again[name]) for name, norm in norms.items()}
    faults = [
        Fault(name, "repeat", gap, allowance=FLOOR, kind="scale", persistent=False)
        for name, gap in gaps.items()
        if gap.norm > max(MARGIN * gap.reference_norm, total / 10)
    ]
    return Finding(faults, Cause(details=("the gradient norm spiked in training, and not when the step ran again",)))
