"""Listeners that take a replay apart, operator by operator, once something is known to be wrong."""

import threading
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node, saved_tensors_hooks
from torch.utils.checkpoint import CheckpointFunction

from gradwatch.pytorch import graph, private
from gradwatch.pytorch.calls import Call, Wiring, outputs_of
from gradwatch.pytorch.intercept import Listener, Operation, distinct, is_plain, map_tensors, tensors_in
from gradwatch.pytorch.sites import Site, current_site
from gradwatch.pytorch.snapshot import Copier
from gradwatch.pytorch.tape import is_own

Runner = Callable[[Operation], Any]


class Unfolding(Listener):
    """Turns activation checkpointing off, so that each operator runs once and in one graph."""

    sees_functions = True

    def __init__(self, inner: Listener | None = None) -> None:
        self._inner = inner or Listener()

    def call(self, operation: Operation, run: Runner) -> Any:
        if private.in_transform():
            self.transformed(operation)
        if private.in_backward() or private.in_transform():
            return self._inner.call(operation, run)
        if operation.custom is CheckpointFunction and any(each.requires_grad for each in operation.inputs):
            self.checkpointed()
            return run(replace(operation, function=operation.args[0], args=operation.args[2:]))
        if private.saves_through_hooks():
            self.checkpointed()
            with saved_tensors_hooks(Tensor.detach, lambda tensor: tensor):
                return self.visit(operation, lambda each: self._inner.call(each, run))
        return self.visit(operation, lambda each: self._inner.call(each, run))

    def checkpointed(self) -> None:
        pass

    def transformed(self, operation: Operation) -> None:
        pass

    def visit(self, operation: Operation, run: Runner) -> Any:
        return run(operation)


@dataclass(frozen=True)
class Sighting:
    name: str
    site: Site
    custom: type | None = None


class Capturing(Unfolding):
    def __init__(self, modules: Mapping[int, str], inner: Listener | None = None) -> None:
        super().__init__(inner)
        self.calls: dict[Hashable, Call] = {}
        self.first_nan: Sighting | None = None
        self.first_infinity: Sighting | None = None
        self.hook: Sighting | None = None
        self.checkpoint: Sighting | None = None
        self.sealed: list[tuple[Sighting, set[int]]] = []
        """Functions whose result has no gradient, with the ids of the parameters that they used."""
        self.regions: list[tuple[Site, set[int]]] = []
        """Compiled regions, likewise."""
        self.differentiations = 0
        self.has_derivatives = False
        """The forward pass itself differentiates, in either mode."""
        self.has_blind_spot = False
        """Inside a `torch.func` transform the step cuts its graph, and finite differences cannot hold that value."""
        self._modules, self._copier = modules, Copier()
        # The graph's hooks must not refer to this object, which refers to the graph: Python cannot free that cycle.
        self._listening = threading.Event()
        self._copies: dict[int, tuple[Tensor, int, Tensor]] = {}
        self._sources: dict[Call, list[Node]] = {}
        self._used: set[int] = set()

    def backwards(self) -> list[Call]:
        """The calls that gradient went through, from the loss towards the input."""
        return [call for call in reversed(self.calls.values()) if call.incoming]

    def higher_derivatives(self) -> Iterator[Call]:
        """torch's own calls, each differentiated as often as the step may have done it."""
        for order in range(1, min(self.differentiations, 3) + 1):
            yield from (replace(call, order=order) for call in reversed(self.calls.values()) if not call.custom)

    def upstream(self, call: Call) -> set[int]:
        """The ids of the leaves whose gradients pass through a call."""
        return set(map(id, graph.leaves(graph.walk(self._sources[call]))))

    @contextmanager
    def during_backward(self, accumulating: bool, create_graph: bool) -> Iterator[None]:
        self.differentiations += create_graph
        self.has_derivatives |= create_graph
        restore = self._listening.set if self._listening.is_set() else self._listening.clear
        try:
            (self._listening.set if accumulating else self._listening.clear)()
            yield
        finally:
            restore()

    def checkpointed(self) -> None:
        self.checkpoint = self.checkpoint or Sighting("checkpoint", current_site(self._modules))

    def transformed(self, operation: Operation) -> None:
        self.has_derivatives |= operation.name.endswith("dual")
        cuts = operation.name.startswith(("detach", "data", "embedding", "gumbel")) or not torch.is_grad_enabled()
        self.has_blind_spot |= cuts or operation.custom is not None

    def visit(self, operation: Operation, run: Runner) -> Any:
        self.has_derivatives |= operation.name.endswith("dual")
        weights = {id(each) for each in operation.inputs if isinstance(each, torch.nn.Parameter)}
        self._used |= weights
        if private.in_function_forward():
            return run(operation)
        site, self._used = current_site(self._modules), set()
        sighting = Sighting(operation.name, site, operation.custom)
        if site.region:
            if not self.regions or self.regions[-1][0] != site.region:
                self.regions.append((site.region, set()))
            self.regions[-1][1].update(weights)
        if operation.name == "register_hook":
            self.hook = replace(sighting, name="a tensor's gradient hook")
        elif operation.name == "BackwardHookFunction":
            self.hook = replace(sighting, name="a module's backward hook")
        had_nan, had_infinity = _flaws(operation.inputs)
        result = self._capture(operation, run, site)
        outputs = outputs_of(operation.name, operation.args, result)
        has_nan, has_infinity = _flaws(outputs if operation.inputs and "empty" not in operation.name else [])
        if has_nan and not had_nan:
            self.first_nan = self.first_nan or sighting
        if has_infinity and not (had_infinity or had_nan) and "fill" not in operation.name:
            self.first_infinity = self.first_infinity or sighting
        if operation.custom and torch.is_grad_enabled() and not any(each.requires_grad for each in outputs):
            self.sealed.append((sighting, self._used))
        return result

    def _capture(self, operation: Operation, run: Runner, site: Site) -> Any:
        differentiable = torch.is_grad_enabled() and any(each.requires_grad for each in operation.inputs)
        if not differentiable or operation.name in ("grad", "BackwardHookFunction", "register_hook"):
            return run(operation)
        call, wiring = Call.of(operation, self._copy, site), Wiring(operation)
        result = run(operation)
        if not operation.in_place:  # a clone keeps each output's gradient apart, whatever is later written to it
            result = map_tensors(lambda t: t.clone() if t.requires_grad and is_own(t, operation) else t, result)
        if wiring.attach(outputs_of(operation.name, operation.args, result), call, self._listening.is_set):
            self.calls[operation.key] = call
            self._sources[call] = [node for node, _ in wiring.edges]
        return result

    def _copy(self, tensor: Tensor) -> Tensor:
        known = self._copies.get(id(tensor))
        if known is None or known[1] != private.version(tensor):
            known = self._copies[id(tensor)] = tensor, private.version(tensor), self._copier.copy(tensor)
        return known[2]


def _flaws(tensors: list[Tensor]) -> tuple[bool, bool]:
    flawed = [each for each in tensors if is_plain(each) and not each.isfinite().all()]
    return any(bool(each.isnan().any()) for each in flawed), any(bool(each.isinf().any()) for each in flawed)


class Balancing(Unfolding):
    """For each captured call, <outgoing gradient, inputs> minus <incoming gradient, outputs>.

    If a call's backward is the derivative of its forward, this does not change when the weights move a little.
    """

    def __init__(self, calls: Mapping[Hashable, Call], inner: Listener) -> None:
        super().__init__(inner)
        self.balances: dict[Call, float] = {}
        self.constants: dict[Call, float] = {}
        """A digest of the inputs that need no gradient. If it changes, the graph was cut before this call."""
        self._calls = calls

    def visit(self, operation: Operation, run: Runner) -> Any:
        call = self._calls.get(operation.key)
        if call is None or not call.incoming:
            return run(operation)
        inputs = distinct(tensors_in((operation.args, operation.kwargs)))
        self.constants[call] = sum(_inner(each, each) for each in inputs if not each.requires_grad)
        entering = sum(_inner(gradient, inputs[int(name)]) for name, gradient in call.outgoing.items())
        result = run(operation)
        outputs = outputs_of(operation.name, operation.args, result)
        self.balances[call] = entering - sum(_inner(g, outputs[index]) for index, g in call.incoming.items())
        return result


def _inner(one: Tensor, other: Tensor) -> float:
    if one.shape != other.shape or not (other.is_floating_point() or other.is_complex()):
        return 0.0
    return float((one.detach().to_dense().conj() * other.detach().to_dense()).real.nan_to_num(0, 0, 0).sum())
