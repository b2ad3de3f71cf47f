"""Names a call as the cause of wrong gradients."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch

from gradwatch._core.causes import Cause, shorten
from gradwatch._core.errors import attempt
from gradwatch._torch import private
from gradwatch._torch.localize.bundle import Writer
from gradwatch._torch.recording import Call, Gradients, Node, Slot
from gradwatch._torch.replay.calls import backward_of
from gradwatch._torch.replay.formulas import FORMULAS
from gradwatch._torch.replay.paths import CPU, NATIVE, Path
from gradwatch._torch.tensors import gaps_between

NOT_THE_DERIVATIVE = "its backward is not the derivative of its forward"
_FAMILIAR_NAMES = {"setitem": "index_put", "getitem": "index", "CheckpointFunction": "checkpoint"}
_SINGLE_CHANGES = {"native": NATIVE, "cpu": Path(cpu=True), "float64": Path(torch.float64)}


def cause_at(node: Node, details: Sequence[str], writer: Writer | None = None, deliberate: bool = False) -> Cause:
    name = _FAMILIAR_NAMES.get(node.operator.name, node.operator.name)
    return Cause(name, node.site.module, node.site.location, tuple(details), deliberate, writer)


def hook_cause(call: Call) -> Cause:
    owner = "a module's backward" if call.node.operator.name == "BackwardHookFunction" else "an autograd node's"
    return replace(cause_at(call.node, ["it changes the gradient"], deliberate=True), operation=f"{owner} hook")


def is_closer(call: Call, index: int) -> Callable[[Gradients], bool]:
    """Tells whether some gradient of this input is much nearer to the exact one than training's was."""
    exact = attempt(partial(backward_of, call, call.inputs, call.incoming, CPU)) or {}

    def distance(gradients: Gradients) -> float:
        sides = ({index: each[index]} if index in each else {} for each in (gradients, exact))
        return sum(gap.distance for gap in gaps_between(*sides).values())

    return lambda gradients: distance(gradients) < distance(call.outgoing or {}) / 4


def cures(call: Call, is_right: Callable[[Gradients], bool]) -> list[str]:
    """Says which single change of path makes the fault go away."""
    operator = call.node.operator
    applies = {
        "native": operator.vendor or operator.name in FORMULAS,
        "cpu": any(device.type != "cpu" for device in call.node.devices),
        "float64": True,
    }
    right: list[str] = []
    wrong: list[str] = []
    for name in filter(applies.get, _SINGLE_CHANGES):
        gradients = attempt(partial(backward_of, call, call.inputs, call.incoming, _SINGLE_CHANGES[name]))
        if gradients is None:
            continue
        if is_right(gradients):
            right.append(name)
        else:
            wrong.append(name)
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
    slots = [each.index if type(each) is Slot else None for each in node.arguments[0]]
    if index not in slots:
        return f"input {index}"
    position = slots.index(index)
    custom = node.kernel.custom if node.kernel else None
    code = getattr(inspect.unwrap(custom.forward), "__code__", None) if custom else None  # type: ignore[attr-defined]
    names = code.co_varnames[: code.co_argcount] if code else ()
    takes_context = custom is not None and custom.setup_context is torch.autograd.Function.setup_context  # type: ignore[attr-defined]
    named = names[position + takes_context : position + takes_context + 1]
    return f"input {position}" + "".join(f" ({name})" for name in named)
