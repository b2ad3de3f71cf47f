"""Two paths disagree: the cause is the first operator, from the loss backwards, that is wrong on its own inputs."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

from torch import Tensor

from gradwatch.causes import Cause, describe_error
from gradwatch.gap import Gap
from gradwatch.pytorch.calls import Call
from gradwatch.pytorch.localise import bundle
from gradwatch.pytorch.localise.search import Blame, Scene, cause_at, cures, upstream
from gradwatch.pytorch.routes import Route
from gradwatch.pytorch.trials import Flat, Reference, ReplayTrial, Subject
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
        if (found := _wrong_alone(call, trial.subject.route, reference)) is not None:
            yield upstream(faults, capturing, call, run), describe(call, *found, trial.path)


def refusal(scene: Scene, faults: Sequence[Verdict], error: Exception) -> Iterator[Blame]:
    capturing, run = scene.capture(backward=False)
    detail = f"compiled code used values that had been overwritten; eager mode raises {describe_error(error)}"
    yield faults, scene.compiler(capturing, run, faults, detail)


def describe(call: Call, trial: ReplayTrial, leaf: str, path: str) -> Cause:
    details = cures(trial.subject, lambda gradients: _agrees(gradients, trial, leaf))
    return cause_at(call, details, bundle.of_call(call, "cpu" if path == "cpu" else "float64", trial.reference))


def _wrong_alone(call: Call, route: Route, reference: Reference) -> tuple[ReplayTrial, str] | None:
    with suppress(Exception):  # an operator that cannot run alone is passed over
        trial = ReplayTrial("operator", Subject(call, route, live=call.outgoing), reference)
        for verdict in judge(trial, list(call.leaves), Explained()):
            if verdict.kind:
                return trial, verdict.parameter
    return None


def _agrees(gradients: Mapping[str, Tensor], trial: ReplayTrial, name: str) -> bool:
    other, reference = Flat(gradients, trial.subject.program.leaves).get(name), trial.reference.get(name)
    return Gap.between(other, reference).distance < Gap.between(trial.observed.get(name), reference).distance / 4
