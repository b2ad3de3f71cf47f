"""What the searches for a cause share."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn

from gradwatch import differences
from gradwatch.causes import Cause, describe_error
from gradwatch.examination import Examination
from gradwatch.pytorch.calls import Call
from gradwatch.pytorch.localise import bundle
from gradwatch.pytorch.localise.capture import Capturing, Sighting
from gradwatch.pytorch.replay import RecordedStep, Run, Setup
from gradwatch.pytorch.routes import TRAINING, Route
from gradwatch.pytorch.sites import Site, module_names
from gradwatch.pytorch.trials import Subject
from gradwatch.verdict import Verdict

Blame = tuple[Sequence[Verdict], Cause]
SINGLE_PATHS = {"native": Route(native=True), "cpu": Route(cpu=True), "float64": Route(torch.float64)}
_FAMILIAR_NAMES = {"__setitem__": "index_put", "__getitem__": "index"}


def blame(
    examination: Examination, faults: Sequence[Verdict], search: Iterable[Blame], details: Sequence[str] = ()
) -> None:
    """Whatever the search does not claim is still reported, even if the search fails. It stops once all is claimed."""
    if not faults:
        return
    last = Cause(details=tuple(details), deliberate=faults[0].path == differences.PATH)
    try:
        for claimed, cause in search:
            examination.blame(claimed, replace(cause, details=(*cause.details, *details)))
            if not examination.pending(faults):
                return
    except Exception as error:
        last = replace(
            last,
            details=(
                *details,
                f"the search for the operator failed with {describe_error(error)}",
            ),
        )
    if rest := examination.pending(faults):
        # A wrong gradient spreads towards the input. Finite differences may have stopped before the last layer.
        layer = None if last.deliberate else rest[-1].parameter.rpartition(".")[0]
        examination.blame(rest, replace(last, module=layer or None))


@dataclass(frozen=True)
class Scene:
    step: RecordedStep
    model: nn.Module
    compiled: bool

    def capture(self, route: Route = TRAINING, backward: bool = True) -> tuple[Capturing, Run]:
        capturing = Capturing(module_names(self.model))
        run = self.step.run(Setup(route, capturing, backward=backward))
        snapshot = self.step.entries[-1].forward.snapshot
        for call in capturing.calls.values():
            if call.custom:
                call.shelter = partial(snapshot.installed, lambda _, saved: saved.clone())
        return capturing, run

    def compiler(self, capturing: Capturing, run: Run, faults: Sequence[Verdict], detail: str) -> Cause:
        wrong = {id(run.leaves.get(fault.parameter)) for fault in faults}
        regions = [site for site, used in capturing.regions if used & wrong] or [s for s, _ in capturing.regions]
        site = regions[-1] if regions else Site()
        details = [detail]
        writer: bundle.Writer | None = bundle.of_step(self.step, "torch.compile", "eager")
        if capturing.hook:
            details.append(f"the step has {capturing.hook.name}; compiled code can skip or misplace one")
            writer = bundle.of_late_hook if "module" in capturing.hook.name else None
        return Cause("torch.compile", site.module, site.location, tuple(details), write_bundle=writer)


def cause_at(at: Call | Sighting, details: Sequence[str], writer: bundle.Writer | None = None) -> Cause:
    name = at.name if at.custom else _FAMILIAR_NAMES.get(at.name, at.name.strip("_"))
    return Cause(name, at.site.module, at.site.location, tuple(details), write_bundle=writer)


def upstream(faults: Sequence[Verdict], capturing: Capturing, call: Call, run: Run) -> list[Verdict]:
    leaves = capturing.upstream(call)
    return [fault for fault in faults if id(run.leaves.get(fault.parameter)) in leaves]


def cures(subject: Subject, is_right: Callable[[Mapping[str, Tensor]], bool]) -> list[str]:
    """Says which single change of path makes the fault go away."""
    on_cpu = all(leaf.is_cpu for leaf in subject.program.leaves.values())
    right: list[str] = []
    wrong: list[str] = []
    for path, route in SINGLE_PATHS.items():
        if not (route.cpu and on_cpu):
            with suppress(Exception):  # a path that this operator lacks says nothing
                (right if is_right(subject.follow(route)) else wrong).append(path)
    if not right:
        return [f"it stays on the {' and the '.join(wrong)} path"] if wrong else []
    return [f"it goes away on the {' or the '.join(right)} path" + (f", not on {' or '.join(wrong)}" if wrong else "")]
