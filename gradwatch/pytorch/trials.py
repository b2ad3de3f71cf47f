"""Pairs a program's gradients on training's path with a reference, in the form that the verdict needs."""

import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from gradwatch.gap import Gradients, difference
from gradwatch.pytorch.replay import Move, Program, Run, Setup
from gradwatch.pytorch.routes import FLOAT64, TRAINING, Route
from gradwatch.pytorch.tape import Anchoring, Recording, Tape
from gradwatch.verdict import jitter


def flatten(tensor: Tensor) -> Tensor:
    tensor = tensor.detach().to_dense().resolve_conj()
    if tensor.is_mps:  # which has no float64
        tensor = tensor.cpu()
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).reshape(-1).double()


class Flat(Mapping[str, Tensor]):
    """Gradients as the verdict reads them, widened one at a time to save memory."""

    def __init__(self, tensors: Mapping[str, Tensor], like: Mapping[str, Tensor]) -> None:
        self._tensors, self._like = tensors, like

    def __getitem__(self, name: str) -> Tensor:
        home = self._like[name]
        return flatten(self._tensors[name]).to("cpu" if home.is_mps else home.device)

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)


def uniform(like: Tensor, *seed: object) -> Tensor:
    """Values between -1 and 1 that depend only on `seed`, from a generator of our own."""
    generator = torch.Generator(like.device).manual_seed(zlib.crc32(repr(seed).encode()))
    dtype = torch.float64 if like.dtype == torch.float64 else torch.float32
    return torch.empty(like.shape, dtype=dtype, device=like.device).uniform_(-1, 1, generator=generator)


@dataclass(frozen=True)
class Subject:
    """The side under test."""

    program: Program
    route: Route = TRAINING
    live: Mapping[str, Tensor] | None = None
    """The gradients that training computed. Without them, a replay stands in."""
    untaped: bool = False
    """Only a plain repeat is like the live step, because that is compiled or its forward pass varies."""
    move: Move | None = None
    stretch: float = 1.0

    def setup(self, route: Route) -> Setup:
        return Setup(replace(route, muted=self.route.muted), move=self.move, stretch=self.stretch)

    @cached_property
    def _taped(self) -> tuple[Run, Tape]:
        tape = Tape()
        return replace(self.program.run(replace(self.setup(self.route), listener=Recording(tape))), leaves={}), tape

    @property
    def twin(self) -> Run:
        """The eager replay at training's precision that references are anchored to."""
        return self._taped[0]

    @property
    def tape(self) -> Tape:
        return self._taped[1]

    @cached_property
    def repeat(self) -> Run:
        if self.route != TRAINING or (self.live is None and not self.untaped):
            return self.twin
        return replace(self.program.run(self.setup(self.route)), leaves={})

    @property
    def observed(self) -> Mapping[str, Tensor]:
        return self.repeat.gradients if self.live is None else self.live

    @cached_property
    def unit(self) -> float:
        return self.tape.unit(tf32=self.route.dtype is None)

    def observing(self, live: Mapping[str, Tensor] | None, untaped: bool) -> "Subject":
        """The same subject with other live gradients, keeping the replays made so far."""
        other = replace(self, live=live, untaped=untaped)
        vars(other).update({key: value for key, value in vars(self).items() if key in ("_taped", "repeat")})
        if live is None and not untaped:
            vars(other).pop("repeat", None)
        return other

    def follow(self, route: Route, blur: float = 0.0) -> Mapping[str, Tensor]:
        """The gradients on another route, anchored to the twin."""
        route = replace(route, dtype=route.dtype or self.route.dtype)
        if route.dtype == torch.float64 and any(leaf.is_mps for leaf in self.program.leaves.values()):
            route = replace(route, cpu=True)
        return self.program.run(replace(self.setup(route), listener=Anchoring(self.tape, self.unit, blur))).gradients

    def rolled(self, roll: int) -> "Subject":
        size, route = jitter(self.unit), self.route

        def move(name: str, value: Tensor) -> Tensor:
            value = route.convert(value)
            if value.layout != torch.strided or not (value.is_floating_point() or value.is_complex()):
                return value
            return torch.empty_like(value).copy_(value * (1 + size * uniform(value, name, roll)))

        # Stretching the loss also re-rolls the roundings that no weight has a say in.
        return replace(self, live=None, move=move, stretch=1 + size * roll / 4)

    def widened(self) -> "Subject":
        return Subject(self.program, replace(self.route, dtype=torch.float32))


Reference = Callable[[Subject], Mapping[str, Tensor]]


def in_float64(subject: Subject) -> Mapping[str, Tensor]:
    return subject.follow(FLOAT64)


def without_cast_cache(subject: Subject) -> Run:
    return replace(subject, route=replace(subject.route, uncached=True)).twin


class ReplayTrial:
    """Implements `verdict.Trial`."""

    def __init__(self, path: str, subject: Subject, reference: Reference, unit: float | None = None) -> None:
        self.path, self.subject, self._reference = path, subject, reference
        self._leaves = subject.program.leaves
        self.unit = unit or subject.unit
        self.observed, self.reference = self._flat(subject.observed), self._flat(reference(subject))

    def _flat(self, tensors: Mapping[str, Tensor]) -> Gradients:
        return Flat(tensors, self._leaves)

    def repeat(self) -> Gradients:
        return self._flat(self.subject.repeat.gradients)

    def reroll(self, roll: int) -> tuple[Gradients, Gradients]:
        rolled = self.subject.rolled(roll)
        return self._flat(rolled.observed), self._flat(self._reference(rolled))

    def widened(self) -> "ReplayTrial | None":
        try:
            return ReplayTrial(self.path, self.subject.widened(), self._reference)
        except Exception:  # some kernels exist only in 16 bits; the verdict then relies on re-rolls
            return None

    def blurred(self) -> Gradients | None:
        try:
            blurred = self._flat(self.subject.follow(FLOAT64, blur=2 * self.subject.unit))
            if self._reference is in_float64:
                return blurred
            sharp = self._flat(in_float64(self.subject))
        except Exception:  # no float64, which the float64 path reports
            return None
        return {name: difference(self.reference.get(name), sharp[name] - blurred[name]) for name in sharp}
