"""An operator is right on its recorded inputs and was wrong in training: what changed the tensors that it saved?"""

from dataclasses import replace

from gradwatch._core.causes import Cause
from gradwatch._core.errors import attempt
from gradwatch._torch.localize.causes import cause_at, definition_lines
from gradwatch._torch.localize.reach import place_of
from gradwatch._torch.recording import Call, Kind, Recording
from gradwatch._torch.replay.kernel import KernelProgram
from gradwatch._torch.replay.sandbox import Sandbox


def why_a_repeat_differs(call: Call, recording: Recording) -> Cause | None:
    node = call.node
    if node.saved_through and "checkpoint" in node.saved_through.lower():
        detail = (
            f"recomputing the block gave {node.operator.name} other values than its first run did. Look before that "
            "line for dropout without its random state, another autocast, or state that has changed."
        )
        return replace(cause_at(node, [detail]), operation="checkpoint")
    if node.saved_through:
        return cause_at(node, [f"what it saved came back changed from the hook {node.saved_through}"], deliberate=True)
    if writer := _overwriting_kernel(call, recording):
        details = [f"it overwrites an input that {place_of(node)} has saved for its own backward pass. Give it a copy."]
        return cause_at(writer.node, details + definition_lines(writer.node))
    if node.edited:
        return cause_at(node, ["a tensor that it saved was changed through .data before backward"], deliberate=True)
    if node.shares_memory:
        detail = (
            "an input that it saved shares its memory with a NumPy array or another buffer. If that is refilled "
            "before backward, give torch a copy."
        )
        return cause_at(node, [detail])
    return None


def _overwriting_kernel(victim: Call, recording: Recording) -> Call | None:
    shared = set(victim.addresses) - {0}
    sandbox = Sandbox(recording.model)
    for call in recording.calls_of(Kind.KERNEL):
        if shared.intersection(call.addresses[: len(call.inputs)]):
            with sandbox.protecting():
                overwritten = attempt(KernelProgram(call, sandbox).overwritten_inputs) or []
            if any(call.addresses[index] in shared for index in overwritten):
                return call
    return None
