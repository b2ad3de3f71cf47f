"""Shows a listener everything that one thread computes, without changing what is computed.

A torch function mode sees operators. What no mode sees is patched for as long as a listener is open.
"""

import os
import sys
import threading
import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import lru_cache, partial
from types import FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from gradwatch._core.patch import patch
from gradwatch._torch import private
from gradwatch._torch.capture.attribution import as_called_from
from gradwatch._torch.capture.observers import hidden_from_observers
from gradwatch._torch.operators import Operator, operator_of

Function = Callable[..., Any]


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.callers: list[Listener] = []
        """Listeners that torch has taken off the stack, because they are handling a call of `backward`."""
        self.region: FrameType | None = None
        self.outside_region: list[Listener] = []
        self.is_replay = False
        self.device_modes: list[Any] = []
        self.applying: tuple[Any, bool] | None = None
        """The context of the Function that is about to run, and whether gradients were on as it was applied."""


_thread = _ThreadState()


class Listener(TorchFunctionMode):
    """Each method must return what `proceed` returns. One further up the stack sees a call first."""

    is_open = False
    runs_eagerly = False
    """Whether compiled code is to run in eager mode, with this listener on."""

    def on_operator(self, proceed: Function, operator: Operator, function: Function, args: Any, kwargs: Any) -> Any:
        """Call `proceed` now, so that a warning names the caller's line. `function` is for running it again."""
        return proceed(*args, **kwargs)

    def on_kernel(self, proceed: Function, kernel: Any, args: Any, kwargs: Any) -> Any:
        """`kernel` is a scripted function, or the function behind a `torch.func` transform."""
        return proceed(*args, **kwargs)

    def on_function(self, proceed: Callable[[], Any], context: Any, args: Any, has_grad: bool) -> Any:
        """Around the `forward` of an `autograd.Function`, where gradients are already off."""
        return proceed()

    def on_backward(self, proceed: Function, *args: Any, **kwargs: Any) -> Any:
        return proceed(*args, **kwargs)

    def enter_region(self, frame: FrameType) -> None:
        """Compiled code is about to run, with every listener off: under one it would be compiled again."""

    def exit_region(self, frame: FrameType) -> None: ...

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # `torch.jit.trace` notes the line that calls an operator, and needs the same one with and without gradients.
        if torch.compiler.is_compiling() or private.is_jit_tracing():
            return func(*args, **kwargs)
        try:
            proceed = as_called_from(sys._getframe().f_back, func)
            return self._handle(proceed, func, types, args, kwargs) if self.is_open else proceed(*args, **kwargs)
        finally:
            if not self.is_open:
                _tidy_after_handler(self)

    def _handle(self, proceed: Function, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        operator = operator_of(func)
        if operator.name in ("backward", "grad"):
            _thread.callers.append(self)
            try:
                return func(*args, **kwargs)
            finally:
                _thread.callers.remove(self)
        if operator.unfolds and set(types) <= {torch.Tensor, torch.nn.Parameter} and (unfolded := _unfolded(func)):
            with self.listening():
                return unfolded(*args, **kwargs)
        return self.on_operator(proceed, operator, func, args, kwargs)

    def open(self, on_top: bool = False) -> None:
        """Starts listening on this thread. By default it goes below the user's modes, which may leave first."""
        self.is_open = True
        self._patches = ExitStack()
        self.eager_patches = ExitStack()
        _install(_PATCHES, self._patches)
        _attach(self, on_top)

    def close(self) -> None:
        """On another thread than `open`, or inside a handler, the mode leaves its stack after the next operator."""
        was_open = self.is_open
        self.is_open = False
        _insert([])
        if was_open:
            self.eager_patches.close()
            self._patches.close()
            _forget_unheard_region()

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Inside a handler, where torch has taken the mode off the stack."""
        private.set_function_modes([*private.function_modes(), self])
        try:
            yield
        finally:
            _remove(self)


@contextmanager
def without_listeners() -> Iterator[None]:
    """Takes every listener off this thread. One that opens or closes meanwhile stays so."""
    stack = private.function_modes()
    state = dict(vars(_thread))
    try:
        leave_stack()
        _thread.callers = []
        _thread.region = None
        _thread.outside_region = []
        _thread.is_replay = True
        yield
    finally:
        vars(_thread).update(state)
        _restore(stack)


@contextmanager
def unheard() -> Iterator[None]:
    """For gradwatch's own computations, which no listener and none of the user's modes or global hooks may see."""
    with without_listeners(), hidden_from_observers():
        _thread.device_modes = device_modes()
        private.set_function_modes([])
        yield


def device_modes() -> list[Any]:
    """What sets the user's default device, also inside `unheard`. User code that runs again needs it."""
    on_stack = [mode for mode in private.function_modes() if private.is_device_mode(mode)]
    default = private.default_device_mode()
    return on_stack[-1:] or _thread.device_modes or ([default] if default else [])


def has_users_modes() -> bool:
    """Other than for the default device."""
    return not all(isinstance(mode, Listener) or private.is_device_mode(mode) for mode in private.function_modes())


def is_own_work() -> bool:
    return _thread.is_replay


def is_in_compiled_code() -> bool:
    return _thread.region is not None


def leave_stack() -> None:
    private.set_function_modes([mode for mode in private.function_modes() if not isinstance(mode, Listener)])


os.register_at_fork(after_in_child=leave_stack)  # a data loader's workers would stay slow for good


def _remove(listener: Listener) -> None:
    private.set_function_modes([mode for mode in private.function_modes() if mode is not listener])


def _attach(listener: Listener, on_top: bool = False) -> None:
    if _thread.region is None and (frame := _enclosing_compile_frame()):
        _thread.region = frame
        _thread.outside_region = []
    if _thread.region is not None:
        _thread.outside_region.append(listener)
        return
    _insert([listener], on_top)
    default = private.default_device_mode()
    if default and not _thread.is_replay and any(map(private.is_device_handler, _frames())):
        _tidy_after_handler(default)


def _restore(stack: list[Any]) -> None:
    """Puts an earlier stack back, with the listeners that have opened since, and without those that have closed."""
    known = [*stack, *_thread.callers, *_thread.outside_region]
    opened = [mode for mode in private.function_modes() if isinstance(mode, Listener) and mode not in known]
    private.set_function_modes([mode for mode in stack if not _is_closed(mode)])
    _forget_unheard_region()
    for listener in opened:
        if listener.is_open:
            listener.eager_patches.close()
            _attach(listener)


def _forget_unheard_region() -> None:
    """Without a listener, the patch that would notice the region's end is gone."""
    if not any(each.is_open for each in _thread.outside_region):
        _thread.region = None
        _thread.outside_region = []


def _is_closed(mode: object) -> bool:
    return isinstance(mode, Listener) and not mode.is_open


def _tidy_after_handler(mode: object) -> None:
    """torch puts a mode back on top as its handler returns, and only a profile function gets to run right after that.

    Under someone else's profiler, the stack stays as it is until a listener opens or closes on this thread.
    """

    def tidy(*_: object) -> None:
        if mode in private.function_modes():
            sys.setprofile(None)
            _insert([])

    if sys.getprofile() is None:
        sys.setprofile(tidy)


def _insert(listeners: Sequence[Listener], on_top: bool = False) -> None:
    stack = [mode for mode in private.function_modes() if not _is_closed(mode)]
    stack.sort(key=private.is_default_device_mode, reverse=True)
    position = len(stack) if on_top else sum(map(private.is_default_device_mode, stack))
    opened = [each for each in listeners if each.is_open]
    stack[position:position] = [each for each in opened if each not in stack]
    private.set_function_modes(stack)
    for listener in opened:
        _install(_EAGER_PATCHES, listener.eager_patches)
        listener.eager_patches.callback(_hide_from_fast_paths())


def _install(patches: Sequence[tuple[str, Function]], undo: ExitStack) -> None:
    for symbol, wrapper in patches:
        if place := private.locate(symbol):
            private.keep_out_of_dynamo(wrapper)
            undo.callback(patch(*place, wrapper, private.keep_out_of_dynamo))


def _listeners() -> list[Listener]:
    """From the bottom of the stack."""
    on_stack = private.function_modes() if private.function_modes_are_on() else []
    return [mode for mode in (*_thread.outside_region, *on_stack) if isinstance(mode, Listener) and mode.is_open]


def _enclosing_compile_frame() -> FrameType | None:
    """The outermost one, for a listener that opens inside a compiled training step."""
    if _thread.is_replay:
        return None
    found = list(filter(private.is_compile_frame, _frames()))
    return found[-1] if found else None


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


@lru_cache(64)
def _unfolded(function: Any) -> Function | None:
    """A copy of the Python function that does not hand itself to modes, so that they see the operators it calls."""
    checks = {name: lambda *_: False for name in getattr(function, "__globals__", ()) if "has_torch_function" in name}
    if not checks or checks.keys().isdisjoint(function.__code__.co_names):
        return None
    names = {**function.__globals__, **checks}
    copy = types.FunctionType(function.__code__, names, None, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _on_context(original: Function, context: Any, /, *args: Any, **kwargs: Any) -> None:
    """Wraps the Function's `forward` for the one call that follows."""
    custom = private.function_of(context)
    if (_thread.region is None or custom.__name__ == private.COMPILED_GRAPH) and _listeners():
        _thread.applying = context, torch.is_grad_enabled()
        thread = threading.get_ident()

        def forward_once(forward: Function, /, *given: Any, **named: Any) -> Any:
            if threading.get_ident() != thread:
                return forward(*given, **named)
            undo()
            return _on_forward(custom, forward, given, named)

        undo = patch(custom, "forward", forward_once)


def _on_forward(custom: type, forward: Function, args: Any, kwargs: Any) -> Any:
    applying = _thread.applying
    _thread.applying = None
    proceed = partial(forward, *args, **kwargs)
    if applying and private.function_of(applying[0]) is custom:
        context, has_grad = applying
        given = args[1:] if args and args[0] is custom else args  # `forward` may be a classmethod
        given = given[1:] if given and given[0] is context else given
        for listener in _listeners():
            proceed = partial(listener.on_function, proceed, context, given, has_grad)
    return proceed()


def _on_kernel(original: Function, kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
    if _thread.region is not None:
        return original(kernel, *args, **kwargs)
    return _through_listeners(partial(original, kernel), kernel, args, kwargs)


def _on_transform(original: Function, /, *args: Any, **kwargs: Any) -> Any:
    return _through_listeners(original, original, args, kwargs)


def _through_listeners(proceed: Function, kernel: Any, args: Any, kwargs: Any) -> Any:
    for listener in _listeners():
        proceed = partial(_show_kernel, listener, proceed, kernel)
    return proceed(*args, **kwargs)


def _show_kernel(listener: Listener, proceed: Function, kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
    return listener.on_kernel(proceed, kernel, args, kwargs)


def _on_engine(proceed: Function, *args: Any, **kwargs: Any) -> Any:
    """The listeners stay on during the pass, where recomputation and further passes may happen."""
    stack = private.function_modes()
    callers = _thread.callers
    listeners = [*_listeners(), *reversed(callers)]
    if not listeners:
        return proceed(*args, **kwargs)
    for listener in listeners:
        proceed = partial(listener.on_backward, proceed)
    try:
        _thread.callers = []
        private.set_function_modes([*stack, *reversed(callers)])
        return proceed(*args, **kwargs)
    finally:
        _thread.callers = callers
        _restore(stack)


def _on_eval_frame(proceed: Function, callback: Any) -> Any:
    """Nothing may follow `proceed`: from then on, Dynamo compiles every new frame."""
    frame = sys._getframe(2)
    if _thread.region is frame:
        listeners = _thread.outside_region
        _thread.region = None
        _thread.outside_region = []
        try:
            for listener in listeners:
                listener.exit_region(frame)
        finally:
            _insert(listeners)
    elif _thread.region is None and private.is_compile_frame(frame) and (listeners := _listeners()):
        if not private.has_entered(frame) or "call_succeeded" in frame.f_locals:
            return proceed(callback)
        is_torchs_own = str(getattr(frame.f_locals["fn"], "__module__", "")).startswith("torch._higher_order_ops")
        if any(each.runs_eagerly for each in listeners) and not is_torchs_own:
            return proceed(None)
        leave_stack()
        try:
            for listener in listeners:
                listener.enter_region(frame)
        finally:
            for listener in listeners:
                listener.eager_patches.close()
            _thread.region = frame
            _thread.outside_region = listeners
    return proceed(callback)


def _on_device_exit(original: Function, /, *args: Any) -> None:
    """The block whose mode comes back will pop the top of the stack, which must not be a listener."""
    original(*args)
    stack = private.function_modes()
    stack.sort(key=lambda mode: (not private.is_default_device_mode(mode), not isinstance(mode, Listener)))
    private.set_function_modes(stack)


def _hide_from_fast_paths() -> Callable[[], None]:
    """torch's transformer layers leave their fused inference path under any mode, and would then round otherwise."""
    undo = patch(torch.overrides, "has_torch_function", _has_torch_function)
    installed = torch.overrides.has_torch_function
    private.declare_to_torchscript(installed, "aten::has_torch_function")

    def undo_both() -> None:
        undo()
        if torch.overrides.has_torch_function is not installed:
            private.declare_to_torchscript(installed, None)

    return undo_both


def _has_torch_function(original: Function, values: Any, /) -> Any:
    if torch.compiler.is_compiling():
        return original(values)
    if not str(sys._getframe(2).f_globals.get("__name__")).startswith("torch.nn.modules"):
        return original(values)
    stack = private.function_modes()
    try:
        leave_stack()
        return original(values)
    finally:
        private.set_function_modes(stack)


_PATCHES: list[tuple[str, Function]] = [
    (private.ENGINE, torch.compiler.disable(_on_engine)),
    (private.FUNCTION_CONTEXT, _on_context),
    (private.EVAL_FRAME, _on_eval_frame),
]
# Lifted inside compiled code: Dynamo would guard on them, and compile again once they are gone.
_EAGER_PATCHES: list[tuple[str, Function]] = [
    (private.DEVICE_EXIT, _on_device_exit),
    *((symbol, _on_kernel) for symbol in private.SCRIPT_CALLS),
    *((symbol, _on_transform) for symbol in private.TRANSFORMS),
]
