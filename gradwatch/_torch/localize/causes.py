"""Names a call as the cause of wrong gradients, and says which parameters suffer."""

import inspect
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from gradwatch._core.causes import Cause, shorten
from gradwatch._core.checks import Finding, Result
from gradwatch._core.errors import attempt
from gradwatch._core.records import Skipped
from gradwatch._numerics.gap import Gap
from gradwatch._numerics.verdict import Verdict, with_sample
from gradwatch._torch import private
from gradwatch._torch.localize.bundle import Writer
from gradwatch._torch.recording import OUTSIDE, Call, Gradients, Kind, Node, Recording
from gradwatch._torch.replay.formulas import FORMULAS
from gradwatch._torch.replay.paths import FLOAT64, NATIVE, Path
from gradwatch._torch.replay.step import StepProgram
from gradwatch._torch.replay.trial import CallProgram, ReplayTrial, Roll

Affected = Mapping[str, Sequence[str]]
"""By the position of one of a call's inputs, the parameters that its gradient reaches first."""

_FAMILIAR_NAMES = {"setitem": "index_put", "getitem": "index", "CheckpointFunction": "checkpoint"}
_SINGLE_CHANGES = {"native": NATIVE, "cpu": Path(cpu=True), "float64": Path(torch.float64)}


def cause_at(node: Node, details: Sequence[str], writer: Writer | None = None, deliberate: bool = False) -> Cause:
    name = _FAMILIAR_NAMES.get(node.operator.name, node.operator.name)
    return Cause(name, node.site.module, node.site.location, tuple(details), deliberate, writer)


def affected_by(recording: Recording, call: Call, names: Collection[str]) -> dict[str, list[str]]:
    """Without the inputs that reach none of `names`."""
    nearest = {str(index): recording.nearest(call.node.sources[index]) for index in call.wanted}
    chosen = {key: [name for name in each if name in names or name == OUTSIDE] for key, each in nearest.items()}
    for key, each in chosen.items():
        if not each and (source := call.node.sources[int(key)]):  # `params=` has left the nearest layer out
            each += [name for name in recording.behind([source[0]]) if name in names][-1:]
    return {key: each for key, each in chosen.items() if each}


def renamed(verdicts: Iterable[Verdict], affected: Affected) -> list[Verdict]:
    """A right gradient of a tensor that is no parameter is nobody's news."""
    pairs = ((verdict, name) for verdict in verdicts for name in affected.get(verdict.parameter, ()))
    return [replace(verdict, parameter=name) for verdict, name in pairs if verdict.kind or name != OUTSIDE]


def in_model_order(recording: Recording, faults: Iterable[Verdict]) -> list[Verdict]:
    return sorted(faults, key=lambda fault: recording.positions.get(fault.parameter, -1))


def result_of(
    recording: Recording, call: Call, names: Collection[str], verdicts: Sequence[Verdict], cause: Cause | None
) -> Result:
    """One call's verdicts, by position, as those of the parameters that its gradients reach first."""
    named = renamed(verdicts, affected_by(recording, call, names))
    faults = in_model_order(recording, [each for each in named if each.kind]) if cause else []
    if cause and cause.deliberate:
        named = [each for each in named if not each.kind]  # the curves are for faults
    return Result(named, [Finding(faults, cause)] if cause and faults else [])


def gap_behind(recording: Recording, node: Node, reason: str, path: str | None = None) -> Result:
    place = f" ({shorten(node.site.location)})" if node.site.location else ""
    subject = "" if node.kind is Kind.UNRECORDED else f"{node.operator.name}{place} lies on their way, and "
    names = recording.behind([node])
    if recording.upstream.get(node, 0) & recording.bits((), others=True):
        names += [name for name in recording.beyond if name != OUTSIDE]
    return Result(skipped=[Skipped(subject + reason, path, tuple(names))] if names else [])


def spread(
    recording: Recording, names: Collection[str], right: Mapping[Node, Gradients], like: Verdict
) -> list[Verdict]:
    """The faults of the parameters behind some nodes, by replaying on from what those should have sent."""
    wanted = recording.bits(set(names).intersection(recording.behind(right)))
    if not recording.complete or not wanted:
        return []
    program = StepProgram(
        recording, wanted, {node: {**recording.live[node].outgoing, **each} for node, each in right.items()}
    )
    trial = attempt(lambda: ReplayTrial(like.path, program, FLOAT64, program.live))
    faults = []
    for name in filter(program.edges.__contains__, recording.names(wanted)) if trial else ():
        assert trial is not None
        verdict = replace(like, parameter=name, gap=Gap.between(trial.observed.get(name), trial.reference.get(name)))
        is_rounding = verdict.gap.reference_norm < 1e-6 * verdict.gap.norm and like.gap.error < 1e3
        if verdict.gap.error > like.allowance and not is_rounding:
            faults.append(
                with_sample(verdict.as_fault(like.noise, None, like.persistent), trial.observed, trial.reference)
            )
    return faults


def cures(call: Call, is_right: Callable[[Mapping[str, Tensor]], bool]) -> list[str]:
    """Says which single change of path makes the fault go away."""
    operator = call.node.operator
    applies = {
        "native": operator.vendor or operator.name in FORMULAS,
        "cpu": any(d.type != "cpu" for d in call.node.devices),
    }
    right: list[str] = []
    wrong: list[str] = []
    for name, path in _SINGLE_CHANGES.items():
        if (
            applies.get(name, True)
            and (gradients := attempt(partial(CallProgram(call).gradients, path, Roll()))) is not None
        ):
            (right if is_right(gradients) else wrong).append(name)
    if not right:
        return [f"it stays on the {' and the '.join(wrong)} path"] if wrong else []
    return [f"it goes away on the {' or the '.join(right)} path" + (f", not on {' or '.join(wrong)}" if wrong else "")]


def definition_lines(node: Node) -> list[str]:
    """Says where a kernel's backward function is defined, if that is known."""
    custom = node.kernel.custom if node.kernel else None
    backward = getattr(custom, "backward", None)
    if custom is None and private.is_library_operator(node.function):
        backward = private.library_backward(node.function)[1]
    code = getattr(inspect.unwrap(backward), "__code__", None) if backward else None
    return [f"its backward is defined at {shorten(code.co_filename)}:{code.co_firstlineno}"] if code else []


def input_name(node: Node, index: int) -> str:
    """As the kernel's own signature has it."""
    slots = [getattr(each, "index", None) if type(each).__name__ == "Slot" else None for each in node.arguments[0]]
    if index not in slots:
        return f"input {index}"
    position, custom = slots.index(index), node.kernel.custom if node.kernel else None
    code = getattr(inspect.unwrap(custom.forward), "__code__", None) if custom else None  # type: ignore[attr-defined]
    names = code.co_varnames[: code.co_argcount] if code else ()
    takes_context = custom is not None and custom.setup_context is torch.autograd.Function.setup_context  # type: ignore[attr-defined]
    named = names[position + takes_context : position + takes_context + 1]
    return f"input {position}" + "".join(f" ({name})" for name in named)
