"""Writing a run leaves the process as it was. Each case has a fresh process, where nothing is imported yet."""

import subprocess
import sys
from pathlib import Path

import pytest
from reporting.staged_runs import pictures

START = """
import random, sys, threading, warnings
import numpy as np
from reporting.staged_runs import run
"""


def execute(script, *arguments):
    command = [sys.executable, "-c", START + script, *map(str, arguments)]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.parametrize("remote", [False, True])
def test_warnings_random_streams_and_threads_stay_as_they_were(tmp_path, remote):
    script = """
def state():
    warnings.warn("shown once")
    return list(warnings.filters), random.getstate(), np.random.get_state()[1].tolist(), threading.enumerate()

before = state()
assert not run(sys.argv[1], wrong_from=2).notices
assert state() == before
"""
    assert execute(script, "memory://run" if remote else tmp_path).stderr.count("UserWarning: shown once") == 1


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(("spare_mib", "draws"), [(1, False), (8, False), (64, True)])
def test_a_limit_on_address_space_costs_at_most_the_pictures(tmp_path, spare_mib, draws):
    script = """
import resource
mapped = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (mapped + int(sys.argv[2]) * 2**20,) * 2)
assert all("drawing a picture" in notice for notice in run(sys.argv[1], wrong_from=2).notices)
"""
    printed = execute(script, tmp_path, spare_mib).stderr
    assert "4 alerts" in printed
    assert ("drawing a picture ran out of memory" in printed) != draws
    assert bool(pictures(tmp_path)) == draws
    assert '"finished": true' in (tmp_path / "gradwatch" / "run.json").read_text()


@pytest.mark.skipif(sys.platform == "win32", reason="needs resource limits")
def test_a_disk_that_fills_up_is_one_notice(tmp_path):
    script = """
import resource
resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000))
monitor = run(sys.argv[1], steps=40, wrong_from=2)
print(len(monitor.alerts), *(notice.code for notice in monitor.notices))
"""
    assert execute(script, tmp_path).stdout.split() == ["38", "unchecked"]
    assert not list(tmp_path.rglob("*.tmp"))
