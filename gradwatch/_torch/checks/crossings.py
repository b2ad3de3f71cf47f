"""On each rank: collects its side of the calls that cross ranks, and says which of them could not be measured."""

from collections.abc import Hashable
from dataclasses import replace

from gradwatch._core.checks import Request, Result
from gradwatch._core.records import list_names
from gradwatch._torch.distributed.crossings import Crossed, Crossings
from gradwatch._torch.engines.table import is_engines_hook
from gradwatch._torch.localize.causes import cause_at, definition_lines
from gradwatch._torch.localize.reach import unchecked_behind
from gradwatch._torch.recording import OUTSIDE, Kind, Node, Recording, all_sources, parameter_of

_NOT_PLANNED = "it involves other ranks, so it is checked only on steps that all ranks check together."
_COMPILED = "it communicates with other ranks inside compiled code. Check a few steps with TORCH_COMPILE_DISABLE=1."
_NOT_WIRED = "its gradients could not be told apart."
_BOOKKEEPING = ("wait_tensor", "_wrap_tensor_autograd")


def crosses_ranks(node: Node) -> bool:
    return node.is_distributed or bool(node.kernel and node.kernel.communicates)


def _is_required(node: Node) -> bool:
    """DTensor's own rules are tested where their local parts line up, and trusted elsewhere."""
    if node.kernel is None:
        return node.operator.communicates and not node.operator.name.endswith(_BOOKKEEPING)
    home = getattr(node.kernel.custom, "__module__", "")
    is_torchs = home.startswith(("torch.distributed.tensor", "torch.nn.modules"))
    is_plumbing = is_torchs or is_engines_hook(node.kernel.custom)
    return crosses_ranks(node) and not is_plumbing and not node.kernel.takes_code


class CrossingsCheck:
    def __init__(self, crossings: Crossings) -> None:
        self.crossings = crossings
        self._refusals: dict[Hashable, str | None] = {}
        """By line, why its last call could not be measured."""
        self._crossed: dict[Hashable, Crossed] = {}
        """For the next meeting, from the loss backwards."""

    def run(self, recording: Recording, request: Request) -> Result:
        reached = recording.reached(request.names)
        crossing_lines = {node.signature for node in reached if crosses_ranks(node)}
        for node in reached:
            if node.crossing:
                self._measure(recording, node)
                if node.signature not in crossing_lines:
                    self.crossings.local_lines.add(node.signature)
        unchecked: dict[tuple[Hashable, str], list[Node]] = {}
        for node in filter(_is_required, reached):
            is_graph = node.kernel is not None and node.kernel.is_graph
            if reason := self._refusals.get(node.signature, _COMPILED if is_graph else _NOT_PLANNED):
                unchecked.setdefault((node.signature, reason), []).append(node)
        result = Result(examined=self._trusted_rule(reached))
        for (_, reason), nodes in unchecked.items():
            result.add(unchecked_behind(recording, nodes, reason))
        return result

    def _trusted_rule(self, reached: list[Node]) -> dict[str, str]:
        """Names the operators on DTensors whose test across the ranks has been refused."""
        names = {
            node.operator.name
            for node in reached
            if node.kind is Kind.OPERATOR and node.is_distributed and not node.operator.communicates
            if self._refusals.get(node.signature)
        }
        if not names:
            return {}
        return {"dtensor_rules": f"for {list_names(sorted(names))}, only the kernels on each rank could be tested"}

    def take(self) -> dict[Hashable, Crossed]:
        crossed = self._crossed
        self._crossed = {}
        return crossed

    def _measure(self, recording: Recording, node: Node) -> None:
        crossing = node.crossing
        live = recording.live[node]
        node.crossing = None  # a graph that is kept gets other gradients in its next pass
        assert crossing is not None
        refusal = crossing.tangents.refusal or (None if live.wired and not live.hooked else _NOT_WIRED)
        self._refusals[node.signature] = refusal
        if refusal:
            return
        is_deliberate = crossing.tangents.jumps or node.operator.documented
        cause = replace(cause_at(node, definition_lines(node)), deliberate=is_deliberate)
        names = list(dict.fromkeys(name for source in node.sources for name in recording.nearest(source)))
        entering, leaving, rounding = crossing.terms()
        makers = {index: source[0] for index, source in enumerate(node.sources) if source and node.kernel}
        self._crossed[crossing.key] = Crossed(
            entering,
            leaving,
            rounding,
            node.unit,
            communicates=crosses_ranks(node),
            is_required=_is_required(node),
            names=names or [OUTSIDE],
            cause=cause,
            behind=_only_behind(recording, node) if _is_required(node) else [],
            bare_inputs=[index for index, maker in makers.items() if not (maker.kernel or parameter_of(maker))],
        )


def _only_behind(recording: Recording, node: Node) -> list[str]:
    """The parameters behind this line's calls, unless gradient also reaches one of them another way."""
    bypassed = {edge[0] for edge in recording.roots}
    behind = 0
    for each in reversed(recording.nodes):
        if each.signature == node.signature:
            behind |= recording.upstream[each]
        elif each in bypassed:
            bypassed.update(source[0] for source in all_sources(each))
    is_cut = not any(recording.upstream[each] & behind for each in bypassed if each.kind is Kind.LEAF)
    return recording.names(behind) if is_cut else []
