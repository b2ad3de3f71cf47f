"""Many ranks, simulated in one process: the real messages, exchange and judgement over a store that counts bytes."""

import pytest
import torch

from gradwatch._core.monitor import Monitor
from gradwatch._core.options import Options
from gradwatch._numerics.terms import Term
from gradwatch._torch.distributed import exchange
from gradwatch._torch.distributed.digests import Digests, Replica
from gradwatch._torch.distributed.exchange import Exchange
from gradwatch._torch.distributed.gradients import Gradients, Measured, Origin
from gradwatch._torch.distributed.ranks import Message, Ranks


class CountingStore(dict):
    bytes = 0

    def set(self, key, value):
        self[key] = value
        self.bytes += len(key) + len(value)

    def check(self, keys):
        self.bytes += sum(map(len, keys))
        return all(key in self for key in keys)

    def multi_get(self, keys):
        self.bytes += sum(len(key) + len(self[key]) for key in keys)
        return [self[key] for key in keys]


def measured(slopes):
    return Measured(Term(slopes, slopes[0], (slopes, (1.0,) * 4)), (1.0,) * 4, 1.0, 10)


def meeting(size, is_wrong):
    def message(rank):
        names = [f"layer{index}" for index in range(20)]
        right = {name: (1.0 + index,) * 4 for index, name in enumerate(names)}
        applied = {name: tuple(each + is_wrong(rank) * rank for each in right[name]) for name in names}
        gradients = Gradients(factor=1.0, passes=1, losses=(1.0 + rank,))
        gradients.local = {name: measured(right[name]) for name in names}
        gradients.applied = {name: (measured(applied[name]), Origin.ENGINE) for name in names}
        replicas = {name: Replica(0, (1.0,) * 4, applied[name], 0) for name in names}
        return Message(checked=True, digests=Digests(gradients, replicas, has_ddp=True))

    store = CountingStore()
    ends = [Exchange(store, rank, size) for rank in range(size)]
    ranks = Ranks(Monitor(Options(), 0), ends[0], print, int)
    ranks.detach()
    for end in ends[1:]:
        end.ask(1, message(end.rank), None, 0)  # each leaves its message, and gives up waiting
    _, outcomes = ends[0].ask(1, message(0), lambda messages: ranks.decide(0, messages), 0)
    replies = [end.ask(1, message(end.rank), None, 0)[0] for end in ends[1:]]
    return store.bytes, outcomes, replies


@pytest.mark.parametrize("is_wrong", [lambda rank: False, lambda rank: True], ids=["healthy", "all differ"])
def test_the_bytes_of_a_check_grow_linearly(is_wrong):
    per_rank = [meeting(size, is_wrong)[0] / size for size in (16, 128, 1024)]
    assert max(per_rank) < 1.15 * min(per_rank)


def test_one_rank_in_a_thousand_is_named_to_all():
    _, outcomes, replies = meeting(1024, lambda rank: rank == 700)
    assert {alert.rank for each in outcomes for alert in each.alerts} == {700}
    assert all({alert.rank for each in reply.outcomes for alert in each.alerts} == {700} for reply in replies)


def test_the_keys_of_an_earlier_attempt_are_not_read(monkeypatch):
    store, dist = torch.distributed.HashStore(), torch.distributed

    def start(attempt, rank):
        monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", attempt)
        monkeypatch.setattr(exchange, "_watches", iter([0]))
        monkeypatch.setattr(dist, "get_rank", lambda: rank)
        monkeypatch.setattr(dist, "get_world_size", lambda: 2)
        monkeypatch.setattr(dist.distributed_c10d, "_get_default_store", lambda: store)
        return Exchange.of_process_group()

    start("0", 1).ask(1, "old", None, 0)
    assert start("1", 0).ask(1, "new", lambda messages: (messages, None), 0)[0] is None
    assert start("0", 0).ask(1, "new", lambda messages: (messages, None), 0)[0] == ["new", "old"]
