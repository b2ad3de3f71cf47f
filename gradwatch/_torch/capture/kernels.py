"""Records a call of code that torch does not provide: a Function, a library operator or a transform."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from gradwatch._numerics.tolerances import FLOAT8_UNIT, INT8_UNIT
from gradwatch._torch import devices, private
from gradwatch._torch.capture.edges import autograd_edges
from gradwatch._torch.capture.intercept import device_modes
from gradwatch._torch.capture.leaks import is_detached, makes_constant
from gradwatch._torch.capture.nodes import Nodes
from gradwatch._torch.distributed.tangents import UNSEEN_WORK
from gradwatch._torch.operators import Operator
from gradwatch._torch.recording import IN_CONTAINER, Body, Edge, Fingerprints, Kernel, Leak, Node
from gradwatch._torch.tensors import distinct, fingerprint, is_inexact, is_ordinary, tensors_in

TRANSFORM = "torch.func"
LONGEST_BODY = 300  # operators; a longer forward pass is a checkpointed block, or is checked by finite differences


class KernelCall:
    """Made before the call, shown each operator inside it, and then given the result."""

    def __init__(self, nodes: Nodes, node: Node, function: Any, arguments: Any, custom: type | None) -> None:
        self._nodes = nodes
        self.node = node
        self.kernel = node.kernel = Kernel(custom, plain=custom is not None, device_modes=device_modes())
        self.kernel.takes_code = any(map(callable, arguments[0]))
        self._has_untracked_alias = False
        self._made_inside = WeakIdKeyDictionary()
        self._direct = set(map(id, arguments[0]))
        self._origins = WeakIdKeyDictionary()
        """For what it makes, the strays that went into it. None stands for a proper input."""
        tensors = distinct(tensors_in(arguments))
        # A quantised weight's class and attributes are part of its value, so the kernel gets the very object again.
        inputs = [each for each in tensors if each.requires_grad or (type(each) is Tensor and not vars(each))]
        nodes.snapshots.before_write(each for each in inputs if not isinstance(each, nn.Parameter))
        self._started = nodes.start(node, function, arguments, inputs)
        if custom:  # autograd follows only the tensors that a Function is given directly
            pairs = zip(inputs, node.sources, strict=True)
            node.sources = [source if id(each) in self._direct else None for each, source in pairs]
            self.kernel.originals = {
                index: _reference_to(each)
                for index, each in enumerate(inputs)
                if node.sources[index] and (self.kernel.takes_code or isinstance(each, nn.Parameter))
            }
        places = {devices.CPU, *devices.accelerators(tensors)}
        self._states = {device: devices.generator(device).get_state() for device in places}
        self._body_inputs = None
        is_kept = node.inputs is not None or node.sample
        if custom and is_kept and custom.__name__ not in (private.COMPILED_GRAPH, "CheckpointFunction"):
            self._body_inputs = nodes.enter_body(inputs, node.sources)

    @property
    def inputs(self) -> list[Tensor]:
        return self._started.inputs

    def see(self, operator: Operator, tensors: list[Tensor]) -> bool:
        """Notes an operator inside the kernel. Returns whether to record it as part of the body."""
        kernel = self.kernel
        given = set(map(id, self._started.inputs))
        kernel.draws |= operator.random
        kernel.communicates |= operator.communicates
        kernel.detaches |= operator.documented or operator.name in ("detach", "data", "custom_function_call")
        self._has_untracked_alias |= operator.name == "data"
        kernel.plain &= not (self._has_untracked_alias and operator.writes)  # the body would miss that write
        tracked = self._nodes.body is not None and any(self._nodes.edges.of(each) for each in tensors)
        kernel.computes |= tracked and not (operator.moves or operator.communicates or operator.name.endswith("_like"))
        if operator.hand_written or operator.communicates or operator.lends_memory:
            kernel.plain = False
            if self.node.crossing and not operator.communicates:
                self.node.crossing.tangents.give_up(UNSEEN_WORK)
        for tensor in tensors:
            if not tensor.requires_grad or id(tensor) in given or tensor in self._made_inside:
                continue
            if kernel.custom is None and not private.is_transformed(tensor):
                kernel.closure = distinct([*kernel.closure, tensor])
            elif isinstance(tensor, nn.Parameter) and (leaf := self._nodes.autograd.leaf(tensor)).name:
                kernel.hidden[leaf.name] = leaf, 0
        body = self._nodes.body
        if body is not None and (len(body) > LONGEST_BODY or not all(map(is_ordinary, tensors))):
            self._nodes.leave_body()
            return False
        return tracked and not (operator.exposes_memory or operator.communicates or operator.hand_written)

    def saw(self, operator: Operator, tensors: list[Tensor], result: Any) -> None:
        if operator.cast and any(each.is_floating_point() and each.element_size() == 1 for each in tensors_in(result)):
            self.node.unit = max(self.node.unit, FLOAT8_UNIT)
        if "mm" in operator.name and any(each.dtype == torch.int8 for each in tensors):
            self.node.unit = max(self.node.unit, INT8_UNIT)
        if self.kernel.custom is None:
            for output in tensors_in(result):
                if not any(output is each for each in tensors):
                    self._made_inside[output] = None
        else:
            add_fingerprints(self.kernel.fingerprints, self._nodes, operator, tensors, result)
            if not (self.kernel.takes_code or torch.is_grad_enabled() or makes_constant(operator)):
                origins = {edge for each in tensors for edge in self._origins_of(each)}
                self._origins.update([(each, origins) for each in tensors_in(result) if _is_new(each, origins)])
            if self.kernel.takes_code and not makes_constant(operator):
                self._nodes.leaks.mark(result, [Leak(self.node, (operator.name, self._nodes.site()))])

    def _origins_of(self, tensor: Tensor) -> set[Edge | None]:
        if tensor in self._origins:
            return self._origins[tensor]  # type: ignore[no-any-return]
        if id(tensor) in self._direct or is_detached(tensor):
            return {None} if tensor.requires_grad else set()
        marks = self._nodes.autograd.at(tensor.grad_fn, tensor.output_nr) if tensor.grad_fn else []
        return set(marks[-1:])

    def _note_lost_branches(self, result: Any) -> None:
        """Autograd follows neither what a Function is given, nor what it returns, inside a container."""
        returned = result if isinstance(result, tuple) else [result]
        for each in returned:
            if isinstance(each, Tensor):
                self.kernel.strays += filter(None, self._origins.get(each, ()))
            else:
                computed = [tensor for tensor in tensors_in(each) if None in self._origins.get(tensor, ())]
                self._nodes.leaks.mark(computed, [Leak(self.node, IN_CONTAINER)])

    def abandon(self) -> None:
        self._nodes.leave_body()

    def finish(self, result: Any, context: Any = None) -> None:
        """A Function's outputs are not yet tied to its `context`, which is its autograd node."""
        nodes = self._nodes
        node = self.node
        kernel = self.kernel
        outputs = tensors_in(result)
        if self._body_inputs is not None and nodes.body is not None and kernel.plain and all(map(is_ordinary, outputs)):
            edges = [nodes.edges.of(output) for output in outputs]
            node.body = Body(nodes.body, self._body_inputs, edges)
            node.unit = max([node.unit, *(each.unit for each in nodes.body)])
        kernel.plain = node.body is not None
        nodes.leave_body()
        self._note_lost_branches(result)
        kernel.dirty = any(output is each for output in outputs for each in self._started.inputs)
        node.random_states = {
            device: state
            for device, state in self._states.items()
            if not torch.equal(state, devices.generator(device).get_state())
        }
        if node.operator.name == TRANSFORM:
            self._add_closure()
            if not set(nodes.autograd.frontier(autograd_edges(outputs))) <= set(node.sources):
                return  # as for `jacrev`, whose inputs went into a transform that is not followed
        nodes.finish(self._started, result, context)

    def _add_closure(self) -> None:
        nodes = self._nodes
        node = self.node
        for tensor in self.kernel.closure:
            self._started.inputs.append(tensor)
            node.sources.append(nodes.autograd.of(tensor))
            node.devices.append(tensor.device)
            if node.sample:
                node.sample.add_input(tensor)
            if node.inputs is not None:
                node.inputs.append(nodes.snapshots.take(tensor))


def _is_new(tensor: Tensor, origins: set[Edge | None]) -> bool:
    return bool(origins) and is_inexact(tensor) and not isinstance(tensor, nn.Parameter)


def _reference_to(tensor: Tensor) -> Callable[[], Tensor | None]:
    """An activation would keep its graph alive, and `swap_tensors` refuses a parameter with a weak reference."""
    return (lambda: tensor) if isinstance(tensor, nn.Parameter) else weakref.ref(tensor)


def add_fingerprints(table: Fingerprints, nodes: Nodes, operator: Operator, tensors: list[Tensor], result: Any) -> None:
    """So that a recomputation can be compared with the first run, call by call."""
    first = next(filter(is_inexact, tensors), None)
    output = next(filter(is_inexact, tensors_in(result)), None)
    if first is None or output is None or operator.allocates or operator.moves or operator.name in ("detach", "data"):
        return
    if is_ordinary(first) and is_ordinary(output) and output.layout == first.layout == torch.strided:
        entry = fingerprint(first), fingerprint(output), nodes.site()
        table.setdefault((operator.name, output.shape), []).append(entry)
