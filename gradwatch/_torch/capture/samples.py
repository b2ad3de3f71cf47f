"""Keeps a few calls of each line on the host, for the checks that need an operator's values and its gradients.

Each kernel is judged as it runs, but a formula or a hand-written kernel is the same code in every layer. So the first
call stands for its line, and one more that takes turns from check to check.
"""

import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from gradwatch._torch import devices, operators, private
from gradwatch._torch.recording import Call, Gradients, Kind, Node, Slot
from gradwatch._torch.tensors import address, copy_of, is_inexact, map_leaves, size_of

CORNER = 8  # what is left of each dimension of a large operator whose formula does not depend on its sizes
SMALL = 2**14  # numbers; an operator with no larger tensor is kept whole
LARGEST_WHOLE = 2**21  # the same for one that the table does not know how to shrink
MOST_VARIANTS = 8  # of one line's options and shapes
EVERY_KERNEL_BYTES = 2**24  # until they take this much, all calls of hand-written kernels are kept
SHARE_OF_HOST = 0.1  # of its free memory, for one call
Dims = Callable[[int, Tensor], Sequence[int]]
"""Those to shrink, for the input at a position. An output counts as the first input."""


class Sample:
    """Copies that travel to the host without a wait. A large operator of torch's own leaves only a corner."""

    def __init__(self, node: Node, inputs: Sequence[Tensor], dims: Dims | None) -> None:
        self._dims = dims
        self.was_used = False
        self._addresses = [address(each) for each in inputs]
        self._shrunk_sizes: set[int] = set()
        if dims:
            self._shrunk_sizes = {each.shape[dim] for index, each in enumerate(inputs) for dim in dims(index, each)}
        self._inputs = [self._kept(index, each) for index, each in enumerate(inputs)]
        self._outputs: list[Tensor | None] = []
        self._draws: list[Tensor] | None = None
        self._incoming: Gradients = {}
        self._outgoing: list[tuple[int, Tensor]] = []
        self._comparable = _comparable_inputs(node, inputs) if dims else set(range(len(inputs)))

    @property
    def is_whole(self) -> bool:
        return self._dims is None

    def _kept(self, position: int, tensor: Tensor) -> Tensor:
        tensor = tensor.detach()
        if self._dims and tensor.layout == torch.strided:
            shrunk = self._dims(position, tensor)
            tensor = tensor[tuple(slice(CORNER if dim in shrunk else None) for dim in range(tensor.dim()))].contiguous()
        return copy_of(tensor, devices.CPU, non_blocking=True)

    def add_input(self, tensor: Tensor) -> None:
        self._comparable.add(len(self._inputs))
        self._inputs.append(self._kept(0, tensor))

    def expect(self, count: int) -> None:
        """For a compiled region, whose inputs are known only afterwards, and lie in its eager run."""
        self._comparable = set(range(count))

    def finish(self, outputs: Sequence[Tensor], draws: list[Tensor] | None) -> None:
        self._addresses += map(address, outputs)
        self._outputs = [self._kept(0, each) for each in outputs] if self.is_whole else []
        self._draws = draws and [self._kept(0, each) for each in draws]

    def enter(self, index: int, gradient: Tensor) -> None:
        self._incoming[index] = self._kept(0, gradient)

    def leave(self, index: int, gradient: Tensor) -> None:
        if index in self._comparable:
            self._outgoing.append((index, self._kept(0, gradient)))

    def forget_gradients(self) -> None:
        self._incoming = {}
        self._outgoing = []

    def call(self, node: Node, wanted: list[int], is_comparable: bool) -> Call | None:
        """Once the copies have arrived. None if no gradient came."""
        incoming = self._incoming
        outgoing: Gradients = {}
        for index, gradient in self._outgoing:
            outgoing[index] = outgoing[index] + gradient if index in outgoing else gradient
        self.forget_gradients()
        if not (incoming and wanted):
            return None
        self.was_used = True
        call = Call(node, self._inputs, self._outputs, incoming, outgoing, wanted, self._draws, node.body)
        call.addresses = tuple(self._addresses)
        call.whole = self.is_whole
        call.compared = [index for index in wanted if is_comparable and index in self._comparable]
        if not self.is_whole:
            call.arguments = self._shrunk_arguments(node)
            if node.operator.shrinks == "lookup":
                call.inputs = [_wrapped(each) for each in call.inputs]
        return call if call.compared else replace(call, outgoing=None)

    def _shrunk_arguments(self, node: Node) -> tuple[tuple[Any, ...], dict[str, Any]]:
        def shrunk(value: Any) -> Any:
            if value == Slot(-1):  # the view that it writes to stands in for its base
                return Slot(0)
            if isinstance(value, torch.Size):
                return torch.Size(map(shrunk, value))
            if type(value) is not int or value < CORNER or node.operator.elementwise:
                return value
            if node.operator.shrinks == "lookup":
                return value % CORNER
            return CORNER if value in self._shrunk_sizes and node.operator.shrinks == "all" else value

        args, kwargs = map_leaves(shrunk, node.arguments)
        return args, kwargs


class Sampler:
    def __init__(self) -> None:
        self.every_call = False
        self._turn = -1
        self._counts: Counter[Hashable] = Counter()
        self._last_counts: Counter[Hashable] = Counter()
        self._variants: dict[Hashable, set[Hashable]] = {}
        self._first: weakref.WeakValueDictionary[Hashable, Node] = weakref.WeakValueDictionary()
        """By variant. A forward pass that is dropped without a backward pass takes its samples with it."""
        self._latest: weakref.WeakValueDictionary[Hashable, Node] = weakref.WeakValueDictionary()
        """The same call in the latest forward pass, since the first may be kept and never see a backward pass."""
        self._origins: weakref.WeakKeyDictionary[Node, int] = weakref.WeakKeyDictionary()
        """The order of the earliest operator behind each node, which tells forward passes apart."""
        self._checked: set[Hashable] = set()
        self._kernel_bytes: weakref.WeakKeyDictionary[Node, int] = weakref.WeakKeyDictionary()
        self._checked_kernel_bytes = 0

    def begin(self) -> None:
        self._turn += 1
        self._last_counts = self._counts
        self._counts = Counter()
        for table in (self._variants, self._first, self._latest, self._checked, self._kernel_bytes):
            table.clear()
        self._checked_kernel_bytes = 0

    def wants(self, node: Node, inputs: Sequence[Tensor]) -> bool:
        origins = (self._origins.get(source[0], node.order) for source in node.sources if source)
        self._origins[node] = min(origins, default=node.order)
        if node.kind is Kind.OPERATOR and not has_formula(node):
            return False
        variant = self._variant(node, inputs)
        position = self._counts[variant]
        self._counts[variant] += 1
        if variant not in self._checked and variant not in self._first:
            self._first[variant] = node
            return True
        if node.kind is not Kind.OPERATOR:
            size = max(sum(map(size_of, inputs)), EVERY_KERNEL_BYTES // 64)
            if self._checked_kernel_bytes + sum(self._kernel_bytes.values()) + size < EVERY_KERNEL_BYTES:
                self._kernel_bytes[node] = size
                return True
        if self.every_call or position == self._turn % max(self._last_counts[variant], 1):
            return True
        return variant not in self._checked and self._becomes_latest(node, variant)

    def _becomes_latest(self, node: Node, variant: Hashable) -> bool:
        first = self._first[variant]
        previous = self._latest.get(variant, first)
        if node.kind is Kind.REGION or node.site != first.site or self._origins[node] == self._origins[previous]:
            return False
        if previous is not first:
            previous.sample = None
        self._latest[variant] = node
        return True

    def end_pass(self) -> None:
        """The samples that have been checked stand for the later micro-batches too."""
        for variant, node in (*self._first.items(), *self._latest.items()):
            if node.sample is None or node.sample.was_used:
                self._checked.add(variant)
        self._checked_kernel_bytes += sum(self._kernel_bytes.values())
        self._kernel_bytes.clear()

    def _variant(self, node: Node, inputs: Sequence[Tensor]) -> Hashable:
        options = map_leaves(lambda each: each if isinstance(each, int | str | None) else type(each), node.arguments)
        variant = repr(options), tuple((each.shape, each.dtype, each.requires_grad) for each in inputs)
        known = self._variants.setdefault(node.signature, set())
        if len(known) < MOST_VARIANTS:
            known.add(variant)
        # A reentrant checkpoint's pass is checked before the pass around it, and so cannot count on that one's samples.
        is_nested = private.in_backward() and not private.saved_tensor_hook()
        return node.signature, is_nested, variant if variant in known else None

    def take(self, node: Node, inputs: Sequence[Tensor]) -> Sample | None:
        """None if the host cannot hold it."""
        dims = _dims_to_shrink(node, inputs) if node.kind is Kind.OPERATOR and not node.opaque else None
        if dims is None and sum(map(size_of, inputs)) > SHARE_OF_HOST * devices.recently_free_bytes(devices.CPU):
            return None
        return Sample(node, inputs, dims)


def _comparable_inputs(node: Node, inputs: Sequence[Tensor]) -> set[int]:
    """Of an elementwise operator, a corner's gradient is the corner of the gradient, unless it was broadcast."""
    if not node.operator.elementwise or node.view:
        return set()
    shape = torch.broadcast_shapes(*(each.shape for each in inputs))
    return {index for index, each in enumerate(inputs) if each.shape == shape}


def _wrapped(indices: Tensor) -> Tensor:
    """Negative ones mark what is to be ignored."""
    if is_inexact(indices) or indices.dtype == torch.bool:
        return indices
    return torch.where(indices < 0, indices, indices % CORNER)


def has_formula(node: Node) -> bool:
    """Not if it only casts, reshapes or copies, without an index tensor to go by."""
    if node.is_distributed:  # its crossing is its test
        return False
    return not node.operator.moves or (node.operator.name in ("getitem", "setitem") and None in node.sources)


def _dims_to_shrink(node: Node, inputs: Sequence[Tensor]) -> Dims | None:
    shrinks = node.operator.shrinks
    largest_whole = LARGEST_WHOLE if shrinks in (None, "features") else SMALL
    if all(each.numel() <= largest_whole for each in inputs) or any(each.layout != torch.strided for each in inputs):
        return None
    if node.operator.family == "conv" and operators.argument((6, "groups"), *node.arguments, 1) > 1:
        shrinks = "not channels"
    if shrinks == "not channels":
        return lambda position, tensor: [dim for dim in range(tensor.dim()) if dim != 1 and not position]
    if shrinks == "not heads":
        return lambda position, tensor: [dim for dim in range(tensor.dim()) if dim != tensor.dim() - 3]
    if shrinks == "not space":
        return lambda position, tensor: [] if position else [0, 1]
    if shrinks == "features":  # indices may point along any other dimension; the CPU refuses those that no longer fit
        features = inputs[0].shape[-1:]
        return lambda position, tensor: [tensor.dim() - 1] if features and tensor.shape[-1:] == features else []
    # An unknown operator may not test its indices or lengths, as `ctc_loss` does not.
    if not shrinks and not all(map(is_inexact, inputs)):
        return None
    return lambda position, tensor: range(tensor.dim())
