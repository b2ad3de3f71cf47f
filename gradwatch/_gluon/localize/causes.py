"""The words for a cause that is one call."""

from gradwatch._core.causes import Cause, shorten
from gradwatch._gluon.capture.recording import Call


def cause_in(call: Call, *details: str) -> Cause:
    source = call.source and call.source.partition(", ")
    defined = [f"{source[0]}.backward is defined at {shorten(source[2])}"] if source else []
    return Cause(call.name, call.site.block, call.site.location, (*details, *defined))
