"""Runs a script or a module as the interpreter would."""

import builtins
import os
import pkgutil
import sys
from importlib.machinery import SourceFileLoader, SourcelessFileLoader
from types import ModuleType, TracebackType

from gradwatch._run.private import run_module

_OUR_FRAMES = ("gradwatch.", "importlib.")


def execute(target: str, is_module: bool, arguments: list[str]) -> None:
    """Its `__main__` stays for good: exit handlers, threads and pickles need it after the last line has run."""
    main = ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    sys.modules["__main__"] = main
    sys.argv = ["-m" if is_module else target, *arguments]
    path = os.path.join(os.getcwd(), target)
    if is_module:
        _put_first_on_path(os.getcwd())
        run_module(target)
    elif pkgutil.get_importer(path) is not None:  # a folder or a zip file, with a __main__.py
        _put_first_on_path(path)
        run_module("__main__", alter_argv=False)
    else:
        _put_first_on_path(os.path.dirname(os.path.realpath(path)))
        _run_file(path, main)


def _put_first_on_path(folder: str) -> None:
    if not (sys.flags.isolated or getattr(sys.flags, "safe_path", False)):
        sys.path[0] = folder


def _run_file(path: str, main: ModuleType) -> None:
    if path.endswith(".pyc"):
        loader: SourceFileLoader | SourcelessFileLoader = SourcelessFileLoader("__main__", path)
        code = loader.get_code("__main__")
    else:
        loader = SourceFileLoader("__main__", path)
        code = compile(loader.get_data(path), path, "exec", dont_inherit=True)
    assert code is not None
    vars(main).update(__file__=path, __cached__=None, __loader__=loader)
    exec(code, vars(main))


def hide_our_frames(error: BaseException) -> None:
    """For an error that goes on to the interpreter, which picks the exit status and calls the script's excepthook."""
    own = error.__traceback__
    while own and own.tb_frame.f_globals.get("__name__", "").startswith(_OUR_FRAMES):
        own = own.tb_next
    hook = sys.excepthook

    def show(kind: type[BaseException], raised: BaseException, _: TracebackType | None) -> None:
        sys.excepthook = hook
        hook(kind, raised.with_traceback(own), own)

    sys.excepthook = show
