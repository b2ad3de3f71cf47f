"""Judges one call of a hand-written kernel: its backward against its own forward, at training's precision."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gradwatch._core.errors import attempt
from gradwatch._numerics.differences import PATH
from gradwatch._numerics.gap import Gap, ratio
from gradwatch._numerics.tolerances import SATURATED, STEADY, kernel_floor
from gradwatch._numerics.verdict import Explained, Verdict, confirm, is_suspect, screen
from gradwatch._torch.localize.intent import Line
from gradwatch._torch.recording import Gradients
from gradwatch._torch.replay.kernel import KernelProgram
from gradwatch._torch.replay.paths import FLOAT64
from gradwatch._torch.replay.slopes import Claim, Slopes, typical_size
from gradwatch._torch.replay.step import strays
from gradwatch._torch.replay.trial import ReplayTrial, named
from gradwatch._torch.tensors import flatten, is_finite, laid_out_as, uniform

DIRT = 1234.5  # for uninitialised memory: exact in no sum by chance, and finite in float16


@dataclass(frozen=True)
class KernelVerdicts:
    verdicts: list[Verdict]
    """Named by the position of the input."""
    right: Gradients | None = None
    """The true gradients, where the forward pass is plain torch."""
    deliberate: bool = False
    detail: str | None = None

    @property
    def faults(self) -> list[Verdict]:
        return [verdict for verdict in self.verdicts if verdict.kind]


def judge_kernel(program: KernelProgram, like: KernelVerdicts | None = None) -> KernelVerdicts:
    """`like` is a fault of another call from the same line, which spares this one the confirmation."""
    call, known_deliberate = program.call, like is not None and like.deliberate
    live = call.outgoing if call.outgoing is not None else program.run(call.inputs, call.incoming).gradients
    right = attempt(lambda: _derivative_of_body(program))
    if right is None:
        judged = KernelVerdicts(_by_slopes(program, live, call.wanted))
    else:
        trial = ReplayTrial("float64", program, FLOAT64, named(live), expected=named(right))
        screened = screen(trial, list(map(str, call.wanted)), Explained())
        if not any(map(is_suspect, screened)):
            return KernelVerdicts(screened + _without_gradient(screened, call.wanted))
        if call.hooked or known_deliberate or (like and like.right is not None and like.faults[0].persistent):
            wrong = {each.parameter for each in (like.faults if like and not known_deliberate else screened)}
            verdicts = [v.as_fault(0.0) if is_suspect(v) and v.parameter in wrong else v for v in screened]
            return KernelVerdicts(verdicts, right, call.hooked or known_deliberate)
        judged = _against_body(program, live, right, confirm(trial, screened, Explained()))
    if not judged.faults:
        return judged
    return replace(judged, deliberate=known_deliberate or call.hooked or _is_deliberate(program, judged))


def _without_gradient(verdicts: Sequence[Verdict], wanted: Sequence[int]) -> list[Verdict]:
    absent = set(map(str, wanted)) - {verdict.parameter for verdict in verdicts}
    return [Verdict(name, "float64", Gap(0.0, 0.0, 0.0), math.nan, 1.0) for name in sorted(absent)]


def _derivative_of_body(program: KernelProgram) -> Gradients | None:
    call = program.call
    if call.body is None:
        return None
    outputs, gradients = program.of_body(call.inputs, call.incoming, FLOAT64)
    same = [theirs if ours is None else ours for ours, theirs in zip(outputs, call.outputs, strict=False)]
    return None if strays(call, same) or not is_finite(gradients.values()) else gradients  # type: ignore[arg-type]


def _by_slopes(program: KernelProgram, live: Gradients, inputs: Sequence[int]) -> list[Verdict]:
    call = program.call
    slopes = Slopes(program.forward, call.inputs, program.unit)
    verdicts = slopes.judge(Claim(call.incoming, live), inputs)
    if faulty := [int(verdict.parameter) for verdict in verdicts if verdict.kind]:
        again = program.run(call.inputs, call.incoming)
        if strays(call, again.outputs):  # it has state or draws of its own, so its slopes mean nothing
            return [replace(v, kind=None).as_rounding(noise=math.inf) if v.kind else v for v in verdicts]
        if attempt(lambda: _is_saturated(program, live, [each for each in verdicts if each.kind])):
            return [replace(v, kind=None).as_rounding(True, v.gap.error) if v.kind else v for v in verdicts]
        repeats = {str(i): _gap(live.get(i), again.gradients.get(i)).error < kernel_floor(program.unit) for i in faulty}
        return [replace(each, persistent=repeats[each.parameter]) if each.kind else each for each in verdicts]
    return verdicts


def _is_saturated(program: KernelProgram, live: Gradients, faults: Sequence[Verdict]) -> bool:
    """On a memorised batch a loss's slopes are steadily off. At half the inputs they are far larger, and right."""
    call, inputs = program.call, [int(fault.parameter) for fault in faults]
    halved = [laid_out_as(each, each / 2) if i in call.wanted else each for i, each in enumerate(call.inputs)]
    claim = Claim(call.incoming, program.run(halved, call.incoming).gradients)
    for index, fault in zip(inputs, faults, strict=True):
        sizes = _gap(live.get(index), claim.gradients.get(index))
        measured = sizes.norm * ratio(fault.gap.reference_norm, fault.gap.norm)
        if not (sizes.norm and max(sizes.norm, measured) < SATURATED * sizes.reference_norm):
            return False
    return not any(
        each.kind or each.blind for each in Slopes(program.forward, halved, program.unit).judge(claim, inputs)
    )


def _against_body(program: KernelProgram, live: Gradients, right: Gradients, verdicts: list[Verdict]) -> KernelVerdicts:
    """A recorded forward pass can have another derivative than the kernel, as when it finds a root by bisection."""
    steady = [int(each.parameter) for each in verdicts if each.persistent or each.precision_loss]
    call, merged = program.call, {verdict.parameter: verdict for verdict in verdicts}
    slopes = Slopes(program.forward, call.inputs, program.unit)
    ours = attempt(lambda: slopes.judge(Claim(call.incoming, live), steady)) or []
    theirs = attempt(lambda: slopes.judge(Claim(call.incoming, right), steady)) or []
    is_faithful = not any(each.kind for each in theirs)
    for of_live, of_body in zip(ours, theirs, strict=False):
        recorded = merged[of_live.parameter]
        if of_live.kind and not of_body.kind:
            merged[of_live.parameter] = recorded if recorded.kind else recorded.as_fault(of_live.noise)
        elif of_body.kind or (
            recorded.kind and not of_live.blind and STEADY * of_live.gap.error < min(recorded.gap.error, 1)
        ):
            merged[of_live.parameter] = of_live
    return KernelVerdicts(list(merged.values()), right if is_faithful else None)


def _is_deliberate(program: KernelProgram, judged: KernelVerdicts) -> bool:
    call, kernel, fault = program.call, program.call.node.kernel, judged.faults[0]
    assert kernel is not None
    if kernel.is_graph or (kernel.custom is None and not call.node.operator.name.count("::")):
        return kernel.detaches  # generated code has no author's backward, but it obeys a detach
    if fault.persistent is False and not program.drew:
        return False
    line = Line(program.forward, call.inputs, int(fault.parameter), list(call.incoming))
    if attempt(lambda: line.is_identity_or_constant(program.unit)):
        return not _is_right_in_float64(program, judged)
    return bool(attempt(lambda: line.jumps(program.unit))) or not (fault.gap.reference_norm or judged.right is None)


def _is_right_in_float64(program: KernelProgram, judged: KernelVerdicts) -> bool:
    """No one means a backward pass to alter the gradient in some precisions only."""
    call = program.call
    if judged.right is None or not (call.node.kernel and call.node.kernel.custom):
        return False
    wide = attempt(lambda: program.run(call.inputs, call.incoming, backward_dtype=torch.float64))
    indices = [int(fault.parameter) for fault in judged.faults]
    return wide is not None and all(_gap(wide.gradients.get(i), judged.right.get(i)).error < 1e-6 for i in indices)


def probe_kernel(program: KernelProgram) -> KernelVerdicts:
    """For a kernel that was right in training: is it right for any incoming gradient, and in any memory?"""
    call = program.call
    clean, dirty = (program.run(call.inputs, call.incoming, fill=fill).gradients for fill in (0.0, DIRT))
    gaps = {index: _gap(dirty.get(index), clean.get(index)) for index in call.wanted}
    faults = [
        Verdict(str(index), PATH, gap, math.nan, kernel_floor(program.unit), "diverged")
        for index, gap in gaps.items()
        if not gap.error <= STEADY * kernel_floor(program.unit) and not gap.distance <= 1 and not program.drew
    ]
    if faults:
        detail = "its result depends on uninitialised memory: it adds into a new tensor, or leaves a part unwritten"
        return KernelVerdicts(faults, detail=detail)
    incoming = {
        i: (typical_size(g) * (uniform(g, i) + 0.25)).to(g.dtype) for i, g in call.incoming.items() if not g.is_sparse
    }
    judged = judge_kernel(program.with_incoming(incoming)) if incoming else KernelVerdicts([])
    if judged.deliberate:
        return KernelVerdicts([])
    detail = "it is right for this step's incoming gradient, but wrong for a random one"
    return KernelVerdicts(judged.faults, detail=detail)


def _gap(observed: Tensor | None, reference: Tensor | None) -> Gap:
    return Gap.between(
        *(None if each is None else flatten(each, torch.device("cpu")) for each in (observed, reference))
    )
