"""Writes operator calls down as Python source that needs only torch."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import count, groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradwatch.pytorch import private
from gradwatch.pytorch.ambient import Modes
from gradwatch.pytorch.calls import Slot, outputs_of
from gradwatch.pytorch.intercept import Listener, Operation
from gradwatch.pytorch.sites import current_site
from gradwatch.records import NotCheckable


def call_source(name: str, function: Any, arguments: Any, name_of: Callable[[Any], str]) -> str:
    args, kwargs = arguments
    if getattr(function, "__name__", "") == "__get__":
        return f"{name_of(args[0])}.{name}"
    path = torch.overrides.resolve_name(function) or ""
    if not path.startswith(("torch.", "aten.")):
        path = f"torch.{name}" if getattr(torch, name, None) is function else path
        path = f"torch._C._nn.{name}" if private.is_nn_builtin(name, function) else path
    if not path.startswith(("torch.", "aten.")):
        raise NotCheckable(f"{name} is not part of torch, so no script can call it without your code")
    parts = [_literal(each, name_of) for each in args] + [f"{k}={_literal(v, name_of)}" for k, v in kwargs.items()]
    return f"{'torch.ops.' * path.startswith('aten.')}{path}({', '.join(parts)})"


def _literal(value: Any, name_of: Callable[[Any], str]) -> str:
    if isinstance(value, Tensor | Slot):
        return name_of(value)
    if isinstance(value, np.generic | np.ndarray):
        return _literal(value.tolist(), name_of)
    if isinstance(value, tuple | list):
        items = ", ".join(_literal(item, name_of) for item in value)
        return f"[{items}]" if isinstance(value, list) else f"({items}{',' * (len(value) == 1)})"
    if isinstance(value, slice):
        return f"slice{_literal((value.start, value.stop, value.step), name_of)}"
    if isinstance(value, torch.device):
        return repr(str(value))
    if isinstance(value, float) and not math.isfinite(value):
        return f"float('{value}')"
    if value is None or value is ... or type(value) in (bool, int, float, complex, str):
        return repr(value)
    if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
        return str(value)
    raise NotCheckable(f"an argument of type {type(value).__name__} cannot be written into a script")


def under_autocast(modes: Modes, lines: list[str]) -> list[str]:
    for device, dtype in modes.autocast:
        lines = [f"with torch.autocast({device!r}, {dtype}):", *indented(lines)]
    return lines


def indented(lines: list[str]) -> list[str]:
    return [f"    {line}" for line in lines]


@dataclass
class _Line:
    text: str
    reads: list[str]
    writes: list[str]
    region: object
    modes: Modes


@dataclass
class Tracing(Listener):
    """A whole forward pass, with its compiled regions kept apart. Tensors from outside become `inputs[i]`."""

    inputs: list[Tensor] = field(default_factory=list)
    trainable: list[int] = field(default_factory=list)
    memory_budget: float = 1.0
    _lines: list[_Line] = field(default_factory=list)
    _names: dict[int, tuple[Tensor, str]] = field(default_factory=dict)
    _numbers: Iterator[int] = field(default_factory=count)
    _outside: dict[str, int] = field(default_factory=dict)

    def call(self, operation: Operation, run: Callable[[Operation], Any]) -> Any:
        if private.in_backward():
            return run(operation)
        reads = [self._name(tensor) for tensor in operation.inputs]
        result = run(operation)
        outputs = outputs_of(operation.name, operation.args, result)
        if outputs:
            text = call_source(operation.name, operation.function, (operation.args, operation.kwargs), self._name)
            writes = [] if operation.in_place else [self._define(tensor) for tensor in outputs]
            if writes:
                single = isinstance(result, Tensor)
                text = f"{writes[0]} = {text}" if single else f"{', '.join(writes)}, = tensors({text})"
            text = text if torch.is_grad_enabled() else f"with torch.no_grad(): {text}"
            self._lines.append(_Line(text, reads, writes, current_site({}).region, Modes.current()))
            self.memory_budget = min(self.memory_budget, private.compiler_memory_budget())
        return result

    def _define(self, tensor: Tensor) -> str:
        name = f"t{next(self._numbers)}"
        self._names[id(tensor)] = tensor, name
        return name

    def _name(self, tensor: Tensor) -> str:
        if id(tensor) not in self._names:
            self._outside[self._define(tensor)] = len(self.inputs)
            self.trainable += [len(self.inputs)] * tensor.requires_grad
            self.inputs.append(tensor.detach().clone())
        return self._names[id(tensor)][1]

    def body(self) -> list[str]:
        """Returns the last value computed, which is the loss."""
        source = [f"{name} = inputs[{index}]" for name, index in self._outside.items()]
        groups = [list(group) for _, group in groupby(self._lines, lambda line: (line.region, line.modes))]
        for index, group in enumerate(groups):
            lines = [line.text for line in group]
            if group[0].region:
                written = [name for line in group for name in line.writes]
                later = {name for other in groups[index + 1 :] for line in other for name in line.reads}
                takes = ", ".join(dict.fromkeys(n for line in group for n in line.reads if n not in written))
                gives = ", ".join(name for name in written if name in later or name == written[-1]) + ","
                definition = [f"def region({takes}):", *indented([*lines, f"return {gives}"])]
                lines = [*definition, f"{gives} = compile(region)({takes})"]
            source += under_autocast(group[0].modes, lines)
        return [*source, f"return {next(line.writes[0] for line in reversed(self._lines) if line.writes)}"]
