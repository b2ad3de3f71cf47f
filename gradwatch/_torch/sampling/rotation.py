"""Takes operators in turn, a few at each check, until all have been checked."""

from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace

from gradwatch._torch import devices
from gradwatch._torch.recording import Call, Kind, Node, Recording
from gradwatch._torch.sampling.pieces import Cutter, Piece, Plan, calls_in

SHARE_OF_MEMORY = 0.03  # of the step's weights and activations; with gradients and float64, under 15% in all
LEAST_BYTES = 2**22
MOST_BYTES = 2**28
SHARE_OF_HOST = 0.05  # of its free memory, for a kernel or a region, which is never cut
LEAST_CALL_BYTES = 2**13  # a call of any size takes a millisecond or two
PIECES_PER_BUDGET = 128
SAMPLED = (Kind.OPERATOR, Kind.KERNEL, Kind.REGION)


@dataclass(frozen=True)
class _Entry:
    signature: Hashable
    hand_written: bool
    size: int
    is_view: bool


class Rotation:
    """Implements `nodes.Sampler`. Call `begin` for each checked step, and `review` for each of its recordings."""

    def __init__(self) -> None:
        self.rounds = 0
        self.checked: set[Hashable] = set()
        self.too_large: set[Hashable] = set()
        self.faulty: set[Hashable] = set()
        """Sampled at every check, so that a known fault stays in view."""
        self._survey: dict[Hashable, _Entry] = {}
        self._done: set[Hashable] = set()
        self._plan: set[Hashable] = set()
        self._known: set[Hashable] = set()
        self._turns = 0
        self._budget = self._room = self._room_for_kernels = float(LEAST_BYTES)

    def begin(self) -> None:
        """Hand-written operators go first, then one call of each line, then the rest from the loss backwards."""
        self._turns += 1
        if survey := self._survey:
            total = sum(entry.size for entry in survey.values())
            self._budget = min(max(SHARE_OF_MEMORY * total, LEAST_BYTES), MOST_BYTES)
            self._budget = min(self._budget, SHARE_OF_HOST * devices.free_bytes(devices.CPU))
            if self._done >= survey.keys():
                self._done = set()
            seen = Counter(entry.signature for key, entry in survey.items() if key in self._done)
            ranks = {}
            for key, entry in reversed(survey.items()):
                if key not in self._done:
                    ranks[key] = not entry.hand_written, min(seen[entry.signature], 1)
                    seen[entry.signature] += 1
            self._plan, self._known, room = set(self.faulty), set(survey), self._budget
            for key in sorted(ranks, key=ranks.__getitem__):
                if room > 0:
                    self._plan.add(key)
                    room -= max(self._expected_size(survey[key]), self._least_size)
        self._survey, self._room = {}, self._budget
        self._room_for_kernels = self._budget

    @property
    def _least_size(self) -> float:
        return min(LEAST_CALL_BYTES, self._budget / 512)

    def _expected_size(self, entry: _Entry) -> float:
        largest = 4 * self._budget / PIECES_PER_BUDGET * 4
        if entry.hand_written or entry.size <= largest:
            return min(entry.size, self._budget / 2)
        return 0 if entry.is_view else largest

    def wants(self, node: Node) -> bool:
        if node.key in self._known:
            return node.key in self._plan
        return (self._room_for_kernels if node.operator.hand_written else self._room) > 0

    def cut(self, call: Call) -> list[Piece]:
        node, cutter = call.node, Cutter(int(self._budget) // PIECES_PER_BUDGET, self._turns)
        plans = cutter.plans(call)
        if plans[0].is_whole:
            largest = SHARE_OF_HOST * devices.free_bytes(devices.CPU) if node.operator.hand_written else self._budget
            if is_view(node) and node.size > self._budget / 8:
                return []
            if node.size > largest:
                plans = [Plan()] if node.operator.hand_written or call.draws else [cutter.untested(call)]
            if plans[0].is_whole and node.size > max(largest, MOST_BYTES / 4):
                self.too_large.add(node.key)
                return []
        size = max(sum(plan.size(call) for plan in plans), self._least_size)
        if node.operator.hand_written:
            self._room_for_kernels -= max(size, node.size)
        else:
            self._room -= size
        return [Piece(call, plan) for plan in plans]

    def review(self, recording: Recording) -> None:
        """Notes what the step is made of, and which calls it has given."""
        nodes = list(_eligible(recording))
        self._note(nodes)
        sampled = {call.node.key for call in recording.calls}
        passed = {
            node.key for node in nodes if self.wants(node) and node.key in self._known and node.key not in sampled
        }
        # A large view holds no arithmetic to go wrong, and no gradient reached a node that has pieces but gave no call.
        trusted = {
            n.key for n in nodes if n.key in passed and (is_view(n) or n.pieces or not recording.live[n].reached)
        }
        self.checked |= sampled | trusted
        self._done |= sampled | passed
        self._plan -= sampled | passed
        self._known |= sampled
        self.rounds += self._done >= self._survey.keys()

    def sample(self, recording: Recording) -> Recording:
        """The same choice, made afterwards from a complete recording."""
        self._note(_eligible(recording))
        self.begin()
        calls = [each for call in recording.calls if self.wants(call.node) for each in calls_in(self.cut(call), call)]
        return replace(recording, calls=calls, complete=False)

    def _note(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            self._survey[node.key] = _Entry(node.signature, node.operator.hand_written, node.size, is_view(node))


def _eligible(recording: Recording) -> Iterable[Node]:
    return (node for node in recording.nodes if node.kind in SAMPLED and recording.upstream[node])


def is_view(node: Node) -> bool:
    """It reshapes or copies, without an index tensor to go by."""
    operator = node.operator
    return (
        operator.moves and not operator.cast and not (operator.name in ("getitem", "setitem") and None in node.sources)
    )
