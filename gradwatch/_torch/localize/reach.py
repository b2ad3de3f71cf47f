"""Carries verdicts on single calls to the parameters that they bear on."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from gradwatch._core.causes import Cause, shorten
from gradwatch._core.checks import Finding, Result
from gradwatch._core.errors import within_memory
from gradwatch._numerics.gap import Gap
from gradwatch._numerics.tolerances import MARGIN, floor
from gradwatch._numerics.verdict import Compared, Fault, Passed, Unchecked
from gradwatch._torch.recording import OUTSIDE, Gradients, Kind, Node, Recording, parameter_of
from gradwatch._torch.replay.paths import FLOAT64
from gradwatch._torch.replay.step import StepReplay
from gradwatch._torch.tensors import flatten, gaps_between


class Bearing(NamedTuple):
    """A verdict on a call, and the inputs whose gradient it is about. None means all."""

    node: Node
    verdict: Compared
    inputs: Collection[int] | None = None

    @property
    def positions(self) -> Collection[int]:
        return range(len(self.node.sources)) if self.inputs is None else self.inputs


def by_input(node: Node, verdicts: Iterable[Compared]) -> list[Bearing]:
    """For verdicts that are named by the position of an input."""
    return [Bearing(node, each, [int(each.parameter)]) for each in verdicts]


def place_of(node: Node) -> str:
    return node.operator.name + (f" ({shorten(node.site.location)})" if node.site.location else "")


def passed_on(recording: Recording, names: Collection[str], bearings: Iterable[Bearing]) -> Result:
    """Each parameter gets the weakest pass between it and the loss, for each precision, and the largest loss of it."""
    own: dict[Node, list[Bearing]] = {}
    for each in bearings:
        if isinstance(each.verdict, Passed):
            own.setdefault(each.node, []).append(each._replace(verdict=_placed(each)))
    flowing = _weakest_behind(recording, own) if own else {}
    result = Result()
    for leaf in recording.leaves:
        if not recording.live[leaf].reached:
            continue
        behind = [leaf.name] if leaf.name else recording.further
        for verdict in flowing.get(leaf, {}).values():
            result.verdicts += [replace(verdict, parameter=name) for name in behind if name in names]
    return result


def _weakest_behind(recording: Recording, own: Mapping[Node, list[Bearing]]) -> dict[Node, dict[object, Passed]]:
    """For each node, the weakest pass of each sort between it and the loss."""
    flowing: dict[Node, dict[object, Passed]] = {}
    for node in reversed(recording.nodes):
        hidden = node.kernel.hidden.values() if node.kernel else ()
        for index, source in enumerate([*node.sources, *hidden]):
            if source:
                weakest = flowing.setdefault(source[0], {})
                bearing = [each.verdict for each in own.get(node, ()) if each.inputs is None or index in each.inputs]
                for verdict in (*flowing.get(node, {}).values(), *bearing):
                    _keep_weaker(weakest, verdict)  # type: ignore[arg-type]
    return flowing


def _placed(bearing: Bearing) -> Passed:
    node, verdict, inputs = bearing
    assert isinstance(verdict, Passed)
    if not (verdict.blind or verdict.precision_loss):
        return verdict
    # What is zero in truth has no 10% to be off by: a bias before BatchNorm, or the maximum that a softmax subtracts.
    sources = [node.sources[index] for index in inputs or ()]
    is_side_branch = len(sources) < sum(map(bool, node.sources)) and math.isfinite(verdict.noise)
    are_parameters = all(each and parameter_of(each[0]) for each in sources)
    if sources and verdict.noise > 1 / MARGIN and (is_side_branch or are_parameters):
        return replace(verdict, advisory=True, precision_loss=False)
    return replace(verdict, detail=", ".join(filter(None, [place_of(node), verdict.detail])))


def _keep_weaker(weakest: dict[object, Passed], verdict: Passed) -> None:
    key = verdict.path, verdict.unit, verdict.advisory, verdict.precision_loss
    other = weakest.setdefault(key, verdict)
    if (verdict.allowance, verdict.gap.error) > (other.allowance, other.gap.error):
        weakest[key] = verdict


def unchecked_behind(recording: Recording, nodes: Sequence[Node], reason: str, path: str | None = None) -> Result:
    """For calls of one line."""
    subject = "" if nodes[0].kind is Kind.UNRECORDED else f"{place_of(nodes[0])} lies on their way, and "
    names = recording.behind(nodes)
    if any(recording.upstream.get(node, 0) & recording.bits((), others=True) for node in nodes):
        names += recording.further
    return Result([Unchecked(subject + reason, tuple(dict.fromkeys(names)), path)] if names else [])


def blame(
    recording: Recording,
    names: Collection[str],
    wrong: Sequence[Bearing],
    cause: Cause,
    right: Mapping[Node, Gradients] | None = None,
) -> Result:
    """The parameters nearest behind the wrong calls get their figures.

    Where the whole pass was recorded, a replay finds all that suffer. It goes on from what some nodes should have sent,
    their `right` gradients; None means that float64 does not know these.
    """
    like = wrong[0].verdict
    assert isinstance(like, Fault)
    faults: dict[str, Fault] = {}
    if right is not None and not cause.deliberate:
        measured = within_memory(partial(_measured, recording, names, wrong, right, like))
        faults = {fault.parameter: fault for fault in measured or ()}
    for each in wrong:
        assert isinstance(each.verdict, Fault)
        for index in each.positions:
            for name in _nearest_chosen(recording, each.node, index, names):
                faults.setdefault(name, replace(each.verdict, parameter=name))
    ordered = in_model_order(recording, faults.values())
    # The curves are for faults.
    return Result([] if cause.deliberate else list(ordered), [Finding(ordered, cause)] if ordered else [])


def _measured(
    recording: Recording, names: Collection[str], wrong: Sequence[Bearing], right: Mapping[Node, Gradients], like: Fault
) -> list[Fault]:
    sources = (each.node.sources[index] for each in wrong for index in each.positions)
    wanted = recording.bits(set(names).intersection(recording.behind(source[0] for source in sources if source)))
    if not recording.complete or not wanted:
        return []
    corrected = {node: {**recording.live[node].outgoing, **each} for node, each in right.items()}
    replay = StepReplay(recording, wanted, corrected)
    replayed = replay.gradients(FLOAT64)
    exact = {edge: each for edge, each in replayed.items() if edge[0].kind is Kind.LEAF and edge[0].name}
    live = replay.live(exact)
    faults = []
    for edge, gap in gaps_between(live, exact).items():
        if gap.error > floor(like.unit) and not _is_rounding(gap, like):
            fault = replace(like, parameter=edge[0].name or "", gap=gap, kind=gap.kind)
            faults.append(fault.with_sample(flatten(live[edge]) if edge in live else None, flatten(exact[edge])))
    return faults


def _is_rounding(gap: Gap, like: Fault) -> bool:
    return gap.reference_norm < 1e-6 * gap.norm and like.gap.error < 1e3


def _nearest_chosen(recording: Recording, node: Node, index: int, names: Collection[str]) -> list[str]:
    source = node.sources[index]
    nearest = [name for name in recording.nearest(source) if name in names or name == OUTSIDE]
    if nearest or source is None:
        return nearest
    return [name for name in recording.behind([source[0]]) if name in names][-1:]  # `params=` left the nearest out


def in_model_order(recording: Recording, faults: Iterable[Fault]) -> list[Fault]:
    return sorted(faults, key=lambda fault: recording.positions.get(fault.parameter, -1))
