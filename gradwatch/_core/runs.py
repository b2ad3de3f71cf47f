"""For `gradwatch run`: one model's training, and how a sweep's next model is told from another part of this one."""

import gc
import sys
import threading
import weakref
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from types import FrameType
from typing import Generic, NamedTuple, Protocol, TypeVar

from gradwatch._core.monitor import Monitor
from gradwatch._core.options import Options
from gradwatch._core.watch import Watch

Running = TypeVar("Running", bound=Watch, covariant=True)


class Origin(NamedTuple):
    """Where an optimizer was made, and for what."""

    stack: int
    shapes: Hashable

    @classmethod
    def here(cls, shapes: Hashable) -> "Origin":
        lines = []
        frame: FrameType | None = sys._getframe()
        while frame:
            if not frame.f_globals.get("__name__", "").startswith(("gradwatch.", "torch.")):
                lines.append((frame.f_code.co_filename, frame.f_lineno))
            frame = frame.f_back
        return cls(hash(tuple(lines)), shapes)


class Run(Generic[Running]):
    def __init__(self, watch: Running, monitor: Monitor, origin: Origin) -> None:
        self.watch = watch
        self.monitor = monitor
        self.origin = origin
        """That of its first optimizer."""
        self.stacks = {origin.stack}
        self.thread = threading.current_thread()
        self.has_stepped: weakref.WeakKeyDictionary[object, bool] = weakref.WeakKeyDictionary()
        """For each of its optimizers that is still alive."""
        self.updates = 0
        self.log_dir: str | None = None
        """From when it begins to train."""

    def unused_optimizers(self) -> list[str]:
        if self.updates and len(self.has_stepped) == 1 and len(self.stacks) == 1:  # whose else would they be
            return []
        return [type(optimizer).__name__ for optimizer, has_stepped in self.has_stepped.items() if not has_stepped]

    def is_followed_by(self, origin: Origin) -> bool:
        """Whether an optimizer of other parameters starts the next run. If not, it is like a GAN's second one."""
        if origin.stack in self.stacks:
            # A loop has come round again. If another optimizer came first, this is an inner loop, as in MAML.
            return bool(self.updates) and origin.stack == self.origin.stack
        if self.monitor.rank is not None:  # the rest may not hold on every rank
            return False
        if self.updates:
            if origin.shapes == self.origin.shapes and not self.unused_optimizers():
                return True
            gc.collect()
        return not self.has_stepped


class Runs(Protocol):
    """The runs of this process, as a backend's discovery sees them."""

    @property
    def options(self) -> Options: ...

    @property
    def open(self) -> list[Run[Watch]]: ...

    def guard(self) -> AbstractContextManager[None]:
        """Around all of discovery's work: one thread at a time, and no failure reaches the script."""

    def has_room(self) -> bool:
        """Whether another run may start. If not, the open ones say so."""

    def start(self, make: Callable[[Callable[[int | None], Monitor]], Running], origin: Origin) -> Run[Running]:
        """`make` builds the watch, given a function that opens the monitor for a rank."""

    def open_logs(self, run: Run[Watch]) -> None:
        """Once it trains. An optimizer that is never used leaves no folder."""

    def finish(self, run: Run[Watch]) -> None: ...

    def discard(self, run: Run[Watch]) -> None:
        """Ends one that has seen no update, and leaves its folder to the next."""

    def note_backward(self, idle_passes: int) -> None:
        """As a backward pass begins, with the number since the last update."""

    def explain(self, reason: str) -> None:
        """What to say if the script ends with nothing checked."""
