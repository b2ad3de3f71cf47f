"""Keeps tensors' values without copying them, until something is about to overwrite them."""

import weakref
from collections import Counter
from collections.abc import Iterable

import torch
from torch import Tensor

from gradwatch._torch import devices, private
from gradwatch._torch.tensors import address, copy_of, is_shared_outside, size_of

SHARE_OF_MEMORY = 0.25  # of what would be free without gradwatch; the step's own peak is still to come
NEARLY_FULL = 0.9  # beyond this share of the budget, it would be counted again at every operator
COPIED_AT_ONCE = 2**16  # numbers; a small constant may be a running statistic, written unseen


class Snapshot:
    __slots__ = ("__weakref__", "address", "tensor", "version")

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = Tensor.detach(tensor)
        self.address = address(self.tensor)
        self.version: int | None = private.version(self.tensor)
        """None once it has a copy of its own."""

    @property
    def is_intact(self) -> bool:
        """False after a write that the recorder did not see, or once FSDP has freed the memory."""
        if self.version is None:
            return True
        return self.version == private.version(self.tensor) and self.address == address(self.tensor)

    def separate(self) -> None:
        if self.version is not None and self.is_intact:
            self.tensor = copy_of(self.tensor)
            self.version = None


class Snapshots:
    """Counts the memory that a recording holds, and says that it `is_over` while the step still has room."""

    def __init__(self, most_bytes: float) -> None:
        """`most_bytes` counts the weights too."""
        self._room = most_bytes
        self._spent = 0
        self.is_over = False
        self.copies_all = False
        """Once compiled code has run: a CUDA graph needs its outputs to die when they did while it was recorded."""
        self._trained: dict[int, Tensor] = {}
        self._sharing: dict[int, list[weakref.ref[Snapshot]]] = {}
        self._held: list[tuple[weakref.ref[Snapshot | Tensor], torch.device, int]] = []
        self._unchecked: Counter[torch.device] = Counter()
        self._slack: dict[torch.device, float] = {}

    def take(self, tensor: Tensor, copy: bool = False) -> Snapshot:
        snapshot = Snapshot(tensor)
        sharing = self._sharing.get(snapshot.address)
        is_weight = isinstance(tensor, torch.nn.Parameter)
        if is_weight and tensor.requires_grad and id(tensor) not in self._trained:
            self._spend(size_of(tensor))
            self._trained[id(tensor)] = tensor
            self._unchecked[tensor.device] += size_of(tensor)
        copy |= not is_weight and (self.copies_all or is_shared_outside(tensor))
        if copy or not snapshot.address or (not tensor.requires_grad and tensor.numel() <= COPIED_AT_ONCE):
            self.charge(snapshot, snapshot.tensor)
            if not self.is_over:
                snapshot.separate()
            return snapshot
        if not (sharing and sharing[-1]()) and not is_weight:
            self.charge(snapshot, snapshot.tensor)
        self._sharing.setdefault(snapshot.address, []).append(weakref.ref(snapshot))
        return snapshot

    def before_write(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            copies: dict[object, Tensor] = {}
            for reference in self._sharing.pop(address(tensor), ()):
                if (snapshot := reference()) is None or snapshot.version is None or not snapshot.is_intact:
                    continue
                shared = snapshot.tensor
                place = shared.storage_offset(), shared.shape, shared.stride(), shared.dtype
                if place not in copies:
                    self.charge(snapshot, shared)
                    copies[place] = copy_of(shared)
                snapshot.tensor = copies[place]
                snapshot.version = None

    def charge(self, holder: Snapshot | Tensor, tensor: Tensor) -> None:
        """Counts the memory for as long as `holder` lives."""
        device = tensor.device
        size = size_of(tensor)
        self._spend(size)
        self._held.append((weakref.ref(holder), device, size))
        self._unchecked[device] += size
        if self._unchecked[device] >= self._slack.get(device, 0):  # asking for the free memory is slow
            self._held = [entry for entry in self._held if entry[0]() is not None]
            held = sum(entry[2] for entry in self._held if entry[1] == device)
            free = devices.free_bytes(device) - self._gradients_to_come(device)
            self._unchecked[device] = 0
            self._slack[device] = free / 64
            if held > SHARE_OF_MEMORY * (held + free):
                self.is_over = True

    def _spend(self, size: int) -> None:
        self._spent += size
        if self._spent > self._room:  # some of it may have gone on forward passes that were dropped
            self._held = [entry for entry in self._held if entry[0]() is not None]
            self._spent = size + sum(entry[2] for entry in self._held) + sum(map(size_of, self._trained.values()))
            self.is_over |= self._spent > NEARLY_FULL * self._room

    def _gradients_to_come(self, device: torch.device) -> int:
        """In bytes. One that is added to an existing `.grad` is freed again before the next is made."""
        own = [each for each in self._trained.values() if each.device == device]
        passing = max((size_of(each) for each in own if each.grad is not None), default=0)
        return passing + sum(size_of(each) for each in own if each.grad is None)

    def forget_released(self) -> None:
        alive = ((key, [each for each in references if each()]) for key, references in self._sharing.items())
        self._spent = sum(map(size_of, self._trained.values()))
        self._sharing = {key: references for key, references in alive if references}
        self._held = [entry for entry in self._held if entry[0]() is not None]
