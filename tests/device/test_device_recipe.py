"""The recipe's checks on a device: they find the same, change nothing, and wait for nothing between checks."""

import copy

import pytest
import torch
import torch.nn.functional as F
from rig import DEVICE, ONLY_THE_FIRST, STATE, Apply, Job, batch, loss_fn
from torch import nn


def next_token(model, tokens):
    return F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())


@pytest.mark.parametrize(("mix", "codes"), [(lambda x: x.cumsum(1), []), (lambda x: x.flip(1), ["future_leak"])])
def test_a_leak(mix, codes):
    job = Job(nn.Sequential(nn.Embedding(30, 8), Apply(mix), nn.Linear(8, 30)).to(DEVICE), next_token)
    with job.watched() as watch:
        job.step(torch.randint(30, (4, 12)).to(DEVICE))
    assert [notice.code for notice in watch.notices] == codes


def test_a_resume_that_loads_no_weights_and_replays_its_batches():
    batches = [batch() for _ in range(5)]
    first = Job()
    with first.watched(every_n_steps=ONLY_THE_FIRST) as watch:
        for each in batches:
            first.step(each)
        state = watch.state_dict()
    second = Job()
    second.optimizer.load_state_dict(copy.deepcopy(first.optimizer.state_dict()))
    with second.watched(every_n_steps=ONLY_THE_FIRST) as watch:
        watch.load_state_dict(state)
        for each in batches[1:]:
            second.step(each)
    assert [notice.code for notice in watch.notices] == ["resume", "repeated_data"]


@pytest.mark.simulated
def test_an_infinite_loss_is_noticed_without_a_wait():
    job = Job(loss_fn=lambda model, given: loss_fn(model, given) + given[2])
    batches = [(*batch(), torch.tensor(torch.inf if step == 6 else 0.0).to(DEVICE)) for step in range(9)]
    with job.watched(every_n_steps=ONLY_THE_FIRST) as watch:
        for each in batches[:5]:
            job.step(each)
        before = STATE.waits
        for each in batches[5:]:
            job.step(each)
        assert STATE.waits == before
    assert [(notice.code, notice.step) for notice in watch.notices] == [("nonfinite_loss", 6)]
