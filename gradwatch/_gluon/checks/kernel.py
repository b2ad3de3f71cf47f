"""Reports each hand-written kernel, and each without float64, whose backward pass is not its forward's derivative."""

from gradwatch._core.checks import Finding, Request, Result
from gradwatch._gluon.checks.skipping import skipping
from gradwatch._gluon.localize.causes import kernel_cause
from gradwatch._gluon.replay.replayed import Replayed
from gradwatch._numerics.differences import PATH
from gradwatch._numerics.verdict import Verdict


class KernelCheck:
    def run(self, recording: Replayed, request: Request) -> Result:
        result, replay = Result(), recording.replay
        with skipping(PATH, result):
            for call, test in replay.kernel_tests().items():
                faults: dict[str, Verdict] = {}
                for each in test.mismatches:
                    behind = replay.recording.behind([call.inputs[each.position]])
                    for name in filter(behind.__contains__, request.names):
                        faults[name] = Verdict(name, PATH, each.gap, each.noise, each.floor).as_fault(each.noise)
                if faults:
                    cause = kernel_cause(call, test)
                    result.findings.append(Finding(list(faults.values()), cause))
                    if request.options.strict or not cause.deliberate:
                        result.verdicts += faults.values()
        return result
