"""A script cannot tell `gradwatch run` from `python`."""

import py_compile
import subprocess
import textwrap
import zipapp
from pathlib import Path

import pytest
from scripts import GRADWATCH, PYTHON

SCRIPTS = {
    "globals": """
        import sys
        print(sys.argv, sys.path, __file__, __name__, __package__, __spec__ and __spec__.name, __cached__)
        print(sorted(globals()), type(__loader__), type(__builtins__))
    """,
    "imports": "import sys; print({'numpy', 'torch', 'PIL', 'fsspec', 'tensorboard'} & set(sys.modules))",
    "exit handler": """
        import atexit, pickle
        class Saved: pass
        atexit.register(lambda: print(pickle.dumps(Saved())))
    """,
    "thread": """
        import pickle, threading
        class Saved: pass
        threading.Thread(target=lambda: (threading.main_thread().join(), print(pickle.dumps(Saved())))).start()
    """,
    "traceback": "def fail():\n    raise KeyError(1) from OSError()\nfail()",
    "syntax error": "print(1)\nx = = 1",
    "excepthook": """
        import sys, traceback
        sys.excepthook = lambda kind, error, frames: print(traceback.format_tb(frames))
        1 / 0
    """,
    "exit with text": "raise SystemExit('no data')",
    "exit at once": "import os; os._exit(5)",
    "interrupt": "raise KeyboardInterrupt",
    "no streams": "import sys; print(1); sys.stdout.close(); sys.stdout = sys.stderr = None",
    "encoding": "# coding: latin-1\nprint(ascii('é'))",
    "fork": "import os\nif os.fork():\n    os.wait()\nprint(__name__)",
}


def compare(*arguments):
    bare, watched = (
        subprocess.run([*each, *arguments], capture_output=True, text=True) for each in (PYTHON, GRADWATCH)
    )
    own, _, last = watched.stderr.partition("gradwatch: nothing was checked")
    assert (watched.returncode, watched.stdout, own) == (bare.returncode, bare.stdout, bare.stderr)
    assert last.count("\n") == 1


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_file(name):
    Path("train.py").write_text(textwrap.dedent(SCRIPTS[name]), "utf-8")
    compare("train.py", "--steps", "1")


@pytest.mark.parametrize("name", ["globals", "exit handler", "traceback"])
@pytest.mark.parametrize("target", ["-m job", "job", "job.pyz", "job.pyc", "link.py"])
def test_other_kinds_of_script(name, target):
    Path("job").mkdir()
    Path("job/__main__.py").write_text(textwrap.dedent(SCRIPTS[name]))
    Path("link.py").symlink_to("job/__main__.py")
    zipapp.create_archive("job")
    if target == "job.pyc":
        py_compile.compile("job/__main__.py", "job.pyc")
    compare(*target.split())


def test_a_module_that_is_missing():
    compare("-m", "missing")


def test_a_signal_kills_it():
    Path("train.py").write_text("import signal; signal.raise_signal(signal.SIGTERM)")
    assert subprocess.run([*GRADWATCH, "train.py"]).returncode == subprocess.run([*PYTHON, "train.py"]).returncode < 0
