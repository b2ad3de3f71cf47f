"""Hides gradwatch's own computations from what the user has set up to observe the training."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from gradwatch._torch import private
from gradwatch._torch.capture.attribution import without_own_warnings

Hook = Callable[..., Any]


class _Muted:
    """Takes a global hook's place. Other threads still call the hook."""

    def __init__(self, hook: Hook) -> None:
        self.hook = hook
        self._thread = threading.get_ident()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return None if threading.get_ident() == self._thread else self.hook(*args, **kwargs)


@contextmanager
def hidden_from_observers() -> Iterator[None]:
    """From dispatch modes, hooks for saved tensors, global hooks, anomaly detection and the display of warnings."""
    with without_own_warnings(), ExitStack() as stack:
        stack.callback(private.set_dispatch_modes, private.dispatch_modes())
        private.set_dispatch_modes([])
        stack.enter_context(private.without_saved_tensor_hooks())
        for table, key in _users_hooks([*private.MODULE_HOOKS, *private.OPTIMIZER_HOOKS]):
            table[key] = _Muted(table[key])
            stack.callback(_unmute, table, key)
        if torch.is_anomaly_enabled():
            checks_nan = torch.is_anomaly_check_nan_enabled()
            stack.callback(torch.set_anomaly_enabled, True, checks_nan)
            torch.set_anomaly_enabled(False, checks_nan)
        yield


def has_global_module_hooks() -> bool:
    return bool(_users_hooks(private.MODULE_HOOKS))


def _users_hooks(symbols: Sequence[str]) -> list[tuple[dict[int, Hook], int]]:
    tables = [getattr(*place) for place in map(private.locate, symbols) if place]
    return [(table, key) for table in tables for key, hook in list(table.items()) if not _is_own(hook)]


def _is_own(hook: Hook) -> bool:
    return str(getattr(hook, "__module__", "")).startswith("gradwatch.")


def _unmute(table: dict[int, Hook], key: int) -> None:
    if isinstance(muted := table.get(key), _Muted):
        table[key] = muted.hook
