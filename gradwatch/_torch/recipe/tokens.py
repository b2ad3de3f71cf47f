"""Notices the tokens that a forward pass looks up, and the losses whose targets are those tokens at an offset."""

from collections import deque
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.autograd.graph import Node as AutogradNode
from torch.utils.weak import WeakIdKeyDictionary

from gradwatch._numerics.alignment import Alignment, Integers, align, document_starts
from gradwatch._torch import devices, operators, private
from gradwatch._torch.capture.nodes import Nodes
from gradwatch._torch.model import Site
from gradwatch._torch.operators import Operator

MOST_LOOKUPS = 16
MOST_LOSSES = 32
MOST_INTEGERS = 64


@dataclass(eq=False)
class Ids:
    """A copy of an integer tensor."""

    tensor: Tensor
    has_latent: bool = False
    """One vector was drawn for each row after its lookup. Such a model is meant to encode its whole input."""

    @cached_property
    def values(self) -> Integers:
        return np.atleast_2d(devices.Waits.for_transfer(devices.Transfer(self.tensor)).numpy().astype(np.int64))


@dataclass(eq=False)
class TokenLoss:
    operation: str
    site: Site
    lookup: Ids
    alignment: Alignment
    is_time_major: bool
    class_dim: int

    def by_row(self, values: Any) -> Any:
        """One number for each token or each target, as an array or a tensor, with a sequence in each row."""
        rows = len(self.alignment.tokens)
        return values.reshape(-1, rows).T if self.is_time_major else values.reshape(rows, -1)


@dataclass
class Notes:
    """On an autograd node, by the number of its output."""

    embeds: list[tuple[int, Ids]] = field(default_factory=list)
    """It is the first tensor with a gradient that holds a vector for each of these tokens."""
    scores: list[tuple[int, TokenLoss]] = field(default_factory=list)


class Tokens:
    def __init__(self) -> None:
        self.offsets: set[int] = set()
        """Of all losses that predict tokens."""
        self._lookups: deque[Ids] = deque(maxlen=MOST_LOOKUPS)
        self._integers: deque[Ids] = deque(maxlen=MOST_INTEGERS)
        self._seen = WeakIdKeyDictionary()
        self._frozen = WeakIdKeyDictionary()
        """By tensor without a gradient, the lookups whose positions it still has."""
        self._losses = 0
        self._key = object()

    def notes_on(self, function: AutogradNode) -> Notes:
        notes: Notes = private.notes_on(function).get(self._key) or Notes()
        return notes

    def _note(self, tensor: Tensor) -> Notes:
        assert tensor.grad_fn is not None
        notes: Notes = private.notes_on(tensor.grad_fn).setdefault(self._key, Notes())
        return notes

    def see(
        self, nodes: Nodes, operator: Operator, args: Any, kwargs: Any, inputs: list[Tensor], output: Tensor
    ) -> None:
        integers = [each for each in inputs if each.dtype in (torch.int64, torch.int32) and each.numel() > 3]
        for each in integers:
            if each.dim() <= 2 and type(each) is Tensor and not operator.writes and each not in self._seen:
                self._seen[each] = True
                self._integers.append(Ids(each.clone()))
        if integers and _is_lookup(operator, args) and integers[0].dim() <= 2:
            lookup = Ids(integers[0].clone())
            self._lookups.append(lookup)
            self._follow([lookup], output)
        elif integers and output.grad_fn and (dim := _class_dim(operator, args, kwargs, inputs)) is not None:
            ignored = operators.argument((4, "ignore_index"), args, kwargs, -100)
            targets = integers[-1].masked_fill(integers[-1] == ignored, -1)
            self._see_loss(operator.name, nodes.site(), inputs[0], targets, dim)
        elif operator.name in ("randn", "randn_like", "normal") and output.dim() > 1:
            for lookup in self._lookups:
                lookup.has_latent |= output.shape[:-1].numel() in lookup.tensor.shape[:1]
        elif self._frozen and (operator.cast or not operator.moves) and operator.name != "pad":
            self._follow(list({lookup: None for each in inputs for lookup in self._frozen.get(each, ())}), output)

    def _follow(self, lookups: list[Ids], output: Tensor) -> None:
        """A frozen embedding has no gradient, so the first trainable layers after it stand in."""
        lookups = [each for each in lookups if output.shape[:-1] == each.tensor.shape]
        if lookups and output.grad_fn:
            self._frozen.pop(output, None)
            self._note(output).embeds += [(output.output_nr, each) for each in lookups]
        elif lookups:
            self._frozen[output] = lookups

    def _see_loss(self, operation: str, site: Site, scores: Tensor, targets: Tensor, class_dim: int) -> None:
        self._losses += 1
        if self._losses > MOST_LOSSES or not self._lookups or scores.grad_fn is None:
            return
        values = Ids(targets).values
        found = []
        for lookup in reversed(self._lookups):  # an encoder may be given the targets too, and a decoder comes last
            for is_time_major, tokens in ((False, lookup.values), (True, lookup.values.T)):
                if values.size % len(tokens) == 0:
                    by_row = values.reshape(-1, len(tokens)).T if is_time_major else values.reshape(len(tokens), -1)
                    if alignment := align(tokens, by_row):
                        found.append(TokenLoss(operation, site, lookup, alignment, is_time_major, class_dim))
        if loss := min(found, key=distance_from_next, default=None):
            self.offsets.add(loss.alignment.offsets[0])
            self._note(scores).scores.append((scores.output_nr, loss))

    def document_starts(self, loss: TokenLoss) -> NDArray[np.bool_]:
        """By row and position, where the position ids show that a packed document starts."""
        tokens = loss.alignment.tokens
        starts = np.zeros(tokens.shape, bool)
        for positions in self._laid_out(self._integers, loss):
            found = document_starts(positions)
            if found.any() and align(tokens, positions) is None:  # the tokens themselves may count up
                starts |= found
        # A model that is also told each token's segment, or its row in an image, is meant to look across them.
        for other in self._laid_out(self._lookups, loss):
            steps = np.diff(other, prepend=other[:, :1])
            if not steps[~starts].any():
                starts &= steps == 0
        return starts

    @staticmethod
    def _laid_out(candidates: deque[Ids], loss: TokenLoss) -> list[Integers]:
        """Those with a number for each token, or for each position."""
        shape = loss.alignment.tokens.shape
        fitting = [each for each in candidates if each.tensor.shape == loss.lookup.tensor.shape]
        shared = [each for each in candidates if each.tensor.squeeze().shape == shape[1:]]
        broadcast = [np.broadcast_to(each.values.reshape(1, -1), shape) for each in shared]
        return [*(loss.by_row(each.values) for each in fitting), *broadcast]


def distance_from_next(loss: TokenLoss) -> int:
    return abs(loss.alignment.offsets[0] - 1)


def _is_lookup(operator: Operator, args: Any) -> bool:
    if operator.name == "getitem":
        return isinstance(args[0], nn.Parameter) and args[0].dim() == 2 and isinstance(args[1], Tensor)
    return operator.name in ("embedding", "one_hot")


def _class_dim(operator: Operator, args: Any, kwargs: Any, inputs: list[Tensor]) -> int | None:
    """For an operator that picks one score for each of its last integer tensor's targets."""
    scores = inputs[0]
    if operator.name in ("cross_entropy", "nll_loss") and scores.dim() > 1:
        return 1
    if operator.name not in ("gather", "take_along_dim", "getitem") or scores.dim() < 2:
        return None
    if operator.name == "getitem" and not (type(args[1]) is tuple and len(args[1]) == scores.dim()):
        return None
    return -1 if inputs[-1].numel() == scores.shape[:-1].numel() and not inputs[-1].is_floating_point() else None
