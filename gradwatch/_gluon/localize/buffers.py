"""Finds a kernel whose result depends on what its buffers held: it adds into one, or leaves part of one unwritten."""

from collections.abc import Mapping, Sequence

import numpy as np

from gradwatch._core.causes import Cause
from gradwatch._gluon import arrays
from gradwatch._gluon.capture.private import Array
from gradwatch._gluon.capture.recording import Call
from gradwatch._gluon.localize.causes import cause_in
from gradwatch._gluon.replay.engine import OperatorBackward, Replay
from gradwatch._gluon.replay.kernels import TRAINING, Settings
from gradwatch._numerics.gap import Gap, Vector
from gradwatch._numerics.tolerances import FLOOR, MARGIN

DIRTY = Settings(fill=1000.0)  # finite, since `buffer *= 0` may be meant to clear one, and within float16's range


def dirty_parameters(replay: Replay, step: OperatorBackward) -> tuple[frozenset[str], Cause]:
    """The parameters whose gradient changes when the kernel is given dirty buffers in place of zeroed ones.

    `step` was itself computed with training's settings.
    """
    call = step.call
    wanted = list(step.gradients)

    def vectors(outputs: Sequence[Array], gradients: Mapping[int, Array]) -> dict[int | None, Vector]:
        found: dict[int | None, Vector] = {position: arrays.flat(array) for position, array in gradients.items()}
        if call.is_users:  # only the user's kernels can be handed their forward pass's buffers
            found[None] = np.concatenate([arrays.flat(outputs[position]) for position in step.incoming])
        return found

    def results(settings: Settings) -> dict[int | None, Vector]:
        return vectors(*replay.kernels.backward(call, step.inputs, step.incoming, wanted, settings))

    dirty = results(DIRTY)
    clean = vectors(step.outputs, step.gradients)
    gaps = {key: Gap.between(dirty[key], values) for key, values in clean.items()}
    changed = [key for key, gap in gaps.items() if gap.error > FLOOR and gap.distance > FLOOR * DIRTY.fill]
    if changed:  # a kernel that differs from run to run is another matter
        again = results(TRAINING)
        changed = [key for key in changed if gaps[key].distance > MARGIN * Gap.between(again[key], clean[key]).distance]
    advice = "so the result depends on what that memory held before"
    if None in changed:
        cause = cause_in(call, f"its forward pass adds into an output or leaves part of it unwritten, {advice}")
        return replay.recording.behind(call.inputs), cause
    positions = [key for key in changed if key is not None]
    which = f"the gradient of input {' and '.join(map(str, positions))} (counting from 0)"
    cause = cause_in(call, f"it adds into {which} or leaves part of it unwritten, {advice}")
    behind = replay.recording.behind(call.inputs[position] for position in positions)
    if len(behind) > 1:
        behind = _reached(replay, call, behind) or behind
    return behind, cause


def _reached(replay: Replay, call: Call, names: frozenset[str]) -> frozenset[str]:
    """One input may join several parameters, as a recurrent layer's does, and only a part of it be dirty."""
    clean = replay.gradients(replay.anchors, lambda each: TRAINING)
    dirty = replay.gradients(replay.anchors, lambda each: DIRTY if each is call else TRAINING)
    return frozenset(name for name in names if not Gap.between(dirty[name], clean[name]).error <= FLOOR)
