"""Why a gradient is wrong, and the words that say so."""

import linecache
import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from gradwatch._numerics.verdict import Fault

SENTINEL = "sentinel"
"""The path of a NaN or Inf that was found without a comparison."""
LONGEST_SOURCE = 200
FLOAT16_REMEDY = "Keep the weights in float32 under autocast with a GradScaler, or use bfloat16."
_REPEATS = {
    True: "a repeat gives the same wrong value",
    False: "a repeat did not show it: suspect the hardware, a race or uninitialised memory",
    None: "",
}


@dataclass(frozen=True)
class Cause:
    """What a backend found out about a group of wrong gradients. Every field may be unknown."""

    operation: str | None = None
    module: str | None = None
    location: str | None = None
    details: tuple[str, ...] = ()
    deliberate: bool = False
    """The user may have altered the gradient on purpose, so under paths="auto" this is a suspicion."""
    write_bundle: Callable[[Path, bool], None] | None = None
    """Writes `repro.py` and its data into a folder, or raises NotCheckable. The flag allows training data."""


def headline(step: int, rank: int | None, verdict: Fault) -> str:
    place = f"step {step}" if rank is None else f"step {step}, rank {rank}"
    return f"{place}: {verdict.parameter} {_symptom(verdict)}"


def _symptom(verdict: Fault) -> str:
    explained = "" if math.isnan(verdict.noise) else f"; rounding explains {percent(verdict.noise)}"
    if verdict.path == "update":
        return _update_symptom(verdict, explained)
    if verdict.path == "weights":
        return "has another value than its copy"
    return _gradient_symptom(verdict, explained)


def _gradient_symptom(verdict: Fault, explained: str) -> str:
    gap = verdict.gap
    path = "the slope of the job's loss" if verdict.path == "applied" else verdict.path
    if verdict.kind == "nonfinite":
        return "has a NaN or infinite gradient"
    if verdict.kind == "zero":
        true_norm = f" (its norm is {gap.reference_norm:.3g} by {path})" if gap.reference_norm > 0 else ""
        return f"gets no gradient{true_norm}"
    if verdict.kind == "sign_flip":
        return f"has the wrong sign (cosine {gap.cosine:.3f} against {path}{explained})"
    if verdict.kind == "scale":
        return f"has the wrong size ({gap.scale:.5g} times that by {path}{explained})"
    if gap.error == math.inf:
        return f"has a gradient of norm {gap.norm:.3g} where {path} has none"
    if path == "reduction":
        return "has another gradient than on the other ranks"
    if math.isnan(gap.error):
        return "has a wrong gradient"
    amount = percent(gap.error) if gap.error < 100 else f"{gap.error:.2g} times its size"
    if math.isnan(gap.norm):
        return f"has a gradient that was changed by {amount} on its way"
    return f"is {amount} off (cosine {gap.cosine:.3f} against {path}{explained})"


def _update_symptom(verdict: Fault, explained: str) -> str:
    gap = verdict.gap
    if verdict.kind == "nonfinite":
        return "became NaN or infinite in the update"
    if verdict.kind == "zero":
        return f"was not moved by the update (a float64 copy moves by {gap.reference_norm:.3g})"
    if gap.error == math.inf:
        return f"was moved by {gap.norm:.3g} where a float64 copy of the optimizer leaves it alone"
    figures = f"{gap.scale:.3g} times the size, cosine {gap.cosine:.3f}{explained}"
    return f"got an update that is {percent(gap.error)} off a float64 copy's ({figures})"


def explanation(cause: Cause, verdict: Fault, others: int) -> list[str]:
    """The lines under a headline."""
    place = [cause.operation, cause.location and shorten(cause.location), cause.module and f"in {cause.module}"]
    where = ", ".join(filter(None, place)).removeprefix("in ")
    more = "1 more parameter" if others == 1 else f"{others} more parameters"
    opening = [f"first wrong in {where}"] if where else []
    if others:
        follow = "follows" if others == 1 else "follow"
        opening.append(f"{more} {follow} from it" if where else f"{more} affected")
    return [line for line in ("; ".join(opening), *cause.details, _REPEATS[verdict.persistent]) if line]


def source_at(location: str | None) -> str | None:
    """It is read during the run, since the file may change, or be on another machine than the report."""
    file, _, line = (location or "").rpartition(":")
    text = linecache.getline(file, int(line)).strip() if line.isdigit() else ""
    return text[:LONGEST_SOURCE] or None


def shorten(location: str) -> str:
    return location.removeprefix(os.getcwd() + os.sep)


def percent(share: float) -> str:
    if share < 1e-4:
        return "under 0.01%"
    return f"{100 * share:.2g}%" if share < 0.1 else f"{100 * share:.0f}%"
