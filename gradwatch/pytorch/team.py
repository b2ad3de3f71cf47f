"""How the ranks of a distributed run share findings and take each decision together.

They talk through the process group's key-value store. That adds no collective to the user's order of them, works
with any backend, and lets a rank give up waiting.
"""

import pickle
import time
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from gradwatch.examination import Findings
from gradwatch.pytorch import private

PATIENCE_SECONDS = 300.0  # for a rank that is busy with a check; well under the process group's own timeout
ROLL_CALL_SECONDS = 10.0  # for a rank that has just left the same backward pass
_teams = count()


def rank() -> int | None:
    """None unless this is one of several processes."""
    return dist.get_rank() if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1 else None


@dataclass(frozen=True)
class Message:
    findings: list[Findings] = field(default_factory=list)
    checked: bool = False
    next_check: float = 0
    pending: bool = False
    """Its worker still has results to bring."""
    nan_is_own: bool = False
    """It knows that a NaN arose on this rank, and did not come with the average."""
    reduced: dict[str, float] = field(default_factory=dict)
    local: dict[str, float] = field(default_factory=dict)
    """Digests of the gradients after and before the reduction."""


class Team:
    def __init__(self) -> None:
        self.rank, self._size = dist.get_rank(), dist.get_world_size()
        self._store = private.default_store(prefix=f"gradwatch/{next(_teams)}")
        self._published: deque[str] = deque()
        self._store.set(f"joined/{self.rank}", "1")

    def is_complete(self) -> bool:
        return self._collect("joined", ROLL_CALL_SECONDS) is not None

    def roll_call(self, occasion: object) -> bool:
        """Whether all ranks want a meeting that was not planned."""
        self._publish(f"call/{occasion}", None)
        if self._collect(f"call/{occasion}", ROLL_CALL_SECONDS) is not None:
            return True
        self._publish(f"meeting/{occasion}", Message())  # for a rank that arrives just too late
        return False

    def meet(self, occasion: object, message: Message, patience: float = PATIENCE_SECONDS) -> list[Message] | None:
        """Every rank's message, or None if one does not come."""
        self._publish(f"meeting/{occasion}", message)
        received = self._collect(f"meeting/{occasion}", patience)
        return None if received is None else list(map(pickle.loads, received))

    def leave(self, patience: float) -> None:
        """Rank 0 usually hosts the store, so it stays until the others have read their last messages."""
        self._publish("left", None)
        if self.rank == 0:
            self._collect("left", patience)

    def _publish(self, topic: str, value: Any) -> None:
        self._store.set(key := f"{topic}/{self.rank}", pickle.dumps(value))
        self._published.append(key)
        if len(self._published) > 8:
            self._store.delete_key(self._published.popleft())

    def _collect(self, topic: str, patience: float) -> Sequence[bytes] | None:
        keys, start = [f"{topic}/{each}" for each in range(self._size)], time.monotonic()
        while not self._store.check(keys):
            waited = time.monotonic() - start
            if waited > patience or (waited > 1 and self._has_deserter(keys)):
                return None
            time.sleep(min(waited / 10, 0.05))
        return list(self._store.multi_get(keys))

    def _has_deserter(self, keys: Sequence[str]) -> bool:
        return any(self._store.check([f"left/{r}"]) and not self._store.check([key]) for r, key in enumerate(keys))


def merged(messages: Sequence[Message]) -> list[Findings]:
    """Averaging brings one rank's NaN to all. Only the ranks where it arose report it, or else the first."""
    with_nan = [m for m in messages if any(a.kind == "nonfinite" for each in m.findings for a in each.alerts)]
    reporters = [message for message in with_nan if message.nan_is_own] or with_nan[:1]
    return [
        each if any(message is other for other in reporters) else _without_nan(each)
        for message in messages
        for each in message.findings
    ]


def _without_nan(findings: Findings) -> Findings:
    return replace(findings, alerts=[alert for alert in findings.alerts if alert.kind != "nonfinite"])


def digests(gradients: Mapping[str, Tensor]) -> dict[str, float]:
    """One number for each gradient: linear in it, and blind to no sign or place."""
    values = []
    for gradient in gradients.values():
        flat = gradient.detach().to_dense().reshape(-1).real
        flat = flat[:: len(flat) // 2**16 | 1].double()
        values.append((flat * (1.5 + torch.arange(len(flat), device=flat.device).cos())).sum())
    return dict(zip(gradients, torch.stack(values).tolist(), strict=True)) if values else {}


def dissenters(messages: Sequence[Message]) -> dict[int, list[str]]:
    """By rank, the parameters whose reduced gradient is not what the other ranks hold."""
    found: dict[int, list[str]] = {}
    for name in messages[0].reduced:
        values = [message.reduced.get(name) for message in messages]
        held = [value for value in values if value is not None and value == value]
        if len(held) < len(values) or max(held) - min(held) <= 1e-3 * max(map(abs, held)):
            continue
        mean = sum(message.local.get(name, 0.0) for message in messages) / len(messages)
        votes = Counter(held)
        right = max(held, key=lambda value: (votes[value], value * mean > 0, -abs(value - mean)))
        for index, value in enumerate(held):
            if value != right:
                found.setdefault(index, []).append(name)
    return found
