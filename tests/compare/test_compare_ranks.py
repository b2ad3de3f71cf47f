"""One process against two real ones, on gloo."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch.distributed as dist
from compared_jobs import place_of, run
from torch_cases import TORCHRUN

import gradwatch
from gradwatch._core.trace import Rows, Trace, TracedUpdate
from gradwatch._torch import private
from gradwatch._torch.trace import ranks


@pytest.fixture(scope="module")
def against_one(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    command = [*TORCHRUN, Path(__file__).with_name("compared_ranks.py"), folder]
    done = subprocess.run(command, cwd=folder, env=environment, timeout=280, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-6000:]
    one = run(log_dir=folder / "one")
    return lambda name: gradwatch.compare(one, folder / "0" / name)


@pytest.mark.parametrize("name", ["ddp", "fsdp", "fsdp1", "fsdp1 with its parameters", "tensor parallel"])
def test_it_is_the_same_training(against_one, name):
    result = against_one(name)
    assert result.verdict == "same" and not result.remarks, result
    assert sum(each.stage == "update" for each in result.places) == 3 * 28
    assert {"name": "ranks", "a": 1, "b": 2} in result.as_json()["settings"]


def test_faults_of_data_parallelism(against_one):
    assert place_of(against_one("summed")) == (0, "gradient", None) and "are 2 times" in str(against_one("summed"))
    assert against_one("not reduced").first.stage == "gradient"
    assert place_of(against_one("same rows")) == (0, "data", None)


@pytest.mark.parametrize("dead", [None, 15])
def test_many_ranks_add_up_without_waiting(monkeypatch, dead):
    store = dist.HashStore()
    delivered = []
    gatherings = []
    monkeypatch.setattr(private, "default_store", lambda prefix: store)
    monkeypatch.setattr(dist, "get_world_size", lambda: 20)
    for rank in sorted({*range(20)} - {dead}):
        monkeypatch.setattr(dist, "get_rank", lambda rank=rank: rank)
        gatherings.append(ranks.Gathering(delivered.append))
        gatherings[-1].start(Trace(0.0, updates=[TracedUpdate(data={"x": Rows([], True, 1, rank)})]))
    for gathering in 2 * gatherings:
        gathering.poll()
    assert bool(delivered) == (dead is None)
    for gathering in reversed(gatherings):
        gathering.finish(0.0)
    (trace,) = delivered
    assert trace.updates[0].data["x"].count == 20 - trace.missing_ranks and bool(trace.missing_ranks) == bool(dead)
