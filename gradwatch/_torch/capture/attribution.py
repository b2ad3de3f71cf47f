"""Keeps an operator's warnings as they are without gradwatch: given once, and for the line that called it.

Python attributes a warning to a frame near the top of the stack, and its filters go by that frame's module and line.
Under a torch function mode that frame would be the mode's.
"""

import re
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from types import CodeType, FrameType, FunctionType
from typing import Any

from torch.overrides import handle_torch_function

PYTHON_LEVELS = 3  # nn.Softmax attributes its warning to the third frame above F.softmax; C++ always to the first
_RELAY = (lambda function, /, *args, **kwargs: function(*args, **kwargs)).__code__
_OWN_WARNINGS = ("ignore", None, Warning, re.compile(r"gradwatch\._torch\."), 0)


def as_called_from(caller: FrameType | None, function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, behind frames that have the files, lines and modules of `caller` and of the frames above it."""
    if caller is None:  # autograd's thread for a device calls a hook such as `torch.neg` from C++
        return function
    if _is_debugged():  # a breakpoint on one of those lines would stop there again
        return function
    frame: FrameType | None = caller
    levels = 1
    if caller.f_code is handle_torch_function.__code__ and caller.f_back:
        frame = caller.f_back.f_back  # past the Python function that has handed itself to the mode
        levels = PYTHON_LEVELS
    while frame and levels:
        if not str(frame.f_globals.get("__name__")).startswith("gradwatch._torch.trace."):  # it wraps module calls
            relay = FunctionType(_relay_at(frame.f_code.co_filename, frame.f_lineno or 1), frame.f_globals)
            function = partial(relay, function)
            levels -= 1
        frame = frame.f_back
    return function


@lru_cache(4096)
def _relay_at(filename: str, line: int) -> CodeType:
    return _RELAY.replace(co_filename=filename, co_firstlineno=line)


def _is_debugged() -> bool:
    monitoring = getattr(sys, "monitoring", None)  # from Python 3.12
    return sys.gettrace() is not None or bool(monitoring and monitoring.get_tool(monitoring.DEBUGGER_ID))


@contextmanager
def without_own_warnings() -> Iterator[None]:
    """Drops those of operators that a check calls again. `catch_warnings` would make Python repeat the earlier ones."""
    filters: Any = warnings.filters
    filters.insert(0, _OWN_WARNINGS)
    try:
        yield
    finally:
        with suppress(ValueError):  # the filters may have been reset meanwhile
            filters.remove(_OWN_WARNINGS)
