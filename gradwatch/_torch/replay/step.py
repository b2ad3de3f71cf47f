"""Replays a whole backward pass, one operator at a time, from the loss to the parameters.

Each operator starts from its recorded inputs, so forward rounding cannot pile up, and only one is in float64 at a time.
Where the replay cannot follow (a kernel, a hook), it compares what it has, and goes on from training's own gradient.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from gradwatch._core.errors import NotCheckable, attempt
from gradwatch._numerics.tolerances import FLOAT32_UNIT, forward_floor
from gradwatch._torch import devices
from gradwatch._torch.recording import Call, Edge, Gradients, Kind, Node, Recording, add_to
from gradwatch._torch.replay.blur import with_operator_error
from gradwatch._torch.replay.evaluate import evaluate, prepared
from gradwatch._torch.replay.paths import TRAINING, Path
from gradwatch._torch.replay.trial import Roll, backward_of
from gradwatch._torch.tensors import fingerprint, is_inexact, laid_out_as, relative_distance, uniform

REPLAYED = (Kind.OPERATOR, Kind.DERIVATIVE)


class StepProgram:
    """Implements `trial.Program`. A gradient is named by its parameter, or else by a key in `edges`."""

    def __init__(self, recording: Recording, wanted: int, corrected: Mapping[Node, Gradients] | None = None) -> None:
        """`wanted` has the bits of the leaves to reach. `corrected` replaces what some nodes sent in training."""
        self._recording, self._corrected = recording, corrected or {}
        self.nodes = [node for node in recording.nodes if recording.upstream[node] & wanted]
        self.unit = max((node.unit for node in self.nodes), default=FLOAT32_UNIT)
        self.device = next(
            (device for node in self.nodes for device in node.devices if device.type != "cpu"), devices.CPU
        )
        self.calls: dict[Node, Call] = {}
        for node in self.nodes:
            if (call := recording.call_of.get(node)) and node.kind in REPLAYED and node not in self._corrected:
                sources = [(index, node.sources[index]) for index in call.wanted]
                leads_on = [index for index, source in sources if source and recording.upstream[source[0]] & wanted]
                self.calls[node] = replace(call, wanted=leads_on)
        self.refused: list[Call] = [self.calls.pop(node) for node in list(self.calls) if node.hides_draws]
        """The operators that the replay steps over, and that must be checked on their own."""
        self.strayed: list[Call] = []
        """Those whose output on the first path was further from training's than rounding allows."""
        self.edges: dict[str, Edge] = {}
        self.live: dict[str, Tensor] = {}
        self._values: dict[Node, list[Tensor]] = {}
        self._is_first = True

    def gradients(self, path: Path, roll: Roll) -> dict[str, Tensor]:
        recording, found = self._recording, dict[str, Tensor]()
        flowing: dict[Node, Gradients] = {}
        live_sums: dict[Edge, Tensor] = {}
        computed: set[Node] = set()
        unknown: set[Edge] = set()
        for (node, index), gradient in recording.roots.items():
            add_to(flowing.setdefault(node, {}), self._restart({index: gradient}, path, roll))
            add_to(live_sums, {(node, index): gradient} if index in node.hooks else {})
        for position, node in enumerate(reversed(self.nodes), 1):
            live, arrived = recording.live[node], flowing.pop(node, {})
            for index in {*arrived, *live.incoming}:
                edge, theirs = (node, index), live.incoming.get(index)
                is_altered = index in node.hooks and (is_altered_by_hook(recording, edge) or edge in unknown)
                if (is_altered or node not in self.calls) and node in computed and edge not in unknown:
                    self._note(found, edge, arrived.get(index), live_sums.get(edge) if is_altered else theirs)
                if is_altered or edge in unknown:
                    arrived.pop(index, None)
                    arrived |= self._restart({} if theirs is None else {index: theirs}, path, roll)
            sent = self._replay(node, arrived, path, roll)
            is_computed = sent is not None or node in self._corrected
            if sent is None:
                sent = self._restart(self._corrected.get(node, live.outgoing), path, roll)
            if path.blur:
                sent = {index: with_operator_error(each, position) for index, each in sent.items()}
            for index, source in enumerate(node.sources):
                if source is None:
                    continue
                has_hook = source[1] in source[0].hooks
                if not (live.wired or (is_computed and not has_hook)):
                    unknown.add(source)
                elif has_hook and index in live.outgoing:
                    add_to(live_sums, {source: live.outgoing[index]})
                computed.update([source[0]] * is_computed)
                if index in sent:
                    add_to(flowing.setdefault(source[0], {}), {source[1]: sent[index]})
        self._is_first = False
        return found

    def unit_of(self, key: str) -> float:
        """The coarsest precision between the loss and this gradient. A TF32 operator blurs only what lies behind it."""
        return self._units.get(self.edges[key], FLOAT32_UNIT)

    @cached_property
    def _units(self) -> dict[Edge, float]:
        units: dict[Edge, float] = {}
        of_nodes: dict[Node, float] = {}
        for node in reversed(self.nodes):
            unit = max(node.unit, of_nodes.get(node, 0.0))
            for source in filter(None, node.sources):
                units[source] = max(unit, units.get(source, 0.0))
                of_nodes[source[0]] = max(unit, of_nodes.get(source[0], 0.0))
        return units

    def _restart(self, gradients: Gradients, path: Path, roll: Roll) -> Gradients:
        gradients = roll.gradients(gradients)
        return {key: path.convert(each, each.device) if path.dtype else each for key, each in gradients.items()}

    def _note(self, found: dict[str, Tensor], edge: Edge, ours: Tensor | None, theirs: Tensor | None) -> None:
        node = edge[0]
        key = node.name if node.kind is Kind.LEAF and node.name else f"#{node.order}.{edge[1]}"
        self.edges[key] = edge
        if ours is not None:
            found[key] = ours
        if theirs is not None:
            self.live[key] = theirs

    def _replay(self, node: Node, arrived: Gradients, path: Path, roll: Roll) -> Gradients | None:
        call = self.calls.get(node)
        if call is None or not arrived:
            return None if call is None else {}
        values = self._values.get(node) or roll.inputs(call)
        if not self._is_first:
            return backward_of(call, values, arrived, path)[1]
        outputs, sent = attempt(lambda: backward_of(call, values, arrived, path)) or ([], None)
        if sent is not None and not node.operator.moves and strays(call, outputs):
            self.strayed += [] if node.operator.ambiguous else [call]
            sent = None if node.operator.ambiguous else sent
        if sent is None:
            if node.kind is Kind.DERIVATIVE:
                raise NotCheckable("a derivative inside the loss cannot be computed on this path.")
            self.refused.append(self.calls.pop(node))
        return sent

    def free_running(self, roll: int, size: float) -> dict[str, Tensor]:
        """Training's precision, with the leaves moved by a relative `size` and the forward pass run on from them."""
        outputs: dict[Edge | None, Tensor] = {}
        for node, call in self.calls.items():
            values = list(call.inputs)
            for index, source in enumerate(node.sources):
                if source in outputs and outputs[source].shape == values[index].shape:
                    values[index] = outputs[source]
                elif source and source[0].kind is Kind.LEAF and values[index].layout == torch.strided:
                    values[index] = laid_out_as(
                        values[index], values[index] * (1 + size * uniform(values[index], roll))
                    )
            self._values[node] = values
            results = evaluate(call, prepared(node, values, TRAINING), TRAINING)
            outputs.update({(node, index): each.detach() for index, each in enumerate(results)})
        try:
            return self.gradients(TRAINING, Roll())
        finally:
            self._values = {}


def is_altered_by_hook(recording: Recording, edge: Edge) -> bool:
    live = recording.live[edge[0]]
    before, after = live.before_hooks.get(edge[1]), live.after_hooks.get(edge[1])
    if before is None or after is None:
        return before is not after
    return relative_distance(after, before) > max(8 * torch.finfo(after.dtype).eps, 1e-4)


def strays(call: Call, outputs: list[Tensor]) -> bool:
    pairs = zip(call.outputs, outputs, strict=False)
    return any(
        relative_distance(fingerprint(theirs), fingerprint(ours)) > forward_floor(call.node.unit)
        for theirs, ours in pairs
        if theirs is not None and is_inexact(theirs) and theirs.layout == torch.strided
    )
