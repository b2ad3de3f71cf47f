"""Temporary changes to other people's objects, for the places where a framework offers no hook."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

Listener = Callable[..., Any]
_ABSENT = object()


class Tap:
    """Routes calls of `owner.name` through listeners, each called as `listener(proceed, *args, **kwargs)`.

    Listeners may leave in any order; the original is back once the last has left.
    """

    def __init__(self, owner: object, name: str) -> None:
        self._owner, self._name = owner, name
        self._listeners: list[Listener] = []
        self._installed: Any = None
        self._original: Any = None

    def add(self, listener: Listener) -> None:
        if self._installed is None:
            self._original = vars(self._owner)[self._name]
            self._installed = self._wrap(self._original)
            setattr(self._owner, self._name, self._installed)
        self._listeners.append(listener)

    def remove(self, listener: Listener) -> None:
        if listener in self._listeners:
            self._listeners.remove(listener)
        # If someone else has wrapped our wrapper, it stays and passes calls through.
        if not self._listeners and self._installed is vars(self._owner)[self._name]:
            setattr(self._owner, self._name, self._original)
            self._installed = None

    @contextmanager
    def heard_by(self, listener: Listener) -> Iterator[None]:
        try:
            self.add(listener)
            yield
        finally:
            self.remove(listener)

    @contextmanager
    def alone(self, listener: Listener) -> Iterator[None]:
        """Listens for a while, with all other listeners muted."""
        others, self._listeners = self._listeners, []
        try:
            self.add(listener)
            yield
        finally:
            self._listeners = others
            self.remove(listener)

    def _wrap(self, original: Any) -> Any:
        function = original.__func__ if isinstance(original, classmethod) else original

        @functools.wraps(function)
        def tapped(*args: Any, **kwargs: Any) -> Any:
            proceed = function
            for listener in self._listeners:
                proceed = functools.partial(listener, proceed)
            return proceed(*args, **kwargs)

        return classmethod(tapped) if isinstance(original, classmethod) else tapped


@contextmanager
def overridden(target: object, name: str, value: object) -> Iterator[None]:
    """Shadows one attribute of one instance, without calling its `__setattr__`."""
    attributes = vars(target)
    before = attributes.get(name, _ABSENT)
    try:
        attributes[name] = value
        yield
    finally:
        if before is _ABSENT:
            attributes.pop(name, None)
        else:
            attributes[name] = before
