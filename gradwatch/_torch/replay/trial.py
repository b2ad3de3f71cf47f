"""Pairs a program's gradients on training's path with a reference, in the form that the verdict needs."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor

from gradwatch._core.errors import attempt
from gradwatch._numerics.gap import Gradients, difference
from gradwatch._numerics.tolerances import FLOAT32_UNIT, TF32_UNIT, jitter
from gradwatch._torch import devices
from gradwatch._torch.recording import Call
from gradwatch._torch.recording import Gradients as ByPosition
from gradwatch._torch.replay.evaluate import differentiate, evaluate, path_for, prepared
from gradwatch._torch.replay.paths import FLOAT64, TRAINING, Path
from gradwatch._torch.tensors import flatten, is_inexact, laid_out_as, uniform


@dataclass(frozen=True)
class Roll:
    """One re-roll of the rounding: x -> x * (1 - size * u), with u in [0, 1], which keeps a probability one."""

    number: int = 0
    size: float = 0.0
    dtype: torch.dtype | None = None
    """The precision to round the result to, if not the tensor's own."""

    def moved(self, tensor: Tensor) -> Tensor:
        if not self.number or tensor.layout != torch.strided or not is_inexact(tensor):
            return tensor
        tensor = Path(self.dtype).convert(tensor, tensor.device) if self.dtype else tensor
        return laid_out_as(tensor, tensor * (1 - self.size * (1 + uniform(tensor, self.number))))

    def inputs(self, call: Call) -> list[Tensor]:
        return [
            self.moved(each) if source else each for each, source in zip(call.inputs, call.node.sources, strict=True)
        ]

    def gradients(self, gradients: ByPosition) -> ByPosition:
        """Stretching them re-rolls the roundings that no input has a say in."""
        stretch = 1 + self.size * self.number / 4
        return {key: each * stretch for key, each in gradients.items()} if self.number else gradients


class Program(Protocol):
    """Something whose gradients can be computed again and again: a whole backward pass, or one call."""

    @property
    def unit(self) -> float: ...

    @property
    def device(self) -> torch.device: ...

    def gradients(self, path: Path, roll: Roll) -> Mapping[str, Tensor]: ...


@dataclass(frozen=True)
class CallProgram:
    """Its gradients are named by the position of the input."""

    call: Call
    first_outputs: list[Tensor] = field(default_factory=list)

    @property
    def unit(self) -> float:
        return self.call.node.unit

    @property
    def device(self) -> torch.device:
        return next(iter(self.call.node.devices), devices.CPU)

    def gradients(self, path: Path, roll: Roll) -> Mapping[str, Tensor]:
        outputs, gradients = backward_of(self.call, roll.inputs(self.call), roll.gradients(self.call.incoming), path)
        self.first_outputs.extend(() if self.first_outputs else map(Tensor.detach, outputs))
        return named(gradients)


def backward_of(call: Call, values: list[Tensor], incoming: ByPosition, path: Path) -> tuple[list[Tensor], ByPosition]:
    """The call's outputs and its inputs' gradients. One without float64 runs in float32, if training's is less."""

    def run(path: Path) -> tuple[list[Tensor], ByPosition]:
        inputs = prepared(call.node, values, path)
        outputs = evaluate(call, inputs, path)
        return outputs, differentiate(outputs, incoming, inputs, call.wanted, path)

    path = path_for(call.node, path)
    if (
        path.dtype == torch.float64
        and call.node.unit > TF32_UNIT / 2
        and any(each.element_size() == 2 for each in values)
    ):
        return attempt(lambda: run(path)) or run(replace(path, dtype=torch.float32))
    return run(path)


def named(gradients: ByPosition) -> dict[str, Tensor]:
    return {str(index): gradient for index, gradient in gradients.items()}


class Flat(Mapping[str, Tensor]):
    """Gradients as the verdict reads them, widened one at a time to save memory."""

    def __init__(self, tensors: Mapping[str, Tensor], device: torch.device) -> None:
        self._tensors, self._device = tensors, device

    def __getitem__(self, name: str) -> Tensor:
        return flatten(self._tensors[name], self._device)

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)


class ReplayTrial:
    """Implements `verdict.Trial`. Without `live` gradients, a repeat stands in."""

    def __init__(
        self,
        name: str,
        program: Program,
        reference: Path,
        live: Mapping[str, Tensor] | None,
        own: Path = TRAINING,
        unit: float | None = None,
        expected: Mapping[str, Tensor] | None = None,
    ) -> None:
        self.path, self.program, self.unit = name, program, unit or program.unit
        self._own, self._other = own, replace(reference, without_dropout=own.without_dropout)
        self._device = devices.CPU if reference.cpu else devices.for_float64(program.device)
        self.expected = program.gradients(self._other, Roll()) if expected is None else expected
        self.reference = self.flat(self.expected)
        self.observed = self.repeat() if live is None else self.flat(live)

    def flat(self, tensors: Mapping[str, Tensor]) -> Gradients:
        return Flat(tensors, self._device)

    @cached_property
    def _repeat(self) -> Gradients:
        return self.flat(self.program.gradients(self._own, Roll()))

    def repeat(self) -> Gradients:
        return self._repeat

    def reroll(self, roll: int) -> tuple[Gradients, Gradients]:
        # A float32 repeat of a TF32 step still runs in TF32, so it needs the coarser jitter.
        is_tf32 = self.program.unit == TF32_UNIT
        rolled = Roll(roll, jitter(TF32_UNIT if is_tf32 else self.unit), self._own.dtype)
        return self.flat(self.program.gradients(self._own, rolled)), self.flat(
            self.program.gradients(self._other, rolled)
        )

    def widened(self) -> "ReplayTrial | None":
        """None for a kernel that exists only in 16 bits. The verdict then relies on re-rolls."""
        own = replace(self._own, dtype=torch.float32)
        reference = self._other if self._other.dtype else replace(self._other, dtype=torch.float32)
        return attempt(lambda: ReplayTrial(self.path, self.program, reference, None, own, FLOAT32_UNIT))

    def blurred(self) -> Gradients | None:
        sharp = (
            self._other
            if self._other.dtype == torch.float64
            else replace(FLOAT64, without_dropout=self._own.without_dropout)
        )
        blurred = attempt(lambda: self.flat(self.program.gradients(replace(sharp, blur=2 * self.unit), Roll())))
        if blurred is None or sharp is self._other:
            return blurred
        exact = self.flat(self.program.gradients(sharp, Roll()))
        return {name: difference(self.reference.get(name), exact[name] - blurred[name]) for name in exact}
