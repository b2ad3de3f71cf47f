"""Runs a recording again: whole, as training did, or one operator at a time, as a reference."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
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
from gradwatch._gluon.replay.blur import operator_error, saturation_error
from gradwatch._gluon.replay.kernel_slopes import Intent, KernelTest, compare_with_slopes
from gradwatch._gluon.replay.kernels import FLOAT64, TRAINING, Kernels, Settings
from gradwatch._gluon.replay.user_code import UserKernels
from gradwatch._numerics.gap import Gap, Gradients
from gradwatch._numerics.tolerances import jitter

# Wider than `tolerances.forward_floor`: a fused recurrent layer is one operator, and its rounding piles up.
WRONG_FORWARD = 0.02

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
        self._tests: dict[Call, KernelTest] = origin._tests if origin else {}
        self._start = start or {}
        self._float64: Gradients | None = None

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

    def float64(self) -> Gradients:
        """The reference with every setting changed at once."""
        if self._float64 is None:
            self._float64 = self.reference(lambda call: FLOAT64)
        return self._float64

    def trust(self, call: Call) -> None:
        """For a call that is right with training's settings, and wrong in float64."""
        self.kernels.trusted.add(call)
        self._float64 = None

    def kernel_tests(self) -> Mapping[Call, KernelTest]:
        """For each call that float64 cannot vouch for: the user's own, and those that have no float64."""
        self.float64()
        return self._tests

    def rerolled(self, roll: int) -> "Replay":
        start = dict(self._start)
        for leaf in self.recording.leaves:
            weights = self.anchors[leaf]
            if weights.stype == "default":
                factors = 1 + jitter(self.unit) * arrays.generator(leaf.parameter or "", roll).uniform(
                    -1, 1, weights.size
                )
                start[leaf] = arrays.shaped_like(arrays.flat(weights) * factors, weights)
        return Replay(self.recording, start, self)

    def widened(self) -> "Replay":
        """The same recording with float32 in place of float16."""
        recording = self.recording
        stored = {value: array for value, array in self.anchors.items() if value.data is not None}
        start = {value: arrays.cast(array, np.float32) for value, array in stored.items() if array.dtype == np.float16}
        calls = [
            replace(call, attributes={**call.attributes, "dtype": "float32"})
            if call.attributes.get("dtype") == "float16"
            else call
            for call in recording.calls
        ]
        return Replay(replace(recording, calls=calls), {**stored, **start})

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
        sums: Values = {}
        strays = {step.call for step in self.walk(self.anchors, settings_of, sums) if self.strays(step)}
        if strays:
            return self.totals(self.gradients(self.unanchored(settings_of, strays=strays), settings_of))
        return self.totals(by_name({leaf: sums.get(leaf) for leaf in self.recording.leaves}))

    def strays(self, step: OperatorBackward) -> bool:
        """Whether the operator's forward pass, in training, is further off than rounding explains."""
        pairs = zip(step.call.outputs, step.outputs, strict=False)
        return any(_is_off(self.anchors[value], output) for value, output in pairs)

    def gradients(self, values: Values, settings_of: SettingsOf) -> Gradients:
        sums: Values = {}
        for _ in self.walk(values, settings_of, sums):
            pass
        return by_name({leaf: sums.get(leaf) for leaf in self.recording.leaves})

    def unanchored(
        self,
        settings_of: SettingsOf,
        moved: Values | None = None,
        strays: Collection[Call] = (),
        base: Values | None = None,
    ) -> Values:
        """The anchors, or `base`, with everything after the `moved` weights and the `strays` computed anew."""
        values, changed = {**(base or self.anchors), **(moved or {})}, set(moved or ())
        for call in self.recording.calls:
            if not call.held and (call in strays or changed.intersection(call.inputs)):
                outputs = self.kernels.forward(call, [values[value] for value in call.inputs], settings_of(call))
                values.update(zip(call.outputs, outputs, strict=False))
                changed.update(call.outputs)
        return values

    def walk(self, values: Values, settings_of: SettingsOf, sums: Values) -> Iterator[OperatorBackward]:
        """Backpropagates, summing in float64 and outside MXNet's autograd. Leaves the weights' gradients in `sums`."""

        def add(value: Value, gradient: Array) -> None:
            gradient = arrays.moved(arrays.cast(gradient, np.float64), values[value].context)
            sums[value] = arrays.apply("elemwise_add", sums[value], gradient) if value in sums else gradient

        for head, seed in self.seeds(values):
            add(head, seed)
        for number, call in enumerate(reversed(self.recording.calls)):
            incoming = {position: sums.pop(value) for position, value in enumerate(call.outputs) if value in sums}
            if incoming and (wanted := self.wanted(call)) and not call.held:
                inputs, settings = [values[value] for value in call.inputs], settings_of(call)
                if call.is_users and not settings.is_trainings:
                    self._test(call, incoming, wanted)
                outputs, gradients = self.kernels.backward(call, inputs, incoming, wanted, settings)
                if call in self.kernels.without_float64:
                    self._test(call, incoming, wanted)
                yield OperatorBackward(call, inputs, outputs, incoming, gradients)
                for position, gradient in gradients.items():
                    add(call.inputs[position], gradient)
                    if settings.blur:
                        add(call.inputs[position], operator_error(gradient, number))
                if settings.blur and 0 in gradients and operators.saturates(call.operator, call.attributes):
                    add(call.inputs[0], saturation_error(call, inputs[0], outputs[0], incoming[0], settings.blur))

    def wanted(self, call: Call) -> list[int]:
        """The positions of the inputs whose gradient reaches a parameter."""
        return [position for position, value in enumerate(call.inputs) if value in self.recording.upstream]

    def _test(self, call: Call, incoming: Mapping[int, Array], wanted: Collection[int]) -> None:
        if call not in self._tests and call not in self.kernels.trusted:
            inputs = [self.anchors[value] for value in call.inputs]
            ends_net = not set(call.outputs).isdisjoint(self.recording.heads)
            test = self._tests[call] = compare_with_slopes(self.kernels, call, inputs, incoming, wanted, ends_net)
            # float64 tells a kernel that is wrong in one precision from one that is altered in all.
            if test.mismatches and test.intent in (None, Intent.PASSES_ON):
                self.kernels.suspected.add(call)

    def totals(self, contributions: Gradients) -> Gradients:
        """Adds what accumulating buffers held before."""
        before = self.recording.before
        held = by_name({leaf: before[leaf] for leaf in self.recording.leaves if leaf.grad_req == "add"})
        return {name: part + held[name] if name in held else part for name, part in contributions.items()}


def agree(one: Array, other: Array) -> bool:
    """Whether two runs with the same settings gave the same array."""
    tolerance = 1e-2 if one.dtype == np.float16 else 1e-4
    return one.shape == other.shape and not Gap.between(arrays.flat(one), arrays.flat(other)).error > tolerance


def _is_off(anchor: Array, output: Array) -> bool:
    """Never where either is not finite."""
    if not arrays.is_float(anchor) or anchor.shape != output.shape or not arrays.count(output):
        return False
    output = arrays.cast(output, np.float64)
    gap = arrays.apply("elemwise_sub", kernels.conform(anchor, output), output)
    distance, size = (float(arrays.squared_norm(array).asnumpy().sum()) ** 0.5 for array in (gap, output))
    return bool(size) and distance > WRONG_FORWARD * size
