"""Raises the alert for a NaN or Inf gradient, and finds out where it arose."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from gradwatch._core.causes import Cause
from gradwatch._core.checks import Finding, Request, Result, unmeasured
from gradwatch._core.errors import foreign
from gradwatch._core.policy import worth_explaining
from gradwatch._gluon import arrays
from gradwatch._gluon.capture import private
from gradwatch._gluon.capture.batches import MicroBatch
from gradwatch._gluon.capture.norms import Norms
from gradwatch._gluon.capture.private import Array, Block
from gradwatch._gluon.localize.nonfinite import broken_weights, explain_nonfinite
from gradwatch._gluon.localize.search import blame
from gradwatch._gluon.replay import isolation
from gradwatch._gluon.replay.rerun import rerun
from gradwatch._gluon.replay.user_code import arrays_in


class SentinelCheck:
    def __init__(self) -> None:
        self._count = 0

    def run(self, recording: Norms, request: Request) -> Result:
        if not recording.broken:
            return Result()
        faults = unmeasured(recording.broken)

        def search() -> Iterator[Finding]:
            yield Finding(faults, recording.known_cause or self._cause(recording))

        return blame(faults, search())

    def _cause(self, norms: Norms) -> Cause:
        """The user's code runs again only if neither the weights nor the batch show where the NaN came from."""
        self._count += 1
        if not worth_explaining(self._count):
            return Cause()
        for name, parameter in norms.parameters.items():
            # Running statistics take up this step's own NaN.
            if not private.is_statistic(parameter) and not all(map(arrays.is_finite, private.weight_arrays(parameter))):
                return broken_weights(name)
        if norms.batches is None:
            return Cause()
        if not norms.batches.kept:
            return Cause(details=("to learn where it arose, compute the loss through watch.forward",))
        if any(_has_nan(array) for each in norms.batches.kept for array in arrays_in(each.batch)):
            return Cause(details=("it came with the batch, which holds a NaN",))  # an Inf may well be a mask
        return isolation.aside(partial(_run_again, norms.net, norms.batches.kept))


def _has_nan(array: Array) -> bool:
    return bool(np.isnan(arrays.flat(arrays.stored_values(array))).any())


def _run_again(net: Block, micro_batches: list[MicroBatch]) -> Cause:
    for micro_batch in micro_batches:
        with foreign("running the step again"):
            passes = rerun(net, [micro_batch]).passes
        for ended in passes:
            if ended.nonfinite:
                return explain_nonfinite(ended)
    return Cause(details=("running the batch again, with other random numbers, did not show it",))
