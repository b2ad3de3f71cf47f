"""Reads, during a live backward pass, the gradient that enters and leaves each recorded node."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node as AutogradNode
from torch.autograd.graph import get_gradient_edge

from gradwatch._torch import devices, private
from gradwatch._torch.aten.judge import Judge
from gradwatch._torch.capture.dispatch import Guard, KernelObserver, observe_with
from gradwatch._torch.capture.edges import AutogradEdge, walk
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


class OwnHook(partial[Any]):
    """A class of its own, so that the user's hooks can be told from gradwatch's."""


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
        self._nodes, self._guard, self._judge, self._handles = nodes, guard, judge, ExitStack()
        self._leaf_values: dict[Node, Tensor] = {}
        self._observers: dict[Node, KernelObserver] = {}
        starts = [get_gradient_edge(root) if isinstance(root, Tensor) else root for root in roots]
        functions = list(walk(start.node for start in starts))
        self._leaves = [leaf for each in functions if isinstance(leaf := getattr(each, "variable", None), Tensor)]
        nodes.autograd.name_newcomers(self._leaves)
        edges = [
            nodes.autograd.of(root)
            if isinstance(root, Tensor)
            else nodes.autograd.of_autograd(root.node, root.output_nr)
            for root in roots
        ]
        reached = ancestors(edges)
        self._targets = [nodes.autograd.of(each) if isinstance(each, Tensor) else None for each in targets]
        chosen = set(self._targets)
        frozen = {nodes.autograd.leaf(each) for each in self._leaves if not each.requires_grad}  # since the forward
        leaves = [node for node in reached if node.kind is Kind.LEAF and node not in frozen]
        leaves = [node for node in leaves if not targets or (node, 0) in chosen]
        self.recording = Recording(model, reached, {}, leaves, nodes.complete, nodes.site())
        self.recording.losses = [fingerprint(root) for root in roots if isinstance(root, Tensor)]
        around = outer.recording if outer and not outer.inside else None
        self.recording.began_earlier = nodes.autograd.began_earlier(self.recording, around)
        for node in reached:
            if node.region and any(graph in self.recording.upstream for graph in node.region.graphs):
                node.kind, node.name = Kind.UNRECORDED, _SIDE_OUTPUT
        self.inside: Node | None = None
        """The kernel whose backward is running."""
        self.is_paused = False
        self._live = self.recording.live
        self._live.update({node: Live() for node in reached})
        self._live.update({graph: Live() for node in reached if node.region for graph in node.region.graphs})
        self._sent: dict[Edge, tuple[object, Tensor] | None] = {}
        self._waiting: dict[Edge, int] = {}
        self._entered: dict[int, tuple[object, Tensor]] = {}
        self._waited: dict[Edge, int] = {}
        self._inner: dict[Edge, Tensor] = {}
        if outer and outer.inside:
            self.recording.enclosing = outer._live[outer.inside]
            nearest = [name for source in outer.inside.sources for name in outer.recording.nearest(source)]
            self.recording.beyond = nearest or self.recording.beyond
            sources = [source[0] for source in outer.inside.sources if source]
            self.recording.further = [*outer.recording.behind(sources), *outer.recording.further]
        for node in reached if targets else ():  # the gradients of other inputs will be missing
            node.crossing = None
        self._attach(functions)
        for root, edge, gradient in zip(roots, edges, gradients, strict=True):
            is_output = nodes.measures_arrivals and isinstance(root, Tensor) and root.numel() > 1 and outer is None
            if edge and is_output and gradient is not None and (handed := arrival(gradient, root)):
                self.recording.handed_in[edge] = handed
            if edge and gradient is not None and is_ordinary(gradient):
                add_to(self.recording.roots, {edge: copy_of(gradient)})
                self._note_sent(edge, gradient)

    def live(self, node: Node) -> Live:
        return self._live[node]

    def drop_gradients(self) -> None:
        self._sent, self._entered = {}, {}
        for live in self._live.values():
            live.incoming, live.outgoing = {}, {}

    def abandon(self) -> None:
        """The pass has raised, and may be tried again on the same graph."""
        for node in self._live:
            if node.sample:
                node.sample.forget_gradients()

    def close(self) -> None:
        self._handles.close()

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
        for register, observer in ((function.register_prehook, self._observers[node]), (function.register_hook, None)):
            self._handles.callback(register(OwnHook(self._switch_to, observer)).remove)

    def _switch_to(self, observer: KernelObserver | None, *_: _Slots) -> None:
        if not self.is_paused:
            observe_with(observer)
            if observer:
                observer.start()

    def _add(self, register: Callable[[Any], Any], *call: Any) -> bool:
        """Returns whether someone else has a hook in the same place."""
        handle = register(OwnHook(self._guard, *call))
        self._handles.callback(handle.remove)
        return any(type(hook) is not OwnHook for hook in private.hooks_beside(handle).values())

    def _add_after(self, function: AutogradNode, *call: Any) -> bool:
        """A CUDA graph needs its incoming gradients to die inside it, as they did while it was recorded."""
        if function.name() != f"{private.COMPILED_GRAPH}Backward":
            return self._add(function.register_hook, *call)
        self._handles.callback(private.after_backward_of(function, OwnHook(self._guard, *call)))
        return False

    def _wire(self, node: Node, ends: dict[int, AutogradEdge]) -> None:
        live, sources = self._live[node], [source for source in node.sources if source]
        exits = list(self._exits(node, ends))
        live.wired = len(set(sources)) == len(sources) and all(index is not None for *_, index in exits)
        for function, slot, index in exits if live.wired else ():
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
                    marks = (
                        [each for each in self._nodes.autograd.at(behind, behind_number) if each in inputs]
                        if behind
                        else []
                    )
                if known := [inputs[mark] for mark in marks if mark in inputs]:
                    yield function, slot, known[-1]
                elif marks and (marks[0][0].kind is Kind.LEAF or node.kind is Kind.OPERATOR):
                    yield function, slot, None
                elif following not in seen:
                    seen.add(following)
                    stack.append(following)

    def _keep(self, gradient: Tensor, known: tuple[object, Tensor] | None) -> Tensor:
        """A copy, unless this very gradient has just been copied."""
        if known and known[0] == private.identity_of(gradient):
            return known[1]
        kept = copy_of(gradient)
        self._nodes.snapshots.charge(kept, kept)
        return kept

    def _arrive(self, node: Node, index: int, number: int, gradients: _Slots) -> None:
        gradient, live, edge = gradients[number], self._live[node], (node, index)
        if gradient is None or self.is_paused or not is_recordable(gradient):
            return
        if node.crossing:
            node.crossing.enter(index, gradient)
        if self._nodes.measures_arrivals and node in self._leaf_values and (node.name or not self.recording.enclosing):
            live.arrival = arrival(gradient, self._leaf_values[node])
        gradient = private.unwrapped(gradient)
        if index in node.shapes and not node.is_distributed:
            gradient = gradient.reshape(node.shapes[index])
        live.reached, sent = True, self._sent.pop(edge, None)
        self._waiting.pop(edge, None)
        if (inner := self._inner.pop(edge, None)) is not None:
            gradient, sent = gradient.detach() - inner, None
        if index in node.hooks:
            live.after_hooks[index], sent = fingerprint(gradient), None
        if self._nodes.complete or node.items is not None:
            live.incoming[index] = self._keep(gradient, sent)
            self._entered = {id(node): (private.identity_of(gradient), live.incoming[index])} if not node.kernel else {}
        if node.kind is Kind.LEAF and node.name:
            live.total = local_part(gradient).detach().real.sum(dtype=torch.float32)
        if node.sample:
            node.sample.enter(index, gradient)

    def _leave(self, node: Node, index: int, slot: int, sent: _Slots, _: _Slots) -> None:
        gradient, live = sent[slot], self._live[node]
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
        self._waited = dict(self._waiting)

    def _leave_kernel(self, node: Node, _: _Slots, incoming: _Slots) -> None:
        if self.is_paused:
            return
        self.inside, self._sent = None, {}  # it may have written to anything
        live = self._live[node]
        for before, gradient in zip(live.given, incoming, strict=False):
            if before is not None and gradient is not None and (memory := address(gradient)):
                victims = [edge for edge, held in self._waited.items() if held == memory]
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
