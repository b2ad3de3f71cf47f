"""Sends curves, the verdict and alerts to the Weights & Biases or MLflow run that the script has open.

Neither library is imported here: a script that has a run open has imported it.
"""

import atexit
import os
import sys
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from typing import Any, ClassVar

from gradwatch._core.patch import patch
from gradwatch._core.records import Alert
from gradwatch._core.summary import Summary
from gradwatch._reporting import tables, wording
from gradwatch._reporting.events import LARGEST_FLOAT32
from gradwatch._reporting.failures import Notify, tolerated
from gradwatch._reporting.grouping import group_by_cause
from gradwatch._reporting.text import printable, printable_lines

OFF_VARIABLE = "GRADWATCH_NO_TRACKERS"
MOST_ANNOUNCED = 5  # causes; each may be an e-mail
LONGEST_TITLE = 63  # characters, as W&B demands
LONGEST_TEXT = 4000

_watches_by_run: Counter[str] = Counter()


class Trackers:
    """A watch keeps to the first run that it finds in each library, since a later one belongs to the next model."""

    def __init__(self, summarise: Callable[[], Summary], kept_alerts: Sequence[Alert], report: Notify) -> None:
        self._summarise = summarise
        self._kept_alerts = kept_alerts
        self._report = report
        self._sought = _kinds()
        self._found: list[_Tracker] = []
        self._announced = 0

    def look(self) -> None:
        """Call it now and then while training goes on."""
        for kind in [each for each in self._sought if each.module in sys.modules]:
            with _tolerated(kind, self._report):
                if run := kind.open_run(sys.modules[kind.module]):
                    self._sought.remove(kind)
                    tracker = kind(sys.modules[kind.module], run, self._send_last_status)
                    self._found.append(tracker)
                    self._send_status(tracker, self._summarise())

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        """After a failure they are given up, since a library may wait minutes for its server each time."""
        for tracker in self._open():
            if not tracker.has_failed:
                counted = {**values, "alerts": self._summarise().alert_count}
                tracker.has_failed = True
                with _tolerated(type(tracker), self._report):
                    tracker.scalars(step, {tag: float(min(value, LARGEST_FLOAT32)) for tag, value in counted.items()})
                    tracker.has_failed = False

    def announce(self, leads: Sequence[Alert]) -> None:
        """`leads` holds the first alert of each new cause."""
        causes = group_by_cause(leads)[: MOST_ANNOUNCED - self._announced]
        self._announced += len(causes)
        for tracker in self._open():
            with _tolerated(type(tracker), self._report):
                for cause in causes:
                    title = printable(f"gradwatch: {wording.first_cause([cause])}")
                    tracker.announce(title[:LONGEST_TITLE], "\n".join(printable_lines(cause.message))[:LONGEST_TEXT])

    def status(self) -> None:
        for tracker in self._open():
            with _tolerated(type(tracker), self._report):
                self._send_status(tracker, self._summarise())

    def close(self) -> None:
        for tracker in self._open():
            tracker.close()

    def _open(self) -> Iterator["_Tracker"]:
        return (each for each in self._found if each.is_open)

    def _send_last_status(self, tracker: "_Tracker", crash: str | None) -> None:
        """For a run that ends before the watch does."""
        with _tolerated(type(tracker), self._report):
            current = self._summarise()
            self._send_status(tracker, replace(current, finished=True, crash=current.crash or crash))

    def _send_status(self, tracker: "_Tracker", current: Summary) -> None:
        causes = group_by_cause(self._kept_alerts)
        facts = {"verdict": current.verdict, "headline": wording.headline(current, causes), "summary": str(current)}
        if causes:
            facts["cause"] = wording.first_cause(causes)
        page = f'<meta charset="utf-8">{tables.status(current, self._kept_alerts)}'
        tracker.status({name: printable(text)[:LONGEST_TEXT] for name, text in facts.items()}, page)


def end_tracked_runs(report: Notify) -> None:
    """For a process that is about to be killed, which would lose what the libraries have not yet sent."""
    for kind in _kinds():
        with _tolerated(kind, report):
            if kind.module in sys.modules and kind.open_run(sys.modules[kind.module]):
                kind.end_run(sys.modules[kind.module])


def _tolerated(kind: type["_Tracker"], report: Notify) -> AbstractContextManager[None]:
    return tolerated(f"logging to {kind.name}", "Training and checks go on, and the log folder has everything.", report)


OnEnd = Callable[["_Tracker", str | None], None]
"""Called just before a run that takes nothing afterwards ends, with the failure that ends it, if any."""


class _Tracker(ABC):
    name: ClassVar[str]
    module: ClassVar[str]

    def __init__(self, library: Any, run: Any, on_end: OnEnd) -> None:
        self.is_open = True
        self.has_failed = False
        self._library = library
        self._run = run
        self._on_end = on_end
        # A second model's "healthy" must not replace the first one's verdict.
        key = f"{self.module} {self._run_id}"
        _watches_by_run[key] += 1
        self._prefix = "gradwatch/" if _watches_by_run[key] == 1 else f"gradwatch_{_watches_by_run[key]}/"

    @staticmethod
    @abstractmethod
    def open_run(library: Any) -> Any:
        """None if there is none. `library` may be half imported, or a folder of logs that has the library's name."""

    @staticmethod
    @abstractmethod
    def end_run(library: Any) -> None: ...

    @property
    @abstractmethod
    def _run_id(self) -> str: ...

    @abstractmethod
    def scalars(self, step: int, values: Mapping[str, float]) -> None: ...

    @abstractmethod
    def status(self, facts: Mapping[str, str], page: str) -> None: ...

    @abstractmethod
    def announce(self, title: str, text: str) -> None: ...

    def close(self) -> None:
        self.is_open = False


class _WeightsAndBiases(_Tracker):
    name = "Weights & Biases"
    module = "wandb"

    def __init__(self, library: Any, run: Any, on_end: OnEnd) -> None:
        super().__init__(library, run, on_end)
        self._defined: set[str] = set()
        self._process = os.getpid()
        self._undo = ExitStack()
        # It is private, but the public `finish` is not called at the end of a `with` block.
        self._undo.callback(patch(run, "_finish", self._on_finish))
        # The last handler to be registered runs first, so this one comes before W&B stops its service.
        self._undo.callback(atexit.unregister, atexit.register(self._at_exit))

    @staticmethod
    def open_run(library: Any) -> Any:
        run = getattr(library, "run", None)
        return None if run is None or run.disabled else run

    @staticmethod
    def end_run(library: Any) -> None:
        library.finish()

    @property
    def _run_id(self) -> str:
        return f"{self._run.id} {self._run.start_time}"  # a resumed run goes on under the same names

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        """W&B has one counter of steps, which is the script's. So these join its next row, on their own axis."""
        axis = f"{self._prefix}step"
        row = {self._prefix + tag: value for tag, value in values.items()}
        for tag in row.keys() - self._defined:
            self._run.define_metric(tag, step_metric=axis)
            self._defined.add(tag)
        self._run.log({**row, axis: step}, commit=False)

    def status(self, facts: Mapping[str, str], page: str) -> None:
        entries = {**facts, "status": self._library.Html(page)}
        self._run.summary.update({self._prefix + name: value for name, value in entries.items()})

    def announce(self, title: str, text: str) -> None:
        self._run.alert(title, text, level="ERROR")

    def _on_finish(self, proceed: Callable[..., None], exit_code: int | None = None, *args: Any, **kwargs: Any) -> None:
        self._end(f"exit code {exit_code}" if exit_code else None)
        proceed(exit_code, *args, **kwargs)

    def _at_exit(self) -> None:
        error = getattr(sys, "last_value", None)
        self._end(type(error).__name__ if error else None)

    def _end(self, crash: str | None) -> None:
        if self.is_open and os.getpid() == self._process:
            self._on_end(self, crash)
            self.close()

    def close(self) -> None:
        super().close()
        self._undo.close()


class _MLflow(_Tracker):
    """A run that has ended still takes entries, so it gets the last verdict when the watch closes."""

    name = "MLflow"
    module = "mlflow"

    def __init__(self, library: Any, run: Any, on_end: OnEnd) -> None:
        super().__init__(library, run, on_end)
        self._client = library.MlflowClient()

    @staticmethod
    def open_run(library: Any) -> Any:
        return library.active_run() if hasattr(library, "active_run") else None

    @staticmethod
    def end_run(library: Any) -> None:
        library.end_run("KILLED")

    @property
    def _run_id(self) -> str:
        return str(self._run.info.run_id)

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        now = int(1000 * time.time())
        metrics = [self._library.entities.Metric(self._prefix + tag, value, now, step) for tag, value in values.items()]
        self._client.log_batch(self._run_id, metrics=metrics)

    def status(self, facts: Mapping[str, str], page: str) -> None:
        tags = [self._library.entities.RunTag(self._prefix + name, text) for name, text in facts.items()]
        self._client.log_batch(self._run_id, tags=tags, synchronous=True)  # or an earlier verdict could arrive last
        self._client.log_text(self._run_id, page, f"{self._prefix}status.html")

    def announce(self, title: str, text: str) -> None:
        """MLflow sends no messages. The status has the alerts."""


def _kinds() -> list[type[_Tracker]]:
    return [] if os.environ.get(OFF_VARIABLE) else [_WeightsAndBiases, _MLflow]
