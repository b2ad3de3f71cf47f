"""Copies what the optimizer is given for a sample of the parameters, and what it makes of them."""

import copy
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import partial
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any

import mxnet as mx

from gradwatch._core.errors import NotCheckable, foreign
from gradwatch._core.patch import patched
from gradwatch._gluon import arrays, devices
from gradwatch._gluon.capture import private
from gradwatch._gluon.capture.private import Array, Block, Parameter, Trainer

MOST_VALUES = 2**20  # in one sample, unless its only parameter is larger
MOST_PARAMETERS = 32
_ENTRY = "update_multi_precision"  # every update passes through it, on a local kvstore too


@dataclass
class Sample:
    """One parameter in one call of the optimizer."""

    name: str
    index: int
    is_listed: bool
    """Whether the optimizer took several parameters at once, in lists."""
    optimizer: Any
    """A copy from just before the call, since some keep state that each parameter's update advances."""
    weight: Array
    gradient: Array
    state: Any
    new_weight: Array = None
    new_state: Any = None


@dataclass
class Update:
    """One step's samples. `recording` fills it."""

    net: Block
    trainer: Trainer
    wanted: dict[Parameter, str]
    samples: list[Sample] = field(default_factory=list)
    refusal: str | None = None

    @contextmanager
    def recording(self, guard: Callable[[], AbstractContextManager[None]]) -> Iterator[None]:
        optimizer = private.optimizer_of(self.trainer)
        replaced = [
            name
            for name, value in vars(optimizer).items()
            if hasattr(type(optimizer), name) and isinstance(value, FunctionType | MethodType | partial)
        ]
        if private.updates_on_servers(self.trainer):
            self.refusal = "the optimizer runs on the kvstore's servers. Pass update_on_kvstore=False to the Trainer."
        elif replaced:  # such a function would still act on the live optimizer
            self.refusal = f"{replaced[0]} was replaced on the optimizer itself. Override it in a subclass instead."
        if self.refusal:
            yield
        else:
            with patched(optimizer, _ENTRY, partial(self._call, optimizer, guard)):
                yield

    def _call(self, optimizer: Any, guard: Any, update: Callable[..., Any], *arguments: Any) -> Any:
        taken = []
        with guard():
            try:
                taken = self._copy_inputs(optimizer, *arguments)
            except NotCheckable as reason:
                self.refusal = str(reason)
        result = update(*arguments)
        with guard():
            for sample, weight, state in taken:
                sample.new_weight = arrays.snapshot(weight)
                sample.new_state = map_state(state, arrays.snapshot)
                self.samples.append(sample)
        return result

    def _copy_inputs(self, optimizer: Any, *arguments: Any) -> list[tuple[Sample, Array, Any]]:
        """The new samples, each with the live weight and state that the update is about to change."""
        parameters = private.trained_by(self.trainer)
        is_listed = isinstance(arguments[0], list | tuple)
        updated = list(zip(*arguments, strict=True)) if is_listed else [arguments]
        taken = []
        duplicate = None
        for index, weight, gradient, state in updated:
            if not self.refusal and (name := self.wanted.pop(parameters[index], None)):
                if arrays.count(weight) > MOST_VALUES:
                    devices.require_memory(160 * arrays.count(weight), weight.context)
                with foreign("copying the optimizer"):
                    duplicate = duplicate or self._copy_optimizer(optimizer)
                    copies = arrays.snapshot(weight), arrays.snapshot(gradient), map_state(state, arrays.snapshot)
                taken.append((Sample(name, index, is_listed, duplicate, *copies), weight, state))
        return taken

    def _copy_optimizer(self, optimizer: Any) -> Any:
        """It gets nothing of the net, but for the names and multipliers that it looks up."""
        parameters = private.trained_by(self.trainer)
        memo = dict.fromkeys(map(id, (self.trainer, *parameters, *private.blocks_in(self.net))))
        duplicate = copy_optimizer(optimizer, memo)
        duplicate.param_dict = {
            index: SimpleNamespace(name=each.name, shape=each.shape, lr_mult=each.lr_mult, wd_mult=each.wd_mult)
            for index, each in optimizer.param_dict.items()
        }
        return duplicate


def copy_optimizer(optimizer: Any, memo: Mapping[int, Any] | None = None) -> Any:
    duplicate = object.__new__(type(optimizer))
    attributes = {name: value for name, value in vars(optimizer).items() if name not in ("param_dict", _ENTRY)}
    vars(duplicate).update(copy.deepcopy(attributes, {**(memo or {}), id(optimizer): duplicate}))
    duplicate.param_dict = optimizer.param_dict
    return duplicate


def map_state(state: Any, change: Callable[[Array], Any]) -> Any:
    """A copy of an optimizer's state for one parameter, with each array changed."""
    if isinstance(state, mx.nd.NDArray):
        return change(state)
    if type(state) in (list, tuple):
        return type(state)(map_state(item, change) for item in state)
    if type(state) is dict:
        return {key: map_state(item, change) for key, item in state.items()}
    return copy.deepcopy(state)


class Rotation:
    """Chooses each check's sample, so that every parameter has its turn."""

    def __init__(self) -> None:
        self._next = 0
        self._kept: dict[str, None] = {}

    def keep(self, names: Collection[str]) -> None:
        """A parameter whose update was wrong stays in view."""
        self._kept |= dict.fromkeys(names)

    def choose(self, names: Sequence[str], parameters: Mapping[str, Parameter]) -> dict[Parameter, str]:
        sizes = {name: sum(map(arrays.count, private.weight_arrays(parameters[name])[:1])) for name in names}
        kept = _within_bounds([name for name in self._kept if name in sizes], sizes)
        start = self._next % max(len(names), 1)
        turn = _within_bounds([*names[start:], *names[:start]], sizes)
        self._next = start + len(turn)
        return {parameters[name]: name for name in (*kept, *turn)}


def _within_bounds(names: Sequence[str], sizes: Mapping[str, int]) -> list[str]:
    total = 0
    chosen = list(names[:MOST_PARAMETERS])
    for count, name in enumerate(chosen):
        total += sizes[name]
        if count and total > MOST_VALUES:
            return chosen[:count]
    return chosen
