"""Records what the live step did: its forward calls, its backward passes, and the gradient that they left."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.autograd.graph import Node, get_gradient_edge

from gradwatch.pytorch import graph, private
from gradwatch.pytorch.ambient import Modes, torch_stream_position
from gradwatch.pytorch.snapshot import Snapshot, equal
from gradwatch.pytorch.window import Entry, Forward, InnerBackward, Resets, Step, Window

Arrivals = dict[Forward, dict[int, Tensor]]


@dataclass(frozen=True)
class _Mark:
    """Left on the graph at a watched output. Only the graph refers to it, so an unused loss frees its snapshot."""

    forward: Forward
    index: int
    hooks: Mapping[int, object]
    hook_count: int


class Recorder:
    def __init__(
        self,
        model: nn.Module,
        parameters: Mapping[str, Tensor],
        timing: Callable[[], AbstractContextManager[object]] = nullcontext,
        distributed: bool = False,
    ) -> None:
        self.window = Window()
        self._model, self._parameters, self._timing, self._distributed = model, parameters, timing, distributed
        self._open: Forward | None = None
        self._latest: Snapshot | None = None
        self._updated = False
        self._listening = ExitStack()
        self._listening.enter_context(private.engine.heard_by(private.engine_listener(self._on_backward)))

    def close(self) -> None:
        self._listening.close()
        self.window, self._latest = Window(), None

    @contextmanager
    def _recording(self) -> Iterator[None]:
        """A failure here costs the check, not the step."""
        try:
            with self._timing(), private.without_function_modes():
                yield
        except Exception as error:
            self.window = Window(failure=error.with_traceback(None))

    def open(self, step: Step, batch: Any, snapshot: Snapshot | None = None) -> None:
        """A forward call begins."""
        if not self.window.failure:
            with self._recording():
                self._latest = snapshot or Snapshot([self._model, batch, step.function, *step.roots], self._latest)
                self._open = Forward(step, batch, self._latest, Modes.current())

    def finish(self, result: Any) -> None:
        """It has returned `result`, or None if it raised."""
        forward, self._open = self._open, None
        if forward is None:
            return
        with self._recording():
            outputs = forward.step.outputs(result)
            forward.outputs = [output.detach().clone() for output in outputs]
            forward.stream_position = torch_stream_position() if outputs else forward.stream_position
            for index, output in enumerate(outputs):
                if output.grad_fn is not None:
                    hooks = private.hook_table(output)
                    graph.notes_on(output.grad_fn)[self._key(output.output_nr)] = _Mark(
                        forward, index, hooks, len(hooks)
                    )

    def _key(self, output_number: int) -> str:
        return f"gradwatch {id(self)} {output_number}"

    def _mark(self, node: Node | None, output_number: int) -> _Mark | None:
        return None if node is None else graph.notes_on(node).get(self._key(output_number))

    def begin_update(self) -> None:
        self._updated = True
        if self._open:
            self._open.updates.append({})

    def end_update(self, parameters: Sequence[Tensor]) -> None:
        if self._open and self._open.updates:
            with self._recording():
                self._open.updates[-1].update({id(each): each.detach().clone() for each in parameters})

    def _on_backward(self, proceed: Callable[..., Any], roots: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        if private.in_backward() or self.window.failure or not kwargs.get("accumulate_grad"):
            return proceed(roots, *args, **kwargs)
        resets, arrivals, local = Resets(), Arrivals(), Resets()
        with ExitStack() as hooks:
            with self._recording():
                resets = self._find_resets()
                self._follow(roots, args[0], arrivals, hooks)
                self.window.outside |= bool(args[3]) and not self._open  # backward(inputs=...)
                if self._distributed:
                    self._keep_local_gradients(local, hooks)
            result = proceed(roots, *args, **kwargs)
        if not self.window.failure:
            with self._recording():
                self._add_entries(roots, resets, arrivals)
                held = {**self.window.gradients, **resets, **local} if self._distributed else self._copy_gradients()
                self.window.gradients = {name: each for name, each in held.items() if each is not None}
        return result

    def _copy_gradients(self) -> Resets:
        return {name: p.grad.detach().clone() for name, p in self._parameters.items() if p.grad is not None}

    def _keep_local_gradients(self, local: Resets, hooks: ExitStack) -> None:
        """These hooks run just before DDP's own, and so see this rank's gradient before it is averaged."""

        def keep(name: str, parameter: Any) -> None:
            with self._recording():
                local[name] = parameter.grad.detach().clone()

        for name, parameter in self._parameters.items():
            if parameter.requires_grad:
                hooks.callback(parameter.register_post_accumulate_grad_hook(partial(keep, name)).remove)

    def _find_resets(self) -> Resets:
        held = {name: parameter.grad for name, parameter in self._parameters.items()}
        continues = bool(self._open and self._open.backwards)
        if not continues and (self._updated or all(gradient is None for gradient in held.values())):
            self.window = Window()
        self._updated = False
        window, resets = self.window, Resets()
        for name, gradient in held.items():
            left = window.gradients.get(name)
            if gradient is None or not gradient.to_dense().any():
                window.leftovers.discard(name)
                resets[name] = None
            elif not equal(left, gradient):
                resets[name] = gradient.detach().clone()
                if not window.entries:
                    window.leftovers.add(name)
        return resets

    def _follow(self, roots: Sequence[Any], factors: Sequence[Tensor], arrivals: Arrivals, hooks: ExitStack) -> None:
        """Arranges to read the gradient that reaches each watched output from outside, and notes any other."""
        window = self.window

        def arrive(mark: _Mark, gradient: Tensor | None) -> None:
            if gradient is not None:
                with self._recording():
                    sums = arrivals.setdefault(mark.forward, {})
                    sums[mark.index] = gradient.detach() + sums.get(mark.index, 0)
                    window.outside |= len(mark.hooks) != mark.hook_count

        edges = [get_gradient_edge(root) if isinstance(root, Tensor) else root for root in roots]
        nodes = list(graph.walk(edge.node for edge in edges))
        window.compiled |= any(map(private.is_compiled_node, nodes))
        window.outside |= any(map(private.has_post_accumulate_hooks, self._parameters.values()))
        foreign: list[Node] = []
        if not self._open:
            marks = [self._mark(edge.node, edge.output_nr) for edge in edges]
            for mark, factor in zip(marks, factors, strict=True):
                if mark:
                    arrive(mark, factor)
            starts = [edge.node for edge, mark in zip(edges, marks, strict=True) if not mark]
            foreign += graph.walk(starts, stops=self._mark)
            for node in foreign:
                for slot, edge in enumerate(node.next_functions):
                    if mark := self._mark(*edge):
                        handle = node.register_hook(lambda sent, _, mark=mark, slot=slot: arrive(mark, sent[slot]))
                        hooks.callback(handle.remove)
        forwards = {each.forward for node in nodes for each in graph.notes_on(node).values() if type(each) is _Mark}
        brought_in = {tensor.grad_fn for each in forwards | {self._open} if each for tensor in each.snapshot.tensors}
        earlier = list(graph.walk(node for node in nodes if node in brought_in))
        own = set(map(id, self._parameters.values()))
        window.outside |= any(id(leaf) in own for leaf in graph.leaves(foreign + earlier))
        window.outside |= any(map(private.is_checkpoint_node, foreign + earlier))

    def _add_entries(self, roots: Sequence[Any], resets: Resets, arrivals: Arrivals) -> None:
        entries = self.window.entries
        if self._open:
            if not self._open.backwards:
                entries.append(Entry(self._open))
            self._open.backwards.append(InnerBackward(resets, [root.detach().clone() for root in roots]))
            self._open.stream_position = torch_stream_position()
        for forward, factors in sorted(arrivals.items(), key=lambda item: item[0].number):
            if entries and entries[-1].forward is forward and not entries[-1].factors:
                entries.pop()
            entries.append(Entry(forward, factors, resets))
            resets = {}
