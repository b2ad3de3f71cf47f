"""Runs a recording again: whole, as training did, or one operator at a time, as a reference."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

import mxnet as mx
import numpy as np

from gradwatch._core.errors import NotCheckable
from gradwatch._gluon import arrays, devices, operators
from gradwatch._gluon.capture import graphs
from gradwatch._gluon.capture.private import Array
from gradwatch._gluon.capture.recording import Call, Recording, Value, by_name
from gradwatch._gluon.replay import kernels
from gradwatch._gluon.replay.kernels import TRAINING, Kernels, Settings
from gradwatch._gluon.replay.user_code import UserKernels
from gradwatch._numerics.gap import Gap, Gradients
from gradwatch._numerics.tolerances import jitter

Values = dict[Value, Array]
SettingsOf = Callable[[Call], Settings]


@dataclass
class OperatorBackward:
    """One operator's backward pass. The mappings go by position."""

    call: Call
    inputs: list[Array]
    outputs: list[Array]
    incoming: dict[int, Array]
    gradients: dict[int, Array]


class Replay:
    """All that it keeps are results that any check would compute alike, so that none is computed twice."""

    def __init__(self, recording: Recording, start: Values | None = None, origin: "Replay | None" = None) -> None:
        """`origin` is a replay of the same calls, whose knowledge of their kernels carries over."""
        self.recording = recording
        self.kernels: Kernels = origin.kernels if origin else Kernels(recording.train_mode)
        self._start = start or {}

    def require_memory(self) -> None:
        stored = sum(arrays.count(value.data) for value in self.recording.sources)
        weights = sum(arrays.count(leaf.data) for leaf in self.recording.leaves)
        needed = 16 * self.recording.elements + 8 * stored + 48 * weights
        devices.require_memory(needed, self.recording.leaves[0].data.context)

    @cached_property
    def anchors(self) -> Values:
        """Every value at training's precision. References start each operator from these, so no error piles up."""
        values = {value: self._start.get(value, value.data) for value in self.recording.sources}
        for call in self.recording.calls:
            if call.outputs[0].data is not None:
                values.update({value: self._start.get(value, value.data) for value in call.outputs})
                continue
            inputs = [values[value] for value in call.inputs]
            outputs = self.kernels.forward(call, inputs, TRAINING)
            if call.is_users and not call.probed:
                outputs = self._repeatable_outputs(call, inputs, outputs)
            if call.drawn_once:
                call.outputs[0].data = outputs[0]
            values.update(zip(call.outputs, outputs, strict=False))  # hidden outputs are never read
        return values

    def _repeatable_outputs(self, call: Call, inputs: list[Array], outputs: list[Array]) -> list[Array]:
        """The user's own operator may draw random numbers, or keep state."""
        call.probed = True
        if wanted := self.wanted(call):  # shows whether its backward method draws
            self.kernels.backward(call, inputs, dict(enumerate(map(mx.nd.ones_like, outputs))), wanted, TRAINING)
        if all(map(agree, call.seen or self.kernels.forward(call, inputs, TRAINING), outputs)):
            return outputs
        call.seeded = True
        first, second = (self.kernels.forward(call, inputs, TRAINING) for _ in range(2))
        if not all(map(agree, first, second)):
            raise NotCheckable(f"{call.name} returns other values each time. Pass what varies to it as an input.")
        return first

    @cached_property
    def unit(self) -> float:
        return arrays.rounding_unit(self.anchors.values())

    @cached_property
    def repeat(self) -> Gradients:
        return self.whole()[0]

    @cached_property
    def stepwise(self) -> Gradients:
        """What training's own kernels add up to, when each is run alone."""
        return self.reference(lambda call: TRAINING)

    def rerolled(self, roll: int) -> "Replay":
        """With each weight moved by up to one rounding. Rolls come in opposite pairs, so that one crosses any tie."""
        size = (-1) ** roll * jitter(self.unit)
        start = {}
        for leaf in self.recording.leaves:
            if leaf.data.stype == "default":
                draws = arrays.generator(leaf.parameter or "", (roll + 1) // 2).uniform(-1, 1, leaf.data.size)
                start[leaf] = arrays.shaped_like(arrays.flat(leaf.data) * (1 + size * draws), leaf.data)
        return Replay(self.recording, start, self)

    def whole(self, hybridized: bool = True, plain_requests: bool = False) -> tuple[Gradients, list[Array]]:
        """The gradient buffers and losses that MXNet's autograd gives. `plain_requests` is "write" for every input."""
        with kernels.running(self.recording.calls, "a repeat of the step") as users:
            return self._whole(hybridized, plain_requests, users)

    def _whole(self, hybridized: bool, plain_requests: bool, users: UserKernels) -> tuple[Gradients, list[Array]]:
        recording = self.recording
        stored = {value: array for value, array in self.anchors.items() if value.data is not None}
        values = {value: arrays.snapshot(array) for value, array in stored.items()}
        buffers = self._mark(values, plain_requests)
        with mx.autograd.record():
            for region, grouped in groupby(recording.calls, lambda call: call.region):
                calls = [call for call in grouped if call.outputs[0] not in stored]
                if region and hybridized and calls and not any(call.seeded for call in calls):
                    computed = {value for call in calls for value in call.outputs}
                    outputs = [value for value in dict.fromkeys(region.outputs) if value in computed]
                    mx.autograd.set_training(calls[0].site.training)
                    results = graphs.run_compiled(calls, outputs, values.__getitem__, region)
                    values.update(zip(outputs, results, strict=True))
                    continue
                for call in calls:
                    results = kernels.run(call, [values[value] for value in call.inputs], TRAINING, users)
                    values.update(zip(call.outputs, results, strict=False))
        losses = [values[head] for head in recording.heads]
        seeds = [(values[head], seed) for head, seed in self.seeds(values) if head in recording.upstream]
        if seeds:
            mx.autograd.backward(*map(list, zip(*seeds, strict=True)), train_mode=recording.train_mode)
        found = by_name(buffers)
        return self.totals(found) if plain_requests else found, arrays.settle(losses)

    def _mark(self, values: Values, plain_requests: bool) -> Values:
        """Gives the inputs gradient buffers, and returns those of the parameters."""
        refused = {
            value
            for call in self.recording.calls
            for position, value in enumerate(call.inputs)
            if call.held or not operators.takes_gradient(call.operator, position)
        }
        buffers = {}
        for value, array in values.items():
            is_open = arrays.is_float(array) and array.stype == "default" and value not in refused
            if value.parameter:
                before = self.recording.before[value]
                buffer = arrays.snapshot(before if before.dtype == array.dtype else arrays.cast(before, array.dtype))
                buffers[value] = mx.nd.zeros_like(buffer) if plain_requests else buffer
                mx.autograd.mark_variables(array, buffers[value], "write" if plain_requests else value.grad_req)
            elif is_open and (plain_requests or value.grad_req != "null"):
                array.attach_grad()
        return buffers

    def seeds(self, values: Mapping[Value, Array]) -> Iterator[tuple[Value, Array]]:
        for head, given in zip(self.recording.heads, self.recording.head_gradients, strict=True):
            loss = values[head]
            seed = arrays.apply("ones_like", loss.detach()) if given is None else kernels.conform(given, loss)
            yield head, arrays.snapshot(seed if seed.shape == loss.shape else seed.reshape(loss.shape))

    def reference(self, settings_of: SettingsOf) -> Gradients:
        """What the gradient buffers should hold, with each operator run with its own settings."""
        return self.totals(self.gradients(self.anchors, settings_of))

    def gradients(self, values: Values, settings_of: SettingsOf) -> Gradients:
        sums: Values = {}
        for _ in self.walk(values, settings_of, sums):
            pass
        return self.by_name(sums)

    def by_name(self, sums: Values) -> Gradients:
        return by_name({leaf: sums.get(leaf) for leaf in self.recording.leaves})

    def unanchored(self, settings: Settings) -> Values:
        """Every value that carries a gradient, from a forward pass with these settings."""
        values = dict(self.anchors)
        for call in self.recording.calls:
            if call.outputs[0] in self.recording.upstream:
                outputs = self.kernels.forward(call, [values[value] for value in call.inputs], settings)
                values.update(zip(call.outputs, outputs, strict=False))
        return values

    def walk(self, values: Values, settings_of: SettingsOf, sums: Values) -> Iterator[OperatorBackward]:
        """Backpropagates, summing in float64 and outside MXNet's autograd. Leaves the weights' gradients in `sums`."""

        def add(value: Value, gradient: Array) -> None:
            gradient = arrays.moved(arrays.cast(gradient, np.float64), values[value].context)
            sums[value] = arrays.apply("elemwise_add", sums[value], gradient) if value in sums else gradient

        for head, seed in self.seeds(values):
            add(head, seed)
        for call in reversed(self.recording.calls):
            incoming = {position: sums.pop(value) for position, value in enumerate(call.outputs) if value in sums}
            if incoming and (wanted := self.wanted(call)) and not call.held:
                inputs = [values[value] for value in call.inputs]
                outputs, gradients = self.kernels.backward(call, inputs, incoming, wanted, settings_of(call))
                step = OperatorBackward(call, inputs, outputs, incoming, gradients)
                yield step
                for position, gradient in step.gradients.items():
                    add(call.inputs[position], gradient)

    def wanted(self, call: Call) -> list[int]:
        """The positions of the inputs whose gradient reaches a parameter."""
        return [position for position, value in enumerate(call.inputs) if value in self.recording.upstream]

    def totals(self, contributions: Gradients) -> Gradients:
        """Adds what accumulating buffers held before."""
        before = self.recording.before
        held = by_name({leaf: before[leaf] for leaf in self.recording.leaves if leaf.grad_req == "add"})
        return {name: part + held[name] if name in held else part for name, part in contributions.items()}


def agree(one: Array, other: Array) -> bool:
    """Whether two runs with the same settings gave the same array."""
    tolerance = 1e-2 if one.dtype == np.float16 else 1e-4
    return one.shape == other.shape and not Gap.between(arrays.flat(one), arrays.flat(other)).error > tolerance
