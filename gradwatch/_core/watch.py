"""What `gradwatch.watch` returns, whatever the framework."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import suppress
from types import TracebackType
from typing import Any, TypeVar

from gradwatch._core.errors import foreign
from gradwatch._core.monitor import STATE_VERSION, Monitor
from gradwatch._core.records import Alert, GradientError, Notice

Result = TypeVar("Result")


class Stop(GradientError):
    """on_alert="stop" in a plain loop: it leaves the `with` block, and goes no further."""


class UnreportedError(Exception):
    """Stands for the error that ended a fit, where the trainer did not tell its callbacks."""


class Watch(ABC):
    """Follows one training run. `gradwatch.watch` makes it."""

    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._step = 0
        self._closed = False
        self._failed = False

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

    def state_dict(self) -> dict[str, Any]:
        """The step count, the alert history and fingerprints of this moment, as plain values for a checkpoint."""
        state = {"step": self._step}
        # Not on the checks' account: a loop that asks at every step would then never be checked again.
        with self._monitor.guard("taking fingerprints for the checkpoint", "sentinel"):
            state |= self._fingerprints()
        return {**self._monitor.state_dict(), **state}

    @abstractmethod
    def _fingerprints(self) -> dict[str, Any]: ...

    @abstractmethod
    def _expect(self, state: Mapping[str, Any]) -> None:
        """Takes what `_fingerprints` returned, among the rest of a state."""

    def load_state_dict(self, state: Mapping[str, Any] | None) -> None:
        """Call it before the first step of a resumed run, so that the plots go on at the right step."""
        if state is not None:  # a checkpoint from before gradwatch was added
            self._monitor.load_state_dict(state)
            if isinstance(state, Mapping) and state.get("version") == STATE_VERSION:
                with self._monitor.guard("reading the checkpoint's fingerprints", "check"), foreign("reading them"):
                    self._expect(state)
            if isinstance(state, Mapping) and isinstance(state.get("step"), int):
                self.go_to(state["step"])

    def go_to(self, step: int) -> None:
        """For a resume, and for a trainer that counts the steps."""
        self._step = step

    @abstractmethod
    def _remove_hooks(self) -> None: ...

    @abstractmethod
    def _detach(self) -> None:
        """Removes every hook, and settles what is pending."""

    def abandon(self) -> None:
        """For the copy that a forked process has inherited: it stops, and writes and says nothing."""
        self._closed = True
        self._monitor.output = None
        self._remove_hooks()

    def close(self) -> None:
        """Stops watching and prints the summary. Leaving the `with` block does this."""
        if not self._closed:
            self._closed = True
            try:
                self._detach()
            finally:
                self._monitor.close()

    def finish(self, error: BaseException | None) -> None:
        """`close`, for a run that an `error` may have ended: then nothing waits for other ranks or pending checks."""
        is_clean_exit = isinstance(error, SystemExit) and not error.code
        self._failed = not (error is None or is_clean_exit or isinstance(error, GradientError))
        if self._failed and isinstance(error, Exception | SystemExit) and not self._closed:
            self._monitor.crash = type(error).__name__
        with suppress(Stop):  # a last reading may ask for it
            self.close()

    def __enter__(self) -> "Watch":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> bool:
        self.finish(error)
        return isinstance(error, Stop)
