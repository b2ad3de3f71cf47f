"""One watched PyTorch run. A plain loop is followed through its optimizers; a trainer says where its steps begin."""

import atexit
import sys
import weakref
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gradwatch._core.checks import Result
from gradwatch._core.monitor import Monitor
from gradwatch._core.options import Options
from gradwatch._core.outcome import Outcome
from gradwatch._core.policy import Action
from gradwatch._core.records import GradientError
from gradwatch._core.replaying import is_replaying
from gradwatch._core.watch import Stop, Watch
from gradwatch._torch import devices, private
from gradwatch._torch.buffers import BufferBackup
from gradwatch._torch.capture.intercept import unheard
from gradwatch._torch.capture.steps import Scaler, Steps, innermost, parameters_of
from gradwatch._torch.checked_step import StepChecks
from gradwatch._torch.checks.sentinel import UNCHANGED_STEPS, Unoptimized
from gradwatch._torch.distributed.exchange import Exchange, current_rank
from gradwatch._torch.distributed.ranks import Message, Ranks
from gradwatch._torch.every_step import EveryStep
from gradwatch._torch.model import Model
from gradwatch._torch.replay.rerun import MicroBatch, own_copy
from gradwatch._torch.turns import Turns

Value = TypeVar("Value")
OpenMonitor = Callable[[int | None], Monitor]
LONGEST_WINDOW = 1024  # backward passes without an update
MOST_UNRECORDED = 3
_CAPTURED = "the update was captured in a CUDA graph, whose replays gradwatch cannot see. Run some steps without it."


def watch(module: nn.Module, optimizer: Any, options: Options, open_monitor: OpenMonitor) -> "TorchWatch":
    optimizers = optimizer if isinstance(optimizer, list | tuple) else [optimizer]
    if not optimizers:
        raise ValueError("the list of optimizers is empty")
    watch = TorchWatch(module, optimizers, options, open_monitor, counts_steps=True)
    watch.begin(0)
    return watch


class TorchWatch(Watch):
    """Implements `steps.Observer`."""

    def __init__(
        self,
        module: nn.Module,
        optimizers: Sequence[Any],
        options: Options,
        open_monitor: OpenMonitor,
        counts_steps: bool = False,
        quiet: Callable[[], AbstractContextManager[object]] = nullcontext,
        unsupported: str | None = None,
        names: dict[str, Tensor] | None = None,
    ) -> None:
        """Unless it `counts_steps` itself, call `begin` and `end` around each. `names` overrides the module's own."""
        self._module, self._counts_steps = module, counts_steps
        self.model = Model(module, quiet)
        for name, parameter in (names or {}).items():
            self.model.add_parameter(name, parameter)
        inner = [each for optimizer in optimizers for each in innermost(optimizer)]
        selected = options.select(self.model.parameters())
        super().__init__(monitor := open_monitor(current_rank()))
        monitor.declare(selected)
        self.stopped = False
        self.closes_on_raise = False
        self.on_close = ExitStack()
        self._can_record = self._say_what_is_missing(unsupported or self.model.unsupported())
        if inner and not any(map(self.holds_model, inner)):
            monitor.notice("the optimizer holds none of the model's parameters. Was it built for another copy?")
        self._checks, self._every_step = (
            StepChecks(self.model, monitor),
            EveryStep(self.model, monitor, self._can_record),
        )
        self._turns, self._unoptimized = Turns(map(id, inner)), Unoptimized()
        self._late: list[Outcome] = []
        self._buffers = BufferBackup(self.model) if options.response("nonfinite") in ("skip", "stop") else None
        self._in_step = self._is_due = self._drops = self._is_updating = False
        self._unrecorded = 0
        self._ranks = None
        if monitor.rank is not None:
            weak = weakref.proxy(self)
            self._ranks = Ranks(
                monitor, Exchange.of_process_group(), lambda step: weak._resume(step), lambda: weak._step
            )
            self.on_close.callback(self._ranks.unpatch)
        self._steps = Steps(self, inner)
        for undo in (self._steps.close, self._every_step.norms.close):
            self.on_close.callback(undo)
        self._release = weakref.finalize(self, _release, self.on_close, self._checks)
        self._release.atexit = False
        self._at_exit = atexit.register(partial(_close_at_exit, weakref.ref(self), monitor))

    def _say_what_is_missing(self, unsupported: str | None) -> bool:
        missing = private.missing_features()
        for feature, symbol in missing.items():
            self._monitor.notice(f"this torch lacks {symbol}, so gradwatch does without {feature}. Upgrade gradwatch.")
        if unsupported:
            self._monitor.notice(f"{unsupported} is not supported, so only the NaN sentinel runs. DDP and FSDP2 are.")
        return not unsupported and private.RECORDING not in missing

    def begin(self, step: int, batch: Any = None) -> None:
        """Further calls for the same step do nothing, unless the batch's shapes make a check due."""
        if self._in_step and step != self._step:
            self.end()
        if self._closed or (self._in_step and (self._is_due or self._turns.has_begun or batch is None)):
            return
        was_in_step, self._in_step, self._step = self._in_step, True, step
        with self._monitor.guard("starting a step"):
            if self._turns.is_owed(step):
                self._monitor.schedule.demand()
            self._is_due = self._monitor.schedule.due(step, _shapes(batch)) and self._can_record
            if self._buffers and not was_in_step:
                with private.without_function_modes():
                    self._buffers.save()
        if self._is_due:
            self._every_step.wait_for_devices()
            with self._monitor.guard("preparing a check", "check"):
                self._steps.move_inside_other_hooks()
                held = {id(each): parameters_of(each) for each in self._steps.adopted}
                named = {key: dict(zip(self.model.names_of(own), own, strict=True)) for key, own in held.items()}
                self._checks.begin(named, self._turns.since_backward)

    def end(self) -> None:
        if self._checks.is_recording:
            with self._monitor.guard("finishing a check", "check"):
                if not self._checks.is_concluded:  # an optimizer that was expected to step has not
                    self._late.append(self._checks.conclude(self._step, Result()))
                self._checks.end()
        self._in_step = self._is_due = False
        self._turns.end_step()

    def go_to(self, step: int) -> None:
        if self._counts_steps and self._in_step:
            self.begin(step)
        self._step = step

    def _resume(self, step: int) -> None:
        self.end()
        self._monitor.schedule.demand()
        self._step = step
        if self._counts_steps:
            self.begin(step)

    def forward(self, loss_fn: Callable[[Any, Any], Value], batch: Any) -> Value:
        return self.micro_batch(partial(loss_fn, self._module), batch)

    def micro_batch(
        self, compute: Callable[[Any], Value], batch: Any, live: Callable[[], Value] | None = None
    ) -> Value:
        """Runs `live`, by default `compute(batch)`, and keeps what is needed to run it again."""
        live, reference = live or partial(compute, batch), self._monitor.options.reference
        if (
            self._closed
            or is_replaying()
            or not torch.is_grad_enabled()
            or torch.compiler.is_compiling()
            or devices.is_capturing()
        ):
            return live()
        self.begin(self._step, batch)
        part = MicroBatch(compute, own_copy(batch), reference and partial(reference, self._module))
        return self._every_step.run_micro_batch(part, live, self._is_due)

    @property
    def writes(self) -> bool:
        """In a distributed run only rank 0 does."""
        return not self._monitor.rank

    def adopt(self, optimizer: Optimizer) -> None:
        for each in innermost(optimizer):
            self._steps.adopt(each)

    def holds_model(self, optimizer: Optimizer) -> bool:
        return not set(map(id, self.model.parameters().values())).isdisjoint(map(id, parameters_of(optimizer)))

    def around_backward(self, run: Callable[[], Any]) -> Any:
        if devices.is_capturing():
            return run()
        if not self._is_updating:
            self._drops = False
            if self._turns.backward() == LONGEST_WINDOW:
                self._say_that_nothing_steps()
                self._checks.end()
        return self._checks.around_backward(run) if self._checks.is_recording and not self._is_updating else run()

    def _say_that_nothing_steps(self) -> None:
        self._monitor.notice(
            f"{self._turns.passes} backward passes have run since an optimizer last stepped, so they were not checked. "
            "gradwatch checks at optimizer.step(); pass the optimizer that trains the model.",
            key="nothing steps",
        )

    def before_unscale(self, optimizer: Optimizer, scaler: Scaler) -> None:
        self._every_step.norms.forget_clipping()
        if self._checks.is_recording:
            with unheard(), self._monitor.guard("following the gradients", "check"):
                self._checks.before_unscale(id(optimizer), scaler)

    def before_update(
        self, optimizer: Any, scaler: Scaler | None, scaled: bool, listed: list[Tensor] | None = None
    ) -> bool:
        """A framework with optimizers of its own calls this and `after_update`, with their parameters `listed`."""
        if devices.is_capturing():
            self._monitor.notice(_CAPTURED)
            return False
        listed, key = listed or parameters_of(optimizer), id(optimizer)
        self._drops &= key not in self._turns.since_backward  # its gradients may come from no backward pass at all
        if self._counts_steps and self._turns.starts_next_step(key):
            self._turns.end_step()
            self._step += 1
        step = self._step - (self._counts_steps and self._turns.is_straggler(key))
        updated = self._turns.update(key, step, listed if self._is_due else (), self._counts_steps)
        if self._checks.has_recorded:
            for device in devices.accelerators(listed):
                devices.wait(device)
        try:
            with unheard() if self._checks.is_recording else nullcontext():
                action = self._decide(step, optimizer, listed, scaler, scaled, updated)
        except GradientError:
            if self.closes_on_raise:
                self.close()
            raise
        if action is Action.STOP:
            self.stopped = True
            if self._counts_steps:
                raise Stop([alert for alert in self.alerts if alert.step == self.alerts[-1].step])
        self._is_updating = True
        self._checks.pause(listed)
        return self._drops

    def _decide(
        self, step: int, optimizer: Any, listed: list[Tensor], scaler: Any, scaled: bool, updated: set[int]
    ) -> Action:
        monitor, checks, key = self._monitor, self._checks, id(optimizer)
        outcomes, self._late, seen, digests = self._late, [], [], None
        with monitor.guard("reading the gradients"):
            seen = self._every_step.read(step, optimizer, listed, scaler, scaled, self._is_due)
        overflow = any(each.overflow and each.is_current for each in seen)
        result, is_checked = Result(), checks.has_recorded and not overflow
        if checks.is_recording:
            with monitor.guard("checking a step", "check"):
                if is_checked:
                    result, digests = checks.before_update(key, listed, scaler, updated, self._every_step.micro_batches)
                    self._unrecorded = 0
                    self._turns.checked(key)
                else:
                    self._note_unchecked(overflow)
        for each in seen:
            if each.spoiled or each.spike or each.notices:
                with monitor.guard("explaining the gradient norm", "check"):
                    found = result if each.is_current else Result()
                    self._every_step.explain(each, found)
                    outcomes += [] if each.is_current else [monitor.conclude(each.step, found)]
        if is_checked or self._turns.steps in (0, UNCHANGED_STEPS) or result.findings or result.notices:
            with monitor.guard("concluding a check", "check"):
                outcomes += self._conclude(step, result, is_checked)
        if is_checked:
            monitor.schedule.checked(step)
        log = monitor.follow(f"{type(optimizer).__name__} of {self.model.names_of(listed[:1])[0]}", ())
        log.updates += 1
        log.checked_updates += is_checked
        if self._ranks:
            with monitor.guard("hearing from the other ranks", "check" if is_checked else "sentinel"):
                forecast = monitor.schedule.forecast(step) if is_checked else 0
                message = Message(outcomes, is_checked, forecast, is_checked, digests)
                reply = self._ranks.agree(
                    step, message, self._is_due or self._every_step.acts, any(s.spoiled for s in seen)
                )
                outcomes = reply.outcomes
                if reply.checked and not is_checked:
                    monitor.schedule.checked(step)
        self._every_step.forget_micro_batches()
        action = monitor.settle(outcomes) if outcomes else Action.CONTINUE
        self._drops |= action is not Action.CONTINUE
        if self._buffers and (overflow or self._drops):
            with monitor.guard("restoring buffers"):
                self._buffers.repair()
        if is_checked and not self._drops:
            with monitor.guard("copying the optimizer", "check"):
                self._keep(step, checks.enter_update(key, optimizer if isinstance(optimizer, Optimizer) else None))
        return action

    def _note_unchecked(self, overflow: bool) -> None:
        """The check stays due."""
        self._checks.discard()
        self._unrecorded += not overflow and self._turns.has_gradient
        if self._unrecorded >= MOST_UNRECORDED * self._every_step.optimizers:
            self._unrecorded = 0
            self._monitor.schedule.checked(self._step)
            self._monitor.notice(
                "no backward pass of the model could be recorded, so only the NaN sentinel runs. It may run on another "
                "thread, or be compiled together with the update."
            )

    def _conclude(self, step: int, result: Result, is_checked: bool) -> list[Outcome]:
        outcomes, is_last = list[Outcome](), self._turns.is_complete
        if is_last and (is_checked or self._turns.steps in (0, UNCHANGED_STEPS)):
            held = set(map(id, self._every_step.optimized()))
            held.update(id(each) for optimizer in self._steps.adopted for each in parameters_of(optimizer))
            result.notices += self._unoptimized.observe(self.model, held, self._turns.steps)
        if is_checked and is_last:
            outcomes.append(self._checks.conclude(step, result))
        elif result.findings or result.notices:
            outcomes.append(self._monitor.conclude(step, Result(findings=result.findings, notices=result.notices)))
        return outcomes

    def _keep(self, step: int, result: Result) -> None:
        """What calls for an action waits for the next update."""
        if result.verdicts or result.notices:
            outcome = self._monitor.conclude(step, result)
            waits = self._monitor.rank or outcome.alerts or any(notice.is_suspicion for notice in outcome.notices)
            self._late.append(outcome) if waits else self._monitor.settle([outcome])

    def after_update(self, optimizer: Any, evaluations: int) -> None:
        if not self._is_updating:
            return
        self._is_updating = False
        self._monitor.schedule.charge(self._every_step.norms.join(), "sentinel")
        if self._checks.is_recording:
            with unheard(), self._monitor.guard("checking the update", "check"):
                self._keep(self._step, self._checks.leave_update(evaluations))
            self._checks.resume()
        if self._monitor.after_update:
            self._monitor.after_update()
        if self._counts_steps and self._turns.is_complete:
            self.begin(self._step + 1)

    def _detach(self) -> None:
        atexit.unregister(self._at_exit)
        self._release.detach()
        self.on_close.close()
        self._every_step.forget_micro_batches()
        self.end()
        outcomes, self._late, passes = self._late, [], self._turns.passes
        if not self._failed and passes > (max(1, 2 * self._turns.most_passes) if self._every_step.optimizers else 0):
            self._say_that_nothing_steps()
        with self._monitor.guard("finishing the last checks", "check"):
            outcomes += self._every_step.read_the_rest()
        if self._ranks:
            with self._monitor.guard("hearing from the other ranks", "check"):
                outcomes = self._ranks.close(outcomes, self._failed)
        self._monitor.settle(outcomes)


def _release(hooks: ExitStack, checks: StepChecks) -> None:
    hooks.close()
    checks.end()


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
    leaves = private.tree_leaves(batch)[:8] if batch is not None else ()
    return tuple(leaf.shape for leaf in leaves if isinstance(leaf, Tensor) and not leaf.is_nested) or None
