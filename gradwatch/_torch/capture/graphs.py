"""What kinds of operators a backward pass has, on every step, for a few microseconds.

A graph is walked only if it differs from all earlier ones in its count of autograd nodes or in its Functions.
"""

import inspect
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType
from typing import Any

from torch import Tensor
from torch.autograd.function import BackwardCFunction

from gradwatch._core.causes import shorten
from gradwatch._core.patch import patch
from gradwatch._torch import private
from gradwatch._torch.capture.edges import walk

MOST_COUNTS = 256  # a model whose graph changes with its data never runs out of new ones
MOST_FUNCTIONS = 4096


@dataclass(eq=False)
class Graph:
    operations: set[str] = field(default_factory=set)
    hand_written: set[str] = field(default_factory=set)
    """The `autograd.Function`s, each with the place of its backward."""

    def add(self, roots: Sequence[Any]) -> None:
        starts = [root.grad_fn if isinstance(root, Tensor) else root.node for root in roots]
        for kind in set(map(type, walk(starts))):
            if not issubclass(kind, BackwardCFunction):
                self.operations.add(kind.__name__)
            elif _is_torchs_own(kind):
                self.operations.add(_name_of(kind))
            else:
                self.hand_written.add(_name_of(kind))


class Graphs:
    def __init__(self) -> None:
        self._applied: set[type] = set()
        """The contexts' classes of the Functions since the last backward pass."""
        self._known: dict[Hashable, Graph] = {}
        self._counted = private.autograd_node_count()
        self._new: Graph | None = None
        place = private.locate(private.FUNCTION_CONTEXT)
        wrapper = private.keep_out_of_dynamo(self._on_context)
        self.close = patch(*place, wrapper, private.keep_out_of_dynamo) if place else lambda: None

    def _on_context(self, proceed: Callable[..., None], context: Any, *args: Any, **kwargs: Any) -> None:
        if len(self._applied) < MOST_FUNCTIONS:
            self._applied.add(type(context))
        proceed(context, *args, **kwargs)

    def of(self, roots: Sequence[Any]) -> Graph:
        """Call it as a backward pass starts."""
        functions = frozenset(map(_name_of, list(self._applied)))
        count = private.autograd_node_count() - self._counted
        self._new = None
        if (functions, count) in self._known:
            return self._known[functions, count]
        key = functions, count if len(self._known) < MOST_COUNTS else None
        if key not in self._known:
            self._known[key] = self._new = Graph()
            self._new.add(roots)
        return self._known[key]

    def add_nested(self, roots: Sequence[Any]) -> None:
        """A reentrant checkpoint makes its block's graph only during the backward pass."""
        if self._new:
            self._new.add(roots)

    def restart(self) -> None:
        """Call it as a backward pass ends, and after gradwatch has made graphs of its own."""
        self._applied.clear()
        self._counted = private.autograd_node_count()


def _is_torchs_own(context: type) -> bool:
    """A library's operator gets its Function from torch, and is hand-written all the same."""
    module = private.function_of(context).__module__
    return module.startswith("torch.") and not module.startswith("torch._library")


def _name_of(context: type) -> str:
    function: Any = private.function_of(context)
    if (graph := private.compiled_graph_id(function)) is not None:
        return f"compiled graph {graph}"
    return _located(function.__name__, getattr(inspect.unwrap(function.backward), "__code__", None))


@lru_cache(MOST_FUNCTIONS)
def _located(name: str, backward: CodeType | None) -> str:
    return f"{name} ({shorten(f'{backward.co_filename}:{backward.co_firstlineno}')})" if backward else name
