"""Finds where a NaN or an infinity in a recorded backward pass came from."""

from gradwatch._core.causes import Cause
from gradwatch._core.checks import Finding, Request, Result, unmeasured
from gradwatch._torch.localize import nonfinite
from gradwatch._torch.recording import Recording


class NonfiniteCheck:
    def run(self, recording: Recording, request: Request) -> Result:
        names = nonfinite.spoiled(recording)
        if not names:
            return Result()
        if not nonfinite.has_finite_weights(recording.model):
            return Result(findings=[Finding(unmeasured(names), Cause(details=(nonfinite.SPOILED_WEIGHTS,)))])
        return Result(findings=[nonfinite.explain(recording, names)])
