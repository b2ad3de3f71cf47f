"""One watched PyTorch run. A plain loop is followed through its optimizers; a trainer says where its steps begin."""

import atexit
import sys
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gradwatch._core.checks import Result
from gradwatch._core.errors import NotCheckable
from gradwatch._core.monitor import Monitor
from gradwatch._core.options import Options
from gradwatch._core.policy import Action
from gradwatch._core.records import GradientError
from gradwatch._core.replaying import is_replaying
from gradwatch._core.watch import Stop, Watch
from gradwatch._torch import devices, private
from gradwatch._torch.buffers import BufferBackup
from gradwatch._torch.capture.graphs import Graphs
from gradwatch._torch.capture.intercept import unheard
from gradwatch._torch.capture.steps import Scaler, Steps, innermost
from gradwatch._torch.checked_update import CheckedUpdate
from gradwatch._torch.checker import Checker
from gradwatch._torch.checks.sentinel import UNCHANGED_STEPS, Unoptimized
from gradwatch._torch.distributed.exchange import Exchange, current_rank
from gradwatch._torch.distributed.ranks import Ranks
from gradwatch._torch.every_step import EveryStep
from gradwatch._torch.follower_table import FOLLOWERS
from gradwatch._torch.followers import FOLLOWING, Followers
from gradwatch._torch.model import Model, parameters_of
from gradwatch._torch.replay.rerun import MicroBatch, own_copy
from gradwatch._torch.step_counter import StepCounter
from gradwatch._torch.update import LoopState, Update

Value = TypeVar("Value")
OpenMonitor = Callable[[int | None], Monitor]
LONGEST_WINDOW = 1024  # backward passes without an update
_CAPTURED = "the update was captured in a CUDA graph, whose replays gradwatch cannot see. Run some steps without it."


def watch(module: nn.Module, optimizer: Any, options: Options, open_monitor: OpenMonitor) -> "TorchWatch":
    optimizers = optimizer if isinstance(optimizer, list | tuple) else [optimizer]
    if not optimizers:
        raise ValueError("the list of optimizers is empty")
    watch = TorchWatch(module, optimizers, options, open_monitor, counts_steps=True)
    watch.begin(0)
    return watch


class TorchWatch(Watch):
    """Implements `steps.Observer`. The methods stand in the order of a step."""

    def __init__(
        self,
        module: nn.Module,
        optimizers: Sequence[Any],
        options: Options,
        open_monitor: OpenMonitor,
        counts_steps: bool = False,
        quiet: Callable[[], AbstractContextManager[object]] = nullcontext,
        names: dict[str, Tensor] | None = None,
    ) -> None:
        """Unless it `counts_steps` itself, call `begin` and `end` around each. `names` overrides the module's own."""
        self.model = Model(module, quiet)
        for name, parameter in (names or {}).items():
            self.model.add_parameter(name, parameter)
        inner = [each for optimizer in optimizers for each in innermost(optimizer)]
        selected = options.select(self.model.parameters())
        for optimizer in inner:
            self.model.add_optimizer(optimizer)
        monitor = open_monitor(current_rank())
        super().__init__(monitor)
        monitor.declare(selected)
        self.stopped = False
        self.closes_on_raise = False
        self.on_close = ExitStack()
        self._module = module
        self._counts_steps = counts_steps
        self._can_record = self._say_what_is_missing(self.model.unsupported(), inner)
        self._checker = Checker(self.model, options)
        self._unoptimized = Unoptimized()
        self._begun: int | None = None
        self._is_planned = False
        """Whether all ranks check this step."""
        self._check: CheckedUpdate | None = None
        self._open_check = self.on_close.enter_context(ExitStack())
        self._update: Update | None = None
        """While an optimizer steps."""
        buffers = BufferBackup(self.model) if options.response("nonfinite") in ("skip", "stop") else None
        self._run = LoopState(self.model, monitor, EveryStep(self.model, monitor, self._can_record), buffers)
        self._attach(inner)
        self._counter = StepCounter(map(self._label_of, self._steps.adopted))

    def _say_what_is_missing(self, unsupported: str | None, optimizers: list[Optimizer]) -> bool:
        """Returns whether a step can be recorded."""
        monitor = self._monitor
        missing = private.missing_features()
        for feature, symbol in missing.items():
            monitor.notice(f"this torch lacks {symbol}, so gradwatch does without {feature}. Upgrade gradwatch.")
        if optimizers and not any(map(self.model.is_trained_by, optimizers)):
            monitor.notice("the optimizer holds none of the model's parameters. Was it built for another copy?")
        if unsupported:
            reason = f"{unsupported} is not supported, so only the NaN sentinel runs."
            monitor.notice(reason)
            monitor.coverage.why_unchecked = reason
        if private.RECORDING in missing:
            monitor.coverage.why_unchecked = "a step cannot be recorded with this torch. Upgrade gradwatch."
        return not unsupported and private.RECORDING not in missing

    def _attach(self, optimizers: list[Optimizer]) -> None:
        monitor = self._monitor
        if monitor.rank is not None:
            weak = weakref.proxy(self)
            exchange = Exchange.of_process_group()
            self._run.ranks = Ranks(monitor, exchange, lambda step: weak._rejoin(step), lambda: weak._step)
            self.on_close.callback(self._run.ranks.detach)
            self._checker.measure_crossings(self._run.ranks.crossings)
            # Rank 0 checks what is new on its own, and must not act on that before the others have heard.
            if self._run.every_step.acts_only_at_checks:
                monitor.schedule.follows_novelty = False
        self._run.followers = Followers([kind(self.model, monitor) for kind in FOLLOWERS], monitor)
        for follower in self._run.followers.members:
            self.on_close.callback(follower.close)
        self._graphs = Graphs()
        self._steps = Steps(self, optimizers)
        for undo in (self._graphs.close, self._steps.close, self._run.every_step.norms.close):
            self.on_close.callback(undo)
        self._release = weakref.finalize(self, self.on_close.close)
        self._release.atexit = False
        self._at_exit = atexit.register(partial(_close_at_exit, weakref.ref(self), monitor))

    def expect(self, optimizer: Optimizer) -> None:
        """One that has just been made. Before the first update, the first step's check then waits for its turn."""
        self.model.add_optimizer(optimizer)
        if not self._monitor.optimizers:
            self._counter.expect(self._label_of(optimizer))

    def adopt(self, optimizer: Optimizer) -> None:
        for each in innermost(optimizer):
            self._steps.adopt(each)

    def holds_model(self, optimizer: Optimizer) -> bool:
        return not set(map(id, self.model.parameters().values())).isdisjoint(map(id, self.model.weights_in(optimizer)))

    def _label_of(self, optimizer: Optimizer) -> str:
        return self._run.every_step.label_of(optimizer, parameters_of(optimizer))

    def _fingerprints(self) -> dict[str, Any]:
        return {key: value for each in self._run.followers.members for key, value in each.state_dict().items()}

    def _expect(self, state: Mapping[str, Any]) -> None:
        if not self._closed:
            for follower in self._run.followers.members:
                follower.load_state_dict(state)

    def go_to(self, step: int) -> None:
        if self._counts_steps and self._begun is not None:
            self.begin(step)
        self._step = step

    def _rejoin(self, step: int) -> None:
        self.end()
        self._monitor.schedule.demand()
        self._step = step
        if self._counts_steps:
            self.begin(step)

    def begin(self, step: int, batch: Any = None) -> None:
        """Further calls for the same step do nothing, unless the batch's shapes make a check due."""
        if self._closed or (step == self._begun and (self._check or self._counter.has_begun or batch is None)):
            return
        if step != self._begun:
            self.end()
        self._step = step
        self._plan(batch)

    def _plan(self, batch: Any = None) -> None:
        is_due = False
        with self._monitor.guard("starting a step"):
            if self._step != self._begun:
                self._run.followers.tell("begin_step", self._step)
            shapes = None if batch is None else _shapes(batch)
            is_due = self._monitor.schedule.due(self._step, shapes) and self._can_record
            self._is_planned = is_due and self._monitor.schedule.is_planned
            if self._run.ranks:
                self._run.ranks.plan(self._step, self._is_planned)
            if self._run.buffers and self._step != self._begun:
                self._run.buffers.save()
        self._begun = self._step
        if not is_due:
            self._close_check()
        elif not self._check:
            self._start_check()

    def _start_check(self) -> None:
        self._run.every_step.wait_for_devices()
        with self._monitor.guard("preparing a check", "check"):
            self._steps.move_inside_other_hooks()
            with unheard():
                is_budgeted = not self._monitor.options.every_n_steps
                check = CheckedUpdate(self._checker, self._monitor.rare_checks_are_due, is_budgeted)
                for optimizer in self._steps.adopted:
                    if self._label_of(optimizer) in self._counter.since_backward:
                        check.follow(id(optimizer), self.model.named(parameters_of(optimizer))).start()
            check.missed_passes = self._counter.passes > 0
            check.recorder.patience = self._checker.patience
            self._open_check.callback(check.close)
            self._check = check
            check.record()

    def before_closure(self, optimizer: Optimizer) -> None:
        """Only here is it known in time whose update comes. It may be the only one, as when L-BFGS follows Adam."""
        schedule = self._monitor.schedule
        is_new = self._label_of(optimizer) not in self._monitor.optimizers
        if is_new and not self._check and self._can_record and schedule.follows_novelty and not schedule.is_overspent:
            self._start_check()

    def forward(self, loss_fn: Callable[[Any, Any], Value], batch: Any) -> Value:
        return self.micro_batch(partial(loss_fn, self._module), batch)

    def micro_batch(
        self, compute: Callable[[Any], Value], batch: Any, live: Callable[[], Value] | None = None
    ) -> Value:
        """Runs `live`, by default `compute(batch)`, and keeps what is needed to run it again."""
        live = live or partial(compute, batch)
        if self._closed or torch.compiler.is_compiling() or is_replaying():
            return live()
        if not torch.is_grad_enabled() or devices.is_capturing():
            return live()
        if self._begun == self._step or not self._counter.has_begun:
            self.begin(self._step, batch)
        reference = self._monitor.options.reference
        part = MicroBatch(compute, own_copy(batch), reference and partial(reference, self._module))
        if any(isinstance(leaf, Iterator) for leaf in (batch if type(batch) in (tuple, list) else [batch])[:8]):
            part = MicroBatch(_refuse_iterator, None, reference and _refuse_iterator)
        return self._run.every_step.run_micro_batch(part, live, self._check is not None)

    def around_backward(self, roots: Sequence[Any], proceed: Callable[[], Any]) -> Any:
        if devices.is_capturing() or self._update:  # an optimizer may evaluate its closure again
            return proceed()
        self._run.drops = False
        self._counter.count_backward()
        if self._counter.passes == LONGEST_WINDOW:
            self._say_that_nothing_steps()
            self._close_check()
        check = self._check
        with self._monitor.guard("looking at a backward pass"):
            self._steps.follow_engines()
            self._run.graphs[self._graphs.of(roots)] = check is not None and check.recorder.is_open
            self._run.followers.tell("before_backward", roots)
        if check:
            self._follow_gradients(check, check.before_backward)
        try:
            result = proceed()
        finally:
            self._graphs.restart()
        if check:
            self._follow_gradients(check, check.after_backward)
        self._run.followers.tell("after_backward")
        return result

    def _follow_gradients(self, check: CheckedUpdate, notify: Callable[[], None]) -> None:
        self._run.every_step.wait_for_devices()
        with unheard(), self._monitor.guard("following the gradients", "check"):
            for optimizer in self._steps.adopted:
                check.follow(id(optimizer), self.model.named(parameters_of(optimizer)))
            notify()

    def around_early_update(self, optimizer: Optimizer, is_done: bool) -> None:
        if self._check:
            with unheard(), self._monitor.guard("checking the update", "check"):
                if is_done:
                    self._check.after_early_update()
                else:
                    self._check.before_early_update(optimizer)

    def after_pass(self, work: Callable[[], None]) -> None:
        if self._check:
            self._check.recorder.after_pass(work)
        else:
            work()

    def guard(self, doing: str) -> AbstractContextManager[None]:
        return self._monitor.guard(doing)

    def on_nested_backward(self, roots: Sequence[Any]) -> None:
        self._graphs.add_nested(roots)

    def on_other_thread(self) -> None:
        self._run.saw_other_thread = True

    def _say_that_nothing_steps(self) -> None:
        self._monitor.notice(
            f"{self._counter.passes} backward passes have run since an optimizer last stepped, so they were not "
            "checked. gradwatch checks at optimizer.step(); pass the optimizer that trains the model.",
            key="nothing steps",
        )

    def before_unscale(self, optimizer: Optimizer, scaler: Scaler) -> None:
        self._run.every_step.norms.forget_clipping()
        if self._check:
            with unheard(), self._monitor.guard("following the gradients", "check"):
                self._check.before_unscale(id(optimizer), scaler.get_scale())

    def before_update(
        self, optimizer: Any, scaler: Scaler | None, scaled: bool, listed: list[Tensor] | None = None
    ) -> bool:
        """A framework with optimizers of its own calls this and `after_update`, with their parameters `listed`."""
        if devices.is_capturing():
            self._monitor.notice(_CAPTURED)
            return False
        self.abandon_update()
        listed = listed or parameters_of(optimizer)
        label = self._run.every_step.label_of(optimizer, listed)
        if label in self._counter.since_backward:  # its gradients may come from no backward pass at all
            self._run.drops = False
        offset = self._counter.offset_of(label) if self._counts_steps else 0
        self._counter.count_update(label, offset)
        self._step += max(offset, 0)
        update = Update(self._run, self._step + min(offset, 0), optimizer, label, listed, scaler, self._check)
        if self._check:
            self._run.every_step.wait_for_devices()
        try:
            with unheard() if self._check else nullcontext():
                self._look_for_unoptimized()
                action = update.decide(scaled, self._is_planned)
        except GradientError:
            if self.closes_on_raise:
                self.close()
            raise
        if action is Action.STOP:
            self.stopped = True
            if self._counts_steps:
                raise Stop([alert for alert in self.alerts if alert.step == self.alerts[-1].step])
        self._update = update
        if self._check:
            self._check.start_applying(id(optimizer), listed)
        return self._run.drops

    def _look_for_unoptimized(self) -> None:
        steps = self._counter.steps
        if self._counter.is_complete and (self._check or steps in (0, UNCHANGED_STEPS)):
            with unheard(), self._monitor.guard("looking for parameters that no optimizer holds", "check"):
                held = set(map(id, self._run.every_step.optimized()))
                held.update(id(each) for optimizer in self._steps.adopted for each in self.model.weights_in(optimizer))
                if notices := self._unoptimized.observe(self.model, held, steps):
                    self._run.waiting.append(self._monitor.conclude(self._step, Result(notices=notices)))

    def abandon_update(self) -> None:
        """If the optimizer's step raised, what was copied to check it is of no use."""
        if update := self._update:
            self._update = None
            self._run.every_step.norms.join()
            self._close_check()
            if update.check and not self._run.ranks:
                self._monitor.schedule.demand()

    def after_update(self, optimizer: Any, evaluations: int) -> None:
        update = self._update
        self._update = None
        if update is None:
            return
        with unheard() if update.check else nullcontext():
            update.finish(evaluations)
        if self._check:
            self._graphs.restart()
            self._check.record()
        if self._monitor.after_update:
            self._monitor.after_update()
        if self._counts_steps and not self._closed:
            self._look_ahead()
        elif self._counter.has_repeated and self._monitor.schedule.is_overspent:
            self._close_check()  # one step of a trainer may hold any number of updates, as in PPO

    def _look_ahead(self) -> None:
        """A recording must start before the forward pass, and only an update says that the last one is over."""
        schedule = self._monitor.schedule
        if self._counter.is_complete:
            self.begin(self._step + 1)
        elif self._step != self._begun:  # an optimizer has stepped again, and so begun a step
            self._plan()
        may_start = self._counter.has_begun and self._can_record and not self._check
        if may_start and (schedule.expects_news(self._step) or schedule.expects_news(self._step + 1)):
            self._start_check()

    def end(self) -> None:
        self.abandon_update()
        check = self._check
        if not (check and check.began_late and check.recorder.is_open):  # or the next forward pass may be in it already
            self._close_check()
        self._begun = None
        self._is_planned = False
        self._counter.end_step()

    def _close_check(self) -> None:
        check = self._check
        self._check = None
        if check:
            with self._monitor.guard("finishing a check", "check"):
                self._open_check.close()
                if (news := check.take_leftovers()).findings or news.notices:
                    self._run.waiting.append(self._monitor.conclude(self._step, news))
            self._monitor.schedule.charge(check.take_seconds())

    def _remove_hooks(self) -> None:
        atexit.unregister(self._at_exit)
        self._release.detach()
        self.on_close.close()
        self._check = None

    def _detach(self) -> None:
        run = self._run
        self._close_check()
        self._remove_hooks()
        run.every_step.forget_micro_batches()
        usual_passes = max(1, 2 * self._counter.most_passes) if run.every_step.optimizers else 0
        if not self._failed and self._counter.passes > usual_passes:
            self._say_that_nothing_steps()
        outcomes = run.waiting
        run.waiting = []
        with unheard(), self._monitor.guard("finishing the last checks", "check"):
            outcomes += run.every_step.read_the_rest()
        with self._monitor.guard(FOLLOWING):
            for result in run.followers.tell("finish", self._failed):
                outcomes.append(self._monitor.conclude(max(self._step - 1, 0), result))
        if run.ranks:
            with self._monitor.guard("hearing from the other ranks", "check"):
                outcomes = run.ranks.close(outcomes, self._failed)
        self._monitor.settle(outcomes)


def _refuse_iterator(batch: Any) -> Any:
    raise NotCheckable("the batch is an iterator, and running the step again would take the training's next batch.")


def _close_at_exit(reference: "weakref.ref[TorchWatch]", monitor: Monitor) -> None:
    """For a watch that was never closed: its pending checks still finish."""
    try:
        if alive := reference():
            alive.finish(getattr(sys, "last_value", None))
        else:
            monitor.close()
    except GradientError as error:
        print(error, file=sys.stderr)


def _shapes(batch: Any) -> Hashable:
    leaves = private.tree_leaves(batch)[:8]
    return tuple(leaf.shape for leaf in leaves if isinstance(leaf, Tensor) and not leaf.is_nested) or None
