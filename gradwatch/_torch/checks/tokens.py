"""`future_leak` and `label_shift`: which input tokens the loss of a single target has a gradient at."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from gradwatch._core.checks import Request, Result
from gradwatch._core.records import Notice, list_names
from gradwatch._core.stages import RULED_OUT
from gradwatch._torch.localize.causes import cause_at
from gradwatch._torch.recipe.probe import Probe, Visit
from gradwatch._torch.recipe.wording import place_of
from gradwatch._torch.recording import Recording
from gradwatch._torch.tensors import on_host

CODES = ("future_leak", "label_shift")
# Of the largest gradient. A mask leaves exact zeros, but a convolution by FFT or a scan leaves its rounding.
ROUNDING = 1e-5
ROUNDING_16_BIT = 1e-3
_SHIFTS = {
    2: "the token after the next one. They are probably shifted twice, by the model and by the loss",
    0: "that position's own input. They are probably not shifted at all",
    -1: "the token before. Inputs and targets are probably swapped",
}
_NO_TOKENS = "no loss was seen to predict the model's input tokens"


@dataclass(frozen=True)
class _Reach:
    row: int
    place: int
    """Of the target, among the input tokens."""
    own: int
    """The position that predicts it."""
    shares: NDArray[np.float32]
    """By row and position, the gradient at the embedding over the largest."""


class TokenCheck:
    def __init__(self) -> None:
        self._predicts_next = False

    def run(self, recording: Recording, request: Request) -> Result:
        objective = recording.objective
        if objective is None or objective.tokens is None or recording.enclosing:
            return Result()
        probe = objective.probe
        if probe is None:
            reason = "the backward pass of the loss could not be followed" if objective.tokens.offsets else _NO_TOKENS
            return _unexamined(reason)
        reach = _reach_of(probe)
        if reach is None:
            return _unexamined(_why_inconclusive(probe))
        objective.tokens = objective.probe = None  # one probe a check
        return self._judge(probe, reach)

    def _judge(self, probe: Probe, reach: _Reach) -> Result:
        reached = np.flatnonzero(reach.shares[reach.row] > (ROUNDING_16_BIT if probe.is_narrow else ROUNDING))
        ahead = reach.place - reach.own
        self._predicts_next |= reached[-1] == reach.place - 1
        if ahead >= 1 and reached[-1] >= reach.place:
            if probe.loss.lookup.has_latent:
                return _unexamined("the model draws a latent vector, so it may be meant to see its whole input")
            return Result(notices=[_leak(probe, reach, reached[reached >= reach.place])])
        if reached[0] < probe.document_start <= reach.own:
            return Result(notices=[_leak(probe, reach, reached[reached < probe.document_start])])
        is_only_loss = len(probe.tokens.offsets) == 1 and not self._predicts_next
        # Without an earlier position this may be no sequence, but a batch of class labels that the model is given.
        is_causal = reached[0] < reached[-1] == reach.own and not np.delete(reach.shares, reach.row, 0).any()
        if is_only_loss and is_causal and ahead in _SHIFTS:
            return Result(notices=[_shift(probe, reach)])
        if not self._predicts_next:
            return _unexamined("the model was not seen to predict the next token")
        if probe.stopped_at or len(reached) == 1 or reach.shares[reach.row, reach.place :].max() > ROUNDING:
            return Result(examined={"label_shift": RULED_OUT, "future_leak": _why_inconclusive(probe)})
        return Result(examined=dict.fromkeys(CODES, RULED_OUT))


def _unexamined(reason: str) -> Result:
    return Result(examined=dict.fromkeys(CODES, reason))


def _why_inconclusive(probe: Probe) -> str:
    if names := list(dict.fromkeys(probe.stopped_at)):
        return f"one target's gradient could not be followed past {list_names(names)}"
    if probe.target is None:
        return "the sequences are too short"
    return "one target's gradient did not show how the positions depend on each other"


def _norms(visits: list[Visit]) -> list[NDArray[np.float32]]:
    arrived = on_host({visit: visit.norms for visit in visits if visit.norms is not None})
    return [each.numpy() for each in arrived.values()]


def _reach_of(probe: Probe) -> _Reach | None:
    norms = _norms(probe.arrivals)
    if probe.target is None or not norms or not np.isfinite(norms).all():
        return None
    row, column = probe.target
    alignment = probe.loss.alignment
    total = np.max(norms, 0)
    if not total[row].any():
        return None
    own = column
    if alignment.targets.shape != alignment.tokens.shape:  # the scores were cut, and their gradient shows where
        first = _norms([visit for visit in probe.visits if visit.norms is not None][:1])[0]
        if np.count_nonzero(first) == 1:
            own = int(first[row].argmax())
        elif alignment.offsets[0] not in (0, -1):
            own = column + alignment.offsets[0] - 1
    offset = min(alignment.offsets, key=lambda each: abs(column + each - own - 1))
    return _Reach(row, column + offset, own, total / total[row].max())


def _leak(probe: Probe, reach: _Reach, positions: NDArray[np.intp]) -> Notice:
    span = f"position {positions[0]}" if len(positions) == 1 else f"positions {positions[0]} to {positions[-1]}"
    size = f"up to {reach.shares[reach.row, positions].max():.2g} of the largest"
    opening = f"the loss ({place_of(probe.loss.site)}) at position {reach.own} of row {reach.row}"
    if positions[0] >= reach.place:
        text = (
            f"{opening} predicts the token at position {reach.place}, and has a gradient at the input of {span} "
            f"({size}). So the model sees what it must predict{_culprit(probe, reach.row, positions)}. "
            "Make that causal, or mask those targets."
        )
    else:
        text = (
            f"{opening} has a gradient at the input of {span} ({size}), though the position ids start a new document "
            f"at {probe.document_start}. So packed documents see each other{_culprit(probe, reach.row, positions)}. "
            "Give it a mask for each document."
        )
    return Notice(text, "future_leak", key="future_leak")


def _culprit(probe: Probe, row: int, positions: NDArray[np.intp]) -> str:
    """In the last layer that leaks, the operator that spreads the gradient most."""
    on_the_way = _ancestors(probe.arrivals, through_layers=True)
    layers = [visit for visit in probe.visits if visit in on_the_way and visit.norms is not None]
    leaking = (visit for visit, norms in zip(layers, _norms(layers), strict=True) if norms[row, positions].any())
    first = next(leaking)
    inside = _ancestors([first], through_layers=False)
    suspects = [
        visit
        for visit in reversed(probe.visits)
        if visit in inside and visit.node and not visit.node.operator.elementwise
    ]
    if not suspects:
        return ""
    gains = [each.density / torch.stack([parent.density for parent in each.parents]).max() for each in suspects]
    node = suspects[int(torch.stack(gains).nan_to_num(0).argmax())].node
    assert node is not None
    return f", through {cause_at(node, ()).operation} ({place_of(node.site)})"


def _ancestors(visits: list[Visit], through_layers: bool) -> set[Visit]:
    found = set(visits)
    stack = list(visits)
    while stack:
        for parent in stack.pop().parents:
            if parent not in found and (through_layers or parent.norms is None):
                found.add(parent)
                stack.append(parent)
    return found


def _shift(probe: Probe, reach: _Reach) -> Notice:
    text = (
        f"the targets of {probe.loss.operation} ({place_of(probe.loss.site)}) are not the next tokens. In row "
        f"{reach.row}, the prediction that has seen the inputs up to position {reach.own} is scored against the token "
        f"at position {reach.place}, which is {_SHIFTS[reach.place - reach.own]}. Shift them by exactly one."
    )
    return Notice(text, "label_shift", key="label_shift")
