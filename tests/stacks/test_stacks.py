"""Each stack trains bit-identically, is covered without a false alarm, and has a planted kernel fault named."""

import json
import random
import subprocess
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from handwritten import function
from stacks import STACKS, Watcher

pytestmark = pytest.mark.filterwarnings("ignore")
RIGHT = function(torch.tanh, lambda g, x: g * (1 - x.tanh() ** 2))
WRONG = function(torch.tanh, lambda g, x: g * (1 - x.tanh()))


def train(name, middle, **options):
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)
    model = STACKS[name](middle, watcher := Watcher(**options))
    return [each.detach() for each in model.parameters()], watcher.result


@cache
def unwatched(name):
    return train(name, RIGHT)[0]


@pytest.mark.parametrize("scope", ["auto", "operators"])
@pytest.mark.parametrize("name", STACKS)
def test_healthy(name, scope):
    weights, watch = train(name, RIGHT, every_n_steps=1, scope=scope, log_dir="logs")
    torch.testing.assert_close(weights, unwatched(name), rtol=0, atol=0)
    assert not watch.alerts
    assert not [notice for notice in watch.notices if not (name == "keras_fit" and "how they are applied" in notice)]
    totals = json.loads(Path("logs/gradwatch/run.json").read_text())
    print(f"\n{name}, scope {scope}: coverage {totals['coverage']:.0%}", file=sys.__stderr__)
    assert totals["coverage"] > 0.9, totals["uncovered"]


@pytest.mark.parametrize("name", STACKS)
def test_a_planted_fault_is_named(name):
    assert {alert.operation for alert in train(name, WRONG, every_n_steps=2)[1].alerts} == {"Kernel"}


@pytest.mark.parametrize("middle", ["RIGHT", "WRONG"])
def test_the_run_command_on_ppo(middle):
    Path("train.py").write_text(
        f"import sys\nsys.path += {sys.path}\nfrom test_stacks import *\ntrain('ppo', {middle})"
    )
    done = subprocess.run(
        [sys.executable, "-m", "gradwatch", "run", "train.py"], capture_output=True, text=True, check=True
    )
    assert "coverage 100%" in done.stderr and ("first wrong in Kernel" in done.stderr) == (middle == "WRONG")
    assert (", 0 alerts, " in done.stderr) == (middle == "RIGHT")
