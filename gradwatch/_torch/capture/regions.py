"""Runs a compiled region once in eager mode, beside the live call, and records that."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import is_dataclass, replace
from itertools import takewhile
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from gradwatch._core.errors import NotCheckable, attempt, foreign
from gradwatch._numerics.tolerances import FLOAT32_UNIT, FLOOR
from gradwatch._torch import operators, private
from gradwatch._torch.capture.edges import autograd_edges
from gradwatch._torch.capture.leaks import is_detached
from gradwatch._torch.capture.nodes import Nodes
from gradwatch._torch.model import Model, Site
from gradwatch._torch.operators import Operator
from gradwatch._torch.recording import Edge, Gradients, Kind, Leak, Node, Recording, Region, ancestors
from gradwatch._torch.replay.sandbox import Sandbox
from gradwatch._torch.tensors import copy_of, fingerprint, relative_distance

if TYPE_CHECKING:
    from gradwatch._torch.capture.recorder import Recorder

COMPILE = "torch.compile"
_ALTERING = (
    "detach",
    "detach_",
    "_get_data_attr",
    "getattr",
    "_set_grad_enabled",
    "wrap_with_set_grad_enabled",
    "register_hook",
    "trace_wrapped",
    "item",
)
_CURVED = {"exp", "log", "sqrt", "rsqrt", "pow", "square", "sin", "cos", "softmax", "log_softmax", "matmul", "linear"}
_ARITHMETIC = {"add", "sub", "mul", "truediv", "div", "neg", "sum", "mean", "getattr", "_set_grad_enabled"}
LARGEST_COPY = 2**24  # numbers of a constant; a larger one is taken to be read only


class RegionCall:
    """Made as the region is entered. Its graphs are recorded as kernels in any case."""

    def __init__(
        self, nodes: Nodes, model: Model, frame: FrameType, recorder: Callable[..., "Recorder"] | None
    ) -> None:
        """Without a `recorder`, there is no eager run."""
        self._nodes = nodes
        function = frame.f_locals["fn"]
        self.node = nodes.new(Kind.REGION, Operator(COMPILE, hand_written=True))
        self.graphs: list[Node] = []
        self._compile = frame.f_locals["self"]
        self._eager: _EagerRun | None = None
        args = frame.f_locals["args"]
        kwargs = frame.f_locals["kwargs"]
        owner = getattr(function, "__self__", function)
        shapes = [(each.shape, each.requires_grad) for each in _tensors_in((args, kwargs))]
        self.node.arguments = (type(owner).__name__, getattr(function, "__qualname__", ""), str(shapes)), {}
        nodes.sample(self.node, [])
        if recorder and (nodes.complete or self.node.sample) and _can_run_eagerly(model):
            self._eager = attempt(lambda: _EagerRun(nodes, model, recorder, lambda: function(*args, **kwargs)))
        self._first = Node.next_order()

    def finish(self, result: Any) -> None:
        """Without a matching eager run, the graphs stay on their own."""
        nodes = self._nodes
        node = self.node
        eager = self._eager
        if eager is None:
            return
        outputs = _tensors_in(result)
        inner = ancestors(eager.recorder.nodes.autograd.of(each) for each in eager.outputs)
        node.unit = max([node.unit, *(each.unit for each in inner)])
        matches = [each.shape for each in outputs] == [each.shape for each in eager.outputs]
        stand_ins = list(eager.leaves.values())
        leaves = list(map(eager.recorder.nodes.autograd.leaf, stand_ins))
        for graph in self.graphs:  # its inputs and outputs may be wider than what it computes in
            graph.unit = max(graph.unit, node.unit)
        budget = private.compiler_memory_budget()
        region = Region(self.graphs, eager.outputs, stand_ins, leaves, eager.backward, self._compile, budget)
        # Inductor draws masks of its own, and equal outputs do not show equal masks.
        if not matches or eager.sandbox.drew:
            for graph in self.graphs:
                if graph.kernel:
                    graph.kernel.region = replace(region, graphs=[])
            return
        if not set(nodes.autograd.frontier(autograd_edges(outputs), self._first)) <= eager.leaves.keys():
            return
        node.sources = list(eager.leaves)
        node.order = Node.next_order()
        if not node.site.module:
            modules = [each.site.module for each in inner if each.kind is not Kind.LEAF]
            node.site = Site(node.site.location, _common_module(modules))
        self._match_outputs(outputs, eager, region)
        node.region = region
        node.inputs = []
        nodes.hold(node)
        if node.sample:
            node.sample.expect(len(node.sources))

    def _match_outputs(self, outputs: list[Tensor], eager: "_EagerRun", region: Region) -> None:
        """Marks the live outputs as the region's, and notes where they differ from eager mode's."""
        node = self.node
        for index, (ours, theirs) in enumerate(zip(outputs, eager.outputs, strict=True)):
            if is_detached(ours) != is_detached(theirs):
                has, lacks = ("compiled code", "eager mode") if is_detached(theirs) else ("eager mode", "compiled code")
                region.mismatch = f"its output {index} takes a gradient in {has}, and is detached in {lacks}"
                self._nodes.leaks.mark(ours, [Leak(node, weights=tuple(_weights_behind(eager, theirs)))])
            # Rounding never moves a float32 result this far, unless the result is nothing but rounding.
            if node.unit <= FLOAT32_UNIT and theirs.requires_grad and theirs.numel() > 1:
                distance = relative_distance(fingerprint(ours), fingerprint(theirs))
                if distance > 1 and float(fingerprint(theirs).abs().mean()) > FLOOR:
                    region.forward_error = distance
            if not any(ours is earlier for earlier in outputs[:index]):
                self._nodes.autograd.mark(ours, (node, index), over=self._first)


class _EagerRun:
    """Every tensor from outside is replaced, so that this graph shares nothing with the live one."""

    def __init__(self, nodes: Nodes, model: Model, recorder: Callable[..., "Recorder"], run: Callable[[], Any]) -> None:
        self.leaves: dict[Edge, Tensor] = {}
        self._passes: list[Recording] = []
        self._nodes: Nodes | None = nodes
        self._stand_ins = WeakIdKeyDictionary()
        # `swap_tensors` refuses a parameter or a buffer that has a weak reference.
        self._buffers = {id(each) for module in model.modules() for each in module.buffers(recurse=False)}
        self._lasting: dict[int, tuple[Tensor, Tensor]] = {}
        self.recorder = recorder(self._passes.append)
        self.sandbox = Sandbox(model, self._stand_in)
        self.sandbox.refuses_backward = True
        with self.sandbox.entered(self.recorder), foreign("running it eagerly"):
            self.outputs = [self.sandbox.replaced(each) for each in _tensors_in(run())]
        self.sandbox.refuses_backward = False
        self._nodes = None
        if not self.recorder.nodes.complete or self.recorder.failed:
            raise NotCheckable("the eager run does not fit in memory.")

    def _stand_in(self, tensor: Tensor) -> Tensor:
        if isinstance(tensor, nn.Parameter) or id(tensor) in self._buffers:
            if id(tensor) not in self._lasting:
                self._lasting[id(tensor)] = tensor, self._new_stand_in(tensor)
            return self._lasting[id(tensor)][1]
        if tensor not in self._stand_ins:
            self._stand_ins[tensor] = self._new_stand_in(tensor)
        return self._stand_ins[tensor]  # type: ignore[no-any-return]

    def _new_stand_in(self, tensor: Tensor) -> Tensor:
        edge = self._nodes.autograd.of(tensor) if self._nodes else None
        if edge is None:
            return copy_of(tensor) if tensor.numel() <= LARGEST_COPY else tensor.detach()
        leaf = nn.Parameter(tensor.detach()) if isinstance(tensor, nn.Parameter) else copy_of(tensor).requires_grad_()
        leaf = self.leaves.setdefault(edge, leaf)
        self.recorder.nodes.autograd.name(leaf, edge[0].name if edge[0].kind is Kind.LEAF else None)
        return leaf

    def backward(self, incoming: Gradients, hooks: Mapping[int, Callable[..., Any]]) -> Recording:
        """Leaves the eager gradients on the stand-ins. torch's own errors get through: one may be the finding."""
        roots = {index: gradient for index, gradient in incoming.items() if self.outputs[index].requires_grad}
        for leaf in self.leaves.values():
            leaf.grad = None
        with self.sandbox.entered(self.recorder), foreign("its eager backward pass"):
            for index in hooks.keys() - incoming.keys():
                if self.outputs[index].requires_grad:
                    self.outputs[index].register_hook(hooks[index])
            outputs = [self.outputs[index] for index in roots]
            gradients = [gradient.to(self.outputs[index]) for index, gradient in roots.items()]
            torch.autograd.backward(outputs, gradients, retain_graph=True)
        if not self._passes:
            raise NotCheckable("its eager backward pass could not be recorded.")
        recording = self._passes[-1]
        self._passes.clear()
        return recording


def _can_run_eagerly(model: Model) -> bool:
    """A lazy module would initialise itself."""
    return model.can_run_again and not any(map(nn.parameter.is_lazy, model.parameters().values()))


def alters_gradients(graph: tuple[Collection[str], Collection[set[str]]] | None) -> bool:
    """Whether a graph that makes these calls, and has these Functions, may mean its gradient to be no derivative."""
    if graph is None:
        return True
    calls, forwards = graph
    if "autograd_function_apply" in calls and not (forwards and all(map(_is_smooth, forwards))):
        return True
    return any(name in _ALTERING or operators.named(name).documented for name in calls)


def _is_smooth(calls: set[str]) -> bool:
    """It neither jumps, nor is it piecewise the identity."""
    curved = {name for name in calls if name in _CURVED or operators.named(name).saturates}
    others = {name for name in calls - curved if not operators.named(name).moves}
    return bool(curved) and others <= _ARITHMETIC


def _weights_behind(eager: _EagerRun, output: Tensor) -> list[str]:
    """Those that it is computed from, or else the parameters nearest behind the region."""
    names = [each.name for each in ancestors([eager.recorder.nodes.autograd.of(output)]) if each.kind is Kind.LEAF]
    outside = [each.name for each in ancestors(eager.leaves) if each.kind is Kind.LEAF]
    return [name for name in names if name] or [name for name in outside[-2:] if name]


def _tensors_in(result: Any) -> list[Tensor]:
    """A model's result may be a dataclass or a distribution."""
    found = []
    for leaf in private.tree_leaves(result):
        if isinstance(leaf, Tensor):
            found.append(leaf)
        elif (is_dataclass(leaf) or isinstance(leaf, torch.distributions.Distribution)) and hasattr(leaf, "__dict__"):
            found += _tensors_in(list(vars(leaf).values()))
    return found


def _common_module(modules: list[str | None]) -> str | None:
    columns = zip(*((module or "").split(".") for module in modules), strict=False)
    return ".".join(parts[0] for parts in takewhile(lambda parts: len(set(parts)) == 1, columns)) or None
