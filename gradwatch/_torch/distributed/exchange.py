"""How ranks talk: each sends rank 0 one message, and reads one reply.

They go through the process group's key-value store. That adds no collective to the job's order of them, works with any
backend, and lets a rank give up waiting.
"""

import pickle
import time
from collections import deque
from collections.abc import Callable, Sequence
from itertools import count
from typing import Any

import torch.distributed as dist

from gradwatch._torch import private

_watches = count()


def current_rank() -> int | None:
    """None unless this is one of several processes."""
    return dist.get_rank() if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1 else None


class Exchange:
    def __init__(self, store: Any, rank: int, size: int) -> None:
        self.store = store
        self.rank = rank
        self.size = size
        self._written: deque[str] = deque()
        self.epoch = 0
        """Counts the times that ranks have fallen out of step and met again."""

    @classmethod
    def of_process_group(cls) -> "Exchange":
        return cls(private.default_store(str(next(_watches))), dist.get_rank(), dist.get_world_size())

    def ask(self, topic: object, message: Any, decide: Callable[[list[Any]], Any], patience: float) -> tuple[Any, Any]:
        """The reply, or None if a rank does not come. On rank 0, `decide` gives the reply and what it keeps."""
        folder = f"{self.epoch}/{topic}"
        if self.rank:
            self.tell(topic, message)
            replies = self._read([f"{folder}/reply"], patience * 1.1)
            return replies[0] if replies else None, None
        messages = self._read([f"{folder}/{rank}" for rank in range(1, self.size)], patience)
        reply = None
        kept = None
        try:
            if messages is not None:
                reply, kept = decide([message, *messages])
        finally:
            self._write(f"{folder}/reply", reply)
        return reply, kept

    def tell(self, topic: object, message: Any) -> None:
        """`ask`, for a rank other than 0 that needs no reply."""
        self._write(f"{self.epoch}/{topic}/{self.rank}", message)

    def step_out(self) -> None:
        """Tells the others not to wait for this rank in this epoch."""
        self.store.set(f"{self.epoch}/away", "1")

    @property
    def someone_is_away(self) -> bool:
        return bool(self.store.check([f"{self.epoch}/away"]))

    def leave(self, patience: float) -> None:
        """Rank 0 usually hosts the store, so it stays until the others have read their last reply."""
        self.store.add("left", 1)
        deadline = time.monotonic() + patience
        while not self.rank and self.store.add("left", 0) < self.size and time.monotonic() < deadline:
            time.sleep(0.01)

    def _write(self, key: str, value: Any) -> None:
        self.store.set(key, pickle.dumps(value))
        self._written.append(key)
        if len(self._written) > 8:
            self.store.delete_key(self._written.popleft())

    def _read(self, keys: Sequence[str], patience: float) -> list[Any] | None:
        start = time.monotonic()
        for key in keys:  # one at a time, so that polling stays small however many ranks there are
            while not self.store.check([key]):
                waited = time.monotonic() - start
                if waited > patience or (waited > 0.005 and self.someone_is_away and not self.store.check([key])):
                    return None
                time.sleep(min(waited / 10, 0.05))
        return list(map(pickle.loads, self.store.multi_get(list(keys))))
