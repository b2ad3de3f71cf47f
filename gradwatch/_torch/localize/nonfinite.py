"""A gradient is NaN or infinite: did that come with the batch, or arise in the forward or the backward pass?"""

from collections.abc import Iterable
from dataclasses import replace

from torch import Tensor
from torch.nn.parameter import is_lazy

from gradwatch._core.causes import Cause
from gradwatch._core.checks import Finding, unmeasured
from gradwatch._core.errors import attempt
from gradwatch._torch.localize import bundle, derivatives
from gradwatch._torch.localize.causes import cause_at, cures, definition_lines
from gradwatch._torch.localize.reach import in_model_order
from gradwatch._torch.model import Model
from gradwatch._torch.recording import Call, Kind, Node, Recording
from gradwatch._torch.replay.calls import backward_of
from gradwatch._torch.replay.kernel import KernelProgram
from gradwatch._torch.replay.paths import TRAINING
from gradwatch._torch.replay.sandbox import Sandbox
from gradwatch._torch.tensors import is_finite, is_inexact, on_host

SPOILED_WEIGHTS = "the weights were not finite before this step"


def has_finite_weights(model: Model) -> bool:
    return is_finite(each.detach() for each in model.parameters().values() if not is_lazy(each))


def spoiled(recording: Recording) -> list[str]:
    """The parameters whose gradient from this pass is not finite."""
    totals = {
        name: total for name, leaf in recording.parameters.items() if (total := recording.live[leaf].total) is not None
    }
    return [name for name, total in on_host(totals).items() if not total.isfinite()]


def explain(recording: Recording, names: list[str]) -> Finding:
    bits = recording.bits(names)
    calls = sorted(
        (call for call in recording.calls if recording.upstream.get(call.node, 0) & bits), key=lambda c: c.node.order
    )
    spoiler = next(
        (call for call in reversed(calls) if is_finite(call.incoming.values()) and not is_finite(_sent(call))), None
    )
    loss_is_finite = is_finite(recording.losses)
    brought = next((call for call in calls if _is_given_nan(call, loss_is_finite)), None)
    made = next((c for c in calls if _has_nan(c.outputs) and not _has_nan(c.inputs)), None)
    made = made or next((c for c in calls if is_finite(c.inputs) and not is_finite(_present(c.outputs))), None)
    at: Call | None
    if brought:
        origin, at = "it came with the batch", brought
    elif loss_is_finite:
        origin, at = "it arose in the backward pass; the loss is finite", spoiler
    else:
        origin, at = "it arose in the forward pass, so the loss is not finite either", made
    persistent: bool | None = True
    if at is None:
        node = _first_spoiled_kernel(recording, bits, is_backward=loss_is_finite)
        cause, persistent = cause_at(node, [origin]) if node else Cause(details=(origin,)), None
    elif at.node.kind is Kind.REGION:
        cause = cause_at(at.node, [origin, *_in_eager_mode(at, recording)])
    elif at.node.kind is Kind.KERNEL:
        sandbox = Sandbox(recording.model)
        with sandbox.protecting():
            rerun = (
                attempt(lambda: KernelProgram(at, sandbox).run(at.inputs, at.incoming))
                if at.node.kernel and not at.node.kernel.hidden
                else None
            )
        persistent = not is_finite([*rerun[1].values(), *_present(rerun[0])]) if rerun else None
        place = definition_lines(at.node) if at is spoiler else []
        writer = bundle.of_kernel(at, {}, recording.model) if at is spoiler else None
        cause = cause_at(at.node, [origin, *place], writer)
    elif at.node.kind is Kind.DERIVATIVE:
        higher = derivatives.first_wrong(at, derivatives.is_nonfinite)
        cause = (
            cause_at(higher[0].node, [origin], bundle.of_call(higher[0], "nonfinite", higher[1]))
            if higher
            else cause_at(at.node, [origin])
        )
    else:
        helps = at is spoiler and is_finite(at.inputs)
        persistent = not is_finite(_repeat(at)) if helps else True
        details = cures(at, lambda gradients: is_finite(gradients.values())) if helps and persistent else []
        cause = cause_at(at.node, [origin, *details], bundle.of_call(at, "nonfinite"))
    return Finding(
        [replace(fault, persistent=persistent) for fault in in_model_order(recording, unmeasured(names))], cause
    )


def _first_spoiled_kernel(recording: Recording, bits: int, is_backward: bool) -> Node | None:
    """Where the call itself was not kept, the judge has still seen whose result was the first not to be finite."""
    nodes = [node for node in recording.nodes if recording.upstream[node] & bits]
    for node in reversed(nodes) if is_backward else nodes:
        if not all(each.is_finite for each in (recording.live[node].judged if is_backward else node.judged)):
            return node
    return None


def _sent(call: Call) -> list[Tensor]:
    if call.outgoing is None:
        return _repeat(call) if call.node.kind is Kind.DERIVATIVE else []
    return [call.outgoing[index] for index in call.wanted if index in call.outgoing]


def _repeat(call: Call) -> list[Tensor]:
    return list((attempt(lambda: backward_of(call, call.inputs, call.incoming, TRAINING)) or {}).values())


def _present(tensors: Iterable[Tensor | None]) -> list[Tensor]:
    return [each for each in tensors if each is not None and is_inexact(each)]


def _has_nan(tensors: Iterable[Tensor | None]) -> bool:
    return any(bool(each.to_dense().isnan().any()) for each in _present(tensors))


def _is_given_nan(call: Call, loss_is_finite: bool) -> bool:
    """A mask may hold negative infinities, so of the infinities only a positive one counts."""
    constants = _present(each for each, source in zip(call.inputs, call.node.sources, strict=False) if source is None)
    infinite = not loss_is_finite and any(
        each.is_floating_point() and each.to_dense().isposinf().any() for each in constants
    )
    return _has_nan(constants) or infinite


def _in_eager_mode(call: Call, recording: Recording) -> list[str]:
    region = call.node.region
    if region is None or not isinstance(recording.live[call.node].eager, Recording):
        return []
    if is_finite(leaf.grad for leaf in region.stand_ins if leaf.grad is not None):
        return ["it arose in compiled code, and goes away on the eager path"]
    return ["it stays on the eager path"]
