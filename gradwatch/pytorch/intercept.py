"""Sees every torch function that a replay calls, sends it down the route, and shows it to a listener."""

import sys
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gradwatch.pytorch import private
from gradwatch.pytorch.ambient import DEVICE_TYPES, autocast_off
from gradwatch.pytorch.routes import ATTENTION, Route, plain_attention
from gradwatch.records import NotCheckable

# These compute nothing, or act on the very tensor that they are given.
_PASSIVE = frozenset(
    {
        *("__get__", "__set__", "__delete__", "__len__", "__repr__", "__format__", "__hash__", "__deepcopy__"),
        *("size", "dim", "numel", "stride", "is_contiguous", "is_floating_point", "is_complex", "data_ptr"),
        *("requires_grad_", "retain_grad", "backward", "device", "_set_grad_enabled", "untyped_storage"),
    }
)
_CASTS = {"float": torch.float32, "half": torch.float16, "bfloat16": torch.bfloat16, "cfloat": torch.complex64}
_IN_PLACE = frozenset({"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__", "__ipow__"})
_OVERRIDES_FILE = torch.overrides.handle_torch_function.__code__.co_filename


def tensors_in(value: Any) -> list[Tensor]:
    """Operators take tensors directly or in plain sequences."""
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, tuple | list):
        return [tensor for item in value for tensor in tensors_in(item)]
    return tensors_in(list(value.values())) if isinstance(value, dict) else []


def distinct(tensors: Sequence[Tensor]) -> list[Tensor]:
    return list({id(tensor): tensor for tensor in tensors}.values())


def rebuilt(like: Any, items: list[Any]) -> Any:
    """A sequence of the same type. Named tuples are filled directly, since some check their arguments."""
    return tuple.__new__(type(like), items) if hasattr(like, "_fields") else type(like)(items)


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, tuple | list) and not isinstance(value, torch.Size):
        return rebuilt(value, [map_leaves(function, item) for item in value])
    if type(value) is dict:
        return {key: map_leaves(function, item) for key, item in value.items()}
    return function(value)


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    return map_leaves(lambda leaf: function(leaf) if isinstance(leaf, Tensor) else leaf, value)


def is_plain(tensor: Tensor) -> bool:
    """Whether its values can simply be read and written."""
    ordinary = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return ordinary and not (tensor.is_nested or tensor.is_meta or tensor.is_quantized)


@dataclass(slots=True)
class Operation:
    key: Hashable
    """The same for the same call in another replay, even if a branch on dtype adds other calls."""
    name: str
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    inputs: list[Tensor]
    differentiating: bool
    """Part of a hand-written backward or a gradient hook, and so under test, never to be steered."""
    custom: type | None = None
    """The `autograd.Function` that this is a call of."""

    @property
    def in_place(self) -> bool:
        suffixed = self.name.endswith("_") and not self.name.endswith("__")
        return suffixed or self.name in _IN_PLACE or self.kwargs.get("inplace") is True


class Listener:
    """Watches or steers the operations of one replay."""

    sees_functions = False
    """Whether it is also shown each `autograd.Function` as a whole."""

    def call(self, operation: Operation, run: Callable[[Operation], Any]) -> Any:
        return run(operation)

    def during_forward(self) -> AbstractContextManager[object]:
        return nullcontext()

    def during_backward(self, accumulating: bool, create_graph: bool) -> AbstractContextManager[object]:
        return nullcontext()


class Interceptor(TorchFunctionMode):
    def __init__(self, route: Route, listener: Listener) -> None:
        super().__init__()
        self._route, self._listener = route, listener
        self._calls: Counter[Hashable] = Counter()
        self.is_on_stack = self._muted = False

    @contextmanager
    def forward(self) -> Iterator[None]:
        with self._pushed(), self._listener.during_forward():
            yield

    @contextmanager
    def backward(self, accumulating: bool, create_graph: bool) -> Iterator[None]:
        """Checkpointed blocks run again during backward, and need the same treatment there."""
        with self._pushed(), self._listener.during_backward(accumulating, create_graph):
            yield

    @contextmanager
    def _pushed(self) -> Iterator[None]:
        if self.is_on_stack:
            yield
            return
        with private.functions_tapped(self._apply) if self._listener.sees_functions else nullcontext():
            private.push_function_mode(self)
            try:
                self.is_on_stack = True
                yield
            finally:
                self.is_on_stack = False
                private.remove_function_mode(self)

    def _apply(self, custom: type, proceed: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._muted or not private.is_function_mode_on(self):
            return proceed(*args, **kwargs)

        def run(operation: Operation) -> Any:
            with self._muting(False):
                return operation.function(*operation.args, **operation.kwargs)

        with self._muting(True):  # the listener's own work is no part of the step
            operation = self._describe(custom.__name__, proceed, args, kwargs)
            operation.custom = custom
            return self._listener.call(operation, run)

    @contextmanager
    def _muting(self, muted: bool) -> Iterator[None]:
        before, self._muted = self._muted, muted
        try:
            yield
        finally:
            self._muted = before

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        was_on, self.is_on_stack = self.is_on_stack, False  # torch pops a mode while its handler runs
        try:
            name = getattr(func, "__name__", "").partition(".")[0]
            if name == "__get__" and getattr(func.__self__, "__name__", None) in ("data", "T", "mT", "real", "imag"):
                name = func.__self__.__name__
            if name in _PASSIVE or self._muted:
                return func(*args, **kwargs or {})
            return self._listener.call(self._describe(name, func, args, kwargs or {}), self._run)
        finally:
            self.is_on_stack = was_on

    def _describe(self, name: str, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Operation:
        caller: Any = sys._getframe(2)
        if caller.f_code.co_filename == _OVERRIDES_FILE:  # a function written in Python, asking for its override
            caller = caller.f_back.f_back
        inputs, in_backward = tensors_in((args, kwargs)), private.in_backward()
        shape = inputs[0].shape if inputs and not inputs[0].is_nested else None
        site = name, caller.f_code, caller.f_lasti, in_backward, shape
        self._calls[site] += 1
        differentiating = in_backward and not torch.is_grad_enabled()
        return Operation((site, self._calls[site]), name, func, args, dict(kwargs), inputs, differentiating)

    def _run(self, operation: Operation) -> Any:
        route, name, function = self._route, operation.name, operation.function
        args, kwargs = operation.args, operation.kwargs
        if name in route.muted:  # apart from attention's scale, these functions take no other float
            args = tuple(0.0 if type(value) is float else value for value in args)
            kwargs = {key: 0.0 if type(v) is float and key != "scale" else v for key, v in kwargs.items()}
        converts = route.dtype is not None or route.cpu
        if converts:
            if name in _CASTS or (name == "cuda" and route.cpu):
                return route.convert(args[0].to(route.widen(_CASTS.get(name, args[0].dtype))))
            args, kwargs = self._converted(operation, args, kwargs)
        autocasts = route.dtype is not None and any(map(torch.is_autocast_enabled, DEVICE_TYPES))
        if autocasts or route.uncached or (route.native and name in ATTENTION):
            with ExitStack() as stack:  # per call, because the step may switch these on again itself
                if autocasts:
                    stack.enter_context(autocast_off())
                if route.uncached:
                    stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
                    torch.set_autocast_cache_enabled(False)
                if route.native and name in ATTENTION:
                    stack.enter_context(plain_attention())
                result = function(*args, **kwargs)
        else:
            result = function(*args, **kwargs)
        if converts and not operation.in_place and not all(map(route.suits, tensors_in(result))):
            return map_tensors(self._adopt, result)
        return result

    def _converted(self, operation: Operation, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Models name dtypes and devices, and bring in tensors that the snapshot did not reach."""
        route, name, inputs = self._route, operation.name, operation.inputs
        if name == "view" and isinstance(args[-1], torch.dtype) and args[-1] != args[0].dtype:
            raise NotCheckable("the step reinterprets a tensor's bits, which means nothing in another precision.")
        suited = [route.suits(tensor) for tensor in inputs]
        target = inputs[0] if operation.in_place and inputs and not suited[0] else None
        mixed = not all(suited) and any(ok and _is_float(t) for ok, t in zip(suited, inputs, strict=True))

        def convert(value: Any) -> Any:
            if isinstance(value, Tensor):
                if target is not None:
                    return value.to(target.device, target.dtype if _is_float(value) else value.dtype)
                return route.convert(value) if mixed or (route.cpu and any(suited)) else value
            if isinstance(value, torch.dtype):
                return route.widen(value)
            names_device = isinstance(value, torch.device) or (type(value) is str and value.startswith(DEVICE_TYPES))
            return "cpu" if route.cpu and names_device else value

        return map_leaves(convert, (args, kwargs))

    def _adopt(self, tensor: Tensor) -> Tensor:
        if tensor.is_leaf and tensor.requires_grad and not self._route.suits(tensor):
            return self._route.convert(tensor.detach()).requires_grad_()
        return self._route.convert(tensor)


def _is_float(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()
