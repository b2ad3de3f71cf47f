"""One operator call, with the gradients that really entered and left it, ready to be run again on its own."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge

from gradwatch.pytorch import private
from gradwatch.pytorch.ambient import Modes, RandomStates, autocast_off, torch_generators
from gradwatch.pytorch.intercept import Interceptor, Operation, distinct, map_leaves, map_tensors, tensors_in
from gradwatch.pytorch.replay import Run, Setup, objective_of, quarantine
from gradwatch.pytorch.sites import Site

Edge = tuple[Node, int]


@dataclass(frozen=True)
class Slot:
    """Stands for one of a call's tensors in its arguments."""

    index: int


def pattern(like: Tensor) -> Tensor:
    """Fixed weights without any symmetry that could cancel a fault."""
    return torch.arange(like.numel(), device=like.device).cos().reshape(like.shape).to(like.dtype)


@dataclass(eq=False)
class Call:
    """Implements `replay.Program`. Its leaves are named by their position among its tensors."""

    name: str
    function: Callable[..., Any]
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    inputs: list[Tensor]
    trainable: list[int]
    site: Site
    custom: type | None = None
    modes: Modes = field(default_factory=Modes.current)
    random: RandomStates = field(default_factory=lambda: RandomStates(torch_generators()))
    incoming: dict[int, Tensor] = field(default_factory=dict)
    outgoing: dict[str, Tensor] = field(default_factory=dict)
    order: int = 0
    """How many times its outputs are differentiated as part of the forward pass."""
    shelter: Callable[[], AbstractContextManager[object]] = nullcontext
    """Protects live state from a hand-written function, which may reach anywhere."""

    @classmethod
    def of(cls, operation: Operation, copy: Callable[[Tensor], Tensor], site: Site) -> "Call":
        tensors = distinct(operation.inputs)
        slots = {id(tensor): Slot(index) for index, tensor in enumerate(tensors)}
        arguments = map_tensors(lambda tensor: slots[id(tensor)], (operation.args, operation.kwargs))
        trainable = [index for index, tensor in enumerate(tensors) if tensor.requires_grad]
        copies = list(map(copy, tensors))
        return cls(operation.name, operation.function, arguments, copies, trainable, site, operation.custom)

    @property
    def leaves(self) -> dict[str, Tensor]:
        return {str(index): self.inputs[index] for index in self.trainable}

    @property
    def hand_written(self) -> bool:
        """A user's `autograd.Function` or registered operator."""
        home = getattr(self.function, "__module__", None) or ""
        registered = home.startswith("torch._ops.") and home != "torch._ops.aten"
        return registered or (self.custom is not None and not self.custom.__module__.startswith("torch."))

    def enter(self, index: int, gradient: Tensor) -> None:
        self.incoming[index] = gradient + self.incoming[index] if index in self.incoming else gradient.clone()

    def leave(self, name: str, gradient: Tensor) -> None:
        self.outgoing[name] = gradient + self.outgoing[name] if name in self.outgoing else gradient.clone()

    def run(self, setup: Setup) -> Run:
        interceptor = Interceptor(setup.route, setup.listener) if setup.listener else None

        def intercepted(proceed: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            with interceptor.backward(False, False) if interceptor else nullcontext():
                return proceed(*args, **kwargs)

        with quarantine(setup), self.shelter(), self.random.rewound(), setup.route.entered():
            tensors = [setup.leaf(str(i) if i in self.trainable else None, t) for i, t in enumerate(self.inputs)]
            leaves = {str(index): tensors[index].requires_grad_() for index in self.trainable}
            with private.engine.alone(private.engine_listener(intercepted)):
                with self.modes.entered(), interceptor.forward() if interceptor else nullcontext():
                    outputs = self._compute([tensor.clone() for tensor in tensors], list(leaves.values()))
                incoming = {i: pattern(each) for i, each in enumerate(outputs)} if self.order else self.incoming
                roots = [outputs[index] for index in incoming]
                factors = [f.to(root) * setup.stretch for root, f in zip(roots, incoming.values(), strict=True)]
                run = Run(objective=objective_of(roots, factors), leaves=leaves)
                if setup.backward:
                    with autocast_off():
                        gradients = torch.autograd.grad(roots, list(leaves.values()), factors, allow_unused=True)
                    run.gradients = {name: g for name, g in zip(leaves, gradients, strict=True) if g is not None}
        return run

    def _compute(self, tensors: list[Tensor], leaves: list[Tensor]) -> list[Tensor]:
        args, kwargs = map_leaves(lambda each: tensors[each.index] if type(each) is Slot else each, self.arguments)
        outputs = outputs_of(self.name, args, self.function(*args, **kwargs))
        for _ in range(self.order):
            outputs = [each for each in outputs if each.requires_grad]
            slopes = torch.autograd.grad(
                outputs, leaves, [pattern(t) * (1 + t) for t in outputs], True, True, allow_unused=True
            )
            outputs = [each for each in slopes if each is not None and each.requires_grad]
        return outputs


def outputs_of(name: str, args: Sequence[Any], result: Any) -> list[Tensor]:
    return tensors_in(args[0] if name == "__setitem__" else result)


class Receiver(Protocol):
    def enter(self, index: int, gradient: Tensor) -> None:
        """Gradient reaches one of the call's outputs."""

    def leave(self, name: str, gradient: Tensor) -> None:
        """The call sends gradient on to one of its leaves."""


class Wiring:
    """Hooks that fill a call's `incoming` and `outgoing` during backward. Make it before the call runs."""

    def __init__(self, operation: Operation) -> None:
        edges = {i: get_gradient_edge(t) for i, t in enumerate(distinct(operation.inputs)) if t.requires_grad}
        self.edges: dict[Edge, int] = {(edge.node, edge.output_nr): index for index, edge in edges.items()}
        self._first = private.next_sequence_number()

    def attach(self, outputs: Sequence[Tensor], receiver: Receiver, listening: Callable[[], bool]) -> bool:
        """False if the call's own nodes cannot be told from the rest, as after a write to a view."""
        ends = {i: (each.grad_fn, each.output_nr) for i, each in enumerate(outputs) if each.grad_fn is not None}
        ends = {index: end for index, end in ends.items() if self._is_inner(end[0])}
        exits = list(self._exits([node for node, _ in ends.values()], set(ends.values())))
        if not exits or any(index is None for _, _, index in exits):
            return False

        def hook(deliver: Callable[[Any, Tensor], None], key: object, slot: int) -> Callable[..., None]:
            def read(gradients: Sequence[Tensor | None], *_: object) -> None:
                if (gradient := gradients[slot]) is not None and listening():
                    with private.without_function_modes():
                        deliver(key, gradient.detach())

            return read

        for index, (node, slot) in ends.items():
            node.register_prehook(hook(receiver.enter, index, slot))
        for node, slot, target in exits:
            node.register_hook(hook(receiver.leave, str(target), slot))
        return True

    def _is_inner(self, node: Node) -> bool:
        return not hasattr(node, "variable") and private.sequence_number(node) >= self._first

    def _exits(self, starts: list[Node], ends: set[Edge]) -> Iterator[tuple[Node, int, int | None]]:
        stack, seen = list(set(starts)), set(starts)
        while stack:
            node = stack.pop()
            for slot, (following, number) in enumerate(node.next_functions):
                if following is None:
                    continue
                edge: Any = following, number
                # Autocast shares one cast of a weight among all its uses, so read each use's share ahead of it.
                if edge not in self.edges and following.name() == "ToCopyBackward0":
                    edge = following.next_functions[0] if following.next_functions[0] in self.edges else edge
                if edge in self.edges or edge in ends or not self._is_inner(following):
                    yield node, slot, self.edges.get(edge)
                elif following not in seen:
                    seen.add(following)
                    stack.append(following)
