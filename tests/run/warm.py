"""Runs commands in forks of a process that has imported torch, which saves each of them several seconds.

A test of what happens before torch is imported, or of pipes and child processes, needs a real new process.
"""

import atexit
import gc
import importlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

from gradwatch._cli import main
from gradwatch._run import ending, script

TIMEOUT = 280


def run(arguments):
    """Like `subprocess.run` with captured text, for `python SCRIPT ...` or `python -m gradwatch ...`."""
    server = _server()
    with tempfile.TemporaryDirectory() as scratch:
        streams = [Path(scratch, name) for name in ("out", "err")]
        order = {"arguments": arguments[1:], "cwd": os.getcwd(), "environ": dict(os.environ), "streams": streams}
        print(json.dumps(order, default=str), file=server.stdin, flush=True)
        status = int(server.stdout.readline())
        return subprocess.CompletedProcess(arguments, status, *(each.read_text() for each in streams))


@cache
def _server():
    server = subprocess.Popen([sys.executable, __file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    atexit.register(server.stdin.close)
    return server


def _next_order():
    """Returns only in a fork, which then runs its threads and exit handlers as any Python process does."""
    for line in sys.stdin:
        child = os.fork()
        if not child:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            return json.loads(line)
        signal.signal(signal.SIGALRM, lambda *_, child=child: os.kill(child, signal.SIGKILL))
        signal.alarm(TIMEOUT)
        _, status = os.waitpid(child, 0)
        signal.alarm(0)
        print(os.waitstatus_to_exitcode(status), flush=True)
    os._exit(0)


def _obey(order):
    os.chdir(order["cwd"])
    os.environ.clear()
    os.environ.update(order["environ"])
    for number, file in enumerate([os.devnull, *order["streams"]]):
        os.dup2(os.open(file, os.O_RDWR | os.O_CREAT | os.O_APPEND), number)
    if order["arguments"][:2] == ["-m", "gradwatch"]:
        return main(order["arguments"][2:])
    script.execute(order["arguments"][0], False, order["arguments"][1:])
    return 0


def _leave():
    """After every other exit handler. Taking torch apart would cost more than most scripts do."""
    ending.flush_streams()
    ending.exit_now(status)


if __name__ == "__main__":
    status = 1
    atexit.register(_leave)
    importlib.import_module("gradwatch._torch.discovery")
    gc.freeze()  # or a fork's first full collection would copy all of torch's objects
    try:
        status = _obey(_next_order())
    except SystemExit as error:
        status = error.code if isinstance(error.code, int) else int(error.code is not None)
        raise
