"""Runs the search for a cause so that the fault is reported even where the search fails."""

from collections.abc import Iterable, Sequence

from gradwatch._core.causes import Cause
from gradwatch._core.checks import Finding, Result
from gradwatch._core.errors import contained
from gradwatch._gluon import arrays
from gradwatch._numerics.verdict import Fault


def blame(faults: Sequence[Fault], search: Iterable[Finding]) -> Result:
    """`search` is lazy. The faults that it leaves get a cause that is all unknown."""
    result = Result()
    if faults:
        with contained("the search for the cause", result.notices.append), arrays.kernel_errors("a replay"):
            result.findings.extend(search)
    explained = {fault.parameter for finding in result.findings for fault in finding.faults}
    if rest := [fault for fault in faults if fault.parameter not in explained]:
        result.findings.append(Finding(rest, Cause()))
    return result
