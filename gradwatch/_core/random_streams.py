"""Puts back the random generators that user code draws from while gradwatch runs it.

Saving all generators would rewind those of other threads, such as a prefetching loader's. So each function that this
thread enters is searched for the generators that it names, and only those are saved.
"""

import pickle
import random
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from types import BuiltinMethodType, FrameType, MethodType, ModuleType
from typing import Any

import numpy as np

_FRAMEWORKS = {"torch", "mxnet", "gradwatch", "numpy", "triton", "sympy", *sys.stdlib_module_names}
_DEPTH = 4  # as in `self.augmenter.settings.rng`
_LARGEST_SEARCHED = 16  # a larger container is data


class RandomStreams:
    def __init__(self) -> None:
        self.has_found = False
        """Whether following the code has led to a generator."""
        self._saved: dict[int, tuple[Callable[[], Any], Callable[[Any], object], Any]] = {}

    def save(self, generator: Any) -> None:
        """Keeps the state of a generator of NumPy's, Python's or torch's, the first time that it is given."""
        if id(generator) in self._saved:
            return
        read, write = _accessors(generator)
        self._saved[id(generator)] = read, write, read()

    def moved(self) -> bool:
        """Whether anything has been drawn from the saved generators."""
        return any(_as_bytes(read()) != _as_bytes(state) for read, _, state in self._saved.values())

    def rewind(self) -> None:
        for _, write, state in self._saved.values():
            write(state)

    @contextmanager
    def following(self) -> Iterator[None]:
        """Saves what this thread's code may draw from, and rewinds all that was saved at the end."""
        profiler = sys.getprofile()
        # A profiler written in C cannot be put back from Python, so under one only the global streams are kept.
        traceable = profiler is None or callable(profiler)
        try:
            if traceable:
                sys.setprofile(self.on_profile_event)
            else:
                self._search([np.random.rand, random.random], ())
            yield
        finally:
            if traceable:
                sys.setprofile(profiler)
            self.rewind()

    def on_profile_event(self, frame: FrameType, event: str, _: object) -> None:
        if event == "call" and str(frame.f_globals.get("__name__")).partition(".")[0] not in _FRAMEWORKS:
            names = frame.f_code.co_names
            self._search([*frame.f_locals.values(), *map(frame.f_globals.get, names)], names)

    def _search(self, values: list[Any], names: tuple[str, ...]) -> None:
        for _ in range(_DEPTH):
            following: list[Any] = []
            for value in values:
                if not issubclass(type(value), np.random.Generator | np.random.RandomState | random.Random):
                    following += _parts_of(value, names)
                elif _has_state(value):
                    self.save(value)
                    self.has_found = True
            values = following


def _accessors(generator: Any) -> tuple[Callable[[], Any], Callable[[Any], object]]:
    """The functions that read and write its state."""
    if isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        return partial(getattr, bits, "state"), partial(setattr, bits, "state")
    if isinstance(generator, random.Random):
        return generator.getstate, generator.setstate
    return generator.get_state, generator.set_state


def _has_state(generator: object) -> bool:
    """One of Python's has none while it is still being made."""
    if isinstance(generator, random.Random):
        return type(generator) is not random.SystemRandom and hasattr(generator, "gauss_next")
    return True


def _parts_of(value: Any, names: tuple[str, ...]) -> Iterable[Any]:
    """What code that uses only these attribute names can reach from `value` in one move."""
    kind = type(value)
    if kind in (BuiltinMethodType, MethodType):
        return [value.__self__]
    if kind in (list, tuple, dict):
        if len(value) > _LARGEST_SEARCHED:
            return ()
        return list(value.values() if kind is dict else value)
    if not kind.__dictoffset__ or (kind is ModuleType and value.__name__.startswith("torch")):
        return ()
    return [table[name] for table in (kind.__dict__, vars(value)) for name in names if name in table]


@contextmanager
def unfollowed() -> Iterator[None]:
    """For gradwatch's own work inside user code, which following would only slow down."""
    profiler = sys.getprofile()
    is_ours = isinstance(getattr(profiler, "__self__", None), RandomStreams)
    try:
        if is_ours:
            sys.setprofile(None)
        yield
    finally:
        if is_ours:
            sys.setprofile(profiler)


def _as_bytes(state: Any) -> bytes:
    return pickle.dumps(state.numpy() if hasattr(state, "numpy") else state)
