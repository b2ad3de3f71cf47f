"""`gradwatch run` puts this folder on PYTHONPATH, so Python imports this file as each child process starts."""

import contextlib
import os
import sys


def _start() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != here]
    with contextlib.suppress(Exception):  # the child may be another Python, too old or without gradwatch
        from gradwatch._run import tripwires

        tripwires.follow_parent()
    # The one that this file hides. If there is none, `site` expects the ImportError.
    del sys.modules["sitecustomize"]
    __import__("sitecustomize")


_start()
