"""The files of a running job: written at once on a disk, and uploaded beside training to a URL."""

import atexit
import errno
import os
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from io import FileIO

from gradwatch._core.records import Notice
from gradwatch._reporting.failures import Notify, tolerated
from gradwatch._reporting.folders import Folder, LocalFolder, RemoteFolder
from gradwatch._reporting.summary import FAILURE_FILE_NAME, FILE_NAME

UPLOAD_SECONDS = 30.0
CLOSING_SECONDS = 60.0

_STILL_ALERTING = "Checks go on, and alerts still reach warnings and .alerts."


class LocalFiles:
    """Unbuffered and without a thread: a full disk shows here and now, and `kill -9` loses nothing."""

    def __init__(self, folder: LocalFolder, report: Notify) -> None:
        self._folder = folder
        self._report = report
        self._open: dict[str, FileIO] = {}
        self.failure: str | None = None

    def append(self, name: str, content: bytes) -> bool:
        """Whether all of it was taken. In a file that exists already, it starts on a new line."""
        with self._writing():
            if name not in self._open:
                self._folder.path.mkdir(parents=True, exist_ok=True)
                file = FileIO(self._folder.path / name, "a+")
                self._open[name] = file
                file.seek(max(file.tell() - 1, 0))
                content = _line_end(file.read(1)) + content
            if self._open[name].write(content) < len(content):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return True
        self._close(name)
        return False

    def replace(self, name: str, content: bytes) -> None:
        with self._writing():
            self._folder.write(name, content)

    def publish(self) -> None:
        """What is written is there for readers already."""

    def close(self) -> None:
        for name in list(self._open):
            self._close(name)

    def _close(self, name: str) -> None:
        if name in self._open:
            with self._writing():
                self._open.pop(name).close()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        remedy = f"Plots and alerts.jsonl are lost. {_STILL_ALERTING} Free some space or change log_dir."
        with tolerated(f"writing to {self._folder}", remedy, self._report):
            try:
                yield
            except OSError as error:
                self.failure = error.strerror or type(error).__name__
                with suppress(OSError):  # or an earlier run's totals would pass for this one's
                    (self._folder.path / FAILURE_FILE_NAME).touch()
                raise


class UploadedFiles:
    """Keeps the files in memory, where they are a few megabytes, and has a thread upload each whole as it changes."""

    failure = None
    """An upload that fails loses nothing: it is tried again, and until then the totals there are not the last."""

    def __init__(self, folder: RemoteFolder, report: Notify) -> None:
        self._folder = folder
        self._report = report
        self._lock = threading.Lock()
        self._wake = threading.Event()
        self._contents: dict[str, bytearray] = {}
        self._changed: dict[str, None] = {}
        self._to_continue: set[str] = set()
        self._failures: deque[Notice] = deque(maxlen=1)
        self._closing = False
        self._thread = threading.Thread(target=self._run, name="gradwatch-uploads", daemon=True)
        with self._uploading(report):
            self._thread.start()
            atexit.register(self.close)  # a job that dies of an alert may never close its watch

    def append(self, name: str, content: bytes) -> bool:
        with self._lock:
            if name not in self._contents:
                self._to_continue.add(name)
            self._contents.setdefault(name, bytearray()).extend(content)
            self._changed[name] = None
        return True

    def replace(self, name: str, content: bytes) -> None:
        with self._lock:
            self._contents[name] = bytearray(content)
            self._changed[name] = None

    def publish(self) -> None:
        """Starts an upload now, and says so if an earlier one failed. It never waits."""
        self._wake.set()
        with suppress(IndexError):
            self._report(self._failures.pop())

    def close(self) -> None:
        atexit.unregister(self.close)
        self._closing = True
        self._wake.set()
        if self._thread.is_alive():
            self._thread.join(CLOSING_SECONDS)
        if self._thread.is_alive():
            text = f"{self._folder} did not answer in {CLOSING_SECONDS:g} s, so the logs there may lack their end."
            self._report(Notice(text))
        self.publish()

    def _run(self) -> None:
        is_last = False
        while not is_last:
            self._wake.wait(UPLOAD_SECONDS)
            self._wake.clear()
            is_last = self._closing
            with self._lock:
                names = self._changed
                self._changed = {}
            with self._uploading(self._failures.append):
                for name in sorted(names, key=lambda name: is_last and name == FILE_NAME):  # it marks the run as closed
                    self._upload(name)
                    del names[name]
            with self._lock:
                self._changed = {**self._changed, **names}  # what failed is tried again, after the rest

    def _upload(self, name: str) -> None:
        earlier = (self._folder.read(name) or b"") if name in self._to_continue else b""
        with self._lock:
            self._to_continue.discard(name)
            self._contents[name][:0] = earlier + _line_end(earlier)
            content = bytes(self._contents[name])
        self._folder.write(name, content)

    def _uploading(self, report: Notify) -> AbstractContextManager[None]:
        remedy = f"It is tried again until the run ends. {_STILL_ALERTING} Check the URL and its credentials."
        return tolerated(f"uploading to {self._folder}", remedy, report)


Files = LocalFiles | UploadedFiles


def open_files(folder: Folder, report: Notify) -> Files:
    return LocalFiles(folder, report) if isinstance(folder, LocalFolder) else UploadedFiles(folder, report)


def _line_end(earlier: bytes) -> bytes:
    """A killed run may have left half a line, which must not swallow the next one."""
    return b"\n" if earlier and not earlier.endswith(b"\n") else b""
