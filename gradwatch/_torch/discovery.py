"""For `gradwatch run`: finds what a script trains, through its optimizers or its backward passes, and watches it."""

import os
import threading
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, distributed, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.data import get_worker_info

from gradwatch._core.errors import NotCheckable
from gradwatch._core.patch import patch
from gradwatch._core.replaying import is_replaying
from gradwatch._core.runs import Origin, Run, Runs
from gradwatch._torch import private
from gradwatch._torch.by_hand import ByHand, HandUpdates
from gradwatch._torch.capture.intercept import is_own_work
from gradwatch._torch.capture.steps import innermost
from gradwatch._torch.engines.table import layout_of
from gradwatch._torch.loop import TorchWatch
from gradwatch._torch.model import parameters_of
from gradwatch._torch.owners import Names, all_parameters, roots_of
from gradwatch._torch.tensors import distinct

TorchRun = Run[TorchWatch]

_NO_UPDATE = (
    "the script ran backward passes, but no optimizer stepped and no weight changed in place between them. "
    "To check one gradient, call gradwatch.check."
)


class Discovery:
    """A watch starts as its first optimizer is made, so that the first step is recorded too."""

    def __init__(self, runs: Runs) -> None:
        self._runs = runs
        self._run_of: weakref.WeakKeyDictionary[Optimizer, TorchRun] = weakref.WeakKeyDictionary()
        self._names: weakref.WeakKeyDictionary[TorchRun, Names] = weakref.WeakKeyDictionary()
        self._by_hand: weakref.WeakSet[TorchRun] = weakref.WeakSet()
        self._refused: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._hand_updates = HandUpdates()
        self._updates = 0
        self._is_stepping = False
        self._is_in_backward = False
        patch(Optimizer, "__init__", self._on_init)
        register_optimizer_step_pre_hook(torch.compiler.disable(self._before_step))
        register_optimizer_step_post_hook(torch.compiler.disable(self._after_step))
        if place := private.locate(private.ENGINE):
            patch(*place, torch.compiler.disable(self.around_backward), private.keep_out_of_dynamo)

    @property
    def _open(self) -> list[TorchRun]:
        return [cast(TorchRun, run) for run in self._runs.open if isinstance(run.watch, TorchWatch)]

    def _on_init(self, proceed: Callable[..., None], optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        proceed(optimizer, *args, **kwargs)
        self.on_optimizer(optimizer)

    def on_optimizer(self, optimizer: Optimizer) -> None:
        is_rank_unknown = os.environ.get("WORLD_SIZE", "1") != "1" and not distributed.is_initialized()
        if _is_the_scripts() and not is_rank_unknown:
            with self._runs.guard():
                self._place(optimizer)

    def _before_step(self, optimizer: Optimizer, *_: Any) -> None:
        """No global hook may come or go here, since torch is going through them."""
        if _is_the_scripts():
            self._is_stepping = True
            with self._runs.guard():
                if (run := self._run_of.get(optimizer)) in self._runs.open:
                    self._note_step(run, optimizer)

    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        """Finds one that was unpickled, made before the process group, or whose run was thought to be over."""
        if _is_the_scripts():
            self._is_stepping = False
            with self._runs.guard():
                self._hand_updates.note_update()
                if self._run_of.get(optimizer) not in self._runs.open and optimizer not in self._refused:
                    self._note_step(self._place(optimizer, has_stepped=True), optimizer)

    def _note_step(self, run: TorchRun, optimizer: Optimizer) -> None:
        run.thread = threading.current_thread()
        if run.has_stepped[optimizer]:
            return
        run.has_stepped[optimizer] = True
        run.watch.adopt(optimizer)  # it cannot find one by itself inside compiled code
        self._runs.open_logs(run)
        for other in [each for each, has_stepped in run.has_stepped.items() if not has_stepped]:
            if optimizer in innermost(other):  # a wrapper such as SAM, whose own `step` may never be called
                run.has_stepped[other] = True

    def around_backward(self, proceed: Callable[..., Any], roots: Any, *args: Any, **kwargs: Any) -> Any:
        if not _is_the_scripts() or self._is_stepping or self._is_in_backward or private.is_tracing():
            return proceed(roots, *args, **kwargs)
        trained: list[Tensor] = []
        with self._runs.guard():
            trained = self._before_backward(roots)
        self._runs.note_backward(self._hand_updates.idle_passes)
        try:
            self._is_in_backward = True
            result = proceed(roots, *args, **kwargs)
        finally:
            self._is_in_backward = False
        if trained:
            with self._runs.guard():
                self._watch_by_hand(trained)
        return result

    def _before_backward(self, roots: Sequence[Any]) -> list[Tensor]:
        """Returns the weights, once it is known that the loop updates them by hand."""
        runs = self._open
        if not runs:
            self._runs.explain(_NO_UPDATE)
        for run in runs:
            if run.thread is threading.current_thread():
                self._runs.open_logs(run)
        if (updates := sum(run.updates for run in runs)) != self._updates:
            self._updates = updates
            self._hand_updates.note_update()
        weights = self._hand_updates.note_pass(roots, has_optimizer=any(run.has_stepped for run in runs))
        if not weights and runs and runs[-1] in self._by_hand:
            return self._hand_updates.newcomers(roots, runs[-1].watch)
        return weights

    def _place(self, optimizer: Optimizer, has_stepped: bool = False) -> TorchRun:
        self._refused.add(optimizer)  # unless all goes well: a search at every step would be slow
        parameters = self._weights_behind(optimizer)
        origin = _origin(parameters)
        run = self._run_to_join(parameters, origin)
        if run is None:
            run = self._start(parameters, origin)
            run.watch.begin(int(has_stepped))
        else:
            self._add(run, parameters, origin)
        run.watch.expect(optimizer)
        run.has_stepped[optimizer] = False
        self._run_of[optimizer] = run
        self._refused.remove(optimizer)
        return run

    def _weights_behind(self, optimizer: Optimizer) -> list[Tensor]:
        """The modules' parameters, where it holds an engine's copies of them."""
        held = parameters_of(optimizer)
        stack = _origin(()).stack
        if any(stack in run.stacks and not run.watch.model.layouts for run in self._open):
            return held  # an inner loop may make one at each step, and the search is slow
        with private.without_function_modes():
            layout = layout_of(optimizer, held, all_parameters)
        parts = layout.parts if layout else []
        copies = {id(part.held) for part in parts}
        return distinct([*(part.weight for part in parts), *(each for each in held if id(each) not in copies)])

    def _run_to_join(self, parameters: list[Tensor], origin: Origin) -> TorchRun | None:
        """Finishes the run that these parameters take over from."""
        holders = [run for run in self._open if _holds_any(run, parameters)]
        run = next(iter(holders), None) or self._latest_run()
        if run is None:
            return None
        is_over = run in self._by_hand or (not holders and run.is_followed_by(origin))
        if is_over and (not run.log_dir or self._runs.has_room()):
            self._runs.finish(run)
            return None
        return run

    def _latest_run(self) -> TorchRun | None:
        """Not one that another thread is still training."""
        own = [run for run in self._open if run.thread is threading.current_thread() or not run.thread.is_alive()]
        return own[-1] if own else None

    def _watch_by_hand(self, weights: list[Tensor]) -> None:
        origin = _origin(weights)
        run = self._latest_run()
        if run and run in self._by_hand:
            is_over = origin.stack == run.origin.stack or not run.watch.model.parameters()
            if _holds_any(run, weights) or not (is_over and self._runs.has_room()):
                self._add(run, weights, origin)
                return
            self._runs.finish(run)
        elif run and not run.updates:  # its optimizer only zeroes the gradients
            self._runs.discard(run)
        elif not self._runs.has_room():
            return
        run = self._start(weights, origin)
        ByHand(run.watch)
        run.watch.begin(self._hand_updates.idle_passes)
        self._by_hand.add(run)

    def _start(self, parameters: list[Tensor], origin: Origin) -> TorchRun:
        roots = roots_of(parameters)
        names = Names()
        module = roots[0] if len(roots) == 1 else nn.Module()
        loose = names.of_loose_tensors(parameters, roots)
        make = partial(TorchWatch, module, [], self._runs.options, counts_steps=True, names=loose)
        try:
            run = self._runs.start(make, origin)
        except ValueError as error:  # params= matches nothing
            raise NotCheckable(str(error)) from error
        self._names[run] = names
        if len(roots) > 1:
            for root in roots:
                run.watch.model.add(root, names.of_module(root))
        return run

    def _add(self, run: TorchRun, parameters: list[Tensor], origin: Origin) -> None:
        model = run.watch.model
        known = set(map(id, model.parameters().values()))
        is_repeat = origin.stack in run.stacks and bool(run.updates)
        new = [each for each in parameters if id(each) not in known]
        roots = roots_of(new, are_young=is_repeat)
        for position, root in enumerate(roots):
            model.add(root, self._names[run].of_module(root, (origin.stack, position), replaces=is_repeat))
        if not is_repeat:  # the model would keep each of them for good
            for name, tensor in self._names[run].of_loose_tensors(new, roots).items():
                model.add_parameter(name, tensor)
        run.stacks.add(origin.stack)


def _is_the_scripts() -> bool:
    return not (is_replaying() or is_own_work() or get_worker_info())


def _origin(parameters: Sequence[Tensor]) -> Origin:
    with private.without_function_modes():
        return Origin.here(tuple(None if nn.parameter.is_lazy(each) else each.shape for each in parameters))


def _holds_any(run: TorchRun, parameters: Sequence[Tensor]) -> bool:
    return not set(map(id, run.watch.model.parameters().values())).isdisjoint(map(id, parameters))
