"""Repeats each operator with dirty buffers. Fresh, zeroed ones hide a kernel that adds into them or skips a part."""

from gradwatch._core.checks import Finding, Request, Result, unmeasured
from gradwatch._gluon.checks.skipping import skipping
from gradwatch._gluon.localize.audit import Replayed
from gradwatch._gluon.localize.buffers import dirty_parameters
from gradwatch._gluon.replay.kernels import TRAINING

PATH = "repeat"


class BufferCheck:
    def run(self, recording: Replayed, request: Request) -> Result:
        result = Result()
        replay = recording.replay
        if recording.is_first:
            with skipping(PATH, result):
                for step in replay.walk(replay.anchors, lambda call: TRAINING, {}):
                    dirty, cause = dirty_parameters(replay, step)
                    if names := [name for name in request.names if name in dirty]:
                        result.findings.append(Finding(unmeasured(names, "diverged", PATH), cause))
        return result
