"""Replays a whole backward pass, one operator at a time, to measure what reaches each parameter.

Each operator starts from its recorded inputs, so forward rounding cannot pile up, and only one is in float64 at a time.
Where the replay cannot follow (a kernel, a hook), it goes on from training's own gradient.
"""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from gradwatch._core.errors import attempt
from gradwatch._numerics.gap import Gap
from gradwatch._torch.recording import Call, Edge, Gradients, Kind, Node, Recording, add_to
from gradwatch._torch.replay.calls import backward_of
from gradwatch._torch.replay.evaluate import evaluate, prepared
from gradwatch._torch.replay.paths import TRAINING, Path
from gradwatch._torch.tensors import gaps_between, laid_out_as, uniform

REPLAYED = (Kind.OPERATOR, Kind.DERIVATIVE)


class StepReplay:
    def __init__(self, recording: Recording, wanted: int, corrected: Mapping[Node, Gradients] | None = None) -> None:
        """`wanted` has the bits of the leaves to reach. `corrected` replaces what some nodes sent in training."""
        self._recording = recording
        self._corrected = corrected or {}
        self._nodes = [node for node in recording.nodes if recording.upstream[node] & wanted]
        self._calls: dict[Node, Call] = {}
        for node in self._nodes:
            if (call := recording.call_of.get(node)) and node.kind in REPLAYED and not node.hides_draws:
                sources = [(index, node.sources[index]) for index in call.wanted]
                leads_on = [index for index, source in sources if source and recording.upstream[source[0]] & wanted]
                self._calls[node] = replace(call, wanted=leads_on)

    def gaps(self, path: Path) -> dict[Edge, Gap]:
        """Of training's gradients from the replay's: at each leaf, and wherever the replay has to start again."""
        replayed = self.gradients(path)
        return gaps_between(self.live(replayed), replayed)

    def live(self, edges: Mapping[Edge, object]) -> dict[Edge, Tensor]:
        arrived = ((edge, self._recording.live[edge[0]].incoming.get(edge[1])) for edge in edges)
        return {edge: gradient for edge, gradient in arrived if gradient is not None}

    def gradients(self, path: Path, values: Mapping[Node, list[Tensor]] | None = None) -> dict[Edge, Tensor]:
        """`values` replaces the recorded inputs."""
        recording = self._recording
        found: dict[Edge, Tensor] = {}
        flowing: dict[Node, Gradients] = {}
        unknown: set[Edge] = set()
        for (node, index), gradient in recording.roots.items():
            add_to(flowing.setdefault(node, {}), _converted({index: gradient}, path))
        for node in reversed(self._nodes):
            live = recording.live[node]
            arrived = flowing.pop(node, {})
            for index in {*arrived, *live.incoming}:
                if index in node.hooks or (node, index) in unknown:
                    _use_live(arrived, live.incoming, index, path)
                if node not in self._calls and index in arrived:
                    found[node, index] = arrived[index]
            sent = self._replay(node, arrived, path, (values or {}).get(node))
            if sent is None:
                sent = _converted(self._corrected.get(node, live.outgoing), path)
                if not live.wired:
                    unknown.update(filter(None, node.sources))
            for index, source in enumerate(node.sources):
                if source and index in sent:
                    add_to(flowing.setdefault(source[0], {}), {source[1]: sent[index]})
        return found

    def _replay(self, node: Node, arrived: Gradients, path: Path, values: list[Tensor] | None) -> Gradients | None:
        call = self._calls.get(node)
        if call is None or node in self._corrected:
            return None
        return attempt(lambda: backward_of(call, values or call.inputs, arrived, path)) if arrived else {}

    def free_running(self, roll: int, size: float) -> dict[Edge, Tensor]:
        """Training's precision, with the leaves moved by a relative `size` and the forward pass run on from them."""
        outputs: dict[Edge | None, Tensor] = {}
        inputs: dict[Node, list[Tensor]] = {}
        for node, call in self._calls.items():
            values = list(call.inputs)
            for index, source in enumerate(node.sources):
                if source in outputs and outputs[source].shape == values[index].shape:
                    values[index] = outputs[source]
                elif source and source[0].kind is Kind.LEAF and values[index].layout == torch.strided:
                    leaf = values[index]
                    values[index] = laid_out_as(leaf, leaf * (1 + size * uniform(leaf, roll)))
            inputs[node] = values
            results = evaluate(call, prepared(node, values, TRAINING), TRAINING)
            outputs.update({(node, index): each.detach() for index, each in enumerate(results)})
        return self.gradients(TRAINING, inputs)


def _use_live(arrived: Gradients, live: Gradients, index: int, path: Path) -> None:
    """The replay goes on from training's own gradient of this output, or without one if training had none."""
    arrived.pop(index, None)
    if index in live:
        arrived |= _converted({index: live[index]}, path)


def _converted(gradients: Gradients, path: Path) -> Gradients:
    return {key: path.convert(each, each.device) if path.dtype else each for key, each in gradients.items()}
