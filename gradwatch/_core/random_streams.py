"""Puts back the random generators that user code draws from while gradwatch runs it.

Saving all generators would rewind those of other threads, such as a prefetching loader's. So each function that this
thread enters is searched for the generators that it names, and only those are saved.
"""

import pickle
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import BuiltinMethodType, FrameType, MethodType, ModuleType
from typing import Any

import numpy as np

_FRAMEWORKS = {"torch", "mxnet", "gradwatch", "numpy", "triton", "sympy", *sys.stdlib_module_names}
_DEPTH = 4  # as in `self.augmenter.settings.rng`


class RandomStreams:
    def __init__(self) -> None:
        self.has_found = False
        """Whether following the code has led to a generator."""
        self._saved: dict[int, tuple[Callable[[], Any], Callable[[Any], object], Any]] = {}

    def save(self, generator: Any) -> None:
        """Keeps the state of a generator of NumPy's, Python's or torch's, the first time that it is given."""
        if id(generator) in self._saved:
            return
        read: Callable[[], Any]
        write: Callable[[Any], object]
        if isinstance(generator, np.random.Generator):
            bits = generator.bit_generator
            read, write = (lambda: bits.state), (lambda state: setattr(bits, "state", state))
        elif isinstance(generator, random.Random):
            read, write = generator.getstate, generator.setstate
        else:
            read, write = generator.get_state, generator.set_state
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
                sys.setprofile(self._on_event)
            else:
                self._search([np.random.rand, random.random], ())
            yield
        finally:
            if traceable:
                sys.setprofile(profiler)
            self.rewind()

    def _on_event(self, frame: FrameType, event: str, _: object) -> None:
        if event == "call" and str(frame.f_globals.get("__name__")).partition(".")[0] not in _FRAMEWORKS:
            names = frame.f_code.co_names
            self._search([*frame.f_locals.values(), *map(frame.f_globals.get, names)], names)

    def _search(self, values: list[Any], names: tuple[str, ...]) -> None:
        for _ in range(_DEPTH):
            following: list[Any] = []
            for value in values:
                kind = type(value)
                if issubclass(kind, np.random.Generator | np.random.RandomState | random.Random):
                    if kind is not random.SystemRandom and (
                        hasattr(value, "gauss_next") or not isinstance(value, random.Random)
                    ):  # else still being made
                        self.save(value)
                        self.has_found = True
                elif kind in (BuiltinMethodType, MethodType):
                    following.append(value.__self__)
                elif kind in (list, tuple, dict):
                    following += (value.values() if kind is dict else value) if len(value) <= 16 else ()
                elif kind.__dictoffset__ and (kind is not ModuleType or not value.__name__.startswith("torch")):
                    for table in (kind.__dict__, vars(value)):
                        following += [table[name] for name in names if name in table]
            values = following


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
