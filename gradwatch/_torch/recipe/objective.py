"""What a recorder shows of how the loss is put together, for the checks in `checks/tokens.py` and `checks/terms.py`."""

from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from gradwatch._core.errors import contain
from gradwatch._core.records import Notice
from gradwatch._torch import private
from gradwatch._torch.capture.backward import OwnHooks
from gradwatch._torch.capture.dispatch import Guard
from gradwatch._torch.capture.edges import walk
from gradwatch._torch.capture.nodes import Nodes
from gradwatch._torch.operators import Operator
from gradwatch._torch.recipe import flat
from gradwatch._torch.recipe.cuts import Cuts
from gradwatch._torch.recipe.probe import Probe
from gradwatch._torch.recipe.tokens import Tokens, distance_from_next
from gradwatch._torch.recording import Node
from gradwatch._torch.tensors import is_ordinary, tensors_in

FIRST_PROBES = 3  # a probe costs up to a backward pass, so later ones come only with the rare checks
MOST_WITHOUT_GRADIENTS = 5000  # operators; more are a validation or a rollout


class Objective:
    """One for each check. A failure in here costs only these checks."""

    def __init__(self, turn: int, thorough: bool) -> None:
        self.cuts = Cuts()
        self.tokens = Tokens() if thorough or turn < FIRST_PROBES else None
        self.probe: Probe | None = None
        self.flat: WeakKeyDictionary[Node, str] = WeakKeyDictionary()
        """Why each of these passes on no gradient."""
        self.failures: list[Notice] = []
        self._turn = turn
        self._room = MOST_WITHOUT_GRADIENTS if thorough else 0

    def release(self) -> None:
        """As the check ends, since only the garbage collector would free the recorder that holds this."""
        self.cuts = Cuts()
        self.tokens = None
        self.probe = None

    def _contained(self, work: Callable[..., None], *args: Any) -> None:
        try:
            if not self.failures:
                work(*args)
        except Exception as error:
            contain(error, "following the loss's terms and targets", self.failures.append)

    def on_operator(self, nodes: Nodes, guard: Guard, operator: Operator, args: Any, kwargs: Any, result: Any) -> None:
        """After the call."""
        if operator.passive or private.is_tracing() or (private.in_backward() and private.saved_tensor_hook()):
            return
        if not torch.is_grad_enabled():
            self._room -= 1
            if self._room < 0:
                return
        guard(self._contained, self._see, nodes, operator, args, kwargs, result)

    def _see(self, nodes: Nodes, operator: Operator, args: Any, kwargs: Any, result: Any) -> None:
        inputs = tensors_in((args, kwargs))
        outputs = tensors_in(args[0] if operator.name == "setitem" else result)
        if not all(is_ordinary(each) and each.layout == torch.strided for each in (*inputs, *outputs)):
            return
        if operator.name in ("item", "float") and not outputs:
            self.cuts.see_number(nodes, inputs[0], result)
        if not outputs:
            return
        self.cuts.see(nodes, operator, args, inputs, outputs)
        if self.tokens and torch.is_grad_enabled():
            self.tokens.see(nodes, operator, args, kwargs, inputs, outputs[0])
        if operator.name in flat.NAMES and (function := outputs[0].grad_fn) and torch.is_grad_enabled():
            for node, _ in nodes.autograd.at(function, outputs[0].output_nr)[-1:]:
                if reason := flat.why_flat(node, args, kwargs, inputs):
                    self.flat[node] = reason

    def on_backward(
        self,
        nodes: Nodes,
        guard: Guard,
        proceed: Callable[..., Any],
        roots: Any,
        gradients: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        contained = partial(guard, self._contained)
        creates_graph, targets = args[1:3]
        with closing(OwnHooks()) as hooks:
            if self.tokens and not (creates_graph or targets):
                contained(self._attach_probe, self.tokens, nodes, contained, roots, gradients, hooks)
            result = proceed(roots, gradients, *args, **kwargs)
        if not (creates_graph or kwargs.get("accumulate_grad")):
            contained(self.cuts.mark_derivatives, tensors_in(result), nodes.site())
        return result

    def _attach_probe(
        self, tokens: Tokens, nodes: Nodes, guard: Guard, roots: Any, gradients: Any, hooks: OwnHooks
    ) -> None:
        if not tokens.offsets or not all(isinstance(root, Tensor) for root in roots):
            return
        functions = list(walk(root.grad_fn for root in roots))
        if self.probe is None:
            losses = [loss for each in functions for _, loss in tokens.notes_on(each).scores]
            if losses:
                self.probe = Probe(tokens, min(losses, key=distance_from_next), self._turn)
                self.probe.attach(functions, nodes, guard, hooks)
        elif self.probe.stopped_at:
            for root, gradient in zip(roots, gradients, strict=True):
                self.probe.claim(gradient, root.grad_fn, root.output_nr)
            self.probe.attach(functions, nodes, guard, hooks)
