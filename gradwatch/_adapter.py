"""What every trainer's callback shares. An integration adds only the translation of its trainer's hooks."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Generic, TypeVar

from typing_extensions import Unpack

from gradwatch._api import parse_options
from gradwatch._core.monitor import Monitor
from gradwatch._core.options import OptionKeywords
from gradwatch._core.records import Alert, Notice
from gradwatch._core.watch import UnreportedError, Watch
from gradwatch._reporting import LogDirectory, Mirror, open_monitor

Running = TypeVar("Running", bound=Watch)


class Adapter(Generic[Running]):
    """Call `_start` when a fit begins and `_finish` when it ends. In between, `_watch` is the backend's watch."""

    def __init__(self, **options: Unpack[OptionKeywords]) -> None:
        self._options = parse_options(options)
        self.alerts: list[Alert] = []
        self.notices: list[Notice] = []
        self._watch: Running | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_watch": None}

    def _start(
        self,
        make: Callable[[Callable[[int | None], Monitor]], Running],
        log_dir: LogDirectory | None = None,
        state: Mapping[str, Any] | None = None,
        mirror: Mirror | None = None,
    ) -> Running:
        """`make` builds the watch, given a function that opens the monitor for a rank."""
        self._finish(UnreportedError())  # most trainers do not tell their callbacks about an error
        watch = make(partial(open_monitor, self._options, default_log_dir=log_dir, mirror=mirror))
        self._watch = watch
        watch.load_state_dict(state or None)
        self.alerts = watch.alerts
        self.notices = watch.notices
        return watch

    def _finish(self, error: BaseException | None = None) -> None:
        watch = self._watch
        self._watch = None
        if watch:
            watch.finish(error)
