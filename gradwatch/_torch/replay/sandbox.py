"""Where user code runs again. Its writes to tensors, its changes to modules and its draws are undone afterwards."""

import copy
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import is_dataclass
from functools import partial
from operator import is_
from types import FrameType, SimpleNamespace
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from gradwatch._core import signals
from gradwatch._core.errors import NotCheckable
from gradwatch._core.patch import patched
from gradwatch._core.random_streams import RandomStreams
from gradwatch._core.replaying import replaying
from gradwatch._torch import devices, operators, private
from gradwatch._torch.capture.draws import draws
from gradwatch._torch.capture.edges import autograd_edges, leaves_among, walk
from gradwatch._torch.capture.intercept import Function, Listener, device_modes, unheard, without_listeners
from gradwatch._torch.model import Model
from gradwatch._torch.operators import Operator
from gradwatch._torch.tensors import address, is_inexact, is_ordinary, map_tensors, tensors_in

LARGEST_BUFFER = 2**24  # numbers; the writes to a larger one are undone only where an operator shows them
LARGEST_ARRAY = 2**16
DEPTH_OF_STATE = 2
_LEAVES = (Tensor, nn.Module, int, float, str, type(None))


class Communicates(NotCheckable):
    def __init__(self) -> None:
        super().__init__("it communicates with other ranks, which a replay must not.")


class UsesPointers(NotCheckable):
    def __init__(self) -> None:
        super().__init__("it reads memory through a pointer, so it can be given only training's dtype.")


class Sandbox(Listener):
    def __init__(
        self, model: Model, stand_in: Callable[[Tensor], Tensor] | None = None, is_replay: bool = True
    ) -> None:
        """`stand_in` replaces each tensor from outside. A first run by `gradwatch.check` is no replay."""
        self.stand_in = stand_in
        self.runs_eagerly = is_replay
        self.refuses_backward = False
        self.refuses_pointers = False
        self.mutes_dropout = False
        self.mutes_autocast = False
        self.drew = False
        self.fill: float | None = None
        """What uninitialised memory is to hold."""
        self.random_states: dict[torch.device, Tensor] = {}
        """Where each device's generator is to start from, if the code draws."""
        self.follows = True
        """Whether to look for NumPy's and Python's generators, which slows Python code down."""
        self.may_step: object = None
        self.device_modes: list[Any] = []
        """In place of the user's present default device."""
        self._model = model
        self._is_replay = is_replay
        self._made_inside = WeakIdKeyDictionary()
        self._key = object()
        self._own_memory: set[int] = set()
        self._logged: set[object] = set()
        self._streams = RandomStreams()
        self._undo = ExitStack()
        self._started: set[torch.device] = set()

    @contextmanager
    def entered(self, recorder: Listener | None = None) -> Iterator[None]:
        """`protecting` and `running` in one."""
        with self.protecting(), self.running(recorder):
            yield

    @contextmanager
    def protecting(self) -> Iterator[None]:
        """Saves the modules, and silences the trainer. That is slow, so do it once for many runs."""
        thread = threading.get_ident()

        def refuse_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
            if threading.get_ident() == thread and optimizer is not self.may_step:
                raise NotCheckable("it steps an optimizer.")

        def forward_alone(original: Function, ddp: Any, /, *args: Any, **kwargs: Any) -> Any:
            return ddp.module(*args, **kwargs) if threading.get_ident() == thread else original(ddp, *args, **kwargs)

        with signals.deferred(), ExitStack() as stack:
            stack.callback(_save_modules(self._model.modules()))
            stack.enter_context(self._model.quiet())
            stack.enter_context(register_optimizer_step_pre_hook(refuse_step))
            stack.enter_context(patched(nn.parallel.DistributedDataParallel, "forward", forward_alone))
            yield

    @contextmanager
    def running(self, recorder: Listener | None = None) -> Iterator[None]:
        self._streams = RandomStreams()
        self._undo = ExitStack()
        self._started = set()
        self._logged = set()
        with ExitStack() as stack:
            stack.enter_context(unheard() if self._is_replay else without_listeners())
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))  # it acts as soon as it is made
            stack.enter_context(torch.enable_grad())
            if self._is_replay:
                stack.enter_context(replaying())
                stack.enter_context(devices.Autocast.current().entered())
                private.set_function_modes(self.device_modes or device_modes())
            stack.enter_context(self._undo)
            if self.follows:
                stack.enter_context(self._streams.following())
            else:
                stack.callback(self._streams.rewind)
            stack.callback(self._note_draws)
            if threading.active_count() == 1:
                self._streams.save(torch.default_generator)
            for device in self.random_states.keys() - {devices.CPU}:  # a kernel can read these without an operator
                self.before_draw(device)
            for listener in filter(None, (recorder, self)):
                listener.open(on_top=True)
                stack.callback(listener.close)
            with _BelowAutograd(self) if self._is_replay else nullcontext():
                yield

    @property
    def has_found_generators(self) -> bool:
        return self._streams.has_found

    def _note_draws(self) -> None:
        self.drew |= self._streams.moved()

    def before_draw(self, device: torch.device) -> None:
        device = devices.indexed(device)
        if device in self._started or device.type == "meta":
            return
        self._started.add(device)
        if devices.hides_rnn_dropout(device) and any(map(_is_rnn_with_dropout, self._model.modules())):
            raise NotCheckable("it draws on a GPU, and rewinding that generator would reset cuDNN's RNN dropout.")
        generator = devices.generator(device)
        self._streams.save(generator)
        if device in self.random_states:
            generator.set_state(self.random_states[device])

    def keep_writes_to(self, tensors: list[Tensor]) -> None:
        self._made_inside.update([(each, None) for each in tensors])
        self._own_memory.update(map(address, tensors))

    def replaced(self, tensor: Tensor) -> Tensor:
        if self.stand_in is None or private.is_transformed(tensor):
            return tensor
        with private.without_function_modes():
            function = tensor.grad_fn
            if isinstance(function, BackwardCFunction) and self._key in private.notes_on(function):
                outputs = private.notes_on(function)[self._key]
                return tensor if outputs is None else cast(Tensor, outputs[tensor.output_nr])
            if tensor in self._made_inside:
                return tensor
            stand_in = self.stand_in(tensor) if is_ordinary(tensor) else tensor
        if stand_in is not tensor:
            self._made_inside[stand_in] = None
        return stand_in

    def on_operator(self, proceed: Function, operator: Operator, function: Function, args: Any, kwargs: Any) -> Any:
        if operator.name in ("get", "set"):
            return proceed(*self._before_attribute(operator, function, args), **kwargs)
        if operator.communicates and self._is_replay:
            raise Communicates
        if self.refuses_pointers and operator.lends_memory:
            raise UsesPointers
        if self.mutes_dropout:
            args, kwargs = operators.without_dropout(operator, args, kwargs)
        if self.stand_in:
            args, kwargs = map_tensors(self.replaced, (args, kwargs))
        tensors = tensors_in((args, kwargs))
        with private.without_function_modes(), private.without_dispatch_modes():
            self._log_effects(operator, args, kwargs)
        with devices.NO_AUTOCAST.entered() if self.mutes_autocast else nullcontext():
            result = proceed(*args, **kwargs)
        with private.without_function_modes(), private.without_dispatch_modes():
            self._note_outputs(tensors, result, operator.allocates)
        return result

    def _before_attribute(self, operator: Operator, function: Any, args: Any) -> Any:
        """Returns the arguments for a read or an assignment of a tensor's attribute. Only `.grad` matters."""
        if self.stand_in and private.in_backward() and function.__self__.__name__ == "grad":
            args = (self.replaced(args[0]), *args[1:])
        if operator.name == "set" and function.__self__.__name__ == "grad":
            self._log_gradient(args[0])
        return args

    def _log_effects(self, operator: Operator, args: Any, kwargs: Any) -> None:
        """Saves the generators and the tensors that this call is about to change."""
        if not self._is_replay and (operator.random or operator.hand_written):
            self._before_unseen_draws()
        for argument in (*args, *kwargs.values()):
            if isinstance(argument, torch.Generator):
                self._streams.save(argument)
        for tensor in operators.written_by(operator, args, kwargs):
            self._log_write(tensor, rebinds=operator.name == "set_data")

    def on_kernel(self, proceed: Function, kernel: Any, args: Any, kwargs: Any) -> Any:
        if not self._is_replay:
            self._before_unseen_draws()
        if self.stand_in:
            args, kwargs = map_tensors(self.replaced, (args, kwargs))
        result = proceed(*args, **kwargs)
        for output in tensors_in(result):
            self._made_inside[output] = None
        return result

    def on_function(self, proceed: Callable[[], Any], context: Any, args: Any, has_grad: bool) -> Any:
        """Autograd has tied this call to its inputs already. If one needs a stand-in, another call takes its place."""
        given = map_tensors(self.replaced, args)
        outputs = None
        if any(one is not other for one, other in zip(tensors_in(given), tensors_in(args), strict=True)):
            with torch.set_grad_enabled(has_grad):
                result = cast(Any, private.function_of(context)).apply(*given)
            outputs = [self.replaced(each) if isinstance(each, Tensor) else each for each in _as_tuple(result)]
            with private.without_function_modes():
                result = map_tensors(Tensor.detach, result)
        else:
            result = proceed()
        if has_grad and any(each.requires_grad for each in tensors_in(args)):
            private.notes_on(context)[self._key] = outputs
        for output in tensors_in(result):
            self._made_inside[output] = None
        return result

    def enter_region(self, frame: FrameType) -> None:
        self._before_unseen_draws()

    def on_backward(self, proceed: Function, roots: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("accumulate_grad"):
            if self.refuses_backward:
                raise NotCheckable("it runs a backward pass.")
            with private.without_function_modes():
                for leaf in leaves_among(walk(edge[0] for edge in autograd_edges(tensors_in(roots)))):
                    self._log_gradient(leaf, clears=True)
        if self.stand_in and len(args) > 3:  # the tensors to differentiate by
            args = (*args[:3], map_tensors(self.replaced, args[3]), *args[4:])
        return proceed(roots, *args, **kwargs)

    def _before_unseen_draws(self) -> None:
        if self._started:
            return
        for device in {devices.CPU, *devices.accelerators(self._model.parameters().values())}:
            self._started.add(device)
            self._streams.save(devices.generator(device))

    def _note_outputs(self, inputs: list[Tensor], result: Any, uninitialised: bool) -> None:
        if private.is_tracing():
            outputs = [each for each in tensors_in(result) if not private.is_transformed(each)]
            borrowed = None
        else:
            outputs = tensors_in(result)
            borrowed = set(map(address, inputs))
        for output in outputs:
            if not any(output is each for each in inputs):
                self._made_inside[output] = None
                if borrowed is not None and (memory := address(output)) not in borrowed:
                    self._own_memory.add(memory)
            if uninitialised and self.fill is not None and is_inexact(output):
                output.detach().fill_(self.fill)

    def _log_write(self, tensor: Tensor, rebinds: bool) -> None:
        if private.is_transformed(tensor) or not (memory := address(tensor)) or memory in self._own_memory:
            return
        data = tensor.data
        if rebinds:
            self._undo.callback(setattr, tensor, "data", data)
        elif (place := (memory, data.storage_offset(), data.shape, data.stride())) not in self._logged:
            self._logged.add(place)
            self._undo.callback(_write_back, tensor.detach(), data.clone(), private.version(tensor))

    def _log_gradient(self, leaf: Tensor, clears: bool = False) -> None:
        if leaf in self._made_inside or id(leaf) in self._logged:
            return
        self._logged.add(id(leaf))
        self._undo.callback(setattr, leaf, "grad", leaf.grad)
        if clears:
            leaf.grad = None
            hooks = private.post_accumulate_hooks(leaf)  # these step optimizers, or reduce across ranks
            self._undo.callback(hooks.update, dict(hooks))
            hooks.clear()


class _BelowAutograd(private.TorchDispatchMode):
    """Sees the draws and collectives inside compiled graphs, TorchScript and library operators too."""

    supports_higher_order_operators = True

    def __init__(self, sandbox: Sandbox) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._sandbox = sandbox

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:
        kwargs = kwargs or {}
        if "c10d" in getattr(func, "namespace", ""):
            raise Communicates
        with private.without_function_modes():
            if draws(func, args, kwargs) and kwargs.get("generator") is None:
                like = next(iter(tensors_in((args, kwargs))), None)
                self._sandbox.before_draw(kwargs.get("device") or (devices.CPU if like is None else like.device))
                self._sandbox.drew = True
            return func(*args, **kwargs)


def _is_rnn_with_dropout(module: nn.Module) -> bool:
    return isinstance(module, nn.RNNBase) and module.dropout > 0


def _as_tuple(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result,)


def _write_back(tensor: Tensor, values: Tensor, version: int) -> None:
    tensor.data.copy_(values)
    private.set_version(tensor, version)  # a live graph may have saved it


def _save_modules(modules: list[nn.Module]) -> Callable[[], None]:
    """Returns the function that puts back the modules' attributes, the containers among them, and their buffers."""
    undo: list[Callable[[], object]] = []
    for module in modules:
        if isinstance(module, nn.modules.lazy.LazyModuleMixin):
            continue
        undo += _save_state(vars(module), DEPTH_OF_STATE)
        for buffer in module.buffers(recurse=False):
            if (
                address(buffer)
                and buffer.numel() <= LARGEST_BUFFER
                and not buffer.is_inference()
                and 0 not in buffer.stride()
            ):
                undo.append(partial(_write_back, buffer.detach(), buffer.detach().clone(), private.version(buffer)))

    def restore() -> None:
        with private.without_function_modes():
            for each in undo:
                each()

    return restore


def _save_state(value: Any, depth: int) -> list[Callable[[], object]]:
    """Plain holders of data only. Any other object, such as a loader or a trainer, may belong to another thread."""
    if isinstance(value, np.ndarray):
        is_kept = value.size <= LARGEST_ARRAY and value.flags.writeable
        return [partial(np.copyto, value, value.copy())] if is_kept else []
    if isinstance(value, SimpleNamespace) or (is_dataclass(value) and not isinstance(value, type | nn.Module)):
        value = getattr(value, "__dict__", None)
    if not isinstance(value, dict | list | set | deque):
        return []
    undo: list[Callable[[], object]] = []
    if depth and len(value) <= LARGEST_ARRAY:
        for item in _items_of(value):
            if not isinstance(item, _LEAVES):
                undo += _save_state(item, depth - 1)
    return [*undo, partial(_refill, value, copy.copy(value) if value else ())]


def _items_of(container: Any) -> Any:
    return container.values() if isinstance(container, dict) else container


def _refill(container: Any, saved: Any) -> None:
    if len(container) == len(saved) and all(map(is_, _items_of(container), _items_of(saved))):
        return
    container.clear()
    if isinstance(container, dict | set):
        container.update(saved)
    else:
        container.extend(saved)


# Python also calls a profiler inside compiled code, where Dynamo would take its frames for the user's.
private.keep_callees_out_of_dynamo(RandomStreams.on_profile_event)
