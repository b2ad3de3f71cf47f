"""`same_data`, and `resume` after resharding, on two real processes."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from torch_cases import TORCHRUN


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    directory = tmp_path_factory.mktemp("ranks")
    done = subprocess.run(
        [*TORCHRUN, Path(__file__).with_name("recipe_ranks.py"), "found.json"],
        cwd=directory,
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"},
        timeout=280,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-6000:]
    return json.loads((directory / "found.json").read_text())


@pytest.mark.parametrize("name", ["ddp", "fsdp"])
def test_replicas_that_get_the_same_rows(found, name):
    assert list(found[name]) == ["same_data"] and found[name]["same_data"].startswith("ranks 0, 1 ")


@pytest.mark.parametrize("name", ["own rows", "tensor parallel", "divided inside", "to shards", "from shards"])
def test_what_is_meant_is_quiet(found, name):
    assert not found[name]


def test_a_sharded_weight_that_did_not_come_back(found):
    assert "1 of 4 weights are not those that were saved: 2.weight" in found["a lost shard"]["resume"]
