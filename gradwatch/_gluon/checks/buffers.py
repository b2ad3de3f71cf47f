"""Repeats each operator with dirty buffers. Fresh, zeroed ones hide a kernel that adds into them or skips a part."""

from gradwatch._core.checks import Finding, Request, Result, unmeasured
from gradwatch._gluon.checks.skipping import skipping
from gradwatch._gluon.localize.buffers import dirty_inputs
from gradwatch._gluon.replay.kernels import TRAINING
from gradwatch._gluon.replay.replayed import Replayed

PATH = "repeat"


class BufferCheck:
    def run(self, recording: Replayed, request: Request) -> Result:
        result, replay = Result(), recording.replay
        if recording.is_first:
            with skipping(PATH, result):
                for step in replay.walk(replay.anchors, lambda call: TRAINING, {}):
                    positions, cause = dirty_inputs(replay, step, is_clean=True)
                    behind = replay.recording.behind(step.call.inputs[position] for position in positions)
                    if names := [name for name in request.names if name in behind]:
                        result.findings.append(Finding(unmeasured(names, "diverged", PATH), cause))
        return result
