"""A replay is noticed in a run of any length, from a bounded and sparse history."""

import json

import pytest

from gradwatch._core.batches import MOST_BATCHES, BatchHistory


def run(steps, batch_at, state=None):
    history = BatchHistory(set)
    if state:
        history.load_state_dict(state)
    wanted = [history.note(step, batch_at(step)) for step in steps if history.wants(step)]
    return history, list(filter(None, wanted)), len(wanted)


def resumed(length, before, after):
    state = json.loads(json.dumps(run(range(length), before)[0].state_dict()))
    return run(range(length, length + 2000), after, state)[:2]


@pytest.mark.parametrize(("length", "back"), [(20, 3), (150, 12), (3001, 48), (3001, 3001), (200_001, 1200)])
def test_a_replay(length, back):
    _, (notice,) = resumed(length, hash, lambda step: step - back)
    assert f"went back by {back} steps" in notice
    history, notices = resumed(length, hash, hash)
    assert not notices and history.examined["repeated_data"] == ""


def test_the_shortest_replay_that_would_show_is_stated():
    assert "short_replay" not in resumed(20, hash, hash)[0].examined
    history, notices = resumed(3001, hash, lambda step: step - 20)
    assert not notices and "under 48 steps" in history.examined["short_replay"]


@pytest.mark.parametrize("epoch", [7, 149, 1001, 2950, 3002, 3010])
def test_epochs_in_one_order_are_no_replay(epoch):
    assert not resumed(3001, lambda step: step % epoch, lambda step: step % epoch)[1]


def test_a_long_run_hashes_few_steps_and_keeps_fewer():
    history, _, hashed = run(range(100_000), hash)
    assert hashed < 6400 and len(history.state_dict()["hashes"]) <= MOST_BATCHES
