"""What `gradwatch.watch` returns, whatever the framework."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from types import TracebackType
from typing import Any, TypeVar

from gradwatch.monitor import Monitor
from gradwatch.records import Alert, GradientError, Notice

Result = TypeVar("Result")


class Stop(GradientError):
    """on_alert="stop" in a plain loop: it leaves the `with` block, and goes no further."""


class Watch(ABC):
    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._closed = False

    @property
    def alerts(self) -> list[Alert]:
        return self._monitor.alerts

    @property
    def notices(self) -> list[Notice]:
        return self._monitor.notices

    @abstractmethod
    def forward(self, loss_fn: Callable[[Any, Any], Result], batch: Any) -> Result:
        """Returns `loss_fn(model, batch)`: the loss, or a tuple that starts with it."""

    def backward(self, loss: Any) -> None:
        """Runs `loss.backward()`. Gluon loops that clip use it to mark where the gradient is still whole."""
        loss.backward()

    @abstractmethod
    def _detach(self) -> None:
        """Removes every hook."""

    def close(self) -> None:
        """Stops watching and prints the summary. Leaving the `with` block does this."""
        if not self._closed:
            self._closed = True
            self._detach()
            self._monitor.close()

    def __enter__(self) -> "Watch":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> bool:
        self.close()
        return isinstance(error, Stop)
