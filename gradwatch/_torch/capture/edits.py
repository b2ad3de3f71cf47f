"""Notes the calls whose tensors are overwritten behind autograd's back, as through `.data`."""

import weakref
from collections.abc import Iterable

from torch import Tensor, UntypedStorage

from gradwatch._torch.recording import Node
from gradwatch._torch.tensors import address


class Edits:
    def __init__(self) -> None:
        # By storage, since an address is reused once its tensor is freed.
        self._users: weakref.WeakKeyDictionary[UntypedStorage, list[weakref.ref[Node]]] = weakref.WeakKeyDictionary()

    def follow(self, node: Node, tensors: Iterable[Tensor]) -> None:
        for tensor in filter(address, tensors):
            self._users.setdefault(tensor.untyped_storage(), []).append(weakref.ref(node))

    def note_writes(self, tensors: Iterable[Tensor]) -> None:
        for tensor in filter(address, tensors):
            for user in self._users.pop(tensor.untyped_storage(), ()):
                if node := user():
                    node.edited = True
