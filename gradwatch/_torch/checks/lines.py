"""What a line's sampled calls have shown, which stands for its other calls."""

from collections.abc import Hashable, Iterable, Sequence

from gradwatch._core.checks import Result
from gradwatch._numerics.verdict import Compared, Passed
from gradwatch._torch.localize.reach import Bearing, unchecked_behind
from gradwatch._torch.recording import Node, Recording

_NOT_KEPT = (
    "no call of it was kept: the host's memory is short, or those kept were of forward passes without a backward pass."
)
_DISTRIBUTED = "it can be judged only as a whole, which one rank cannot do for a distributed tensor."


class Lines:
    def __init__(self) -> None:
        self._latest: dict[Hashable, Passed | str | None] = {}

    def __contains__(self, node: Node) -> bool:
        return node.signature in self._latest

    def note(self, node: Node, outcome: Sequence[Compared] | str) -> None:
        """A call's verdicts, or the reason why it has none."""
        if isinstance(outcome, str):
            self._latest[node.signature] = outcome
        else:
            passed = [each for each in outcome if isinstance(each, Passed)]
            self._latest[node.signature] = max(passed, key=lambda each: each.allowance, default=None)

    def stand_in(self, recording: Recording, nodes: Iterable[Node], bearings: list[Bearing]) -> Result:
        """For calls without verdicts of their own. It adds their line's to `bearings`, and returns the gaps."""
        result, unchecked = Result(), dict[tuple[Hashable, str], list[Node]]()
        for node in sorted(nodes, key=lambda node: -node.order):
            outcome = _DISTRIBUTED if node.is_distributed else self._latest.get(node.signature, _NOT_KEPT)
            if isinstance(outcome, str):
                unchecked.setdefault((node.signature, outcome), []).append(node)
            elif outcome:
                bearings.append(Bearing(node, outcome))
        for (_, reason), calls in unchecked.items():
            result.add(unchecked_behind(recording, calls, reason))
        return result
