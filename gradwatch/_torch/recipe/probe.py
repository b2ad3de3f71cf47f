"""Sends the gradient of a single target back beside a live backward pass, to see which tokens it reaches.

After each of torch's own autograd nodes has run, it is called once more with the probe. That fires no hook, runs no
user code and writes to no `.grad`. Hand-written code is not called again: the probe passes it only where the live
gradient comes out unchanged, as on its way into a reentrant checkpoint's own pass or a compiled region's eager run.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.graph import Node as AutogradNode

from gradwatch._core.errors import NotCheckable, foreign
from gradwatch._torch import devices, private
from gradwatch._torch.capture.backward import OwnHooks
from gradwatch._torch.capture.nodes import Nodes
from gradwatch._torch.recipe.private import allow_second_call, is_torchs_own, right_factor
from gradwatch._torch.recipe.tokens import TokenLoss, Tokens
from gradwatch._torch.recording import Node
from gradwatch._torch.tensors import address, fingerprint, is_ordinary, size_of

PLACES = (0.5, 0.23, 0.77, 0.37, 0.61)  # among a row's targets, in turn: a leak within blocks spares their last ones
ROOM = 4  # times the scores' gradient
Slots = Sequence[Tensor | None]


@dataclass(eq=False)
class Visit:
    """The probe, as it left one autograd node for one input."""

    node: Node | None
    parents: list["Visit"]
    density: Tensor
    """Its share of values other than zero, which only an operator that mixes positions raises much."""
    norms: Tensor | None
    """By row and position, if it holds a vector for each token."""


@dataclass
class _Flow:
    gradient: Tensor
    visits: list[Visit] = field(default_factory=list)


class Probe:
    def __init__(self, tokens: Tokens, loss: TokenLoss, turn: int) -> None:
        self.tokens = tokens
        self.loss = loss
        self.target: tuple[int, int] | None = None
        """Its row and column."""
        self.document_start = 0
        self.visits: list[Visit] = []
        self.arrivals: list[Visit] = []
        """At the tokens' embeddings."""
        self.is_narrow = False
        """It has passed through 16 bits."""
        self.obstacles: list[str] = []
        self._place = PLACES[turn % len(PLACES)]
        self._flows: dict[AutogradNode, dict[int, _Flow]] = {}
        self._waiting: list[tuple[Tensor, _Flow, str]] = []
        """At hand-written code: each with a fingerprint of the live gradient, and that code's name."""

    @property
    def stopped_at(self) -> list[str]:
        return [*self.obstacles, *(name for *_, name in self._waiting)]

    def attach(self, functions: list[AutogradNode], nodes: Nodes, guard: Callable[..., Any], hooks: OwnHooks) -> None:
        for function in functions:
            leaf = getattr(function, "variable", None)
            if _is_weight(function) or (leaf is not None and not private.in_backward()):
                continue  # only a checkpoint's inputs lead further
            hooks.add(function.register_prehook, guard, self._before, function)
            # A hook after a compiled graph would keep its incoming gradients alive, which a CUDA graph cannot bear.
            if leaf is None and function.name() != f"{private.COMPILED_GRAPH}Backward":
                hooks.add(function.register_hook, guard, self._after, function, nodes)

    def claim(self, live: Tensor | None, function: AutogradNode | None, number: int) -> None:
        """If a probe waits beside this very gradient, it goes on to that input of the function."""
        if not self._waiting or live is None or function is None or not is_ordinary(live):
            return
        sample = fingerprint(live)
        for index, (waited, flow, _) in enumerate(self._waiting):
            is_alike = flow.gradient.shape == live.shape and (waited.dtype, waited.device) == (live.dtype, live.device)
            if is_alike and torch.equal(waited, sample):
                self._send(self._waiting.pop(index)[1], function, number)
                return

    def _send(self, flow: _Flow, function: AutogradNode, number: int) -> None:
        flows = self._flows.setdefault(function, {})
        if held := flows.get(number):
            flow = _Flow(held.gradient + flow.gradient, held.visits + flow.visits)
        flows[number] = flow

    def _before(self, function: AutogradNode, live: Slots) -> None:
        notes = self.tokens.notes_on(function)
        for number, loss in notes.scores:
            if loss is self.loss and self.target is None and (gradient := live[number]) is not None:
                self._start(gradient, function, number)
        if not (flows := self._flows.get(function)):
            return
        for number, lookup in notes.embeds:
            if lookup is self.loss.lookup and number in flows:
                self.arrivals.append(self._visit(None, flows[number].visits, flows[number].gradient))
        self._stop_if_impassable(function, live)

    def _stop_if_impassable(self, function: AutogradNode, live: Slots) -> None:
        """The probe ends at an embedding, and waits at code that must not be called again."""
        if function.name() == "EmbeddingBackward0":
            del self._flows[function]
        elif not is_torchs_own(function) or hasattr(function, "variable"):
            for number, flow in self._flows.pop(function).items():
                if (gradient := live[number]) is not None:
                    self._waiting.append((fingerprint(gradient), flow, function.name().removesuffix("Backward")))
        elif not allow_second_call(function):
            del self._flows[function]
            self.obstacles.append("a hook for saved tensors")

    def _start(self, live: Tensor, function: AutogradNode, number: int) -> None:
        """The live gradient shows which targets count, whatever mask comes after the loss function."""
        loss = self.loss
        if devices.free_bytes(live.device) < ROOM * size_of(live):
            self.obstacles.append("a lack of memory")
            return
        sizes = _largest(live, loss.class_dim).unsqueeze(loss.class_dim)
        is_active = loss.by_row(devices.Waits.for_transfer(devices.Transfer(sizes > 0)).numpy())
        self.target = self._choose(is_active)
        if self.target:
            index = loss.by_row(np.arange(sizes.numel()))[self.target]
            is_chosen = torch.arange(sizes.numel(), device=live.device).reshape(sizes.shape) == int(index)
            gradient = live * is_chosen / sizes.flatten()[index]
            self._send(_Flow(gradient, [self._visit(None, [], gradient)]), function, number)

    def _choose(self, is_active: Any) -> tuple[int, int] | None:
        """One in a later document if there is any, where the document before it is trained on too."""
        alignment = self.loss.alignment
        offset = alignment.offsets[0]
        starts = self.tokens.document_starts(self.loss)
        begins = np.maximum.accumulate(starts * np.arange(starts.shape[1]), axis=1)
        first_active = is_active.argmax(1) + offset
        candidates = {
            (row, column): int(begins[row, column + offset - 2]) for row, column in alignment.candidates(is_active)
        }
        packed = {place: begin for place, begin in candidates.items() if begin > max(first_active[place[0]], 0)}
        if not candidates:
            return None
        places = list(packed or candidates)
        fullest = np.bincount([row for row, _ in places]).argmax()
        places = [place for place in places if place[0] == fullest]
        place = places[int(self._place * len(places))]
        self.document_start = packed.get(place, 0)
        return place

    def _after(self, function: Any, nodes: Nodes, sent: Slots, live: Slots) -> None:
        if not is_torchs_own(function):
            for gradient, edge in zip(sent, function.next_functions, strict=False):
                self.claim(gradient, *edge)
            return
        if not (flows := self._flows.pop(function, None)):
            return
        parents = [visit for flow in flows.values() for visit in flow.visits]
        marks = nodes.autograd.marks_on(function)
        node = marks[-1][1][0] if marks else parents[0].node
        incoming = [flows[each].gradient if each in flows else None for each in range(len(live))]
        try:
            with foreign(function.name()):
                results = _through_linear_layer(function, incoming[0]) or function(*incoming)
        except NotCheckable:
            self.obstacles.append(function.name())
            return
        results = results if isinstance(results, tuple) else (results,)
        for result, gradient, (following, number) in zip(results, sent, function.next_functions, strict=True):
            if result is None or gradient is None or following is None or _is_weight(following):
                continue
            if not is_ordinary(result) or result.layout != torch.strided:
                self.obstacles.append(f"a sparse tensor or a subclass in {function.name()}")
                continue
            result = result.sum_to_size(gradient.shape).to(gradient)  # as the engine does
            is_view = len(parents) == 1 and _has_same_values(result, incoming[0])
            visit = self._visit(node, parents, result, parents[0].density if is_view else None)
            self._send(_Flow(result, [visit]), following, number)

    def _visit(self, node: Node | None, parents: list[Visit], gradient: Tensor, density: Tensor | None = None) -> Visit:
        self.is_narrow |= gradient.element_size() < 4
        norms = None
        if gradient.shape[:-1] == self.loss.lookup.tensor.shape and gradient.shape[-1]:
            norms = self.loss.by_row(_largest(gradient, -1).float())
        if density is None:
            density = gradient.bool().count_nonzero() / max(gradient.numel(), 1)  # counting floats is slower
        self.visits.append(Visit(node, parents, density, norms))
        return self.visits[-1]


def _is_weight(function: AutogradNode | None) -> bool:
    """Or its transpose, or autocast's copy of it."""
    while function is not None and function.name() in ("TBackward0", "ToCopyBackward0"):
        function = function.next_functions[0][0]
    return isinstance(getattr(function, "variable", None), nn.Parameter)


def _through_linear_layer(function: AutogradNode, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
    """Nothing for any other node. The node itself would also compute the weight's gradient, and all rows of zeros."""
    slot, weight = right_factor(function) or (0, None)
    others = [following for index, (following, _) in enumerate(function.next_functions) if index != slot - 1]
    if weight is None or gradient is None or not all(each is None or _is_weight(each) for each in others):
        return ()
    if not is_ordinary(weight) or weight.layout != torch.strided:
        return ()
    if gradient.is_cpu:  # a device would have to be waited for
        rows = _largest(gradient, 1).nonzero().squeeze(1)
        product = gradient[rows] @ weight.mH
        result = product.new_zeros(len(gradient), len(weight)).index_copy_(0, rows, product)
    else:
        result = gradient @ weight.mH
    return tuple(result if index == slot - 1 else None for index in range(len(function.next_functions)))


def _has_same_values(view: Tensor, base: Tensor | None) -> bool:
    return base is not None and view.numel() == base.numel() and address(view) == address(base)


def _largest(values: Tensor, dim: int) -> Tensor:
    """In magnitude, without a copy of real values."""
    return values.abs().amax(dim) if values.is_complex() else torch.maximum(values.amax(dim), -values.amin(dim))
