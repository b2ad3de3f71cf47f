"""Writes recorded calls down as Python source that needs only torch."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from gradwatch._core.errors import NotCheckable
from gradwatch._torch import private
from gradwatch._torch.recording import Kind, Node, Slot


def statements(
    node: Node, inputs: Sequence[str], result: str, callee: str | None = None, arguments: Any = None
) -> list[str]:
    """Lines that compute the node from the named inputs, and leave a list of its outputs in `result`."""
    if node.view or (node.kind is not Kind.OPERATOR and callee is None):
        raise NotCheckable(f"{node.operator.name} cannot be written into a script")
    args, kwargs = arguments or node.arguments
    parts = [literal(each, inputs) for each in args] + [f"{k}={literal(v, inputs)}" for k, v in kwargs.items()]
    if getattr(node.function, "__name__", "") == "__get__":
        call = f"{parts[0]}.{node.operator.name}"
    else:
        call = f"{callee or _name_of(node.function)}({', '.join(parts)})"
    lines = [f"{result} = tensors({call})"]
    if node.written is not None:
        target = inputs[node.written]
        lines = [f"{target} = {target}.clone()", call, f"{result} = [{target}]"]
    for device, dtype in node.autocast.enabled:
        lines = [f"with torch.autocast({device!r}, {dtype}):", *indented(lines)]
    return lines


def indented(lines: Sequence[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def _name_of(function: Callable[..., Any] | None) -> str:
    name = getattr(function, "__name__", "")
    if private.is_library_operator(function):
        return "torch.ops." + private.qualified_name(function).replace("::", ".")
    path = torch.overrides.resolve_name(function) or ""
    if path.startswith("torch."):
        return path
    if private.is_nn_builtin(name, function):
        return f"torch._C._nn.{name}"
    if getattr(torch, name, None) is function:
        return f"torch.{name}"
    raise NotCheckable(f"{name} is not part of torch, so no script can call it without your code")


def literal(value: Any, inputs: Sequence[str]) -> str:
    if isinstance(value, Slot):
        return inputs[value.index]
    if isinstance(value, np.generic | np.ndarray):
        return literal(value.tolist(), inputs)
    if isinstance(value, tuple | list):
        items = ", ".join(literal(item, inputs) for item in value)
        if isinstance(value, list):
            return f"[{items}]"
        return f"({items},)" if len(value) == 1 else f"({items})"
    if isinstance(value, slice):
        return f"slice{literal((value.start, value.stop, value.step), inputs)}"
    if isinstance(value, torch.device):
        return repr(str(value))
    if isinstance(value, float) and not math.isfinite(value):
        return f"float('{value}')"
    if value is None or value is ... or type(value) in (bool, int, float, complex, str):
        return repr(value)
    if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
        return str(value)
    raise NotCheckable(f"an argument of type {type(value).__name__} cannot be written into a script")
