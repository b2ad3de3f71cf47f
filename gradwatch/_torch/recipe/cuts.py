"""Follows values that were computed from trainable weights and carry no gradient, to where they join the loss."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from gradwatch._torch.capture.leaks import is_detached
from gradwatch._torch.capture.nodes import Nodes
from gradwatch._torch.model import Site
from gradwatch._torch.operators import Operator
from gradwatch._torch.recording import Node

DERIVATIVE = "autograd.grad without create_graph=True"
SUMS = ("add", "sub", "rsub", "stack")
MOST_CUTS = 8
NEAR = 3  # operators


@dataclass(eq=False)
class Cut:
    """Where a value lost its gradient."""

    how: str
    site: Site
    near: frozenset[int] = frozenset()
    """The orders of the last nodes that computed it."""
    is_target: bool = False
    """It also serves as a constant inside a term that has a gradient, so it is meant to be one."""


@dataclass(frozen=True)
class Term:
    cuts: tuple[Cut, ...]
    value: Tensor


class Cuts:
    def __init__(self) -> None:
        self.terms: WeakKeyDictionary[Node, Term] = WeakKeyDictionary()
        """By the sum that they join."""
        self._marks = WeakIdKeyDictionary()
        self._numbers: dict[float, tuple[Cut, ...]] = {}
        """What `item` has returned."""

    def mark_derivatives(self, results: Iterable[Tensor], site: Site) -> None:
        cuts = (Cut(DERIVATIVE, site),)
        for each in results:
            self._marks[each] = cuts

    def _of(self, tensor: Tensor) -> tuple[Cut, ...]:
        """A scalar that is made to require a gradient again leads nowhere. A larger tensor is an input."""
        return self._marks.get(tensor, ()) if tensor.numel() == 1 or is_detached(tensor) else ()

    def see(self, nodes: Nodes, operator: Operator, args: Any, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        name = operator.name
        if name.endswith("_like") or name.startswith("new_"):
            inputs = inputs[1:]
        elif operator.cast or name.endswith("_as"):
            inputs = inputs[:1]
        numbers = [each for each in args if type(each) is float and each in self._numbers]
        constants = [each for each in inputs if self._of(each)]
        carriers = [each for each in inputs if not (is_detached(each) or self._of(each))]
        marks = [*map(self._of, constants), *(self._numbers[each] for each in numbers)]
        cuts = tuple({cut: None for each in marks for cut in each})[:MOST_CUTS]
        if carriers and torch.is_grad_enabled() and outputs and outputs[0].grad_fn:
            if cuts:
                self._join(nodes, name, cuts, constants[0] if constants else torch.tensor(numbers[0]), outputs[0])
            return
        if carriers and not (cuts and all(isinstance(each, nn.Parameter) for each in carriers)):
            cuts += _cut(nodes, name, carriers)
        if not cuts:
            return
        for output in outputs:
            # `swap_tensors` refuses a parameter or a buffer that has a weak reference.
            is_new = not any(output is each for each in inputs)
            if is_new or (name in SUMS and output.dim() == 0 and not isinstance(output, nn.Parameter)):
                self._marks[output] = cuts

    def see_number(self, nodes: Nodes, tensor: Tensor, number: Any) -> None:
        is_distinctive = type(number) is float and not (1024 * number).is_integer()
        if not is_distinctive:
            return
        cuts = self._of(tensor) if is_detached(tensor) else _cut(nodes, "item", [tensor])
        if cuts:
            self._numbers[number] = cuts

    def _join(self, nodes: Nodes, name: str, cuts: tuple[Cut, ...], value: Tensor, output: Tensor) -> None:
        self._marks.pop(output, None)
        is_scalar = (value if name == "stack" else output).numel() == 1
        node = _node_of(nodes, output)
        if node and name in SUMS and (is_scalar or all(cut.how == DERIVATIVE for cut in cuts)):
            self.terms[node] = Term(cuts, value.detach().abs().float().mean())
        else:
            for cut in cuts:
                cut.is_target = True


def _node_of(nodes: Nodes, tensor: Tensor) -> Node | None:
    edges = nodes.autograd.at(tensor.grad_fn, tensor.output_nr) if tensor.grad_fn else []
    return edges[-1][0] if edges else None


def _cut(nodes: Nodes, name: str, carriers: list[Tensor]) -> tuple[Cut, ...]:
    """None for the weights of a model that is not being trained, such as a teacher."""
    weights = [each for each in carriers if isinstance(each, nn.Parameter)]
    if not (any(each.grad_fn for each in carriers) or any(nodes.autograd.leaf(each).name for each in weights)):
        return ()
    near = level = {node for each in carriers if (node := _node_of(nodes, each))}
    for _ in range(NEAR):
        level = {source[0] for node in level for source in node.sources if source}
        near = near | level
    how = name if torch.is_grad_enabled() else "no_grad"
    return (Cut(how, nodes.site(), frozenset(node.order for node in near)),)
