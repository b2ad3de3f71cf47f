"""Adds up the ranks' traces, through the process group's store. No rank waits for another while the job trains."""

import pickle
import time
from collections.abc import Callable
from itertools import count

import torch.distributed as dist

from gradwatch._core.errors import attempt, foreign
from gradwatch._core.trace import Trace
from gradwatch._torch import private

FAN_IN = 8  # ranks that send to one
MOST_POLLS = 2000  # steps, for which a rank that never sends is asked after
PATIENCE = 10.0  # seconds, for a run that ends just after its traced updates

_gatherings = count()


class Gathering:
    """The ranks form a tree, so that none adds up more than a few traces."""

    def __init__(self, deliver: Callable[[Trace], None]) -> None:
        self._store = private.default_store(f"traces/{next(_gatherings)}")
        self._rank = dist.get_rank()
        self.size = dist.get_world_size()
        self._deliver = deliver
        self._trace: Trace | None = None
        self._awaited: list[int] = []
        self._polls = 0

    def start(self, trace: Trace) -> None:
        self.finish(0.0)
        if self._rank:  # the first rank speaks for parameters that every rank holds whole
            trace.modules = {}
            trace.weights = {name: each for name, each in trace.weights.items() if each.is_shard}
            for update in trace.updates:
                update.changes = {name: each for name, each in update.changes.items() if name in trace.weights}
        trace.missing_ranks = self.size - 1
        self._trace = trace
        self._polls = 0
        first_child = FAN_IN * self._rank + 1
        self._awaited = list(range(first_child, min(first_child + FAN_IN, self.size)))
        self.poll()

    def poll(self) -> None:
        self._polls += 1
        if self._trace and (attempt(self._receive) is not False or self._polls > MOST_POLLS):
            self._pass_on()

    def finish(self, patience: float) -> None:
        deadline = time.monotonic() + patience
        self.poll()
        while self._trace and time.monotonic() < deadline:
            time.sleep(0.01)
            self.poll()
        self._pass_on()

    def _receive(self) -> bool:
        """Whether all have come."""
        assert self._trace is not None
        for rank in list(self._awaited):
            key = f"{self._trace.first_step}/{rank}"
            with foreign("reading a trace"):  # the store goes with the rank that hosts it
                if not self._store.check([key]):
                    return False
                content = self._store.get(key)
                self._store.delete_key(key)
            other: Trace = pickle.loads(content)
            self._trace.add(other)
            self._trace.missing_ranks -= self.size - other.missing_ranks
            self._awaited.remove(rank)
        return True

    def _pass_on(self) -> None:
        trace = self._trace
        self._trace = None
        if trace and self._rank:
            attempt(lambda: self._send(trace))
        elif trace:
            self._deliver(trace)

    def _send(self, trace: Trace) -> None:
        with foreign("sending a trace"):
            self._store.set(f"{trace.first_step}/{self._rank}", pickle.dumps(trace))
