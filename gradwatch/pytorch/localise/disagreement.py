"""Two paths disagree: the cause is the first operator, from the loss backwards, that is wrong on its own inputs."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from torch import Tensor

from gradwatch.causes import Cause, describe_error
from gradwatch.gap import Gap
from gradwatch.pytorch.calls import Call
from gradwatch.pytorch.intercept import Operation
from gradwatch.pytorch.localise import bundle
from gradwatch.pytorch.localise.capture import Sighting
from gradwatch.pytorch.localise.search import Blame, Scene, cause_at, cures, upstream
from gradwatch.pytorch.routes import FLOAT64, Route
from gradwatch.pytorch.sites import current_site, module_names
from gradwatch.pytorch.subject import loss_gap
from gradwatch.pytorch.tape import Anchoring
from gradwatch.pytorch.trials import Flat, Reference, ReplayTrial, Subject, without_cast_cache
from gradwatch.verdict import Explained, Verdict, judge


def search(scene: Scene, trial: ReplayTrial, reference: Reference, faults: Sequence[Verdict]) -> Iterator[Blame]:
    faults = [fault for fault in faults if fault.persistent]
    if not faults:
        return
    capturing, run = scene.capture(trial.subject.route)
    eager = trial.subject.twin.gradients
    if scene.compiled and (cured := [fault for fault in faults if _agrees(eager, trial, fault.parameter)]):
        yield cured, scene.compiler(capturing, run, cured, "it goes away on the eager path")
    for call in capturing.backwards():
        if (found := _wrong_alone(call, trial.subject.route, reference, capturing.has_derivatives)) is not None:
            yield upstream(faults, capturing, call, run), describe(call, *found, trial.path)
    if cause := _wrong_forward(scene, trial.subject):
        yield faults, cause
    if capturing.hook:
        yield faults, cause_at(capturing.hook, ["no operator is wrong on its own"])


class _FirstStray(Anchoring):
    def __init__(self, subject: Subject, modules: Mapping[int, str], tolerance: float | None) -> None:
        super().__init__(subject.tape, subject.unit, tolerance=tolerance)
        self.first: Sighting | None = None
        self._modules = modules

    def strayed(self, operation: Operation) -> None:
        self.first = self.first or Sighting(operation.name, current_site(self._modules))


def _wrong_forward(scene: Scene, subject: Subject) -> Cause | None:
    stale = subject.tape.touches_weights and loss_gap(without_cast_cache(subject).losses, subject.twin.losses)
    listener = _FirstStray(subject, module_names(scene.model), tolerance=1e-9 if stale else None)
    scene.step.run(replace(subject.setup(Route(uncached=True) if stale else FLOAT64), listener=listener))
    if listener.first is None:
        return None
    if not stale:
        writer = bundle.of_step(scene.step, listener.first.name, "float64")
        return cause_at(listener.first, ["its forward result is wrong already"], writer)
    name = f"{listener.first.name} under autocast"
    detail = "autocast reuses its cast of a weight that has changed since; it goes away with cache_enabled=False"
    return cause_at(replace(listener.first, name=name), [detail], bundle.of_step(scene.step, name, "float64"))


def refusal(scene: Scene, faults: Sequence[Verdict], error: Exception) -> Iterator[Blame]:
    capturing, run = scene.capture(backward=False)
    refused = describe_error(error).partition(" Hint:")[0]
    detail = f"compiled code used values that had been overwritten. Eager mode raises {refused}"
    yield faults, scene.compiler(capturing, run, faults, detail)


def describe(call: Call, trial: ReplayTrial, leaf: str, path: str) -> Cause:
    details = cures(trial.subject, lambda gradients: _agrees(gradients, trial, leaf))
    return cause_at(call, details, bundle.of_call(call, "cpu" if path == "cpu" else "float64", trial.reference))


def _wrong_alone(call: Call, route: Route, reference: Reference, bypassed: bool) -> tuple[ReplayTrial, str] | None:
    """With derivatives in the loss, gradient also `bypassed` the call's outputs, so a repeat stands in."""
    with suppress(Exception):  # an operator that cannot run alone is passed over
        trial = ReplayTrial("operator", Subject(call, route, live=None if bypassed else call.outgoing), reference)
        for verdict in judge(trial, list(call.leaves), Explained()):
            if verdict.kind:
                return trial, verdict.parameter
    return None


def _agrees(gradients: Mapping[str, Tensor], trial: ReplayTrial, name: str) -> bool:
    other, reference = Flat(gradients, trial.subject.program.leaves).get(name), trial.reference.get(name)
    return Gap.between(other, reference).distance < Gap.between(trial.observed.get(name), reference).distance / 4
