"""The recorder: it listens to the live step, and hands over a `Recording` as each backward pass ends."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from gradwatch._core.errors import contain, is_out_of_memory
from gradwatch._core.records import Notice
from gradwatch._torch import devices, operators, private
from gradwatch._torch.aten.judge import Judge
from gradwatch._torch.capture import derivatives, wrappers
from gradwatch._torch.capture.autocast_cache import CastCache
from gradwatch._torch.capture.backward import LivePass
from gradwatch._torch.capture.dispatch import KernelObserver, observe_with
from gradwatch._torch.capture.intercept import Function, Listener, has_users_modes, unheard
from gradwatch._torch.capture.kernels import TRANSFORM, KernelCall, add_fingerprints
from gradwatch._torch.capture.nodes import Nodes, Started
from gradwatch._torch.capture.observers import has_global_module_hooks
from gradwatch._torch.capture.regions import COMPILE, RegionCall, alters_gradients
from gradwatch._torch.capture.samples import Sampler
from gradwatch._torch.capture.stretch import Stretch
from gradwatch._torch.distributed.crossings import Crossing, Crossings
from gradwatch._torch.distributed.tangents import UNSEEN_WORK
from gradwatch._torch.distributed.unseen import UnseenCollectives
from gradwatch._torch.engines import table
from gradwatch._torch.model import Model
from gradwatch._torch.operators import Operator
from gradwatch._torch.recipe.objective import Objective
from gradwatch._torch.recording import Kind, Leak, Node, Recording
from gradwatch._torch.tensors import distinct, is_ordinary, is_recordable, tensors_in

# What cannot be timed from inside: an operator's way through the mode, and lifting the patches for compiled code.
SECONDS_TO_HEAR = 1e-5
SECONDS_FOR_REGION = 3e-4


@dataclass
class _Pending:
    tensors: list[Tensor]
    started: Started | None = None
    observer: KernelObserver | None = None
    leaks: tuple[Leak, ...] = ()
    flat: Tensor | None = None
    """A flat parameter of FSDP's that is being split."""


@dataclass(frozen=True)
class Scope:
    """What a recorder keeps, and who judges the kernels."""

    judge: Judge | None = None
    sampler: Sampler | None = None
    complete: bool = True
    most_bytes: float = math.inf
    """Of a complete recording. Beyond that, or beyond a share of the free memory, only the samples stay."""
    objective: Objective | None = None
    crossings: Crossings | None = None
    """With several ranks."""


class Recorder(Listener):
    """A failure in here costs the recording, never the step."""

    def __init__(
        self, model: Model, on_pass: Callable[[Recording], object], report: Callable[[Notice], object], scope: Scope
    ) -> None:
        self.nodes = Nodes(model, scope.sampler, scope.complete, scope.most_bytes)
        self.casts = CastCache()
        self.collectives = UnseenCollectives(self.nodes) if scope.crossings else None
        self.nodes.measures_arrivals = scope.crossings is not None
        self._after_pass: list[Callable[[], None]] = []
        self.with_hidden_parameters: list[Node] = []
        self.seconds = 0.0
        self.failed = False
        self.over_budget = False
        self.has_derivative = False
        self.patience = math.inf
        """The seconds that it may spend in a stretch which leads to no backward pass, such as a rollout."""
        self.gave_up = False
        self._stretch = Stretch()
        self._most_wasted = 0.0
        self._model = model
        self._on_pass = on_pass
        self._report = report
        self._scope = scope
        self._kernel: KernelCall | None = None
        self._region: RegionCall | None = None
        self._region_seconds = 0.0
        self._pass: LivePass | None = None
        self._outside_region: list[Any] = []
        self._busy = False
        self._lock = threading.RLock()  # each device runs its part of a backward pass on a thread of its own

    @property
    def paused(self) -> bool:
        return devices.is_capturing()

    @property
    def wasted(self) -> float:
        """The most seconds spent between two backward passes, or since the last, on operators that led to none."""
        return max(self._most_wasted, self._stretch.wasted())

    def _stands_aside(self) -> bool:
        """In a graph's capture, in a trace and in its own work, where a call is no part of the step."""
        return self.paused or self._busy or private.is_tracing()

    def open(self, on_top: bool = False) -> None:
        self.nodes.autograd.begin()
        super().open(on_top)

    def finish(self) -> None:
        self.close()
        self.nodes.release()

    def _guard(self, work: Callable[..., Any], *args: Any, modes: bool = False) -> Any:
        """`modes` leaves torch's modes working, for work that opens listeners of its own."""
        with self._lock:
            if self.failed or self._busy:
                return None
            start = time.perf_counter() - devices.Waits.seconds
            self._busy = True
            try:
                if modes:
                    return work(*args)
                with private.without_function_modes(), private.without_dispatch_modes():
                    return work(*args)
            except Exception as error:
                self._give_up_values()
                self.failed = not is_out_of_memory(error)
                contain(error, private.RECORDING, self._report)
            finally:
                if self.nodes.snapshots.is_over:
                    self._give_up_values()
                self._busy = False
                self._charge(time.perf_counter() - devices.Waits.seconds - start)
        return None

    def _charge(self, seconds: float) -> None:
        self.seconds += seconds
        self._stretch.seconds += seconds

    def _give_up_if_hopeless(self) -> None:
        """Only between calls, where all that has been spent is attributed."""
        if self._stretch.is_hopeless(self.patience):
            self.gave_up = True
            self.close()

    def _give_up_values(self) -> None:
        self.over_budget = True
        self.nodes.drop_values()
        if self._pass:
            self._pass.drop_gradients()

    def on_operator(self, proceed: Function, operator: Operator, function: Function, args: Any, kwargs: Any) -> Any:
        result = self._run_operator(partial(proceed, *args, **kwargs), operator, function, args, kwargs)
        if self._scope.objective and self.is_open and not (self._busy or self._kernel or self.paused):
            self._scope.objective.on_operator(self.nodes, self._guard, operator, args, kwargs, result)
        return result

    def _run_operator(
        self, live: Callable[[], Any], operator: Operator, function: Function, args: Any, kwargs: Any
    ) -> Any:
        if self._busy:
            return live()
        self._charge(SECONDS_TO_HEAR)
        if self._stretch.seconds > self.patience and not (self._kernel or self._pass):
            self._give_up_if_hopeless()
        if not self.is_open or self._is_irrelevant(operator, kwargs) or self.paused:
            return live()
        if operator.hand_written and self._kernel is None:
            return self._record_kernel(live, operator.name, function, (args, kwargs))
        if operator.family == "matmul" and self._kernel is None and (wrapper := self._guard(_wrapper_among, args)):
            return self._record_kernel(live, f"{wrapper}::{operator.name}", function, (args, kwargs))
        return self._record(operator, function, args, kwargs, live)

    def _is_irrelevant(self, operator: Operator, kwargs: Any) -> bool:
        """Whether it can neither make a gradient nor change a value that has been recorded."""
        if operator.passive:
            return operator.name != "register_hook"
        if torch.is_grad_enabled() or self._kernel or self.casts.rewritten:
            return False
        may_write = operator.writes or operator.hand_written or operator.communicates or operator.exposes_memory
        return not (may_write or "out" in kwargs or kwargs.get("inplace"))

    def _record(self, operator: Operator, function: Function, args: Any, kwargs: Any, live: Callable[[], Any]) -> Any:
        spent = self._stretch.seconds
        pending: _Pending | None = self._guard(self._before, operator, function, args, kwargs)
        crossing = pending.started.node.crossing if pending and pending.started else None
        modes = observe_with(pending.observer if pending else None, crossing and crossing.tangents)
        try:
            result = live()
        except torch.OutOfMemoryError:
            if not (self.nodes.complete and pending) or operator.writes or operator.random:
                raise
            self._give_up_values()
            result = live()
        finally:
            if modes or crossing or (pending and pending.observer):
                private.set_dispatch_modes(modes)
        if pending:
            self._guard(self._after, operator, pending, result)
            if pending.started and not self._kernel:
                self._stretch.attribute(pending.started.node, self._stretch.seconds - spent)
        if self.casts.rewritten and not operator.random and not operator.writes:
            self._guard(self.casts.compare, self.nodes, operator, function, args, kwargs, result)
        return result

    def _before(self, operator: Operator, function: Function, args: Any, kwargs: Any) -> _Pending | None:
        nodes = self.nodes
        tensors = distinct(tensors_in((args, kwargs)))
        if operator.name == "register_hook":
            self._note_hook(*args, **kwargs)
            return None
        if operator.name == "split" and args and table.is_flat(args[0]):
            return _Pending(tensors, flat=args[0])
        written = operators.written_by(operator, args, kwargs)
        if self._kernel:
            records = self._kernel.see(operator, tensors)
        else:
            records = _joins_graph(operator, tensors)
            if self.collectives and _is_outside_autograd(operator) and not private.in_backward():
                self.collectives.note(operator, function, args, kwargs)
        if private.is_tracing():
            return _Pending(tensors) if self._kernel else None
        if operator.communicates and self._pass and self._pass.inside and self._pass.inside.kernel:
            self._pass.inside.kernel.communicates = True
        started = None
        if records and len(written) < 2 and all(map(is_recordable, tensors)):
            node = nodes.new(Kind.OPERATOR, operator)
            node.opaque = len(tensors) >= operator.unobserved_from
            started = nodes.start(node, function, (args, kwargs), tensors, next(iter(written), None))
            if node.is_distributed and not (written or node.opaque):
                self._start_crossing(node, started.inputs)
        self._note_writes(operator, tensors, written)
        leaks = nodes.leaks.among(operator, tensors) if torch.is_grad_enabled() else ()
        if started is None:
            return _Pending(tensors, leaks=leaks) if self._kernel or leaks else None
        started.node.leaks = leaks
        return _Pending(tensors, started, self._observer(started.node, args, kwargs))

    def _note_writes(self, operator: Operator, tensors: list[Tensor], written: list[Tensor]) -> None:
        """A collective, or whoever is given a tensor's memory, may write to any of `tensors`."""
        if written:
            self.nodes.snapshots.before_write(written)
            if not (written[0].requires_grad or self._kernel):
                self.nodes.edits.note_writes(written)
            self.casts.note_writes(written)
        elif operator.communicates or operator.lends_memory:
            self.nodes.snapshots.before_write(tensors)

    def _start_crossing(self, node: Node, inputs: list[Tensor]) -> None:
        if self._scope.crossings and any(node.sources) and not _is_recomputed():
            node.crossing = self._scope.crossings.start(node, inputs, self._guard)

    def _observer(self, node: Node, args: Any, kwargs: Any) -> KernelObserver | None:
        may_draw = operators.may_draw(node.operator, args, kwargs)
        if may_draw and (node.inputs is not None or node.sample):
            node.draws = []
            node.random_states = {
                each: devices.generator(each).get_state() for each in set(node.devices) - {devices.CPU}
            }
        judge = None if self._kernel or node.opaque else self._scope.judge
        return KernelObserver(self._guard, judge, node) if judge or may_draw else None

    def _after(self, operator: Operator, pending: _Pending, result: Any) -> None:
        if pending.flat is not None:
            self.nodes.autograd.name_pieces(pending.flat, result)
        elif self._kernel:
            self._kernel.saw(operator, pending.tensors, result)
        elif self._pass and self._pass.inside and torch.is_grad_enabled():
            enclosing = self._pass.live(self._pass.inside)
            add_fingerprints(enclosing.recomputed, self.nodes, operator, pending.tensors, result)
            if pending.started:
                node = pending.started.node
                enclosing.remade[operator.name, node.site] = node
        if pending.leaks:
            self.nodes.leaks.mark(result, pending.leaks)
        if pending.started and (self.nodes.body is not None) == (self._kernel is not None):
            self.nodes.finish(pending.started, result)

    def _note_hook(self, tensor: Tensor, hook: Callable[..., Any]) -> None:
        if not private.is_tracing() and not tensor.is_leaf and (edge := self.nodes.autograd.of(tensor)):
            edge[0].hooks[edge[1]] = self.nodes.site()
            if edge[0].region:
                edge[0].region.hooks[edge[1]] = hook

    def on_kernel(self, proceed: Function, kernel: Any, args: Any, kwargs: Any) -> Any:
        if self._stands_aside():
            return proceed(*args, **kwargs)
        if self._kernel:
            self._guard(self._kernel.see, Operator("kernel", hand_written=True), tensors_in((args, kwargs)))
            return proceed(*args, **kwargs)
        if isinstance(kernel, torch._C.ScriptFunction | torch._C.ScriptMethod):
            return self._record_script(proceed, kernel, args, kwargs)
        return self._record_kernel(partial(proceed, *args, **kwargs), TRANSFORM, kernel, (args, kwargs))

    def on_function(self, proceed: Callable[[], Any], context: Any, args: Any, has_grad: bool) -> Any:
        if self._stands_aside():
            if self._kernel:
                self._kernel.kernel.detaches = True  # a Function inside a transform may alter the gradient
            return proceed()
        if self._kernel:
            self._guard(self._kernel.see, Operator("kernel", hand_written=True), tensors_in(args))
            return proceed()
        custom: Any = private.function_of(context)
        name = COMPILE if custom.__name__ == private.COMPILED_GRAPH else custom.__name__
        return self._record_kernel(proceed, name, custom.apply, (args, {}), context, has_grad)

    def _record_script(self, proceed: Function, script: Any, args: Any, kwargs: Any) -> Any:
        """TorchScript runs no Python, so it is an operator like torch's own, except that it may detach."""
        lowered = self._guard(derivatives.lower_script, script, args, kwargs) if torch.is_grad_enabled() else None
        if lowered is None:
            return proceed(*args, **kwargs)
        operator, function, inputs = lowered
        return self._record(operator, function, inputs, {}, lambda: proceed(*args, **kwargs))

    def _record_kernel(
        self,
        proceed: Callable[[], Any],
        name: str,
        function: Any,
        arguments: Any,
        context: Any = None,
        has_grad: bool = False,
    ) -> Any:
        """A Function has a `context`, and its forward pass `has_grad` only from outside."""
        custom = None if context is None else private.function_of(context)
        has_grad |= torch.is_grad_enabled()
        spent = self._stretch.seconds
        call: KernelCall | None = self._guard(self._enter_kernel, name, function, custom, arguments, has_grad)
        if call is None:
            return proceed()
        try:
            self._kernel = call
            with _carrying(call.node.crossing):
                result = proceed()
            self._guard(call.finish, result, context)
        finally:
            self._kernel = None
            call.abandon()
        self._stretch.attribute(call.node, self._stretch.seconds - spent)
        if call.kernel.hidden:
            self.with_hidden_parameters.append(call.node)
        return result

    def _enter_kernel(
        self, name: str, function: Any, custom: type | None, arguments: Any, has_grad: bool
    ) -> KernelCall | None:
        tensors = tensors_in(arguments)
        others = [each for each in tensors if wrappers.contents_of(each) is None]
        if private.is_tracing() or not all(map(is_recordable if custom else is_ordinary, others)):
            return None
        if not has_grad:
            self.nodes.snapshots.before_write(each for each in tensors if not each.requires_grad)
            return None
        operator = Operator(name, hand_written=True)
        if self._region:
            node = self.nodes.new(Kind.KERNEL, operator, self._region.node.site, self._region.node.key)
        else:
            node = self.nodes.new(Kind.KERNEL, operator)
        call = KernelCall(self.nodes, node, function, arguments, custom)
        if name == COMPILE:
            call.kernel.is_graph = True
            call.kernel.detaches = alters_gradients(private.running_graph())
        elif custom and not (call.kernel.takes_code or table.is_engines_hook(custom)):
            self._start_crossing(node, call.inputs)
        if self._region:
            self._region.graphs.append(node)
        return call

    def enter_region(self, frame: FrameType) -> None:
        self._outside_region = observe_with(None)
        if self._kernel and (crossing := self._kernel.node.crossing):
            crossing.tangents.give_up(UNSEEN_WORK)
            private.set_dispatch_modes([mode for mode in private.dispatch_modes() if mode is not crossing.tangents])
        self.nodes.snapshots.copies_all = True
        spent = self._stretch.seconds
        self._charge(SECONDS_FOR_REGION)
        if self._kernel:
            self._kernel.kernel.plain = False
        elif not (self._stands_aside() or _is_recomputed()) and torch.is_grad_enabled():
            # The user's modes and global hooks are compiled into the graph, and must not see a second run.
            recorder = None if has_users_modes() or has_global_module_hooks() else self._for_eager_run
            with unheard():
                self._region = self._guard(RegionCall, self.nodes, self._model, frame, recorder, modes=True)
        self._region_seconds = self._stretch.seconds - spent

    def exit_region(self, frame: FrameType) -> None:
        region = self._region
        self._region = None
        if self._outside_region:
            private.set_dispatch_modes(self._outside_region)
        if region:  # torch 2.11 keeps no result in its frame, so there the graphs are tested as kernels
            self._guard(region.finish, frame.f_locals.get("result"))
            self._stretch.attribute(next(iter(region.graphs), region.node), self._region_seconds)
        if not (self._kernel or self._pass):
            self._give_up_if_hopeless()

    def _for_eager_run(self, on_pass: Callable[[Recording], object]) -> "Recorder":
        scope = Scope(self._scope.judge, Sampler(), objective=self._scope.objective)
        return Recorder(self._model, on_pass, self._report, scope)

    def before_write(self, parameters: list[Tensor]) -> None:
        self._guard(self.nodes.snapshots.before_write, parameters)

    def before_update(self, parameters: list[Tensor]) -> None:
        """A forward pass may be waiting for its backward pass while another optimizer steps, as in a GAN."""
        self.before_write(parameters)
        self._guard(self.nodes.autograd.note_update, parameters)
        self.casts.note_writes(parameters)

    def on_backward(self, proceed: Function, roots: Any, gradients: Any, *args: Any, **kwargs: Any) -> Any:
        retains, creates_graph, targets = args[:3]
        accumulates = bool(kwargs.get("accumulate_grad"))
        outer = self._pass

        def run(engine: Function) -> Any:
            with _paused(outer):
                return engine(roots, gradients, *args, **kwargs)

        is_own = not (self._stands_aside() or self._kernel or table.is_dry_run())
        if is_own and creates_graph and not accumulates:
            result = run(proceed)
            self.has_derivative = True
            self._guard(derivatives.record, self.nodes, roots, gradients, targets, result)
            return result
        if outer is None:
            self._most_wasted = self.wasted
        live: LivePass | None = self._guard(self._begin_pass, roots, gradients, targets) if is_own else None
        if live is None:
            return run(proceed)
        if objective := self._scope.objective:
            live.recording.objective = objective
            proceed = partial(objective.on_backward, self.nodes, self._guard, proceed)
        with self._following(live):
            result = run(proceed)
        with unheard():
            self._hand_over(live, None if accumulates else result, retains)
            if outer is None:
                self.nodes.end_pass()
                self._stretch = Stretch()
        while outer is None and self._after_pass:
            self._after_pass.pop()()
        return result

    def _begin_pass(self, roots: Any, gradients: Any, targets: Any) -> LivePass | None:
        if not all(map(is_recordable, tensors_in([roots, gradients]))):
            return None
        if self.collectives:
            self.collectives.note_roots(tensors_in(roots))
        return LivePass(self.nodes, self._model, self._guard, self._scope.judge, roots, gradients, targets, self._pass)

    @contextmanager
    def _following(self, live: LivePass) -> Iterator[None]:
        outer = self._pass
        try:
            self._pass = live
            yield
        except BaseException:
            live.abandon()
            raise
        finally:
            self._pass = outer
            live.close()
            if outer is None:
                self._stretch = Stretch()

    def after_pass(self, work: Callable[[], None]) -> None:
        """Once the pass that is running has been handed over."""
        if self._pass:
            self._after_pass.append(work)
        else:
            work()

    def _hand_over(self, live: LivePass, results: Any, retains: bool) -> None:
        if self._scope.judge:
            with devices.NO_AUTOCAST.entered(), torch.no_grad():
                self._guard(self._scope.judge.finish)
        if recording := self._guard(live.finish, results):
            recording.measures_crossings = self._scope.crossings is not None
            self._on_pass(recording)
        if not retains:
            for node in live.recording.nodes:
                node.release()


@contextmanager
def _paused(outer: LivePass | None) -> Iterator[None]:
    """A pass inside another may reach the same parameters, and the outer one's hooks must not count that."""
    if outer is None:
        yield
        return
    was_paused = outer.is_paused
    outer.is_paused = True
    try:
        yield
    finally:
        outer.is_paused = was_paused


def _is_recomputed() -> bool:
    """Non-reentrant checkpointing runs a block again only for its saved tensors."""
    return private.in_backward() and private.saved_tensor_hook() is not None


def _is_outside_autograd(operator: Operator) -> bool:
    return operator.communicates and not operator.name.startswith("_c10d_functional")


def _joins_graph(operator: Operator, tensors: list[Tensor]) -> bool:
    """Whether autograd will make a node for this call."""
    if _is_outside_autograd(operator) or operator.exposes_memory or operator.name == "set_data":
        return False
    return torch.is_grad_enabled() and any(each.requires_grad for each in tensors)


def _wrapper_among(args: Any) -> str | None:
    return next((type(each).__name__ for each in tensors_in(args) if wrappers.contents_of(each) is not None), None)


@contextmanager
def _carrying(crossing: Crossing | None) -> Iterator[None]:
    """Around a Function's forward pass."""
    modes = observe_with(None, crossing.tangents) if crossing else None
    try:
        yield
    finally:
        if modes is not None:
            private.set_dispatch_modes(modes)
