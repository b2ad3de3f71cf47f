"""Judges one call of a hand-written kernel: its backward against its own forward, at training's precision."""

from dataclasses import dataclass, replace

import torch

from gradwatch._core.causes import Cause
from gradwatch._core.errors import NotCheckable, attempt
from gradwatch._numerics import slopes
from gradwatch._numerics.gap import Gap
from gradwatch._numerics.intent import Line
from gradwatch._numerics.tolerances import MARGIN, forward_floor, kernel_floor
from gradwatch._numerics.verdict import Compared, Fault, decide, excused
from gradwatch._torch.localize.causes import NOT_THE_DERIVATIVE, cause_at
from gradwatch._torch.recording import Call, Gradients, Recording
from gradwatch._torch.replay.calls import jittered, judge_gradients
from gradwatch._torch.replay.kernel import KernelProgram
from gradwatch._torch.replay.paths import FLOAT64
from gradwatch._torch.replay.sandbox import Sandbox
from gradwatch._torch.tensors import (
    fingerprint,
    flatten,
    gaps_between,
    is_finite,
    is_inexact,
    relative_distance,
    uniform,
)

DIRT = 1234.5  # for uninitialised memory: exact in no sum by chance, and finite in float16
_UNSTEADY = "it gives another result each time, from state or draws of its own. Pass what varies as an input."
_UNMOVED = "an input does not move its result, so the code that it was given may read that input out of sight."


@dataclass(frozen=True)
class KernelVerdicts:
    verdicts: list[Compared]
    """Named by the position of the input."""
    right: Gradients | None = None
    """The true gradients, where the forward pass is plain torch."""
    deliberate: bool = False
    detail: str | None = None

    @property
    def faults(self) -> list[Fault]:
        return [verdict for verdict in self.verdicts if isinstance(verdict, Fault)]


def judge_kernel(program: KernelProgram) -> KernelVerdicts:
    """A forward pass in plain torch has a float64 derivative, which settles most calls without running user code."""
    call = program.call
    live = call.outgoing if call.outgoing is not None else program.run(call.inputs, call.incoming)[1]
    right = attempt(lambda: _derivative_of_body(program))
    by_body = [] if right is None else _against_body(program, live, right)
    if by_body and not any(each.kind or each.blind for each in by_body):
        return KernelVerdicts(by_body)
    if call.hooked and by_body:
        return KernelVerdicts(by_body, right, deliberate=True)
    outputs, again = program.run(call.inputs, call.incoming)
    if _strays(call, outputs):
        raise NotCheckable(_UNSTEADY)
    if transient := _transient(program, live, again):
        return KernelVerdicts(transient, again, deliberate=call.hooked or program.drew)
    steady = [replace(each, persistent=True) if isinstance(each, Fault) else each for each in by_body]
    if any(each.kind for each in steady) and (by_intent := _by_intent(program, KernelVerdicts(steady, right))):
        return by_intent
    judged = _by_slopes(program, steady, right)
    if call.node.kernel and call.node.kernel.takes_code and any(not each.gap.reference_norm for each in judged.faults):
        raise NotCheckable(_UNMOVED)
    if not judged.faults:
        return judged
    return _by_intent(program, judged) or judged


def judge_by_slopes(recording: Recording, call: Call) -> tuple[list[Compared], Cause | None]:
    """For one of torch's operators that runs only as training runs it, such as attention that draws from a seed."""
    if call.node.operator.documented:
        raise NotCheckable("it has no float64, and its gradient is documented not to be the derivative.")
    sandbox = Sandbox(recording.model)
    with sandbox.protecting():
        judged = judge_kernel(KernelProgram(call, sandbox))
    cause = cause_at(call.node, [NOT_THE_DERIVATIVE], deliberate=judged.deliberate)
    return judged.verdicts, cause if judged.faults else None


def _derivative_of_body(program: KernelProgram) -> Gradients | None:
    call = program.call
    if call.body is None:
        return None
    outputs, gradients = program.of_body(call.inputs, call.incoming)
    return None if _strays(call, outputs) or not is_finite(gradients.values()) else gradients


def _against_body(program: KernelProgram, live: Gradients, right: Gradients) -> list[Compared]:
    call = program.call
    rolls = jittered(lambda values, incoming: program.of_body(values, incoming)[1], call, FLOAT64, inside=False)
    return judge_gradients(live, right, call.wanted, "float64", call.node.unit, rolls)


def _strays(call: Call, outputs: list[torch.Tensor | None]) -> bool:
    return any(
        relative_distance(fingerprint(theirs), fingerprint(ours)) > forward_floor(call.node.unit)
        for theirs, ours in zip(call.outputs, outputs, strict=False)
        if theirs is not None and ours is not None and is_inexact(theirs) and theirs.layout == torch.strided
    )


def _transient(program: KernelProgram, live: Gradients, again: Gradients) -> list[Compared]:
    """The verdicts, if training's gradient is further from a repeat's than two repeats are from each other."""
    call = program.call
    unit = program.call.node.unit
    gaps = {index: gap for index, gap in gaps_between(live, again).items() if index in call.wanted}
    if not any(gap.error > kernel_floor(unit) for gap in gaps.values()):
        return []
    noises = gaps_between(program.run(call.inputs, call.incoming)[1], again)
    faults: list[Compared] = []
    for index, gap in gaps.items():
        noise = noises[index].distance if index in noises else 0.0
        verdict = decide(str(index), slopes.PATH, gap, unit, noise, kernel_floor(unit))
        if isinstance(verdict, Fault):
            faults.append(replace(verdict, persistent=False))
    return faults


def _by_slopes(program: KernelProgram, by_body: list[Compared], right: Gradients | None) -> KernelVerdicts:
    """The slopes decide: a recorded forward pass can have another derivative, as when it finds a root by bisection."""
    merged = {each.parameter: each for each in by_body}
    open_inputs = [int(each.parameter) for each in by_body if each.kind or each.blind] or program.call.wanted
    for measured in slopes.judge(program.as_function(open_inputs)):
        recorded = merged.get(measured.parameter)
        if isinstance(measured, Fault):
            is_faithful = isinstance(recorded, Fault) and _agree(recorded.gap, measured.gap)
            merged[measured.parameter] = recorded if recorded and is_faithful else replace(measured, persistent=True)
            right = right if is_faithful else None
        elif isinstance(recorded, Fault) and recorded.gap.reference_norm:
            merged[measured.parameter] = excused(recorded, measured.allowance, precision_loss=True)
        else:
            merged[measured.parameter] = measured
    return KernelVerdicts(list(merged.values()), right)


def _agree(recorded: Gap, measured: Gap) -> bool:
    """A few directions give only a rough figure."""
    return bool(recorded.reference_norm) and recorded.error / 10 < measured.error < recorded.error * 10


def _by_intent(program: KernelProgram, judged: KernelVerdicts) -> KernelVerdicts | None:
    """None unless the forward pass, or what it is made of, says whether a derivative is wanted."""
    call = program.call
    kernel = program.call.node.kernel
    fault = judged.faults[0]
    if call.hooked:
        return replace(judged, deliberate=True)
    if kernel is None:
        return None
    if kernel.is_graph or (kernel.custom is None and "::" not in call.node.operator.name):
        # Generated code has no author's backward, but obeys a detach.
        return replace(judged, deliberate=kernel.detaches)
    line = Line(program.as_function([int(fault.parameter)]), fault.parameter)
    if attempt(line.is_identity_or_constant):
        return replace(judged, deliberate=not _is_right_in_float64(program, judged))
    return replace(judged, deliberate=True) if attempt(line.jumps) else None


def _is_right_in_float64(program: KernelProgram, judged: KernelVerdicts) -> bool:
    """No one means a backward pass to alter the gradient in some precisions only."""
    call = program.call
    if judged.right is None or not (call.node.kernel and call.node.kernel.custom):
        return False
    wide = attempt(lambda: program.run(call.inputs, call.incoming, backward_dtype=torch.float64)[1])
    gaps = gaps_between(wide or {}, judged.right)
    return wide is not None and all(gaps[int(fault.parameter)].error < 1e-6 for fault in judged.faults)


def probe_kernel(program: KernelProgram) -> KernelVerdicts:
    """For a kernel that was right in training: is it right for any incoming gradient, and in any memory?"""
    call = program.call
    unit = program.call.node.unit
    clean, dirty = (program.run(call.inputs, call.incoming, fill=fill)[1] for fill in (0.0, DIRT))
    faults: list[Compared] = [
        Fault(str(index), slopes.PATH, gap, allowance=kernel_floor(unit), unit=unit)
        for index, gap in gaps_between(dirty, clean).items()
        if index in call.wanted and not (gap.error <= MARGIN * kernel_floor(unit) or gap.distance <= 1 or program.drew)
    ]
    if faults:
        detail = "its result depends on uninitialised memory: it adds into a new tensor, or leaves a part unwritten"
        return KernelVerdicts(faults, detail=detail)
    incoming = {
        index: (slopes.typical_size(flatten(each)) * (uniform(each, index) + 0.25)).to(each.dtype)
        for index, each in call.incoming.items()
        if not each.is_sparse
    }
    judged = judge_kernel(program.with_incoming(incoming)) if incoming else KernelVerdicts([])
    if judged.deliberate:
        return KernelVerdicts([])
    detail = "it is right for this step's incoming gradient, but wrong for a random one"
    return KernelVerdicts(list(judged.faults), detail=detail)
