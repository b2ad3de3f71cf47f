"""Measures the calls whose gradient crosses between ranks, which no rank can check alone.

For y = f(x) and any direction v, a right backward has  <gradient of y, f'(x) v> = <gradient of x, v>,  summed over
ranks. The tangent f'(x) v is carried beside the live forward pass.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from gradwatch._core.causes import Cause
from gradwatch._core.errors import NotCheckable
from gradwatch._numerics.terms import Term
from gradwatch._numerics.tolerances import MASKED
from gradwatch._torch import devices, private
from gradwatch._torch.distributed import terms
from gradwatch._torch.distributed.repeats import Repeats
from gradwatch._torch.distributed.tangents import NO_MEMORY, UNSEEN_WORK, Tangents
from gradwatch._torch.engines.table import bypasses_autograd
from gradwatch._torch.recording import Node
from gradwatch._torch.tensors import is_ordinary, on_host, size_of

CALLS = 2  # of each line in one check, so that the tangents of only a few layers are kept until the backward pass
ROOM = 32  # times an input: its tangent and the temporaries must leave most of the free memory to the step
_MISALIGNED = "its gradients are laid out over the ranks in another way than its values."
_FUSED = "it adds its weight's gradient to main_grad itself, where gradwatch cannot tell it apart."
_JOINTLY_RIGHT = ("log_softmax", "nll_loss")  # loss_parallel computes the backward of both in one


@dataclass(frozen=True)
class Crossed:
    """One rank's side of one call."""

    entering: dict[int, Term]
    """By output."""
    leaving: dict[int, Term]
    """By input."""
    rounding: float
    """What the rounding of the outputs' tangents adds, if they are a small difference of large ones."""
    unit: float
    communicates: bool
    is_required: bool
    """No other check covers it."""
    names: list[str]
    cause: Cause
    behind: list[str]
    """All parameters behind it, if no gradient reaches them but through its line."""
    bare_inputs: list[int]
    """Of a Function, the activations that no other Function has just had, which could sum their gradients."""


@dataclass(frozen=True)
class Unseen:
    """A collective outside autograd, whose result the loss depends on. Its backward is the identity."""

    averages: bool
    names: list[str]
    cause: Cause


@dataclass
class _Side:
    direction: Tensor
    scale: Tensor | float
    placements: tuple[Any, ...]
    rows: Tensor | None = None
    place: tuple[Hashable, float] = ((), 1.0)
    square: Tensor | float = 0.0

    def add(self, gradient: Tensor) -> bool:
        place = terms.place_of(self.placements, gradient)
        local = private.unwrapped(gradient).detach()
        if place is None or not terms.is_measurable(local, self.direction):
            return False
        local = local.reshape(self.direction.shape)
        products = (local.float() * self.direction).mul_(self.scale).masked_fill_(local == 0, 0)
        figures = torch.stack([products.sum(), torch.linalg.vector_norm(products).square()])
        if self.rows is None:
            self.rows = products.new_zeros(2, 6)
            self.rows[1, 2:] = terms.mark(self.direction)
        self.rows[0] += torch.cat([figures, terms.mark(local)])
        self.place = place
        self.square = torch.linalg.vector_norm(local, dtype=torch.float32).square() + self.square
        return True


@dataclass
class Crossing:
    """A call, from its forward pass to its backward pass."""

    key: Hashable
    tangents: Tangents
    weights: list[Tensor]
    inputs: dict[int, _Side] = field(default_factory=dict)
    outputs: dict[int, _Side | None] = field(default_factory=dict)
    output_unit: float = 0.0

    def seed(self, inputs: Mapping[int, Tensor], turn: int) -> None:
        for index, tensor in inputs.items():
            local = private.unwrapped(tensor)
            if not local.is_floating_point() or local.layout != torch.strided or not is_ordinary(local):
                raise NotCheckable("its inputs are complex, sparse or of a subclass.")
            if local.numel() > terms.CHUNK and ROOM * size_of(local) > devices.free_bytes(local.device):
                raise NotCheckable(NO_MEMORY)
            side = _Side(terms.signs_of(local.detach(), turn), _scale(local), terms.placements_of(tensor))
            self.tangents.seed(local, torch.empty_like(local).copy_(side.direction).mul_(side.scale))
            self.inputs[index] = side

    def finish(self, outputs: Sequence[Tensor]) -> None:
        self.tangents.attempt(self._read, outputs)
        self.tangents.release()
        if self.tangents.refusal:
            self.inputs.clear()

    def _read(self, outputs: Sequence[Tensor]) -> None:
        for index, output in enumerate(outputs):
            if output.is_floating_point() and not self.tangents.refusal:
                local = private.unwrapped(output, waits=False)
                tangent = self.tangents.of(local) if local.numel() else local.detach()
                self.outputs[index] = None if tangent is None else _Side(tangent, 1.0, terms.placements_of(output))
                self.output_unit = max(self.output_unit, torch.finfo(output.dtype).eps / 2)

    def enter(self, index: int, gradient: Tensor) -> None:
        if (side := self.outputs.get(index)) is None:
            self.tangents.give_up(UNSEEN_WORK)
        elif not side.add(gradient):
            self.tangents.give_up(_MISALIGNED)

    def leave(self, index: int, gradient: Tensor) -> None:
        if any(map(bypasses_autograd, self.weights)):
            self.tangents.give_up(_FUSED)
        elif index in self.inputs and not self.inputs[index].add(gradient):
            self.tangents.give_up(_MISALIGNED)

    def terms(self) -> tuple[dict[int, Term], dict[int, Term], float]:
        """What entered, what left, and the rounding."""
        outputs = {index: side for index, side in self.outputs.items() if side}
        scale = max(float(side.scale) for side in self.inputs.values())
        norm = sum(float(side.square) for side in outputs.values()) ** 0.5
        return _terms_of(outputs), _terms_of(self.inputs), self.output_unit * scale * norm


def _terms_of(sides: dict[int, _Side]) -> dict[int, Term]:
    rows = on_host({index: side.rows for index, side in sides.items() if side.rows is not None})
    return {index: terms.term_of(each, *sides[index].place) for index, each in rows.items()}


class Crossings:
    """Chooses the calls to measure. Ranks must choose alike, so it goes by counts, and never by sizes or time."""

    def __init__(self, collectives: Repeats) -> None:
        self.repeats = collectives
        self.local_lines: set[Hashable] = set()
        """Functions that turned out not to communicate."""
        self.is_on = False
        self._step: int | None = None
        self._turn = -1
        self._counts: Counter[Hashable] = Counter()
        self._last_counts: Counter[Hashable] = Counter()

    def plan(self, step: int, is_planned: bool) -> None:
        """A repeat needs every rank, so it is made only on a step that all have agreed to check."""
        self.is_on = is_planned
        if not is_planned or step == self._step:
            return
        self._step = step
        if self.repeats.has_failed:  # on all of them, so this is common ground
            self._turn = -1
            self._counts = Counter()
            self.local_lines.clear()
        self._turn += 1
        self._last_counts = self._counts
        self._counts = Counter()
        self.repeats.begin(step)

    def start(self, node: Node, inputs: Sequence[Tensor], guard: Callable[..., Any]) -> Crossing | None:
        line = node.signature
        if not self.is_on or line in self.local_lines or node.operator.name in _JOINTLY_RIGHT:
            return None
        position = self._counts[line]
        self._counts[line] += 1
        if (position - CALLS * self._turn) % max(self._last_counts[line], position + 1) >= CALLS:
            return None
        key = node.operator.name, node.site.location, position
        tangents = Tangents(guard, self.repeats, (node.operator.name, position))
        crossing = Crossing(key, tangents, [each for each in inputs if isinstance(each, torch.nn.Parameter)])
        moved = {index: each for index, each in enumerate(inputs) if node.sources[index]}
        tangents.attempt(crossing.seed, moved, self._turn)
        return crossing


def _scale(values: Tensor) -> Tensor:
    """A power of two near their size, so that a small input's gradient counts as much as a large one's."""
    sizes = values.detach().reshape(-1)[:: values.numel() // 1024 | 1].float().abs()
    mean = torch.where(sizes < MASKED, sizes, 0).mean()
    return torch.where(mean > 2**-14, mean.log2().round().exp2(), 1.0)
