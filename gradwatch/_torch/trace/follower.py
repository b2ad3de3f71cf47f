"""Shows the tracer a PyTorch loop: its inputs, its modules' outputs, its losses and its updates."""

import os
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

import gradwatch
from gradwatch._core.monitor import Monitor
from gradwatch._core.trace import Settings, Trace
from gradwatch._core.tracer import Stepped, Tracer
from gradwatch._torch import devices, private
from gradwatch._torch.engines import table
from gradwatch._torch.engines.layout import Share
from gradwatch._torch.followers import Follower
from gradwatch._torch.model import Model
from gradwatch._torch.tensors import tensors_in
from gradwatch._torch.trace import calls, ranks, settings
from gradwatch._torch.trace.pieces import pieces_of
from gradwatch._torch.trace.values import TensorValues, has_values, rows_of, total_of, unseen

if TYPE_CHECKING:
    from gradwatch._torch.update import Update

_LIBRARIES = tuple(os.path.dirname(package.__file__ or "") + os.sep for package in (torch, gradwatch))
_WRAPPERS = {"OptimizedModule": "_orig_mod", "DistributedDataParallel": "module"}
# Autograd nodes whose slope jumps, or whose inside is not seen.
_KINKS = re.compile(r"(?i:relu)|Threshold|Hard|Clamp|Max|Min|A(max|min|bs)|L1|Topk|Sort|Margin|Compiled|Checkpoint")


class TraceFollower(Follower):
    """Implements `calls.CallListener`."""

    def __init__(self, model: Model, monitor: Monitor) -> None:
        super().__init__(model, monitor)
        self._gathering = None if monitor.rank is None else ranks.Gathering(self._write)
        deliver = self._gathering.start if self._gathering else self._write
        with unseen():  # XLA would compile the tracer's operators into the step's graph
            is_lazy = any(each.device.type == "xla" for each in model.parameters().values())
        self._tracer = Tracer(monitor, _LIBRARIES, deliver, monitor.options.trace and not is_lazy)
        self._process = os.getpid()
        self._stop_listening: Callable[[], None] | None = None
        self._names: dict[int, str] | None = None
        self._devices: set[torch.device] = set()
        self._running: list[str] = []
        self._has_left_data = False
        """Whether a module with weights has run. Until then an output is the training data in another form."""
        self._seen: Settings = {}
        self._factors = (1.0, 1.0)

    def _write(self, trace: Trace) -> None:
        if self.monitor.output:
            self.monitor.output.trace(trace)

    def begin_step(self, step: int) -> None:
        self._stop()  # the step may run on another thread than the last
        self._names = None
        self._tracer.begin_step(step)
        if self._gathering:
            self._gathering.poll()
        self._start()

    def _start(self) -> None:
        if self._tracer.is_listening and not self._stop_listening:
            self._stop_listening = calls.listen(self)

    def _stop(self) -> None:
        stop = self._stop_listening
        self._stop_listening = None
        if stop:
            stop()

    def around_call(self, module: nn.Module, proceed: Callable[[], Any], arguments: Any) -> Any:
        name = None
        if self._tracer.is_listening and (self._running or torch.is_grad_enabled()) and os.getpid() == self._process:
            with unseen(), self._tracer.guard():
                name = self._before_call(module, arguments)
                if self._tracer.has_given_up:
                    self._stop()
        if name is None:
            return proceed()
        self._running.append(name)
        try:
            result = proceed()
        finally:
            self._running.pop()
        with unseen(), self._tracer.guard():
            self._has_left_data = self._has_left_data or next(module.parameters(), None) is not None
            if self._tracer.follows_calls():
                location = self._tracer.definition_of(type(module), "forward")
                self._note(name, False, result, location)
                if location and not self._running and _has_loss(result):
                    self._tracer.note_loss_at(location)
        return result

    def _before_call(self, module: nn.Module, arguments: Any) -> str | None:
        """The module's name, or None if it is not traced."""
        if self._names is None:
            self._names = self.model.module_names()
            self._devices = devices.accelerators(self.model.parameters().values())
        name = self._names.get(id(module), self._names.get(id(_wrapped_by(module))))
        if name is None or self._running[-1:] == [name] or not self._tracer.follows_calls():
            return None
        if not self._running:
            self._note_inputs(name, arguments)
        if self._running or not calls.data_in(arguments):
            self._note(name, True, arguments, None)
        return name

    def before_compiled(self, arguments: Any) -> None:
        if self._tracer.is_listening and torch.is_grad_enabled() and os.getpid() == self._process:
            with unseen(), self._tracer.guard():
                self._seen["compiled"] = True
                if not self._running and self._tracer.follows_calls():
                    self._note_inputs("compiled code", arguments)

    def _note_inputs(self, name: str, arguments: Any) -> None:
        casts = [dtype for _, dtype in devices.Autocast.current().enabled]
        if casts:
            self._seen["autocast"] = str(casts[-1]).removeprefix("torch.")
        unit = max((torch.finfo(dtype).eps / 2 for dtype in casts), default=0.0)
        self._tracer.begin_call(name, unit, self._random_state())
        for data in calls.data_in(arguments):
            if has_values(data) and not self._tracer.has_read(TensorValues.of(data)):
                self._tracer.note_rows(name, partial(rows_of, data))
                self._has_left_data = False

    def _note(self, name: str, is_input: bool, value: Any, location: str | None) -> None:
        """Of several tensors the first counts, but not a loss: that is no sum over the batch's rows."""
        tensor = next((each for each in tensors_in(value) if each.is_floating_point() and each.dim()), None)
        if tensor is None or isinstance(tensor, nn.Parameter) or not (self._has_left_data or tensor.grad_fn):
            return
        values = TensorValues.of(tensor)
        if values and values.share == 1:
            location = location or self._tracer.users_line()
            self._tracer.note_activation(name, is_input, values, location, self._random_state())

    def _random_state(self) -> int:
        states = (devices.generator(device).get_state() for device in (devices.CPU, *self._devices))
        return sum(zlib.crc32(state.numpy()) for state in states)

    def before_backward(self, roots: Sequence[Any]) -> None:
        if self._tracer.is_listening:
            with unseen(), self._tracer.guard():
                if self._tracer.follows_passes():
                    losses = [private.local_shard(each) for each in roots if isinstance(each, Tensor)]
                    totals = [total_of(each) for each in losses if has_values(each) and each.numel() == 1]
                    self._tracer.note_backward(totals, self._random_state())

    def before_update(self, update: "Update") -> None:
        if not self._tracer.is_listening:
            return
        with unseen(), self._tracer.guard():
            if self._tracer.wants_weights:
                self._note_model()
            parameters = list(self._stepped(update))
            self._factors = _factors(update)
            has_kinks = any(each.hand_written or _KINKS.search(" ".join(each.operations)) for each in update.run.graphs)
            self._tracer.before_update(update.step, parameters, settings.float32_unit(self.model), has_kinks)

    def _stepped(self, update: "Update") -> Iterator[Stepped]:
        optimizer = update.optimizer.optimizer if isinstance(update.optimizer, Share) else update.optimizer
        known = settings.of_parameters(optimizer)
        pieces = pieces_of(self.model, update.listed)
        for name, held in self.model.named(update.listed).items():
            part = self.model.parts.get(id(held))
            piece = pieces.get(id(held))
            if optimizer is None:  # it stepped inside the backward pass, or not at all, and the gradients are gone
                yield Stepped(name, {}, None, None)
            elif held.grad is not None or piece:
                gradient = held.grad if held.grad is not None else held.detach()[:0]
                own = known.get(id(part.held if part else held), {})
                yield Stepped(name, own, TensorValues.of(held, piece), TensorValues.of(gradient, piece))

    def _note_model(self) -> None:
        """An engine's weights come with their update."""
        parameters = self.model.parameters().items()
        weights = {name: TensorValues.of(each) for name, each in parameters if not table.is_managed(each)}
        self._tracer.note_model(
            {name: each for name, each in weights.items() if each},
            settings.of_job(self.model, self._gathering.size if self._gathering else 1) | self._seen,
            {name: settings.of_module(module) for name, module in self.model.named_modules()},
        )

    def after_update(self, update: "Update") -> None:
        if self._tracer.is_listening:
            with unseen(), self._tracer.guard():
                self._tracer.after_update(*self._factors)
                self._start()

    def close(self) -> None:
        self._stop()
        if os.getpid() == self._process:  # a fork must use neither the parent's device nor its store
            with self.monitor.guard("finishing the trace"), self.monitor.schedule.waiting(), unseen():
                self._tracer.close()
                if self._gathering:
                    self._gathering.finish(0.0 if self.monitor.crash else ranks.PATIENCE)


def _has_loss(result: Any) -> bool:
    return any(each.grad_fn and not each.dim() for each in tensors_in(result))


def _wrapped_by(module: nn.Module) -> nn.Module:
    """The wrappers that the script may put around a model once it is watched."""
    children = dict(module.named_children()) if type(module).__name__ in _WRAPPERS else {}
    return _wrapped_by(children[_WRAPPERS[type(module).__name__]]) if children else module


def _factors(update: "Update") -> tuple[float, float]:
    """For the gradients and for the loss. A fused optimizer, and Keras's, take the loss scale out themselves."""
    factor = 1 / (update.scaler.get_scale() or 1.0) if update.scaler else 1.0
    is_torchs = hasattr(update.optimizer, "param_groups")
    is_scaled = getattr(update.optimizer, "grad_scale", None) is not None or not is_torchs
    return factor if is_scaled else 1.0, factor
