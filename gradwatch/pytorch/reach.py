"""Finds the mutable state that a step can get at, starting from the model, the batch and the loss function."""

import dataclasses
import dis
import functools
import queue
import sys
import sysconfig
import threading
import types
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, Dataset

from gradwatch.pytorch import private
from gradwatch.pytorch.ambient import GENERATOR_TYPES

Content = tuple[list[Any], list[Any]]
"""A holder's keys, if it has any, and its values."""

LARGEST_BORROWED = 1024  # items; a longer list outside the model is a data set or a history
DEEPEST_BORROWED = 6

_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size})
_SHARED_WITH_THREADS = (threading.Thread, threading.Event, queue.Queue, type(threading.Lock()), type(threading.RLock()))
# Their objects are machinery, often with threads of its own, and never a model's state.
_MACHINERY = sys.stdlib_module_names | {
    *("torch", "lightning", "pytorch_lightning", "lightning_fabric", "accelerate", "gradwatch"),
    *("tensorboard", "tensorboardX", "wandb", "mlflow", "tqdm", "pandas", "numpy", "_pytest"),
}
_STATE_AFTER_ALL = ("builtins", "abc", "typing", "collections", "argparse", "types", "torch.nn", "torch.distributions")
_LIBRARY_FOLDERS = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


class Holder:
    """A place that holds values, and can be read and refilled."""

    def __init__(self, target: Any, owned: bool) -> None:
        self.target, self.owned = target, owned
        self.before = self.read()

    def read(self) -> Content:
        return [], list(self.target)

    def write(self, content: Content) -> None:
        self.target.clear()
        (self.target.update if isinstance(self.target, set) else self.target.extend)(content[1])


class _Mapping(Holder):
    def __init__(self, target: dict[Any, Any], owned: bool) -> None:
        self._base: Any = OrderedDict if isinstance(target, OrderedDict) else dict  # subclasses may forbid writing
        super().__init__(target, owned)

    def read(self) -> Content:
        return list(self._base.keys(self.target)), list(self._base.values(self.target))

    def write(self, content: Content) -> None:
        if not same(content[0], self.read()[0]):
            self._base.clear(self.target)
        for key, value in zip(*content, strict=True):
            self._base.__setitem__(self.target, key, value)


class _Attributes(Holder):
    """`__slots__`, or the contents of a closure's cell."""

    def __init__(self, target: Any, names: Iterable[str], owned: bool) -> None:
        self._names = list(names)
        super().__init__(target, owned)

    def read(self) -> Content:
        found = {}
        for name in self._names:
            with suppress(AttributeError, ValueError):  # not set yet
                found[name] = object.__getattribute__(self.target, name)
        return list(found), list(found.values())

    def write(self, content: Content) -> None:
        for name, value in zip(*content, strict=True):
            object.__setattr__(self.target, name, value)


class _Scripted(Holder):
    """A TorchScript module keeps its tensors on the C++ side."""

    def read(self) -> Content:
        found = dict([*self.target.named_parameters(recurse=False), *self.target.named_buffers(recurse=False)])
        return list(found), list(found.values())

    def write(self, content: Content) -> None:
        for name, value in zip(*content, strict=True):
            setattr(self.target, name, value)


class _Global(Holder):
    def __init__(self, namespace: dict[str, Any], name: str) -> None:
        self._name = name
        super().__init__(namespace, owned=False)

    def read(self) -> Content:
        return [], [self.target[self._name]] if self._name in self.target else []

    def write(self, content: Content) -> None:
        self.target.update(zip([self._name], content[1], strict=False))


def same(one: list[Any], other: list[Any]) -> bool:
    return len(one) == len(other) and all(a is b for a, b in zip(one, other, strict=True))


class Reach:
    """Modules and the batch are *owned*: all that they hold is state. What functions merely refer to is *borrowed*."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self.holders: list[Holder] = []
        self.values: dict[int, tuple[Any, bool]] = {}
        """Tensors, arrays and iterators by id, each with whether it is owned."""
        self.generators: list[Any] = []
        self.steppers: list[Optimizer | LRScheduler] = []
        self.modules: list[nn.Module] = []
        self._seen: dict[object, tuple[Any, bool]] = {}
        self._queue = deque((root, 0) for root in roots)
        while self._queue:
            self._visit(*self._queue.popleft())

    def _follow(self, values: Iterable[Any], depth: int) -> None:
        """Depth 0 is owned, and goes first, so that what is both owned and borrowed counts as owned."""
        found = [(value, depth) for value in values if type(value) not in _ATOMS]
        (self._queue.extend if depth else self._queue.extendleft)(found)

    def _is_new(self, key: object, value: Any, owned: bool) -> bool:
        if key in self._seen and (self._seen[key][1] or not owned):
            return False
        self._seen[key] = value, owned
        return True

    def _hold(self, holder: Holder, depth: int) -> None:
        self.holders.append(holder)
        if holder.owned or len(holder.before[1]) <= LARGEST_BORROWED:
            self._follow(holder.before[1], depth and depth + 1)

    def _visit(self, value: Any, depth: int) -> None:
        kind: Any = type(value)  # isinstance would ask proxies and lazy objects for their class
        if issubclass(kind, nn.Module):
            depth = 0
        owned = depth == 0
        if not self._is_new(id(value), value, owned):
            return
        if issubclass(kind, Tensor | np.ndarray) or _is_iterator(kind):
            self.values[id(value)] = value, owned
            if issubclass(kind, Tensor):
                self._follow(private.gradient_hooks(value), 1)
        elif issubclass(kind, GENERATOR_TYPES):
            self.generators.append(value)
        elif issubclass(kind, Optimizer | LRScheduler):
            self.steppers.append(value)
            self._follow([getattr(value, "param_groups", None), vars(value).get("optimizer")], 0)
        elif depth <= DEEPEST_BORROWED and not self._visit_function(value, depth):
            self._visit_container(value, depth)

    def _visit_container(self, value: Any, depth: int) -> None:
        kind: Any = type(value)
        owned = depth == 0
        if issubclass(kind, tuple):
            self._follow(value if owned else value[:LARGEST_BORROWED], depth)
        elif issubclass(kind, dict):
            self._hold(_Mapping(value, owned), depth)
        elif issubclass(kind, list | set | deque):
            self._hold(Holder(value, owned), depth)
        elif kind is types.CellType:
            self._hold(_Attributes(value, ["cell_contents"], owned=False), depth)
        elif issubclass(kind, nn.Module):
            self.modules.append(value)
            if issubclass(kind, torch.jit.ScriptModule):
                self._hold(_Scripted(value, owned=True), 0)
                self._follow(value.children(), 0)
            self._visit_instance(value, 0)
            return
        if _has_state(kind) and not any(isinstance(v, _SHARED_WITH_THREADS) for v in _attributes(value).values()):
            self._visit_instance(value, depth)

    def _visit_instance(self, value: Any, depth: int) -> None:
        kind: Any = type(value)
        if hasattr(value, "__dict__"):
            self._follow([vars(value)], depth)
        if slots := _slots(kind):
            self._hold(_Attributes(value, slots, depth == 0), depth)
        if self._is_new(("class", id(kind)), kind, True):
            for base in kind.__mro__:
                self._follow((m for m in vars(base).values() if type(m) is types.FunctionType and _is_users(m)), 1)

    def _visit_function(self, value: Any, depth: int) -> bool:
        if type(value) is types.MethodType:
            self._follow([value.__func__, value.__self__], depth + 1)
        elif type(value) is types.BuiltinMethodType:  # such as a generator's `normal`
            self._follow([value.__self__], depth + 1)
        elif type(value) is functools.partial:
            self._follow([value.func, *value.args, value.keywords], depth + 1)
        elif type(value) is types.FunctionType:
            self._follow([*(value.__closure__ or ()), *(value.__defaults__ or ())], depth or 1)
            for name in _globals_in(value.__code__) if _is_users(value) else ():
                if name in value.__globals__ and self._is_new((id(value.__globals__), name), value, True):
                    self._hold(_Global(value.__globals__, name), depth or 1)
        else:
            return False
        return True


def _attributes(value: Any) -> dict[str, Any]:
    return getattr(value, "__dict__", {})


@functools.lru_cache(maxsize=1024)
def _is_iterator(kind: type) -> bool:
    return issubclass(kind, Iterator) and not hasattr(kind, "write")  # a file is not a stream of data


@functools.lru_cache(maxsize=1024)
def _has_state(kind: type) -> bool:
    if issubclass(kind, type | types.ModuleType | Dataset | DataLoader) or kind.__module__ == "builtins":
        return False
    if issubclass(kind, torch.GradScaler) or (dataclasses.is_dataclass(kind) and "gradwatch" not in kind.__module__):
        return True
    # A user's callback is state too: its methods serve as hooks that gather statistics.
    origins = [str(base.__module__) for base in kind.__mro__ if base is kind or base.__name__ != "Callback"]
    return all(name.partition(".")[0] not in _MACHINERY or name.startswith(_STATE_AFTER_ALL) for name in origins)


@functools.lru_cache(maxsize=1024)
def _slots(kind: type) -> list[str]:
    bases = [vars(base) for base in kind.__mro__ if "__slots__" in vars(base)]
    return [name for base in bases for name, member in base.items() if type(member) is types.MemberDescriptorType]


def _is_users(function: types.FunctionType) -> bool:
    package = str(function.__globals__.get("__name__")).partition(".")[0]
    return package != "gradwatch" and not function.__code__.co_filename.startswith((*_LIBRARY_FOLDERS, "<frozen"))


@functools.lru_cache(maxsize=4096)
def _globals_in(code: types.CodeType) -> tuple[str, ...]:
    own = [each.argval for each in dis.get_instructions(code) if each.opname in ("LOAD_GLOBAL", "STORE_GLOBAL")]
    nested = [name for each in code.co_consts if isinstance(each, types.CodeType) for name in _globals_in(each)]
    return tuple(dict.fromkeys(own + nested))
