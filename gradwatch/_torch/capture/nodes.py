"""Turns one call into a node, in two halves: before the call, and after it."""

import math
import weakref
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gradwatch._numerics.tolerances import INT8_UNIT
from gradwatch._torch import devices, operators, private
from gradwatch._torch.capture import wrappers
from gradwatch._torch.capture.edges import AutogradEdges, BodyEdges, Edges
from gradwatch._torch.capture.edits import Edits
from gradwatch._torch.capture.leaks import Leaks
from gradwatch._torch.capture.samples import Sampler
from gradwatch._torch.capture.snapshots import Snapshots
from gradwatch._torch.model import Model, Site, current_site
from gradwatch._torch.operators import Operator
from gradwatch._torch.recording import Edge, Kind, Node, Slot, View
from gradwatch._torch.tensors import (
    address,
    is_distributed,
    is_inexact,
    is_ordinary,
    is_recordable,
    is_shared_outside,
    map_tensors,
    tensors_in,
)


@dataclass
class Started:
    node: Node
    inputs: list[Tensor]
    target: Tensor | None = None
    """The tensor that the call overwrites."""


class Nodes:
    def __init__(self, model: Model, sampler: Sampler | None, complete: bool, most_bytes: float) -> None:
        self.complete = complete
        """Whether every node keeps its values, or only the sampler's choice."""
        self.measures_arrivals = False
        """Whether to measure each leaf's gradient, for the check of the applied one."""
        self.scalars: set[int] = set()
        """Then also the addresses of the results that may be losses."""
        self.snapshots = Snapshots(most_bytes)
        self.edits = Edits()
        self.leaks = Leaks()
        self.autograd = AutogradEdges(model, self.view_of)
        self.body: list[Node] | None = None
        """While a Function's forward pass is recorded, its nodes."""
        self.edges: Edges = self.autograd
        self._sampler = sampler
        self._module_names = model.module_names()
        self._occurrences: Counter[Hashable] = Counter()
        self._holding: weakref.WeakSet[Node] = weakref.WeakSet()

    def site(self) -> Site:
        return current_site(self._module_names)

    def new(self, kind: Kind, operator: Operator, site: Site | None = None, key: Hashable = None) -> Node:
        node = Node(kind, operator, site or self.site(), autocast=devices.Autocast.current(), key=key)
        if self.body is None and key is None:
            place = operator.name, node.site
            self._occurrences[place] += 1
            node.key = place, self._occurrences[place]
        return node

    def sample(self, node: Node, inputs: Sequence[Tensor]) -> None:
        if self._sampler and self.body is None and self._sampler.wants(node, inputs):
            node.sample = self._sampler.take(node, inputs)
            self._holding.add(node)

    def start(
        self, node: Node, function: Any, arguments: Any, inputs: list[Tensor], target: Tensor | None = None
    ) -> Started:
        """A write to a view is recorded as one to its base, which is where autograd puts it too."""
        written = target
        slots: dict[int, Slot] = {}
        base = None if target is None else private.base_of(target)
        changes_values = not node.operator.moves or node.operator.name in ("copy", "setitem")
        if target is not None and base is not None and changes_values and base.dtype == target.dtype:
            node.view = _view(target, base)
            slots[id(target)] = Slot(-1)
            inputs = [base, *(each for each in inputs if each is not target and each is not base)]
            target = base
        slots |= {id(tensor): Slot(index) for index, tensor in enumerate(inputs)}
        node.sources = [self.edges.of(tensor) for tensor in inputs]
        node.written = None if target is None else slots[id(target)].index
        node.devices = [tensor.device for tensor in inputs]
        node.saved_through = private.saved_tensor_hook()
        node.function = function
        node.is_distributed = node.operator.communicates or any(map(is_distributed, inputs))
        if node.is_distributed:
            return Started(node, inputs, target)
        node.arguments = map_tensors(lambda tensor: slots.get(id(tensor), tensor), arguments)
        inputs = _plain_values(node, inputs)
        self.sample(node, inputs)
        if node.view and node.sample and not node.sample.is_whole and self._sampler and written is not None:
            node.sample = self._sampler.take(node, [written, *inputs[1:]])
        if self.complete or self.body is not None:
            if self.body is None:
                self._holding.add(node)
            # A kernel may write to anything through a pointer, though hardly to a weight.
            copies = [node.kernel is not None and not isinstance(each, torch.nn.Parameter) for each in inputs]
            node.inputs = [
                None if source and self.body is not None else self.snapshots.take(tensor, copy)
                for tensor, source, copy in zip(inputs, node.sources, copies, strict=True)
            ]
        return Started(node, inputs, target)

    def finish(self, started: Started, result: Any, context: Any = None) -> bool:
        """False if no gradient will pass through the call."""
        node = started.node
        outputs = tensors_in(result) if started.target is None else [started.target]
        if not all(map(is_ordinary if self.body is not None else is_recordable, outputs)):
            return False
        if any(map(is_distributed, outputs)):
            node.is_distributed = True
            node.inputs = node.sample = node.body = None
        node.order = Node.next_order()
        if context is None:
            marked = [self.edges.mark(output, (node, index)) for index, output in enumerate(outputs)]
        else:
            marked = self.autograd.mark_context(context, result, node) if any(node.sources) else []
        if not any(marked):
            return False
        node.unit = _rounding_unit(node, [*started.inputs, *outputs])
        if self.body is not None:
            node.outputs = [
                None if own else self.snapshots.take(each) for each, own in zip(outputs, marked, strict=True)
            ]
            self.body.append(node)
            return True
        if node.crossing:
            self.hold(node)
            node.crossing.finish(outputs)
        if node.is_distributed:
            self.snapshots.is_over |= self.complete  # a replay of the whole step would stop here
        else:
            self._keep_outputs(started, outputs)
        return True

    def _keep_outputs(self, started: Started, outputs: list[Tensor]) -> None:
        node = started.node
        if self.measures_arrivals and outputs[0].numel() == 1:
            self.scalars.add(address(outputs[0]))
        if (node.operator.loss or node.operator.name == "sum") and outputs[0].dim() == 0:
            node.items = _items(node, started.inputs)
        if node.inputs is not None:
            node.outputs = [self.snapshots.take(output, node.kernel is not None) for output in outputs]
        if node.inputs is not None or node.sample:
            self.edits.follow(node, [*started.inputs, *outputs])
            node.shares_memory = any(map(is_shared_outside, started.inputs))
        if node.opaque and self._sampler and node.sample and not node.sample.is_whole and started.target is None:
            node.sample = self._sampler.take(node, started.inputs)
        if node.sample:
            node.sample.finish(outputs, node.draws)
        if node.inputs is None:
            node.draws = None

    def view_of(self, view: Tensor, base: Tensor) -> Edge:
        node = self.new(Kind.OPERATOR, operators.named("view"))
        started = self.start(node, Tensor.clone, ((Slot(-1),), {}), [base])
        node.view = _view(view, base)
        self.finish(started, view)
        return node, 0

    def enter_body(self, inputs: Sequence[Tensor], sources: Sequence[Edge | None]) -> list[Edge | None]:
        self.body = []
        self.edges = BodyEdges(self.view_of)
        edges: list[Edge | None] = [source and (Node(Kind.LEAF, Operator("input")), 0) for source in sources]
        for tensor, edge in zip(inputs, edges, strict=True):
            if edge:
                self.edges.mark(tensor, edge)
        return edges

    def leave_body(self) -> None:
        self.body = None
        self.edges = self.autograd

    def end_pass(self) -> None:
        """The next micro-batch's calls get the same keys."""
        self._occurrences.clear()
        self.snapshots.forget_released()
        if self._sampler:
            self._sampler.end_pass()

    def hold(self, node: Node) -> None:
        self._holding.add(node)

    def drop_values(self) -> None:
        """From here on, only samples are kept."""
        self.complete = False
        self.snapshots = Snapshots(math.inf)
        for node in self._holding:
            node.inputs = None
            node.outputs = []

    def release(self) -> None:
        for node in list(self._holding):
            node.release()
        self._holding.clear()


def _plain_values(node: Node, inputs: list[Tensor]) -> list[Tensor]:
    """A kernel's weights of a tensor subclass give way to their contents. The kernel notes how to wrap them again."""
    if node.kernel is None:
        return inputs
    values = list(inputs)
    for index, tensor in enumerate(inputs):
        if (contents := wrappers.contents_of(tensor)) is not None:
            node.kernel.wrappers[index] = wrappers.wrapping_like(tensor)
            node.unit = max(node.unit, INT8_UNIT)  # it may quantise out of sight
            values[index] = contents
    return values


def _rounding_unit(node: Node, tensors: list[Tensor]) -> float:
    """That of the coarsest format in which the call may have computed."""
    formats = {(each.dtype, each.device) for each in tensors if is_inexact(each)}
    units = [devices.rounding_unit(dtype, device, node.operator.family) for dtype, device in formats]
    if node.kind is Kind.OPERATOR and not (node.operator.shrinks or node.operator.moves or node.operator.loss):
        # It may be made of matrix products, as a GRU is, and autocast narrows those whatever it is given.
        places = {device.type for device in node.devices}
        units += [torch.finfo(dtype).eps / 2 for place, dtype in node.autocast.enabled if place in places]
    return max([node.unit, *units])


def _view(view: Tensor, base: Tensor) -> View:
    return View(base.stride(), tuple(view.shape), view.stride(), int(view.storage_offset() - base.storage_offset()))


def _items(node: Node, inputs: list[Tensor]) -> Tensor | int | None:
    """The count that a mean divides by, left on the device. Zero for a sum."""
    args, kwargs = node.filled(inputs)
    if node.operator.name == "sum" or kwargs.get("reduction") == "sum":
        return 0
    if node.operator.shrinks == "lookup" and len(args) > 1 and not is_inexact(args[1]):
        return (args[1] != kwargs.get("ignore_index", -100)).sum()  # type: ignore[no-any-return]
    return inputs[0].numel() if inputs[0].dim() else None
