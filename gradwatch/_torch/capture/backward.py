"""Reads, during a live backward pass, the gradient that enters and leaves each recorded node."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node as AutogradNode
from torch.autograd.graph import get_gradient_edge
from torch.utils.hooks import RemovableHandle

from gradwatch._torch import devices, private
from gradwatch._torch.aten.judge import Judge
from gradwatch._torch.capture.dispatch import Guard, KernelObserver, observe_with
from gradwatch._torch.capture.edges import AutogradEdge, leaves_among, walk
from gradwatch._torch.capture.intercept import leave_stack
from gradwatch._torch.capture.nodes import Nodes
from gradwatch._torch.distributed.gradients import arrival
from gradwatch._torch.model import Model, Site
from gradwatch._torch.recording import Call, Edge, Kind, Live, Node, Recording, add_to, ancestors, values_of
from gradwatch._torch.tensors import (
    address,
    copy_of,
    fingerprint,
    is_ordinary,
    is_recordable,
    local_part,
    relative_distance,
)

_SIDE_OUTPUT = (
    "compiled code hands a part of the loss out through an attribute, so it cannot be matched with eager mode. "
    "Return that tensor from the compiled call."
)
_Slots = Sequence[Tensor | None]
_Copy = tuple[object, Tensor]
"""The identity of a live gradient, and the copy that was kept of it."""


class OwnHook(partial[Any]):
    """A class of its own, so that the user's hooks can be told from gradwatch's."""


class OwnHooks:
    """Not an ExitStack, whose six objects for each of a pass's many hooks would set off a full garbage collection."""

    def __init__(self) -> None:
        self._handles: list[RemovableHandle] = []

    def add(self, register: Callable[[Any], RemovableHandle], *call: Any) -> RemovableHandle:
        self._handles.append(register(OwnHook(*call)))
        return self._handles[-1]

    def close(self) -> None:
        while self._handles:
            self._handles.pop().remove()


class LivePass:
    def __init__(
        self,
        nodes: Nodes,
        model: Model,
        guard: Guard,
        judge: Judge | None,
        roots: Sequence[Any],
        gradients: Sequence[Tensor],
        targets: Sequence[Any],
        outer: "LivePass | None",
    ) -> None:
        """`targets` are the `inputs=` of the call, if any. `outer` is the pass that this one runs inside."""
        self.inside: Node | None = None
        """The kernel whose backward is running."""
        self.is_paused = False
        self._nodes = nodes
        self._guard = guard
        self._judge = judge
        self._hooks = OwnHooks()
        self._patches = ExitStack()
        self._leaf_values: dict[Node, Tensor] = {}
        self._observers: dict[Node, KernelObserver] = {}
        self._sent: dict[Edge, _Copy | None] = {}
        """The copy of the gradient that is on its way along an edge, while only one node has sent any."""
        self._entered: dict[int, _Copy] = {}
        """By the id of the node that a gradient entered last, the copy of that gradient."""
        self._waiting: dict[Edge, int] = {}
        """The addresses of the gradients that autograd holds for later nodes."""
        self._waiting_at_kernel: dict[Edge, int] = {}
        self._inner: dict[Edge, Tensor] = {}
        """What one of a node's outputs has sent to another, which did not come from outside the node."""
        starts = [get_gradient_edge(root) if isinstance(root, Tensor) else root for root in roots]
        functions = list(walk(start.node for start in starts))
        self._leaves = leaves_among(functions)
        nodes.autograd.name_newcomers(self._leaves)
        edges = [self._edge_of(root) for root in roots]
        self._targets = [nodes.autograd.of(each) if isinstance(each, Tensor) else None for each in targets]
        self.recording = self._new_recording(model, ancestors(edges), outer)
        self.recording.losses = [fingerprint(root) for root in roots if isinstance(root, Tensor)]
        self._live = self.recording.live
        self._attach(functions)
        for root, edge, gradient in zip(roots, edges, gradients, strict=True):
            if edge and gradient is not None:
                self._note_root(root, edge, gradient, is_outermost=outer is None)

    def _edge_of(self, root: Any) -> Edge | None:
        """A root is a tensor, or one of torch's `GradientEdge`s."""
        if isinstance(root, Tensor):
            return self._nodes.autograd.of(root)
        return self._nodes.autograd.of_autograd(root.node, root.output_nr)

    def _new_recording(self, model: Model, reached: list[Node], outer: "LivePass | None") -> Recording:
        autograd = self._nodes.autograd
        frozen = {autograd.leaf(each) for each in self._leaves if not each.requires_grad}  # since the forward pass
        leaves = [node for node in reached if node.kind is Kind.LEAF and node not in frozen]
        if chosen := set(self._targets):
            leaves = [node for node in leaves if (node, 0) in chosen]
            for node in reached:
                node.crossing = None  # the gradients of its other inputs will be missing
        recording = Recording(model, reached, {}, leaves, self._nodes.complete, self._nodes.site())
        around = outer.recording if outer and not outer.inside else None
        recording.began_earlier = autograd.began_earlier(recording, around)
        recording.live.update({node: Live() for node in reached})
        for node in reached:
            if node.region:
                recording.live.update({graph: Live() for graph in node.region.graphs})
                if any(graph in recording.upstream for graph in node.region.graphs):
                    node.kind = Kind.UNRECORDED
                    node.name = _SIDE_OUTPUT
        if outer and outer.inside:
            recording.enclosing = outer.live(outer.inside)
            recording.continues_in(outer.recording, outer.inside.sources)
        return recording

    def _note_root(self, root: Any, edge: Edge, gradient: Tensor, is_outermost: bool) -> None:
        is_stage_output = is_outermost and isinstance(root, Tensor) and root.numel() > 1
        if self._nodes.measures_arrivals and is_stage_output and (handed := arrival(gradient, root)):
            self.recording.handed_in[edge] = handed
        if is_ordinary(gradient):
            add_to(self.recording.roots, {edge: copy_of(gradient)})
            self._note_sent(edge, gradient)

    def live(self, node: Node) -> Live:
        return self._live[node]

    def drop_gradients(self) -> None:
        self._sent = {}
        self._entered = {}
        for live in self._live.values():
            live.incoming = {}
            live.outgoing = {}

    def abandon(self) -> None:
        """The pass has raised, and may be tried again on the same graph."""
        for node in self._live:
            if node.sample:
                node.sample.forget_gradients()

    def close(self) -> None:
        self._hooks.close()
        self._patches.close()

    def _attach(self, functions: list[AutogradNode]) -> None:
        ends: dict[Node, dict[int, AutogradEdge]] = {}
        owners: dict[AutogradNode | None, Node] = {}
        for function in functions:
            marks = self._nodes.autograd.marks_on(function)
            for number, (node, index) in reversed(marks):
                # An output that has a mark on its base too gets all its gradient there.
                if node in self._live and (index not in ends.setdefault(node, {}) or len(marks) > 1):
                    ends[node][index] = function, number
                    owners[function] = node
            if owner := owners.get(function):
                for following, _ in function.next_functions:
                    owners.setdefault(following, owner)
                if self._judge and owner.kind is Kind.OPERATOR and not owner.opaque:
                    self._observe(function, owner)
        for node, own in ends.items():
            self._hook_node(node, own)

    def _hook_node(self, node: Node, ends: dict[int, AutogradEdge]) -> None:
        """`ends` has, for each of its outputs, the place in autograd's graph where the gradient arrives."""
        if node.kind is Kind.LEAF:
            self._leaf_values[node] = getattr(ends[0][0], "variable", node.value)  # type: ignore[assignment]
            if private.has_gradient_hooks(self._leaf_values[node]):
                node.hooks[0] = Site()
        for index, (function, number) in ends.items():
            if self._add(function.register_prehook, self._arrive, node, index, number):
                node.hooks.setdefault(index, node.site)
        if node.kind in (Kind.OPERATOR, Kind.KERNEL, Kind.REGION):
            self._wire(node, ends)

    def _observe(self, function: AutogradNode, node: Node) -> None:
        """The engine puts the thread's modes back after each function, also if that raises."""
        if node not in self._observers:
            self._observers[node] = KernelObserver(self._guard, self._judge, node, self._live[node])
        self._hooks.add(function.register_prehook, self._switch_to, self._observers[node])
        self._hooks.add(function.register_hook, self._switch_to, None)

    def _switch_to(self, observer: KernelObserver | None, *_: _Slots) -> None:
        if not self.is_paused:
            observe_with(observer)
            if observer:
                observer.start()

    def _add(self, register: Callable[[Any], Any], *call: Any) -> bool:
        """Returns whether someone else has a hook in the same place."""
        handle = self._hooks.add(register, self._guard, *call)
        return any(type(hook) is not OwnHook for hook in private.hooks_beside(handle).values())

    def _add_after(self, function: AutogradNode, *call: Any) -> bool:
        """A CUDA graph needs its incoming gradients to die inside it, as they did while it was recorded."""
        if function.name() != f"{private.COMPILED_GRAPH}Backward":
            return self._add(function.register_hook, *call)
        self._patches.callback(private.after_backward_of(function, OwnHook(self._guard, *call)))
        return False

    def _wire(self, node: Node, ends: dict[int, AutogradEdge]) -> None:
        live = self._live[node]
        sources = [source for source in node.sources if source]
        exits = list(self._exits(node, ends))
        live.wired = len(set(sources)) == len(sources) and all(index is not None for *_, index in exits)
        if live.wired:
            for function, slot, index in exits:
                live.hooked |= self._add_after(function, self._leave, node, index, slot)
        if node.kernel and node.kernel.custom:
            function = next(iter(ends.values()))[0]
            self._add(function.register_prehook, self._enter_kernel, node)
            self._add_after(function, self._leave_kernel, node)

    def _exits(self, node: Node, ends: dict[int, AutogradEdge]) -> Iterator[tuple[AutogradNode, int, int | None]]:
        """Where gradient leaves the node's autograd nodes, for which input. A negative one is an output of its own."""
        inputs = {source: index for index, source in enumerate(node.sources) if source}
        inputs |= {(node, index): -1 - index for index in ends}
        seen = {function for function, _ in ends.values()}
        stack = list(seen)
        while stack:
            function = stack.pop()
            for slot, (following, number) in enumerate(function.next_functions):
                if following is None:
                    continue
                marks = self._nodes.autograd.at(following, number)
                # Autocast shares one cast of a weight among all its uses, so read each use's share ahead of it.
                if not marks and following.name() == "ToCopyBackward0" and node.autocast.enabled:
                    behind, behind_number = following.next_functions[0]
                    if behind:
                        marks = [each for each in self._nodes.autograd.at(behind, behind_number) if each in inputs]
                if known := [inputs[mark] for mark in marks if mark in inputs]:
                    yield function, slot, known[-1]
                elif marks and (marks[0][0].kind is Kind.LEAF or node.kind is Kind.OPERATOR):
                    yield function, slot, None
                elif following not in seen:
                    seen.add(following)
                    stack.append(following)

    def _keep(self, gradient: Tensor, known: _Copy | None) -> Tensor:
        """A copy, unless this very gradient has just been copied."""
        if known and known[0] == private.identity_of(gradient):
            return known[1]
        kept = copy_of(gradient)
        self._nodes.snapshots.charge(kept, kept)
        return kept

    def _arrive(self, node: Node, index: int, number: int, gradients: _Slots) -> None:
        gradient = gradients[number]
        live = self._live[node]
        edge = (node, index)
        if gradient is None or self.is_paused or not is_recordable(gradient):
            return
        if node.crossing:
            node.crossing.enter(index, gradient)
        if self._nodes.measures_arrivals and node in self._leaf_values and (node.name or not self.recording.enclosing):
            live.arrival = arrival(gradient, self._leaf_values[node])
        gradient = private.unwrapped(gradient)
        if index in node.shapes and not node.is_distributed:
            gradient = gradient.reshape(node.shapes[index])
        live.reached = True
        sent = self._sent.pop(edge, None)
        self._waiting.pop(edge, None)
        if (inner := self._inner.pop(edge, None)) is not None:
            gradient = gradient.detach() - inner
            sent = None
        if index in node.hooks:
            live.after_hooks[index] = fingerprint(gradient)
            sent = None
        if self._nodes.complete or node.items is not None:
            live.incoming[index] = self._keep(gradient, sent)
            self._entered = {id(node): (private.identity_of(gradient), live.incoming[index])} if not node.kernel else {}
        if node.kind is Kind.LEAF and node.name:
            live.total = local_part(gradient).detach().real.sum(dtype=torch.float32)
        if node.sample:
            node.sample.enter(index, gradient)

    def _leave(self, node: Node, index: int, slot: int, sent: _Slots, _: _Slots) -> None:
        gradient = sent[slot]
        live = self._live[node]
        if gradient is None or self.is_paused:
            return
        if not is_recordable(gradient) or (index < 0 and node.is_distributed):
            live.wired = False
            return
        if node.crossing and index >= 0:
            node.crossing.leave(index, gradient)
        gradient = private.unwrapped(gradient)
        if index < 0:
            node.crossing = None
            add_to(self._inner, {(node, -1 - index): copy_of(gradient)})
            return
        edge = node.sources[index]
        assert edge is not None
        # A graph inside a region sends the same gradient as the region does.
        is_first = node in self.recording.upstream and self._note_sent(edge, gradient)
        if self._nodes.complete:
            kept = self._keep(gradient, self._entered.get(id(node)))
            self._sent[edge] = (private.identity_of(gradient), kept) if is_first else None
            add_to(live.outgoing, {index: kept})
        if node.kernel:
            live.returned[index] = fingerprint(gradient)
        if node.sample:
            node.sample.leave(index, gradient)
        if node in self._observers:
            self._observers[node].note_sent(index, gradient)

    def _note_sent(self, edge: Edge, gradient: Tensor) -> bool:
        """Returns whether it is the first gradient for this edge. Autograd keeps that one as it is, without a copy."""
        is_first = edge not in self._waiting
        self._waiting[edge] = address(gradient) if is_first else 0
        if edge[1] in edge[0].hooks and edge[0] in self._live:
            add_to(self._live[edge[0]].before_hooks, {edge[1]: fingerprint(gradient)})
        return is_first

    def _enter_kernel(self, node: Node, incoming: _Slots) -> None:
        if self.is_paused:
            return
        if node.kernel and node.kernel.is_graph:
            leave_stack()  # its backward may be compiled now; the engine puts the stack back afterwards
        self.inside = node
        self._live[node].given = [
            None if each is None or not is_ordinary(each) else fingerprint(each) for each in incoming
        ]
        self._waiting_at_kernel = dict(self._waiting)

    def _leave_kernel(self, node: Node, _: _Slots, incoming: _Slots) -> None:
        if self.is_paused:
            return
        self.inside = None
        self._sent = {}  # the kernel may have written to any of those gradients
        live = self._live[node]
        for before, gradient in zip(live.given, incoming, strict=False):
            if before is not None and gradient is not None and (memory := address(gradient)):
                victims = [edge for edge, held in self._waiting_at_kernel.items() if held == memory]
                if victims and (distance := relative_distance(fingerprint(gradient), before)):
                    live.overwrote = victims[0], distance

    def finish(self, results: Sequence[Tensor | None] | None) -> Recording:
        """`results` are those of `autograd.grad`, which come without passing any hook."""
        recording = self.recording
        for device in {device for node in self._live for device in node.devices}:
            devices.Waits.for_transfer(devices.Transfer(torch.zeros(0, device=device)))  # the samples are on their way
        recording.accumulates = results is None
        recording.complete = self._nodes.complete
        for edge, gradient in zip(self._targets, results or (), strict=False):
            if edge and edge[0] in self._live and edge[0].kind is Kind.LEAF:
                self._arrive(edge[0], 0, 0, [gradient])
        if recording.enclosing:
            values = [*recording.roots.values(), *self._leaf_gradients(results)]
            recording.enclosing.nested = [*(recording.enclosing.nested or ()), *map(fingerprint, values)]
        for node, live in self._live.items():
            self._add_calls(node, live)
            if live.reached:
                for leak in node.leaks:
                    leak.origin.borrowers.setdefault(leak, node)
        return recording

    def _add_calls(self, node: Node, live: Live) -> None:
        """Puts the node's sample into the recording, and its whole call if the values were kept."""
        recording = self.recording
        wanted = [index for index, edge in enumerate(node.sources) if edge and recording.upstream.get(edge[0], 1)]
        comparable = live.wired and not (node.differentiated and node.kind is Kind.OPERATOR)
        if node.sample and (sampled := node.sample.call(node, wanted, comparable)):
            sampled.hooked = live.hooked
            recording.samples.append(sampled)
            if sampled.whole and not (recording.complete and node.inputs is not None):
                recording.calls.append(sampled)
        if not recording.complete or node.inputs is None or not wanted:
            return
        snapshots = [each for each in (*node.inputs, *node.outputs) if each]
        if all(each.is_intact for each in snapshots):
            call = Call(
                node,
                values_of(node.inputs),
                values_of(node.outputs),
                live.incoming,
                live.outgoing if comparable else None,
                wanted,
                draws=node.draws,
                body=node.body,
                hooked=live.hooked,
                addresses=tuple(each.address for each in snapshots),
                compared=wanted if comparable else [],
            )
            recording.calls.append(call)

    def _leaf_gradients(self, results: Sequence[Tensor | None] | None) -> list[Tensor]:
        if results is None:
            unnamed = {leaf for leaf in self.recording.leaves if leaf.name is None}
            results = [each.grad for each in self._leaves if self._nodes.autograd.leaf(each) in unnamed]
        return [each for each in results if each is not None and is_ordinary(each)]
