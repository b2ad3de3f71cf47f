"""Waits for a process to begin training. Every child imports this, so it loads nothing else before it must."""

import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gradwatch._run.process import Process

VARIABLE = "GRADWATCH_RUN"

failure: str | None = None
_job: str | None = None
_process: "Process | None" = None


def follow_parent() -> None:
    if job := os.environ.get(VARIABLE):
        lay(job)


def lay(job: str) -> None:
    """A `gradwatch run` that is itself a child of one calls this twice, and its own job holds."""
    global _job
    is_first = _job is None
    _job = job
    if is_first:
        _after_import("torch", _lay_in_torch)
        _after_import("mxnet", _lay_in_mxnet)


def tripped() -> "Process | None":
    return _process


def _discovery(module: str) -> Any:
    """None if gradwatch cannot be loaded, as when a file of the script's hides a module that it needs."""
    global _process, failure
    from gradwatch._run import ending

    try:
        from gradwatch._run.job import Job
        from gradwatch._run.process import Process
    except Exception as error:
        failure = f"gradwatch could not be loaded: {error!r}."
        ending.say(f"gradwatch: process {os.getpid()} is not watched, since {failure}")
        return None
    assert _job is not None
    if _process is None:
        _process = Process(Job.decode(_job))
    return _process.discovery(module)


def _lay_in_torch(torch: Any) -> None:
    from gradwatch._core.patch import patch
    from gradwatch._run import private

    def is_loader_worker() -> bool:
        return torch.utils.data.get_worker_info() is not None

    def hand_over() -> Any:
        for undo in wires:
            undo()
        return _discovery("gradwatch._torch.discovery")

    def made(proceed: Callable[..., None], optimizer: Any, *args: Any, **kwargs: Any) -> None:
        proceed(optimizer, *args, **kwargs)
        if not is_loader_worker() and (discovery := hand_over()):
            discovery.on_optimizer(optimizer)

    def restored(proceed: Callable[..., None], *args: Any) -> None:
        proceed(*args)
        if not is_loader_worker():
            hand_over()

    def backward(proceed: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not is_loader_worker() and (discovery := hand_over()):
            return discovery.around_backward(proceed, *args, **kwargs)
        return proceed(*args, **kwargs)

    wires = [
        patch(torch.optim.Optimizer, "__init__", made),
        patch(torch.optim.Optimizer, "__setstate__", restored),
        private.patch_engine(torch, backward),
    ]


def _lay_in_mxnet(mxnet: Any) -> None:
    from gradwatch._core.patch import patch

    def made(proceed: Callable[..., None], trainer: Any, *args: Any, **kwargs: Any) -> None:
        proceed(trainer, *args, **kwargs)
        if discovery := _discovery("gradwatch._gluon.discovery"):
            discovery.on_trainer(trainer)

    patch(mxnet.gluon.Trainer, "__init__", made)


def _after_import(name: str, then: Callable[[ModuleType], None]) -> None:
    if name in sys.modules:
        then(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Finder(name, then))


class _Finder:
    """Finds what the others would, and calls `then` once it has been imported."""

    def __init__(self, name: str, then: Callable[[ModuleType], None]) -> None:
        self._name = name
        self._then = then
        self._is_awaited = True

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name != self._name or not self._is_awaited:
            return None
        from importlib.util import find_spec

        from gradwatch._core.patch import patch

        self._is_awaited = False
        try:
            spec = find_spec(name)
        finally:
            self._is_awaited = True  # this may only be a library's test for whether it is installed
        if spec and spec.loader and spec.submodule_search_locations:
            patch(spec.loader, "exec_module", self._execute)
        return spec

    def _execute(self, proceed: Callable[[ModuleType], None], module: ModuleType) -> None:
        proceed(module)
        if module.__name__ == self._name and self._is_awaited and hasattr(module, "autograd"):
            self._is_awaited = False
            self._then(module)
