"""One call of an aten kernel, with its arguments by name."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from gradwatch._torch.tensors import is_inexact, map_tensors, tensors_in

Arguments = dict[str, Any]


@dataclass(frozen=True)
class AtenCall:
    kernel: Any
    arguments: Arguments
    """As they were before the call."""
    outputs: list[Tensor | None]

    @property
    def name(self) -> str:
        return str(self.kernel.overloadpacket.__name__)

    @cached_property
    def inputs(self) -> list[Tensor]:
        return tensors_in(self.arguments)

    @cached_property
    def tensors(self) -> list[Tensor]:
        return [*self.inputs, *tensors_in(self.outputs)]

    @property
    def is_dense(self) -> bool:
        return all(each.layout == torch.strided for each in self.tensors)

    def mapped(self, convert: Callable[[Tensor], Tensor]) -> "AtenCall":
        return AtenCall(self.kernel, map_tensors(convert, self.arguments), map_tensors(convert, self.outputs))

    def repeated(self, copy: Callable[[Tensor], Tensor], **changed: Any) -> "AtenCall":
        """Runs the kernel again. It gets copies, since some write to inputs that their schema does not mark."""
        arguments = {**self.arguments, **changed}
        result = self.kernel(**map_tensors(lambda each: copy(each) if is_inexact(each) else each, arguments))
        return replace(self, arguments=arguments, outputs=outputs_of(result))


def outputs_of(result: Any) -> list[Tensor | None]:
    """By position, with None where a backward kernel was not asked for a gradient."""
    items = result if isinstance(result, tuple | list) else [result]
    return [each if isinstance(each, Tensor) else None for each in items]
