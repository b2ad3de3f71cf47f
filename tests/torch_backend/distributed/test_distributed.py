"""Two real processes on gloo. They run every scenario of ranks.py once, since starting them is the slow part."""

import json
import os
import subprocess
import sys
from pathlib import Path

import logs
import pytest
from torch_cases import TORCHRUN

HERE = Path(__file__).parent


def in_stem(step, kind, rank=1):
    return [[step, rank, kind, "stem.bias"], [step, rank, kind, "stem.weight"]]


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("ranks")
    environment = {
        **os.environ,
        "PYTHONPATH": str(HERE.parents[1]),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }
    done = subprocess.run(
        [*TORCHRUN, HERE / "ranks.py", directory],
        cwd=directory,
        env=environment,
        timeout=280,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-6000:]
    return directory


@pytest.fixture(scope="module")
def ranks(directory):
    return [json.loads((directory / f"rank{rank}.json").read_text()) for rank in (0, 1)]


@pytest.mark.parametrize(
    "name", ["ddp", "ddp operators", "no_sync and views", "fsdp", "all_gather", "lightning ddp", "lightning fsdp"]
)
def test_a_fault_on_one_rank_is_reported_with_that_rank(ranks, directory, name):
    for results in ranks:
        assert results[name]["unchanged"] and results[name]["alerts"] == in_stem(2, "sign_flip")
        assert not results[name]["notices"], results[name]["notices"]
    assert len(list((directory / name).rglob("*tfevents*"))) == 1
    assert {line["rank"] for line in logs.alert_lines(directory / name)} == {1}
    assert (
        min(points[2] for tag, points in logs.scalars(directory / name).items() if "cosine/" in tag and 2 in points)
        < -0.99
    )


def test_an_all_gather_that_keeps_only_its_own_share(ranks, directory):
    assert {line["operation"] for line in logs.alert_lines(directory / "own share")} == {"OwnShare"}
    assert ranks[0]["own share"]["unchanged"]


def test_a_call_that_bypasses_the_wrapper(ranks, directory):
    assert {line["operation"] for line in logs.alert_lines(directory / "bypassed")} == {"all_reduce"}


def test_ranks_without_a_wrapper_that_drift_apart_are_a_suspicion(ranks):
    assert not ranks[0]["unwrapped"]["alerts"] and ranks[0]["unwrapped"]["codes"] == ["altered_gradient"]


def test_a_wrong_kernel_in_a_block_compiled_under_fsdp_is_an_alert(ranks):
    assert ranks[0]["compiled block"]["unchanged"] and not ranks[0]["compiled block"]["alerts"]
    assert not ranks[0]["compiled block"]["notices"]
    assert {alert[0] for alert in ranks[0]["wrong compiled block"]["alerts"]} == {0, 2, 4}


def test_a_wrong_reduce_scatter(ranks):
    assert {alert[3] for alert in ranks[0]["reduce-scatter"]["alerts"]} == {"stem.weight", "stem.bias"}


def test_clipping_shards_by_their_own_norm(ranks):
    assert (ranks[0]["shard clipping"]["codes"], ranks[0]["whole clipping"]["codes"]) == (["clipping", "unchecked"], [])
    assert not ranks[0]["shard clipping"]["alerts"] and not ranks[0]["whole clipping"]["alerts"]


def test_all_ranks_hear_of_a_spike(ranks):
    assert ranks[0]["spike"]["codes"] == ranks[1]["spike"]["codes"] == ["spike"]


def test_ranks_meet_again_after_a_join(ranks):
    assert ranks[0]["join"]["alerts"] == in_stem(5, "sign_flip") and not ranks[0]["join"]["notices"]


def test_ranks_agree_on_a_schedule_without_a_fixed_interval(ranks, directory):
    assert all(results["budget"]["unchanged"] and not results["budget"]["notices"] for results in ranks)
    assert len(logs.scalars(directory / "budget")["gradwatch/coverage"]) > 1


def test_a_rank_that_fails_inside_a_check_holds_up_no_other(ranks, directory):
    assert all(results["failing check"]["unchanged"] for results in ranks)
    assert "out of memory" in ranks[0]["failing check"]["notices"][0]
    assert set(logs.scalars(directory / "failing check")["gradwatch/coverage"].values()) == {0.0}


def test_ranks_must_agree_after_the_reduction(ranks):
    assert ranks[0]["reduction"]["alerts"] == [[2, 1, "diverged", "stem.weight"]]


def test_a_nan_is_laid_at_the_rank_where_it_arose(ranks):
    assert [alert for alert in ranks[0]["nan"]["alerts"] if alert[0] == 3] == in_stem(3, "nonfinite")


@pytest.mark.parametrize(
    ("name", "steps"), [("skip", 6), ("stop", 2), ("raise", 2), ("skip nan", 6), ("skip nan fsdp", 6)]
)
def test_all_ranks_take_the_same_action(ranks, name, steps):
    assert ranks[0][name] == ranks[1][name]
    assert ranks[0][name]["steps"] == steps and ranks[0][name]["finite"] and ranks[0][name]["alerts"]
    assert bool(ranks[0][name]["error"]) == (name == "raise")


def test_an_unsupported_device_gets_the_sentinel_and_one_notice(ranks):
    (notice,) = ranks[0]["unsupported"]["notices"]
    assert "not supported" in notice and ranks[0]["unsupported"]["finite"]


def test_watching_on_one_rank_only_does_not_hang(ranks):
    assert ranks[0]["alone"]["steps"] == 6 and "every rank" in ranks[0]["alone"]["notices"][0]
