"""The one way in which gradwatch changes other people's objects, for the places where a framework offers no hook."""

import functools
import inspect
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ClassMethodDescriptorType
from typing import Any

Wrapper = Callable[..., Any]
"""Called as `wrapper(original, *args, **kwargs)`. For a method of a class, `args` starts with the instance."""

_ABSENT = object()
_lock = threading.RLock()
# Weak, since a patch holds its owner: the installed function keeps it alive for as long as the owner lives.
_patches: "weakref.WeakValueDictionary[tuple[int, str], _Patch]" = weakref.WeakValueDictionary()


def patch(owner: object, name: str, wrapper: Wrapper, decorate: Wrapper | None = None) -> Callable[[], None]:
    """Sends calls of `owner.name` through `wrapper`, until the returned function is called.

    Patches of one attribute may be undone in any order and on any thread. A wrapper that is added twice runs once.
    `decorate` is applied to the function that takes the attribute's place.
    """
    key = (id(owner), name)
    added = [wrapper]
    with _lock:
        installed = _patches[key] = _patches.get(key) or _Patch(owner, name, decorate)
        installed.set_wrappers([*installed.wrappers, wrapper])

    def undo() -> None:
        with _lock:
            if added:
                remaining = list(installed.wrappers)
                remaining.remove(added.pop())
                installed.set_wrappers(remaining)
                if not remaining:
                    _patches.pop(key).uninstall()

    return undo


@contextmanager
def patched(owner: object, name: str, wrapper: Wrapper, decorate: Wrapper | None = None) -> Iterator[None]:
    undo = patch(owner, name, wrapper, decorate)
    try:
        yield
    finally:
        undo()


class _Patch:
    def __init__(self, owner: Any, name: str, decorate: Wrapper | None) -> None:
        self._owner = owner
        self._name = name
        self._before = vars(owner).get(name, _ABSENT)
        self.wrappers: list[Wrapper] = []
        static: Any = inspect.getattr_static(owner, name) if isinstance(owner, type) else None
        is_classmethod = isinstance(static, classmethod | ClassMethodDescriptorType)
        self._original: Any = getattr(owner, name)
        if is_classmethod:
            self._original = lambda cls, *args, **kwargs: static.__get__(None, cls)(*args, **kwargs)
        self._chain = self._original

        @functools.wraps(self._original)
        def through_wrappers(*args: Any, **kwargs: Any) -> Any:
            return self._chain(*args, **kwargs)

        function = decorate(through_wrappers) if decorate else through_wrappers
        self._installed = classmethod(function) if is_classmethod else function
        self._assign(self._installed)

    def set_wrappers(self, wrappers: list[Wrapper]) -> None:
        chain = self._original
        for wrapper in dict.fromkeys(wrappers):
            chain = functools.partial(wrapper, chain)
        self.wrappers = wrappers
        self._chain = chain

    def uninstall(self) -> None:
        # If someone else has since wrapped the patch, it stays and passes calls through.
        if vars(self._owner).get(self._name) is self._installed:
            self._assign(self._before)

    def _assign(self, value: object) -> None:
        owner = self._owner
        name = self._name
        if isinstance(owner, type) and value is _ABSENT:
            delattr(owner, name)
        elif isinstance(owner, type):
            setattr(owner, name, value)
        elif value is _ABSENT:
            del vars(owner)[name]
        else:
            vars(owner)[name] = value  # not `setattr`, which modules and blocks override
