"""Faults that read uninitialised memory. Their error changes with every re-roll, as rounding error does."""

import math
from collections.abc import Iterator, Sequence
from functools import cache

import numpy as np

from gradwatch._numerics.gap import Gap, Gradients, norm
from gradwatch._gluon.kernels import Way
from gradwatch._gluon.paths import PathTrial
from gradwatch._gluon.replay import Replay
from gradwatch._numerics.verdict import FLOAT32_UNIT, FLOOR, PRECISION_LOSS_LIMIT, Verdict

ZERO_IN_TRUTH = 1e-6  # of the norm of all gradients
ABSURD = 1e3  # times that norm, and times what saturation explains


def erratic_faults(trial: PathTrial, replay: Replay, verdicts: Sequence[Verdict]) -> Iterator[tuple[Verdict, Verdict]]:
    """Verdicts of "rounding" that cannot be, each with the fault to put in its place.

    Either float32 gets the gradient right in another way, or the error dwarfs a gradient that is itself stable.
    """
    if trial.unit > FLOAT32_UNIT:
        return
    total = math.hypot(*map(norm, trial.reference.values()))
    in_float32 = cache(lambda: replay.reference(lambda call: Way(np.float32, unfused=True, every_input=True)))
    rerolled, blurred = cache(lambda: trial.reroll(1)[1]), cache(lambda: trial.blurred() or trial.reference)

    def off(gradients: Gradients, name: str) -> Gap:
        return Gap.between(gradients[name], trial.reference[name])

    for verdict in verdicts:
        name, gap = verdict.parameter, verdict.gap
        if verdict.kind or gap.error <= PRECISION_LOSS_LIMIT or gap.reference_norm <= ZERO_IN_TRUTH * total:
            continue
        is_absurd = gap.distance > ABSURD * total and gap.distance > ABSURD * off(blurred(), name).distance
        noise = off(rerolled() if is_absurd else in_float32(), name).error
        if noise < FLOOR:
            repeats = Gap.between(trial.observed[name], trial.repeat()[name]).distance <= gap.distance / 2
            yield verdict, verdict.as_fault(noise, persistent=repeats)
