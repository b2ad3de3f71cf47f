"""A folder on this machine or at an fsspec URL, with the few operations that both kinds have."""

import os
import posixpath
import re
import shlex
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any

from gradwatch._core.errors import foreign

Location = str | os.PathLike[str]


@dataclass(frozen=True)
class LocalFolder:
    path: Path

    def __str__(self) -> str:
        return str(self.path)

    def __truediv__(self, name: str) -> "LocalFolder":
        return LocalFolder(self.path / name)

    def pinned(self) -> "LocalFolder":
        """The same folder, whatever the working directory later becomes."""
        return LocalFolder(self.path.absolute())

    def exists(self) -> bool:
        return self.path.is_dir()

    def find(self, pattern: str) -> list[str]:
        """The files at any depth whose paths end in this glob, relative to the folder and sorted."""
        return [file.relative_to(self.path).as_posix() for file in sorted(self.path.rglob(pattern))]

    def read(self, name: str) -> bytes | None:
        return (self.path / name).read_bytes() if (self.path / name).is_file() else None

    def write(self, name: str, content: bytes) -> None:
        """By renaming, so that neither a reader nor `kill -9` meets half a file."""
        self.path.mkdir(parents=True, exist_ok=True)
        draft = self.path / f"{name}.{os.getpid()}.tmp"
        try:
            draft.write_bytes(content)
            draft.replace(self.path / name)
        finally:
            draft.unlink(missing_ok=True)

    @contextmanager
    def filling(self) -> Iterator[Path]:
        """Makes this folder from what is written to the yielded directory. A failure leaves nothing."""
        self.path.mkdir(parents=True)
        with ExitStack() as on_failure:
            on_failure.callback(shutil.rmtree, self.path, ignore_errors=True)
            yield self.path
            on_failure.pop_all()

    def how_to_run(self, script: str) -> str:
        path = self.path / script
        return f"python {shlex.quote(str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path))}"


@dataclass(frozen=True)
class RemoteFolder:
    """It only ever writes whole files: an object store cannot append, and shows nothing before the file is closed."""

    url: str
    below: tuple[str, ...] = ()

    def __str__(self) -> str:
        """Without the password or the query, since this text gets into messages and pages."""
        return posixpath.join(re.sub(r"(://[^/:@]*):[^/]*@", r"\1@", self.url).partition("?")[0], *self.below)

    def __truediv__(self, name: str) -> "RemoteFolder":
        return replace(self, below=(*self.below, *PurePosixPath(name).parts))

    def pinned(self) -> "RemoteFolder":
        return self

    def exists(self) -> bool:
        with self._reading() as (system, path):
            return bool(system.isdir(path))

    def find(self, pattern: str) -> list[str]:
        with self._reading() as (system, path):
            files = [PurePosixPath("/", file).relative_to(PurePosixPath("/", path)) for file in system.find(path)]
        return [str(file) for file in sorted(files) if file.match(pattern)]

    def read(self, name: str) -> bytes | None:
        with (self / name)._reading() as (system, path):
            return bytes(system.cat_file(path)) if system.isfile(path) else None

    def write(self, name: str, content: bytes) -> None:
        system, path = (self / name)._open()
        system.makedirs(posixpath.dirname(path), exist_ok=True)
        system.pipe_file(path, content)

    @contextmanager
    def filling(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory() as directory:
            yield Path(directory)
            files = [file for file in Path(directory).rglob("*") if file.is_file()]
            for file in sorted(files, key=lambda file: file.suffix == ".py"):  # a script marks the folder as whole
                self.write(file.relative_to(directory).as_posix(), file.read_bytes())

    def how_to_run(self, script: str) -> str:
        return f"download {self}, and run python {script} in it"

    @contextmanager
    def _reading(self) -> Iterator[tuple[Any, str]]:
        with foreign(f"reading {self}"):  # each driver has errors of its own
            yield self._open()

    def _open(self) -> tuple[Any, str]:
        from fsspec.core import url_to_fs  # type: ignore[import-untyped]

        system, root = url_to_fs(self.url)  # fsspec keeps the connection
        return system, posixpath.join(root or system.root_marker, *self.below)


Folder = LocalFolder | RemoteFolder


def is_url(location: Location) -> bool:
    return "://" in os.fspath(location)


def open_folder(location: Location) -> Folder:
    """Raises ValueError for a URL that no installed driver serves. It connects to nothing."""
    text = os.fspath(location)
    if isinstance(location, Path) and re.match(r"[a-z]\w+:/", text):
        raise ValueError(f"{text} looks like a URL from which pathlib took a slash. Pass a URL as a string.")
    if not is_url(text) or text.startswith("file://"):
        return LocalFolder(Path(text.removeprefix("file://")).expanduser())
    # Late, since it would add a third to the time of importing gradwatch.
    from fsspec import get_filesystem_class  # type: ignore[import-untyped]

    folder = RemoteFolder(text)
    for scheme in re.findall(r"(?:^|::)([\w+.-]+)(?=://|::)", text):
        try:
            get_filesystem_class(scheme)
        except ImportError as error:
            raise ValueError(f"{folder} needs fsspec's driver for {scheme}://, which is missing: {error}") from error
        except ValueError as error:
            raise ValueError(
                f"{folder} has the unknown scheme {scheme}://. Give a path, or a URL that fsspec knows, such as s3://."
            ) from error
    return folder
