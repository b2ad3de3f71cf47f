"""What listening has cost since the last backward pass, and how much of that can still lead to one."""

import weakref

from gradwatch._torch.recording import Node

LITTLE = 0.1  # of the cost; a validation keeps its last batch's graph alive, and a rollout a few tensors


class Stretch:
    """A node lives as long as its autograd graph does, so a dead one will never see a backward pass."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._costs: list[tuple[weakref.ref[Node], float]] = []
        self._next_look = 0.0

    def attribute(self, node: Node, seconds: float) -> None:
        self._costs.append((weakref.ref(node), seconds))

    def wasted(self) -> float:
        self._costs = [(node, seconds) for node, seconds in self._costs if node() is not None]
        return max(self.seconds - sum(seconds for _, seconds in self._costs), 0.0)

    def is_hopeless(self, patience: float) -> bool:
        if self.seconds <= patience or self.seconds <= self._next_look:
            return False
        self._next_look = 1.25 * self.seconds  # a look goes through every node
        return self.wasted() > (1 - LITTLE) * self.seconds
