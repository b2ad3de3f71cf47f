"""Catch wrong gradients while a PyTorch, Lightning or MXNet Gluon job trains."""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = [
    "Alert",
    "Comparison",
    "GradientError",
    "GradientWarning",
    "Notice",
    "Report",
    "RunComparison",
    "Skipped",
    "Watch",
    "check",
    "compare",
    "is_replaying",
    "watch",
]

if TYPE_CHECKING:
    from gradwatch._api import check, watch
    from gradwatch._compare import RunComparison, compare
    from gradwatch._core.records import Alert, Comparison, GradientError, GradientWarning, Notice, Report, Skipped
    from gradwatch._core.replaying import is_replaying
    from gradwatch._core.watch import Watch
else:
    # Lazy, because `gradwatch run` must not import NumPy before the script has set the variables that it reads.
    _HOMES = {
        "check": "_api",
        "watch": "_api",
        "is_replaying": "_core.replaying",
        "Watch": "_core.watch",
        "compare": "_compare",
        "RunComparison": "_compare",
    }

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        home = import_module(f"{__name__}.{_HOMES.get(name, '_core.records')}")
        globals()[name] = getattr(home, name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
