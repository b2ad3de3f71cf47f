"""Judges one of torch's operators alone, from its own inputs and incoming gradient."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from gradwatch._core.causes import Cause, shorten
from gradwatch._core.errors import NotCheckable, attempt
from gradwatch._numerics.gap import Gap
from gradwatch._numerics.tolerances import forward_floor
from gradwatch._numerics.verdict import Explained, Verdict, judge
from gradwatch._torch.localize import bundle
from gradwatch._torch.localize.causes import cause_at, cures, definition_lines
from gradwatch._torch.recording import Call, Kind, Recording
from gradwatch._torch.replay.evaluate import evaluate, path_for, prepared
from gradwatch._torch.replay.kernel import KernelProgram
from gradwatch._torch.replay.paths import TRAINING, Path
from gradwatch._torch.replay.sandbox import Sandbox
from gradwatch._torch.replay.slopes import Claim, Slopes, typical_size
from gradwatch._torch.replay.step import strays
from gradwatch._torch.replay.trial import CallProgram, ReplayTrial, Roll, backward_of, named
from gradwatch._torch.tensors import is_finite, is_inexact

_AMBIGUOUS = "it has more than one right result, and gives another on this path."
NOT_THE_DERIVATIVE = "its backward is not the derivative of its forward"


@dataclass(frozen=True)
class Judged:
    verdicts: list[Verdict]
    """Named by the position of the input."""
    cause: Cause | None = None
    strayed: bool = False
    """Its output on the other path is further from training's than rounding allows."""

    @property
    def faults(self) -> list[Verdict]:
        return [verdict for verdict in self.verdicts if verdict.kind]


def judge_backward(call: Call, name: str, path: Path, explained: Explained, recording: Recording | None) -> Judged:
    """Raises NotCheckable if the operator cannot run on this path."""
    if not is_finite([*call.incoming.values(), *(call.outgoing or {}).values()]):
        return Judged([])  # the sentinel's business
    live = None if call.outgoing is None or call.without_dropout else named(call.outgoing)
    trial = ReplayTrial(
        name, program := CallProgram(call), path, live, replace(TRAINING, without_dropout=call.without_dropout)
    )
    if call.node.operator.ambiguous and strays(call, program.first_outputs):
        raise NotCheckable(_AMBIGUOUS)
    judged = Judged(judge(trial, list(map(str, call.wanted)), explained))
    if not judged.faults:
        return replace(judged, strayed=not call.node.operator.moves and strays(call, program.first_outputs))
    fault = judged.faults[0]
    if call.hooked:
        return replace(judged, cause=hook_cause(call))
    if fault.persistent is False and (cause := _why_a_repeat_differs(call, recording)):
        return Judged([replace(each, persistent=each.kind and True) for each in judged.verdicts], cause)
    if fault.persistent is False:
        return replace(judged, cause=cause_at(call.node, []))
    details = cures(call, lambda gradients: _is_closer(trial, gradients, fault.parameter))
    return replace(judged, cause=cause_at(call.node, details, bundle.of_call(call, "cpu" if path.cpu else "float64")))


def judge_slopes(call: Call) -> Judged:
    """For an operator that runs only as training runs it: its backward against its own forward."""
    node = call.node
    if node.operator.ambiguous or node.operator.documented:
        raise NotCheckable(_AMBIGUOUS)

    def forward(values: Sequence[Tensor]) -> list[Tensor]:
        return evaluate(call, prepared(node, values, TRAINING), TRAINING)

    outgoing = None if call.without_dropout else call.outgoing
    claim = Claim(call.incoming, outgoing or backward_of(call, call.inputs, call.incoming, TRAINING)[1])
    verdicts = Slopes(forward, call.inputs, node.unit).judge(claim, call.wanted)
    return Judged(verdicts, cause_at(node, [NOT_THE_DERIVATIVE]))


def hook_cause(call: Call) -> Cause:
    owner = "a module's backward" if call.node.operator.name == "BackwardHookFunction" else "an autograd node's"
    return replace(cause_at(call.node, ["it changes the gradient"], deliberate=True), operation=f"{owner} hook")


def _is_closer(trial: ReplayTrial, gradients: Mapping[str, Tensor], name: str) -> bool:
    other, reference = trial.flat(gradients).get(name), trial.reference.get(name)
    return Gap.between(other, reference).distance < Gap.between(trial.observed.get(name), reference).distance / 4


def _why_a_repeat_differs(call: Call, recording: Recording | None) -> Cause | None:
    """The operator is right on its recorded inputs, so training's backward pass may have read other values."""
    node = call.node
    if node.saved_through and "checkpoint" in node.saved_through.lower():
        detail = (
            f"recomputing the block gave {node.operator.name} other values than its first run did. Look before that "
            "line for dropout without its random state, another autocast, or state that has changed."
        )
        return replace(cause_at(node, [detail]), operation="checkpoint")
    if node.saved_through:
        return cause_at(node, [f"what it saved came back changed from the hook {node.saved_through}"], deliberate=True)
    if recording and (writer := _overwriting_kernel(call, recording)):
        victim = f"{node.operator.name} ({shorten(node.site.location or '')})"
        details = [f"it overwrites an input that {victim} has saved for its own backward pass. Give it a copy."]
        return cause_at(writer.node, details + definition_lines(writer.node))
    if node.edited:
        return cause_at(node, ["a tensor that it saved was changed through .data before backward"], deliberate=True)
    return None


def _overwriting_kernel(victim: Call, recording: Recording) -> Call | None:
    shared = set(victim.addresses) - {0}
    sandbox = Sandbox(recording.model)
    for call in recording.calls:
        if call.node.kind is Kind.KERNEL and call.incoming and shared.intersection(call.addresses[: len(call.inputs)]):
            with sandbox.protecting():
                rerun = attempt(lambda call=call: KernelProgram(call, sandbox).run(call.inputs, call.incoming))  # type: ignore[misc]
            if rerun and any(call.addresses[index] in shared for index in rerun.overwritten):
                return call
    return None


@dataclass(frozen=True)
class _Forward(CallProgram):
    """Gives the outputs where the verdict expects gradients."""

    def gradients(self, path: Path, roll: Roll) -> Mapping[str, Tensor]:
        path = path_for(self.call.node, path)
        return _floats(evaluate(self.call, prepared(self.call.node, roll.inputs(self.call), path), path))


def judge_forward(call: Call, name: str, path: Path) -> Judged:
    """A wrong output makes the gradients behind it wrong too, though each backward is right for its inputs."""
    node, live = call.node, _floats(call.outputs)
    if (
        node.kind is not Kind.OPERATOR
        or node.operator.ambiguous
        or call.without_dropout
        or not is_finite(live.values())
    ):
        return Judged([])
    trial = ReplayTrial(name, _Forward(call), path, live)
    # A small difference of large inputs is as far off as their rounding, however steady that is.
    sizes = (float(each.abs().max()) for each in _floats(call.inputs).values() if each.numel())
    rounding = 16 * node.unit * max(sizes, default=0.0)
    names = [
        key
        for key, output in live.items()
        if key in trial.expected and trial.expected[key].shape == output.shape
        if (gap := Gap.between(trial.observed[key], trial.reference.get(key))).error > forward_floor(node.unit)
        and gap.distance > max(rounding, 16 * node.unit * float(typical_size(output))) * output.numel() ** 0.5
    ]
    faults = [verdict for verdict in judge(trial, names, Explained()) if verdict.kind]
    verdicts = [replace(faults[0], parameter=str(index), kind="diverged") for index in call.wanted] if faults else []
    return Judged(verdicts, cause_at(node, ["its forward result is wrong already; the figures are that result's"]))


def _floats(tensors: Sequence[Tensor | None]) -> dict[str, Tensor]:
    return {str(i): each.detach().to_dense() for i, each in enumerate(tensors) if each is not None and is_inexact(each)}
