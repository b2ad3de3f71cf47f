"""`gradwatch run`: runs a script in this process, as `python` would, and watches the optimizers that it makes."""

import os
import runpy
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from gradwatch._core.options import Options
from gradwatch._core.patch import patch
from gradwatch._core.records import GradientError
from gradwatch._reporting import open_monitor

if TYPE_CHECKING:
    from gradwatch._torch.discovery import Discovery


def run(target: str, is_module: bool, arguments: Sequence[str], options: Options, report: Callable[[], object]) -> None:
    """Whatever the script raises, `SystemExit` included, goes on after the report."""
    sys.argv = [target, *arguments]
    sys.path[0] = os.getcwd() if is_module else os.path.dirname(os.path.realpath(target))
    watcher, failed, process = _Watcher(options), True, os.getpid()
    try:
        runpy.run_module(target, None, "__main__", True) if is_module else runpy.run_path(target, None, "__main__")
        failed = False
    except (SystemExit, GradientError) as error:
        failed = isinstance(error, SystemExit) and bool(error.code)
        raise
    finally:
        watcher.undo.close()
        if os.getpid() == process and watcher.discovery and watcher.discovery.watch:
            watcher.discovery.watch.finish(failed)
            if watcher.discovery.watch.writes:
                report()
        elif os.getpid() == process:
            print("gradwatch: the script made no torch optimizer, so nothing was checked.", file=sys.stderr)


class _Watcher(MetaPathFinder):
    """Waits for the script to import torch, which reads variables that the script may set first."""

    def __init__(self, options: Options) -> None:
        self._options, self.undo = options, ExitStack()
        self.discovery: Discovery | None = None
        if "torch" in sys.modules:
            self._attach()
        else:
            sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name != "torch":
            return None
        sys.meta_path.remove(self)
        try:
            spec = find_spec(name)
        finally:
            sys.meta_path.insert(0, self)  # this may only be a library's test for whether torch is installed
        if spec and spec.loader:
            self.undo.callback(patch(spec.loader, "exec_module", self._after_import))
        return spec

    def _after_import(self, proceed: Callable[..., None], module: Any) -> None:
        proceed(module)
        if module.__name__ == "torch":
            sys.meta_path.remove(self)
            self._attach()

    def _attach(self) -> None:
        from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

        def made(proceed: Callable[..., None], optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
            proceed(optimizer, *args, **kwargs)
            self._on_optimizer(optimizer, False)

        self.undo.callback(patch(Optimizer, "__init__", made))
        # One that was unpickled, or made before the process group, is found as it steps.
        self.undo.enter_context(register_optimizer_step_post_hook(lambda each, *_: self._on_optimizer(each, True)))

    def _on_optimizer(self, optimizer: Any, has_stepped: bool) -> None:
        if self.discovery is None:
            from gradwatch._torch.discovery import Discovery

            self.discovery = Discovery(self._options, partial(open_monitor, self._options))
        self.discovery.on_optimizer(optimizer, has_stepped)
