"""What a line's sampled calls have shown, which stands for its other calls."""

from collections.abc import Hashable, Iterable, Sequence

from gradwatch._core.checks import Result
from gradwatch._numerics.verdict import Compared, Passed
from gradwatch._torch.localize.reach import Bearing, place_of, unchecked_behind
from gradwatch._torch.recording import Kind, Node, Recording

_NOT_KEPT = (
    "no call of it was kept: the host's memory is short, or those kept were of forward passes without a backward pass."
)
_SOME_CALLS = 'a check tests only some calls of {}; paths="all" tests each'
_DISTRIBUTED = "it can be judged only as a whole, which one rank cannot do for a distributed tensor."


class Lines:
    def __init__(self) -> None:
        self._latest: dict[Hashable, Passed | str | None] = {}

    def __contains__(self, node: Node) -> bool:
        return node.signature in self._latest

    def note(self, node: Node, verdicts: Sequence[Compared]) -> None:
        passed = [each for each in verdicts if isinstance(each, Passed)]
        self._latest[node.signature] = max(passed, key=lambda each: each.allowance, default=None)

    def note_refusal(self, node: Node, reason: str) -> None:
        self._latest[node.signature] = reason

    def stand_in(self, recording: Recording, nodes: Iterable[Node], bearings: list[Bearing]) -> Result:
        """For calls without verdicts of their own. It adds their line's to `bearings`, and returns the gaps."""
        result = Result()
        unchecked: dict[tuple[Hashable, str], list[Node]] = {}
        for node in sorted(nodes, key=lambda node: -node.order):
            latest = _DISTRIBUTED if node.is_distributed else self._latest.get(node.signature, _NOT_KEPT)
            if isinstance(latest, str):
                unchecked.setdefault((node.signature, latest), []).append(node)
            elif latest:
                bearings.append(Bearing(node, latest))
                if node.kind is Kind.KERNEL or node.opaque:  # the others' kernels were judged in every call
                    result.examined["every_call"] = _SOME_CALLS.format(place_of(node))
        for (_, reason), calls in unchecked.items():
            result.add(unchecked_behind(recording, calls, reason))
        return result
