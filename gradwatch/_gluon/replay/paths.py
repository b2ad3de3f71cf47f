"""The paths on which a recording's gradients are computed again."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from gradwatch._gluon import devices, operators
from gradwatch._gluon.capture.recording import Call, Recording
from gradwatch._gluon.operators import Trait
from gradwatch._gluon.replay.engine import Replay, SettingsOf
from gradwatch._gluon.replay.kernels import FLOAT64, TRAINING, Settings
from gradwatch._numerics.gap import Gradients


@dataclass(frozen=True)
class Path:
    name: str
    applies: Callable[[Recording], bool]
    otherwise: str
    """Why it does not apply."""
    cure: str
    """What an alert says when this path alone gives the right gradient."""
    settings_of: SettingsOf | None = None
    """Set for a path that changes operators. The others change how the graph is run, through `whole`."""
    whole: Callable[[Replay], Gradients] | None = None

    def gradients(self, replay: Replay) -> Gradients:
        if self.whole:
            return self.whole(replay)
        return replay.reference(self.settings_of or (lambda call: TRAINING))


def _has_vendor_kernel(call: Call) -> bool:
    return operators.has(call.operator, Trait.VENDOR_KERNEL)


EAGER = Path(
    "eager",
    lambda recording: any(call.region for call in recording.calls),
    "nothing in the step is hybridized",
    "without hybridize() the gradient is right",
    whole=lambda replay: replay.whole(hybridized=False)[0],
)
ACCUMULATION = Path(
    "accumulation",
    lambda recording: any(value.grad_req != "write" for value in recording.sources),
    "every input already has grad_req='write'",
    "with grad_req='write' for every parameter and input the gradient is right",
    whole=lambda replay: replay.whole(plain_requests=True)[0],
)
UNFUSED = Path(
    "unfused",
    lambda recording: any(call.operator == "RNN" for call in recording.calls),
    "the step has no fused recurrent layer",
    "with recurrent cells in place of the fused layer the gradient is right",
    settings_of=lambda call: Settings(unfused=call.operator == "RNN"),
)
NATIVE = Path(
    "native",
    lambda recording: any(map(_has_vendor_kernel, recording.calls)),
    "no operator in the step has a cuDNN or MKLDNN kernel",
    "MXNet's own float64 kernel, which bypasses cuDNN and MKLDNN, is right",
    # MKLDNN cannot be turned off in a running process, but it has no float64.
    settings_of=lambda call: replace(FLOAT64, every_input=False) if _has_vendor_kernel(call) else TRAINING,
)
CPU = Path(
    "cpu",
    lambda recording: any(devices.is_accelerator(call.site.context) for call in recording.calls),
    "training already runs on the CPU",
    "on the CPU the gradient is right",
    settings_of=lambda call: Settings(np.float32, unfused=True, on_cpu=True),
)
COMBINED = Path(
    "float64", lambda recording: True, "", "in float64 the gradient is right", settings_of=lambda call: FLOAT64
)

PATHS = EAGER, UNFUSED, ACCUMULATION, NATIVE, CPU, COMBINED
"""The most specific first, since an alert names the first that disagrees."""
