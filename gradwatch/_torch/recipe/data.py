"""`repeated_data` and `same_data`, from a hash of the inputs of each step's first call of the model."""

import zlib
from collections import defaultdict, deque
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from gradwatch._core.batches import HASHED_TENSORS, BatchHistory, Epoch, hash_of, stride_for
from gradwatch._core.checks import Result
from gradwatch._core.instances import length_of
from gradwatch._core.monitor import Monitor
from gradwatch._core.records import Notice, list_names
from gradwatch._core.stages import RULED_OUT
from gradwatch._torch.distributed.exchange import Exchange
from gradwatch._torch.model import Model
from gradwatch._torch.recipe.fingerprints import fingerprints_of
from gradwatch._torch.recipe.follower import FirstCall, Numbers, RecipeFollower
from gradwatch._torch.recipe.loss import losses_among
from gradwatch._torch.recipe.modes import drops_out
from gradwatch._torch.recipe.private import loaders_in_use
from gradwatch._torch.trace.calls import data_in

if TYPE_CHECKING:
    from gradwatch._torch.update import Update

SHARED_STEPS = 3
LAST_LOOK = 1024  # updates; rank 0 looks for the others' hashes at each power of two


@dataclass(frozen=True)
class _Rank:
    replica: Hashable
    """Equal on ranks that divide the data among them. Those that divide the model rightly get the same rows."""
    batches: tuple[int, ...]
    losses: tuple[float, ...] | None
    """Ranks that divide each sequence get the same rows, but other losses. None where dropout hides that."""


class Data(RecipeFollower):
    def __init__(self, model: Model, monitor: Monitor) -> None:
        super().__init__(model, monitor)
        self._history = BatchHistory(self._open_epochs)
        self._first_call = FirstCall(model, monitor, self._take)
        self._step = 0
        self._updates = 0
        self._passes = 0
        self._most_passes = 1
        self._unread: deque[tuple[int, list[Numbers]]] = deque()
        self._exchange = None if monitor.rank is None else Exchange.of_process_group()
        self._batches: list[int] = []
        self._losses: list[Numbers] = []
        self._own: _Rank | None = None
        if self._exchange:
            monitor.note_examined({"same_data": f"not every rank was seen to call the model in {SHARED_STEPS} steps"})

    def _open_epochs(self) -> set[Epoch]:
        return {
            Epoch(position, length_of(loader) / passes)
            for loader, position in loaders_in_use()
            for passes in (1, self._most_passes)
        }

    def state_dict(self) -> dict[str, Any]:
        self._read(waits=True)
        return {"batches": self._history.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._history.load_state_dict(state.get("batches"))

    def begin_step(self, step: int) -> None:
        self._step = step
        if self._history.wants(step) or (self._exchange and len(self._batches) < SHARED_STEPS):
            self._first_call.start()
        else:
            self._first_call.stop()

    def _take(self, arguments: Any) -> bool:
        tensors = data_in(arguments)[:HASHED_TENSORS]
        if tensors:
            samples = [Numbers(each.reshape(-1)[:: stride_for(each.numel())]) for each in tensors]
            self._unread.append((self._step, samples))
        return bool(tensors)

    def before_backward(self, roots: Sequence[Any]) -> None:
        self._passes += 1
        if self._exchange and len(self._losses) < SHARED_STEPS:
            self._losses += losses_among(roots)

    def _read(self, waits: bool) -> None:
        while self._unread and (waits or all(each.has_arrived for each in self._unread[0][1])):
            step, samples = self._unread.popleft()
            batch = hash_of([each.read() for each in samples])
            if len(self._batches) < SHARED_STEPS:
                self._batches.append(batch)
            if notice := self._history.note(step, batch):
                self.unsaid.append(notice)
        if self._history.examined:
            self.monitor.note_examined(self._history.examined)

    def suspect(self, update: "Update") -> list[Notice]:
        self._updates += 1
        self._most_passes = max(self._most_passes, self._passes)
        self._passes = 0
        if update.check:
            self._first_call.modules.clear()
        # Ranks must describe their weights at the same update, whatever their devices have finished.
        is_shared = self._exchange is not None and self._own is None and self._updates >= SHARED_STEPS
        self._read(waits=is_shared)
        if self._exchange and is_shared and len(self._batches) == SHARED_STEPS:
            self._own = self._describe()
            if self._exchange.rank:
                self._exchange.tell("rows", self._own)
        if self._updates.bit_count() == 1 and self._updates <= LAST_LOOK:
            self._hear_ranks()
        return []

    def _describe(self) -> _Rank:
        has_dropout = any(module.training and drops_out(module) for module in self.model.modules())
        losses = None if has_dropout else tuple(each.read() for each in self._losses)
        return _Rank(_replica_of(self.model), tuple(self._batches), losses)

    def _hear_ranks(self) -> None:
        """Rank 0 waits for nobody."""
        if self._exchange and self._own and not self._exchange.rank:
            _, ranks = self._exchange.ask("rows", self._own, lambda each: (None, each), patience=0)
            if ranks:
                self._exchange = None
                self.unsaid += self._compare(ranks)

    def _compare(self, ranks: list[_Rank]) -> Iterator[Notice]:
        if len(set(ranks[0].batches)) < SHARED_STEPS - 1:
            self.monitor.note_examined({"same_data": "the model's first inputs do not change from step to step"})
            return
        if ranks[0].replica is None:
            self.monitor.note_examined({"same_data": "it is not known which ranks divide the data"})
            return
        self.monitor.note_examined({"same_data": RULED_OUT})
        alike = defaultdict(list)
        for number, rank in enumerate(ranks):
            alike[rank].append(str(number))
        if len(numbers := max(alike.values(), key=len)) > 1:
            text = (
                f"ranks {list_names(numbers, 8)} train replicas of one model, and gave it the same inputs at each of "
                f"their first {SHARED_STEPS} steps, so all but one add nothing. Give each its own share of the data, "
                "with a DistributedSampler or a seed that depends on the rank."
            )
            yield Notice(text, "same_data", key="same_data")

    def finish(self, failed: bool) -> Result | None:
        if not failed:
            self._read(waits=True)
            self._hear_ranks()
        return super().finish(failed)

    def close(self) -> None:
        self._first_call.stop()


def _replica_of(model: Model) -> Hashable:
    """FSDP's ranks by their group, and any others by their weights."""
    for module in model.modules():
        kinds = {kind.__name__ for kind in type(module).__mro__}
        group: Any = module.process_group if "FullyShardedDataParallel" in kinds else None
        if "FSDPModule" in kinds:
            meshes = (each.device_mesh for each in module.parameters() if hasattr(each, "device_mesh"))
            group = next((mesh.get_group(0) for mesh in meshes), None)
        if group is not None:
            return tuple(torch.distributed.get_process_group_ranks(group))
    weights = fingerprints_of(model.parameters())
    return zlib.crc32(repr(weights).encode()) if weights else None
