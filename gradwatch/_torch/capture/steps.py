"""Notices the optimizers' steps and the backward passes, on every step of the run."""

import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from itertools import chain
from types import FrameType
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from gradwatch._core.patch import patch
from gradwatch._core.replaying import is_replaying
from gradwatch._torch import private
from gradwatch._torch.capture.intercept import is_own_work, unheard
from gradwatch._torch.engines.in_backward import EarlyUpdates
from gradwatch._torch.engines.layout import Layout, Share, Wrapper
from gradwatch._torch.engines.table import is_dry_run
from gradwatch._torch.model import Model, parameters_of


class Scaler(Protocol):
    def get_scale(self) -> float: ...


class Observer(Protocol):
    model: Model

    def holds_model(self, optimizer: Optimizer) -> bool: ...

    def around_backward(self, roots: Sequence[Any], proceed: Callable[[], Any]) -> Any: ...

    def on_nested_backward(self, roots: Sequence[Any]) -> None: ...

    def on_other_thread(self) -> None:
        """A backward pass runs on another thread than the last update did."""

    def before_unscale(self, optimizer: Optimizer, scaler: Scaler) -> None: ...

    def guard(self, doing: str) -> AbstractContextManager[None]:
        """Keeps a failure of gradwatch's own out of the training."""

    def around_early_update(self, optimizer: Optimizer, is_done: bool) -> None:
        """Before and after a step inside a backward pass. One `before_update` for them all follows the pass."""

    def after_pass(self, work: Callable[[], None]) -> None:
        """Calls it once the backward pass that has just ended has been checked."""

    def before_update(self, optimizer: Optimizer | Share, scaler: Scaler | None, scaled: bool) -> bool:
        """Returns whether to drop the update. `scaled` says that the gradients still carry the loss scale."""

    def before_closure(self, optimizer: Optimizer) -> None: ...

    def abandon_update(self) -> None:
        """The optimizer's step has raised."""

    def after_update(self, optimizer: Optimizer | Share, evaluations: int) -> None:
        """`evaluations` counts the calls of its closure."""


def innermost(optimizer: Any, outer: tuple[object, ...] = ()) -> list[Optimizer]:
    """Trainers and meta-optimizers wrap the optimizers that take the step."""
    values = list(getattr(optimizer, "__dict__", {}).values())
    values += [each for value in values if type(value) in (list, tuple) and len(value) < 16 for each in value]
    # DeepSpeed's wrappers are no subclasses of torch's optimizer.
    inner = [each for each in values if isinstance(each, Optimizer) or _is_deepspeeds(each)]
    inner = [each for each in inner if not any(each is other for other in (*outer, optimizer))]
    if inner:
        return list(dict.fromkeys(chain.from_iterable(innermost(each, (*outer, optimizer)) for each in inner)))
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"expected a torch optimizer or a list of them, not {type(optimizer).__name__}")
    return [optimizer]


def _is_deepspeeds(value: object) -> bool:
    return any(kind.__name__ == "DeepSpeedOptimizer" for kind in type(value).__mro__)


class Steps:
    """Any optimizer that holds some of the model's parameters is adopted as it first steps.

    Only the optimizers keep the observer alive, so a watch that is never closed goes with its model.
    """

    def __init__(self, observer: Observer, optimizers: Iterable[Optimizer]) -> None:
        self._observer = weakref.proxy(observer)
        self._owner = weakref.ref(observer)
        self._undo = ExitStack()
        self._hooks: weakref.WeakKeyDictionary[Optimizer, _Hooks] = weakref.WeakKeyDictionary()
        self.early = EarlyUpdates()
        self._seen: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self.thread = threading.get_ident()
        """The one that trains."""
        self.in_backward = False
        self._wrappers: set[Wrapper] = set()
        self.called: set[Wrapper] = set()
        """The engines whose current step has called torch's optimizer."""
        for optimizer in optimizers:
            self.adopt(optimizer)
        self._undo.enter_context(register_optimizer_step_pre_hook(self._discover))
        self._undo.callback(patch(torch.GradScaler, "step", self._on_scaler_step))
        self._undo.callback(patch(torch.GradScaler, "unscale_", self._on_unscale))
        if place := private.locate(private.ENGINE):
            self._undo.callback(patch(*place, torch.compiler.disable(self._on_backward), private.keep_out_of_dynamo))

    @property
    def adopted(self) -> list[Any]:
        """The optimizers, or the shares that take their place."""
        found: list[Any] = [self.early.share] if self.early.share else []
        for optimizer in self._hooks:
            layout = self._observer.model.layouts.get(optimizer)
            if optimizer not in self.early.optimizers:
                found += layout.shares if layout and layout.shares else [optimizer]
        return found

    def close(self) -> None:
        self._undo.close()
        for hooks in list(self._hooks.values()):
            for handle in hooks.handles:
                handle.remove()

    def adopt(self, optimizer: Optimizer) -> None:
        self._seen.add(optimizer)
        if optimizer not in self._hooks and (owner := self._owner()):
            owner.model.add_optimizer(optimizer)
            hooks = _Hooks(self, owner)
            self._hooks[optimizer] = weakref.proxy(hooks)
            hooks.handles = [
                optimizer.register_step_pre_hook(torch.compiler.disable(hooks.before)),
                optimizer.register_step_post_hook(torch.compiler.disable(hooks.after)),
            ]

    def move_inside_other_hooks(self) -> None:
        """The user's hooks may clip gradients or project weights, which is no part of the optimizer's own step."""
        for optimizer, hooks in self._hooks.items():
            tables = private.step_hook_tables(optimizer)
            for table, handle, last in zip(tables, hooks.handles, (True, False), strict=True):
                if handle.id in table:
                    hooks.reorder(table, handle.id, last)

    def _discover(self, optimizer: Optimizer, *_: Any) -> None:
        if not (torch.compiler.is_compiling() or optimizer in self._seen or is_replaying()):
            self._seen.add(optimizer)
            if self._observer.holds_model(optimizer):
                for each in innermost(optimizer):
                    self.adopt(each)

    def _on_backward(self, proceed: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        creates_graph = len(args) > 3 and args[3] and not kwargs.get("accumulate_grad")
        if creates_graph or is_own_work() or is_dry_run():
            return proceed(*args, **kwargs)
        if self.in_backward:
            self._observer.on_nested_backward(args[0])
            return proceed(*args, **kwargs)
        if threading.get_ident() != self.thread:
            self._observer.on_other_thread()
            return proceed(*args, **kwargs)
        for hooks in self._hooks.values():
            hooks.before_backward()
        try:
            self.in_backward = True
            result = self._observer.around_backward(args[0], partial(proceed, *args, **kwargs))
        finally:
            self.in_backward = False
        if self.early.optimizers:
            self._observer.after_pass(self._end_early_updates)
        return result

    def follow_engines(self) -> None:
        """Call it as a backward pass begins."""
        model = self._observer.model
        model.find_engines()
        if not model.layouts:
            return
        for optimizer, layout in list(model.layouts.items()):
            if layout.wrapper and layout.wrapper not in self._wrappers:
                self._wrappers.add(layout.wrapper)
                on_step = partial(self._on_engine_step, weakref.ref(optimizer))
                self._undo.callback(patch(layout.wrapper.optimizer(), "step", on_step))

    def _on_engine_step(self, inner: Callable[[], Any], proceed: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """After an overflow, an engine drops the gradients and never calls torch's optimizer."""
        layout: Layout = self._observer.model.layouts[inner()]
        assert layout.wrapper is not None
        self.adopt(inner())
        with self._observer.guard("reading the engine's loss scale"):
            layout.wrapper.begin_step()
        self.called.discard(layout.wrapper)
        result = proceed(*args, **kwargs)
        if layout.wrapper not in self.called:
            for share in layout.shares:
                share.show_overflow()
                self._report(share, layout.wrapper)
        return result

    def _end_early_updates(self) -> None:
        share = None
        with self._observer.guard("following optimizers inside backward"), unheard():
            share = self.early.take(self._observer.model)
        if share:
            self._report(share, None)

    def _report(self, share: Share, scaler: Scaler | None) -> None:
        """An update that is over."""
        try:
            self._observer.before_update(share, scaler, False)
            self._observer.after_update(share, 0)
        finally:
            share.clear()

    def _hooks_of(self, scaler: torch.GradScaler, optimizer: Any) -> list[tuple[Optimizer, "_Hooks"]]:
        if is_replaying() or not scaler.is_enabled() or not isinstance(optimizer, Optimizer):
            return []
        self._discover(optimizer)
        return [(each, self._hooks[each]) for each in innermost(optimizer) if each in self._hooks]

    def _on_unscale(self, proceed: Callable[..., Any], scaler: torch.GradScaler, optimizer: Any) -> Any:
        for inner, _ in self._hooks_of(scaler, optimizer):
            self._observer.before_unscale(inner, scaler)
        return proceed(scaler, optimizer)

    def _on_scaler_step(
        self, proceed: Callable[..., Any], scaler: torch.GradScaler, optimizer: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """A scaler that skips an update never calls the optimizer, so only its own step shows that one has ended."""
        watched = self._hooks_of(scaler, optimizer)
        try:
            for _, hooks in watched:
                hooks.scaler = scaler
                hooks.has_stepped = False
            result = proceed(scaler, optimizer, *args, **kwargs)
            for inner, hooks in watched:
                if not hooks.has_stepped and len(watched) == 1:
                    self._observer.before_update(inner, scaler, False)
                    self._observer.after_update(inner, 0)
        finally:
            for _, hooks in watched:
                hooks.scaler = None
        return result


class _Hooks:
    """The observer is called once the gradients exist, which with a closure is inside the optimizer's step."""

    def __init__(self, steps: Steps, observer: Observer) -> None:
        self.handles: list[RemovableHandle] = []
        self.scaler: torch.GradScaler | None = None
        self.has_stepped = False
        self._steps = steps
        self._observer = observer
        self._hidden: list[tuple[Tensor, Tensor | None]] = []
        self._depth = 0  # a subclass that calls `super().step()` runs the hooks twice
        self._caller: FrameType | None = None
        self._evaluations = 0
        self._share: Share | None = None
        self._is_early = False
        self._reorders: list[tuple[Any, int, bool]] = []

    def reorder(self, table: Any, key: int, last: bool) -> None:
        if next(reversed(table) if last else iter(table)) != key:
            self._reorders.append((table, key, last))  # not now: torch may be going through the table

    def before_backward(self) -> None:
        self._forget_failed_step()
        while self._reorders and not self._depth:
            table, key, last = self._reorders.pop()
            table.move_to_end(key, last)

    def _forget_failed_step(self) -> None:
        """torch calls no hook when a step raises. That shows only in its frame being gone from the stack."""
        if self._depth and not any(frame is self._caller for frame in _stack()):
            self._depth = 0
            self._caller = None
            self._hidden = []
            self._observer.abandon_update()

    def before(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if is_replaying():
            return None
        if self._steps.in_backward and private.in_backward():
            self._before_early(optimizer)
            return None
        self._forget_failed_step()
        self._steps.thread = threading.get_ident()
        self.has_stepped = True
        if self._depth:
            self._depth += 1
            return None
        self._evaluations = 0
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            self._decide(optimizer)
        self._depth = 1
        self._caller = _caller_of_hooks()
        if not callable(closure):
            return None
        self._observer.before_closure(optimizer)
        evaluate = partial(self._evaluate, optimizer, closure)
        return ((args[0], evaluate, *args[2:]), kwargs) if len(args) > 1 else (args, {**kwargs, "closure": evaluate})

    def _before_early(self, optimizer: Optimizer) -> None:
        if not self._is_early:
            self._is_early = True
            with self._observer.guard("reading the gradients"), private.without_function_modes():
                self._steps.early.note(optimizer)
            self._observer.around_early_update(optimizer, is_done=False)

    def _evaluate(self, optimizer: Optimizer, closure: Callable[[], Any]) -> Any:
        result = closure()
        self._evaluations += 1
        if self._evaluations == 1:
            self._decide(optimizer)
        elif self._hidden:
            self._hide(optimizer)
        return result

    def _decide(self, optimizer: Optimizer) -> None:
        scaler: Scaler | None = self.scaler
        with self._observer.guard("looking for a training engine"):
            if layout := self._observer.model.find_engine(optimizer):
                scaler = scaler or layout.wrapper
                self._enter_engine(optimizer, layout)
        is_scaled = getattr(optimizer, "grad_scale", None) is not None
        if self._observer.before_update(self._share or optimizer, scaler, is_scaled):
            self._hide(optimizer)

    def _enter_engine(self, optimizer: Optimizer, layout: Layout) -> None:
        if layout.wrapper:
            self._steps.called.add(layout.wrapper)
        held = set(map(id, parameters_of(optimizer)))
        self._share = next((share for share in layout.shares if id(share.parts[0].held) in held), None)
        if self._share:
            with private.without_function_modes(), private.without_dispatch_modes():
                self._share.show_spans(optimizer)

    def _hide(self, optimizer: Optimizer) -> None:
        """Optimizers pass over a parameter without a gradient: no decay, no momentum, no step count."""
        self._hidden = [(parameter, parameter.grad) for parameter in parameters_of(optimizer)]
        for parameter, _ in self._hidden:
            parameter.grad = None

    def after(self, optimizer: Optimizer, *_: Any) -> None:
        if is_replaying():
            return
        if self._steps.in_backward and private.in_backward():
            self._is_early = False
            self._observer.around_early_update(optimizer, is_done=True)
            return
        self._depth = max(self._depth - 1, 0)
        if not self._depth:
            for parameter, gradient in self._hidden:
                parameter.grad = gradient
            self._hidden = []
            self._caller = None
            self._observer.after_update(self._share or optimizer, self._evaluations)
            if self._share:
                with private.without_function_modes():
                    self._share.clear()


def _caller_of_hooks() -> FrameType:
    frame = sys._getframe(1)
    while frame.f_back and str(frame.f_globals.get("__name__")).startswith(("gradwatch.", "torch._dynamo.")):
        frame = frame.f_back
    return frame


def _stack() -> Iterator[FrameType]:
    frame = sys._getframe().f_back
    while frame:
        yield frame
        frame = frame.f_back
