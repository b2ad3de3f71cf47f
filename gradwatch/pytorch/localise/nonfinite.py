"""A gradient is NaN or infinite: did that come with the batch, or arise in the forward or the backward pass?"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from torch import Tensor

from gradwatch.causes import Cause
from gradwatch.examination import Examination
from gradwatch.pytorch.calls import Call
from gradwatch.pytorch.intercept import Listener, is_plain
from gradwatch.pytorch.localise import bundle
from gradwatch.pytorch.localise.capture import Capturing, Sighting
from gradwatch.pytorch.localise.search import Blame, Scene, blame, cause_at, cures
from gradwatch.pytorch.reach import Reach
from gradwatch.pytorch.replay import Run, Setup
from gradwatch.pytorch.subject import loss_gap
from gradwatch.pytorch.trials import Subject
from gradwatch.pytorch.window import Forward
from gradwatch.verdict import Verdict


def finite(tensors: Iterable[Tensor]) -> bool:
    return all(bool(tensor.to_dense().isfinite().all()) for tensor in tensors)


def among(gradients: Mapping[str, Tensor], names: Iterable[str]) -> list[str]:
    """The names whose gradients are not finite."""
    suspects = (name for name in names if name in gradients and not gradients[name].sum().isfinite())  # a quick sieve
    return [name for name in suspects if not finite([gradients[name]])]


def explain(examination: Examination, scene: Scene, names: Sequence[str], details: Sequence[str] = ()) -> None:
    faults = examination.unmeasured(names)
    blame(examination, faults, _search(examination, scene, faults), details)


def _search(examination: Examination, scene: Scene, faults: Sequence[Verdict]) -> Iterator[Blame]:
    capturing, run = scene.capture()
    in_eager = _recurs(faults, run.gradients)
    repeat = scene.step.run(Setup()) if scene.compiled and not in_eager else run
    if own := _marked(faults, repeat.gradients):
        # Clipping by norm spreads a NaN to every gradient; the replay shows which had one of their own.
        examination.dismiss([fault for fault in faults if fault.parameter in repeat.gradients.keys() - _names(own)])
        compiled = "it arose in compiled code, and goes away on the eager path"
        yield own, _origin(scene, capturing, run) if in_eager else scene.compiler(capturing, run, own, compiled)
    elif not finite(scene.step.losses):
        yield faults, Cause(details=("it arose in the forward pass, but not in a replay of it",))
    elif not loss_gap(repeat.losses, scene.step.losses):
        detail = "the loss is finite, so it arose in the backward pass or after it"
        yield [replace(fault, persistent=False) for fault in faults], Cause(details=(detail,))


def _names(faults: Sequence[Verdict]) -> set[str]:
    return {fault.parameter for fault in faults}


def _recurs(faults: Sequence[Verdict], gradients: Mapping[str, Tensor]) -> bool:
    return not finite(gradients[fault.parameter] for fault in faults if fault.parameter in gradients)


def _marked(faults: Sequence[Verdict], gradients: Mapping[str, Tensor]) -> list[Verdict]:
    return [replace(fault, persistent=True) for fault in faults if _recurs([fault], gradients)]


def _origin(scene: Scene, capturing: Capturing, run: Run) -> Cause:
    spoilers = (c for c in capturing.backwards() if finite(c.incoming.values()) and not finite(c.outgoing.values()))
    at: Call | Sighting | None = next(spoilers, None) or capturing.hook
    at = at or next(_spoiled_higher_derivatives(capturing), None)
    brought = [tensor for entry in scene.step.entries for tensor in _batch_tensors(entry.forward)]
    made = capturing.first_nan or capturing.first_infinity
    if any(tensor.isnan().any() for tensor in brought) or (
        not finite(run.losses) and any(tensor.isposinf().any() for tensor in brought if tensor.is_floating_point())
    ):
        origin = "it came with the batch"
        at = next((call for call in capturing.calls.values() if not finite(call.inputs)), at)
    elif finite(run.losses):
        origin = "it arose in the backward pass; the loss is finite"
    elif made:
        origin = "it arose in the forward pass, so the loss is not finite either"
        at = next((call for call in capturing.calls.values() if (call.name, call.site) == (made.name, made.site)), made)
    else:
        origin = "the forward pass began with a NaN or an infinity in the model's state or inputs"
    if at is None:
        return Cause(details=(origin,))
    if isinstance(at, Sighting):
        return cause_at(at, [origin])
    helps = at.incoming and finite([*at.incoming.values(), *at.inputs])
    details = cures(Subject(at), lambda gradients: finite(gradients.values())) if helps else []
    return cause_at(at, [origin, *details], bundle.of_call(at, "nonfinite", {}))


def _spoiled_higher_derivatives(capturing: Capturing) -> Iterator[Call]:
    for call in capturing.higher_derivatives():
        gradients: Iterable[Tensor] = ()
        with suppress(Exception):  # most operators have no such derivative at all
            gradients = call.run(Setup(listener=Listener())).gradients.values()
        if finite(call.inputs) and not finite(gradients):
            yield call


def _batch_tensors(forward: Forward) -> list[Tensor]:
    found = [value for value, _ in Reach([forward.batch]).values.values() if isinstance(value, Tensor)]
    return [forward.snapshot.saved(tensor) for tensor in found if is_plain(tensor)]
