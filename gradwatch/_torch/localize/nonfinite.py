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


def has_finite_gradients(call: Call) -> bool:
    return is_finite([*call.incoming.values(), *(call.outgoing or {}).values()])


def spoiled(recording: Recording) -> list[str]:
    """The parameters whose gradient from this pass is not finite."""
    live = {name: recording.live[leaf] for name, leaf in recording.parameters.items()}
    totals = {name: each.total for name, each in live.items() if each.total is not None}
    return [name for name, total in on_host(totals).items() if not total.isfinite()]


def explain(recording: Recording, names: list[str]) -> Finding:
    bits = recording.bits(names)
    calls = [call for call in recording.calls if recording.upstream.get(call.node, 0) & bits]
    calls.sort(key=lambda call: call.node.order)
    spoiler = next(filter(_spoils_the_gradient, reversed(calls)), None)
    loss_is_finite = is_finite(recording.losses)
    call = next((each for each in calls if _is_given_nan(each, loss_is_finite)), None)
    if call:
        origin = "it came with the batch"
    elif loss_is_finite:
        origin = "it arose in the backward pass; the loss is finite"
        call = spoiler
    else:
        origin = "it arose in the forward pass, so the loss is not finite either"
        call = _first_spoiled_output(calls)
    if call:
        cause, persistent = _cause(recording, call, origin, spoils_gradient=call is spoiler)
    else:
        node = _first_spoiled_kernel(recording, bits, is_backward=loss_is_finite)
        cause = cause_at(node, [origin]) if node else Cause(details=(origin,))
        persistent = None
    faults = in_model_order(recording, unmeasured(names))
    return Finding([replace(fault, persistent=persistent) for fault in faults], cause)


def _spoils_the_gradient(call: Call) -> bool:
    return is_finite(call.incoming.values()) and not is_finite(_sent(call))


def _first_spoiled_output(calls: list[Call]) -> Call | None:
    """A NaN comes before an infinity, which may be a mask."""
    makes_nan = (call for call in calls if _has_nan(call.outputs) and not _has_nan(call.inputs))
    overflows = (call for call in calls if is_finite(call.inputs) and not is_finite(_present(call.outputs)))
    return next(makes_nan, None) or next(overflows, None)


def _cause(recording: Recording, call: Call, origin: str, spoils_gradient: bool) -> tuple[Cause, bool | None]:
    """Also returns whether a repeat shows it too, or None if it cannot be repeated."""
    node = call.node
    if node.kind is Kind.REGION:
        return cause_at(node, [origin, *_in_eager_mode(call, recording)]), True
    if node.kind is Kind.KERNEL:
        persistent = _kernel_repeats_it(call, recording.model)
        if not spoils_gradient:
            return cause_at(node, [origin]), persistent
        writer = bundle.of_kernel(call, {}, recording.model)
        return cause_at(node, [origin, *definition_lines(node)], writer), persistent
    if node.kind is Kind.DERIVATIVE:
        if higher := derivatives.first_wrong(call, derivatives.is_nonfinite):
            inner, order = higher
            return cause_at(inner.node, [origin], bundle.of_call(inner, "nonfinite", order)), True
        return cause_at(node, [origin]), True
    details = [origin]
    persistent = True
    if spoils_gradient and is_finite(call.inputs):
        persistent = not is_finite(_repeat(call))
        if persistent:
            details += cures(call, lambda gradients: is_finite(gradients.values()))
    return cause_at(node, details, bundle.of_call(call, "nonfinite")), persistent


def _kernel_repeats_it(call: Call, model: Model) -> bool | None:
    if call.node.kernel is None or call.node.kernel.hidden:
        return None
    sandbox = Sandbox(model)
    with sandbox.protecting():
        repeat = attempt(lambda: KernelProgram(call, sandbox).run(call.inputs, call.incoming))
    if repeat is None:
        return None
    outputs, gradients = repeat
    return not is_finite([*gradients.values(), *_present(outputs)])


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
