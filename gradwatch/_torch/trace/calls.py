"""Shows a listener the calls of modules, with no hook on the model and none in torch's global tables.

Either kind of hook would be pickled, scripted or compiled with the model. But each call asks the module whether
`Module.compile` has given it another implementation, and that question is answered here.
"""

import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from gradwatch._core.patch import patch
from gradwatch._core.replaying import is_replaying
from gradwatch._torch import devices, private
from gradwatch._torch.capture.intercept import is_own_work
from gradwatch._torch.tensors import is_ordinary, tensors_in

# The private APIs of this file. tests/compare/test_traces.py pins what each does.
COMPILED_CALL = "torch.nn.Module:_compiled_call_impl"
COMPILED_ENTRY = "torch._dynamo.eval_frame:_callback_from_stance"
"""Called, with Dynamo still off, by the wrapper of compiled code. That runs its list of `cleanups` as it leaves."""
_ATTRIBUTE = COMPILED_CALL.partition(":")[2]


class CallListener(Protocol):
    def around_call(self, module: nn.Module, proceed: Callable[[], Any], arguments: Any) -> Any:
        """For any module, watched or not. It must return what `proceed` returns."""

    def before_compiled(self, arguments: Any) -> None:
        """No call inside compiled code is seen."""


def listen(listener: CallListener) -> Callable[[], None]:
    """To this thread's forward passes, until the returned function is called. Recomputation is left out."""
    undo = ExitStack()
    if (entry := private.locate(COMPILED_ENTRY)) and private.locate(COMPILED_CALL):
        undo.callback(patch(*entry, private.keep_out_of_dynamo(_on_compiled_entry), private.keep_out_of_dynamo))
        undo.callback(_calls.remove, listener)
        _calls.add(listener)
    return undo.close


def data_in(arguments: Any) -> list[Tensor]:
    """The tensors of a call that no trained weight has had a part in. Call it without function modes."""
    tensors = [each for each in tensors_in(arguments) if is_ordinary(each) and each.layout == torch.strided]
    return [each for each in tensors if each.grad_fn is None and not isinstance(each, nn.Parameter) and each.numel()]


class _Calls:
    """The attribute is in place only outside compiled code, since Dynamo would guard on it."""

    def __init__(self) -> None:
        self._threads: dict[CallListener, int] = {}
        self._regions = 0
        self._undo: Callable[[], None] | None = None
        self._lock = threading.RLock()

    def add(self, listener: CallListener) -> None:
        self._threads[listener] = threading.get_ident()
        self.count_regions(0)

    def remove(self, listener: CallListener) -> None:
        del self._threads[listener]
        self.count_regions(0)

    def count_regions(self, more: int) -> None:
        with self._lock:
            self._regions += more
            is_wanted = bool(self._threads) and not self._regions
            if is_wanted and not self._undo:
                self._undo = patch(nn.Module, _ATTRIBUTE, _call, lambda _: _Implementation())
            elif self._undo and not is_wanted:
                undo = self._undo
                self._undo = None
                undo()

    def listeners(self) -> list[CallListener]:
        if self._regions or is_replaying() or is_own_work():
            return []
        if private.is_tracing() or private.in_backward() or devices.is_capturing():
            return []
        return [listener for listener, thread in list(self._threads.items()) if thread == threading.get_ident()]


_calls = _Calls()


class _Implementation:
    """To all but `Module.__call__`, the attribute reads as it would without this."""

    def __get__(self, module: nn.Module | None, owner: type | None = None) -> Any:
        own = None if module is None else module.__dict__.get(_ATTRIBUTE)
        if module is None or torch.compiler.is_compiling() or sys._getframe(1).f_code.co_name != "_wrapped_call_impl":
            return own
        listeners = _calls.listeners()
        return partial(_call, listeners, module, own or module._call_impl) if listeners else own

    def __set__(self, module: nn.Module, value: Any) -> None:
        module.__dict__[_ATTRIBUTE] = value

    def __delete__(self, module: nn.Module) -> None:
        module.__dict__.pop(_ATTRIBUTE, None)


def _call(listeners: list[CallListener], module: nn.Module, call: Any, /, *args: Any, **kwargs: Any) -> Any:
    proceed = partial(call, *args, **kwargs)
    for listener in listeners:
        proceed = partial(listener.around_call, module, proceed, (args, kwargs))
    return proceed()


def _on_compiled_entry(proceed: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    frame = sys._getframe(2)
    if private.is_compile_frame(frame) and private.has_entered(frame):
        names = frame.f_locals
        for listener in _calls.listeners():
            listener.before_compiled((names["args"], names["kwargs"]))
        _calls.count_regions(1)
        names["cleanups"].append(partial(_calls.count_regions, -1))
    return proceed(*args, **kwargs)


for _each in (_Implementation.__get__, _call):  # for a listener that starts inside a compiled training step
    private.keep_out_of_dynamo(_each)
