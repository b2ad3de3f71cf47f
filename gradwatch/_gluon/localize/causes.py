"""The words for a cause that is one call."""

from dataclasses import replace

from gradwatch._core.causes import Cause, shorten
from gradwatch._gluon.capture.recording import Call
from gradwatch._gluon.replay.kernel_slopes import KernelTest


def cause_in(call: Call, *details: str) -> Cause:
    source = call.source and call.source.partition(", ")
    defined = [f"{source[0]}.backward is defined at {shorten(source[2])}"] if source else []
    return Cause(call.name, call.site.block, call.site.location, (*details, *defined))


def kernel_cause(call: Call, test: KernelTest) -> Cause:
    inputs = " and ".join(str(each.position) for each in test.mismatches)
    details = [f"the gradient of its input {inputs} (counting from 0) is not the derivative of its forward pass"]
    if not any(each.in_this_step for each in test.mismatches):
        details.append("it is right for the gradient that reached it in this step, and wrong for a random one")
    if test.intent:
        details.append(f"that may be meant, since {test.intent.value}")
    return replace(cause_in(call, *details), deliberate=test.intent is not None)
