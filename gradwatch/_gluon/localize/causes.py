"""The words for a cause that is one call."""

from gradwatch._core.causes import Cause, shorten
from gradwatch._gluon.capture.recording import Call


def cause_in(call: Call, *details: str) -> Cause:
    if call.source:
        kind, _, location = call.source.partition(", ")
        details = (*details, f"{kind}.backward is defined at {shorten(location)}")
    return Cause(call.name, call.site.block, call.site.location, details)
