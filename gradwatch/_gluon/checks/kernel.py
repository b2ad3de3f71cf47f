"""Reports each hand-written kernel, and each without float64, whose backward pass is not its forward's derivative."""

from collections.abc import Mapping
from dataclasses import replace

from gradwatch._core.checks import Finding, Request, Result
from gradwatch._gluon.capture.recording import Call, Recording
from gradwatch._gluon.checks.skipping import skipping
from gradwatch._gluon.localize.audit import Replayed, passed_on
from gradwatch._gluon.localize.derivative import Derivative
from gradwatch._numerics.slopes import PATH
from gradwatch._numerics.verdict import Fault


class KernelCheck:
    def run(self, recording: Replayed, request: Request) -> Result:
        result = Result()
        with skipping(PATH, result):
            result.add(wrong_derivatives(recording.replay.recording, recording.audit.derivatives, request))
        return result


def wrong_derivatives(recording: Recording, derivatives: Mapping[Call, Derivative], request: Request) -> Result:
    result = Result()
    for call, derivative in derivatives.items():
        if cause := derivative.cause:
            own = [replace(each, persistent=True) for each in derivative.verdicts if isinstance(each, Fault)]
            faults = passed_on(recording, call, own, request.names)
            result.findings.append(Finding(faults, cause))
            if request.options.strict or not cause.deliberate:
                result.verdicts += faults
    return result
