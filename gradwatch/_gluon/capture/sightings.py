"""Notes on every step which hand-written backwards and hybridized graphs take part, so that checks can go to new ones.

Imperative operators are left alone: a wrapper around each would cost more than the budget.
"""

import json
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import mxnet as mx

from gradwatch._core.patch import patch
from gradwatch._core.replaying import is_replaying
from gradwatch._gluon.capture import private
from gradwatch._gluon.capture.interception import users_line
from gradwatch._gluon.capture.private import Block, Symbol


@dataclass
class Sighted:
    operations: set[str] = field(default_factory=set)
    """The kinds of operators in hybridized graphs, and each line that calls a hand-written one."""
    hand_written: set[str] = field(default_factory=set)

    def add(self, other: "Sighted") -> None:
        self.operations |= other.operations
        self.hand_written |= other.hand_written


class Sightings:
    """It follows calls under `autograd.record` until it is closed or freed."""

    def __init__(self) -> None:
        self.sighted = Sighted()
        undo = ExitStack()
        undo.callback(patch(mx.autograd.Function, "__call__", _function))
        undo.callback(patch(mx.nd, "Custom", _custom))
        undo.callback(patch(*private.HYBRID_CALL, _hybrid_block))
        self._unpatch = weakref.finalize(self, undo.close)
        _open.add(self)

    def take(self) -> Sighted:
        """What has run since the last call."""
        sighted = self.sighted
        self.sighted = Sighted()
        return sighted

    def close(self) -> None:
        _open.discard(self)
        self._unpatch()


_open: weakref.WeakSet[Sightings] = weakref.WeakSet()
_graphs: weakref.WeakKeyDictionary[Block, tuple[Symbol, Sighted]] = weakref.WeakKeyDictionary()


def _is_training() -> bool:
    return bool(mx.autograd.is_recording()) and not is_replaying()


def _note(found: Sighted) -> None:
    for each in list(_open):
        each.sighted.add(found)


def _note_call(name: str) -> None:
    if _is_training():
        _note(Sighted({f"{name} at {users_line()}"}, {name}))


def _function(call: Callable[..., Any], function: Any, *inputs: Any) -> Any:
    _note_call(type(function).__name__)
    return call(function, *inputs)


def _custom(call: Callable[..., Any], *inputs: Any, **attributes: Any) -> Any:
    _note_call(str(attributes.get("op_type")))
    return call(*inputs, **attributes)


def _hybrid_block(call: Callable[..., Any], block: Block, *arguments: Any) -> Any:
    result = call(block, *arguments)
    if _is_training():
        symbol = private.cached_symbol(block)
        known = _graphs.get(block)
        if known is None or known[0] is not symbol:
            _graphs[block] = symbol, _contents(symbol)
        _note(_graphs[block][1])
    return result


def _contents(symbol: Symbol) -> Sighted:
    nodes = json.loads(symbol.tojson())["nodes"]
    custom = {node["attrs"]["op_type"] for node in nodes if node["op"] == "Custom"}
    return Sighted({node["op"] for node in nodes}, custom)
