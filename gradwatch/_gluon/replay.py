"""Runs a recorded program again: whole, as training did, or one operator at a time, as a reference."""

import zlib
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby

import mxnet as mx
import numpy as np

from gradwatch._core import memory
from gradwatch._numerics.gap import Gap, Gradients
from gradwatch._gluon import arrays, graphs, kernels, operators
from gradwatch._gluon.internals import Array
from gradwatch._gluon.kernels import TRAINING, Kernels, Way
from gradwatch._gluon.program import Call, Program, Value, by_name
from gradwatch._core.errors import NotCheckable
from gradwatch._numerics.verdict import FLOAT32_UNIT, jitter

FLOAT16_UNIT = 2.0**-11
WRONG_FORWARD = 0.02  # one operator's output is off by more than this only through a fault or a cancellation

Values = dict[Value, Array]
Route = Callable[[Call], Way]


@dataclass
class Step:
    """One operator's backward pass. The mappings go by position."""

    call: Call
    inputs: list[Array]
    outputs: list[Array]
    incoming: dict[int, Array]
    gradients: dict[int, Array]


class Replay:
    def __init__(self, program: Program, start: Values | None = None, shared: Kernels | None = None) -> None:
        self.program = program
        self.kernels = shared or Kernels(program.train_mode)
        self._start = start or {}

    def require_memory(self) -> None:
        stored = sum(arrays.count(value.data) for value in self.program.sources)
        weights = sum(arrays.count(leaf.data) for leaf in self.program.leaves)
        needed = 16 * self.program.elements + 8 * stored + 48 * weights
        memory.require(needed, arrays.free_bytes(self.program.leaves[0].data.context))

    @cached_property
    def anchors(self) -> Values:
        """Every value at training's precision. References start each operator from these, so no error piles up."""
        values = {value: self._start.get(value, value.data) for value in self.program.sources}
        for call in self.program.calls:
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
        if all(map(agree, call.seen or self.kernels.forward(call, inputs, TRAINING), outputs)):
            return outputs
        call.seeded = True
        first, second = (self.kernels.forward(call, inputs, TRAINING) for _ in range(2))
        if not all(map(agree, first, second)):
            raise NotCheckable(f"{call.name} returns other values each time. Pass what varies to it as an input.")
        return first

    @cached_property
    def unit(self) -> float:
        return FLOAT16_UNIT if any(array.dtype == np.float16 for array in self.anchors.values()) else FLOAT32_UNIT

    def rerolled(self, roll: int) -> "Replay":
        start = dict(self._start)
        for leaf in self.program.leaves:
            weights = self.anchors[leaf]
            if weights.stype == "default":
                factors = 1 + jitter(self.unit) * generator(leaf.parameter or "", roll).uniform(-1, 1, weights.size)
                start[leaf] = arrays.shaped_like(arrays.flat(weights) * factors, weights)
        return Replay(self.program, start, self.kernels)

    def widened(self) -> "Replay":
        """The same program with float32 in place of float16."""
        program = self.program
        stored = {value: array for value, array in self.anchors.items() if value.data is not None}
        start = {value: arrays.cast(array, np.float32) for value, array in stored.items() if array.dtype == np.float16}
        calls = [
            replace(call, attributes={**call.attributes, "dtype": "float32"})
            if call.attributes.get("dtype") == "float16"
            else call
            for call in program.calls
        ]
        return Replay(replace(program, calls=calls), {**stored, **start})

    def whole(self, hybridized: bool = True, plain_requests: bool = False) -> tuple[Gradients, list[Array]]:
        """The gradient buffers and losses that MXNet's autograd gives. `plain_requests` is "write" for every input."""
        program = self.program
        stored = {value: array for value, array in self.anchors.items() if value.data is not None}
        values = {value: arrays.snapshot(array) for value, array in stored.items()}
        buffers = self._mark(values, plain_requests)
        with mx.autograd.record():
            for region, grouped in groupby(program.calls, lambda call: call.region):
                calls = [call for call in grouped if call.outputs[0] not in stored]
                if region and hybridized and calls and not any(call.seeded for call in calls):
                    computed = {value for call in calls for value in call.outputs}
                    outputs = [value for value in dict.fromkeys(region.outputs) if value in computed]
                    mx.autograd.set_training(calls[0].site.training)
                    results = graphs.run_compiled(calls, outputs, values.__getitem__, region)
                    values.update(zip(outputs, results, strict=True))
                    continue
                for call in calls:
                    results = kernels.run(call, [values[value] for value in call.inputs])
                    values.update(zip(call.outputs, results, strict=False))
        losses = [values[head] for head in program.heads]
        seeds = [(values[head], seed) for head, seed in self.seeds(values) if head in program.reach]
        if seeds:
            mx.autograd.backward(*map(list, zip(*seeds, strict=True)), train_mode=program.train_mode)
        found = by_name(buffers)
        return self.totals(found) if plain_requests else found, arrays.settle(losses)

    def _mark(self, values: Values, plain_requests: bool) -> Values:
        """Gives the inputs gradient buffers, and returns those of the parameters."""
        refused = {
            value
            for call in self.program.calls
            for position, value in enumerate(call.inputs)
            if call.held or not operators.takes_gradient(call.operator, position)
        }
        buffers = {}
        for value, array in values.items():
            is_open = arrays.is_float(array) and array.stype == "default" and value not in refused
            if value.parameter:
                before = self.program.before[value]
                buffer = arrays.snapshot(before if before.dtype == array.dtype else arrays.cast(before, array.dtype))
                buffers[value] = mx.nd.zeros_like(buffer) if plain_requests else buffer
                mx.autograd.mark_variables(array, buffers[value], "write" if plain_requests else value.grad_req)
            elif is_open and (plain_requests or value.grad_req != "null"):
                array.attach_grad()
        return buffers

    def seeds(self, values: Mapping[Value, Array]) -> Iterator[tuple[Value, Array]]:
        for head, given in zip(self.program.heads, self.program.head_gradients, strict=True):
            loss = values[head]
            seed = arrays.apply("ones_like", loss.detach()) if given is None else kernels.conform(given, loss)
            yield head, arrays.snapshot(seed if seed.shape == loss.shape else seed.reshape(loss.shape))

    def reference(self, route: Route) -> Gradients:
        """What the gradient buffers should hold, with each operator run as `route` says."""
        sums: Values = {}
        strays = {step.call for step in self.walk(self.anchors, route, sums) if self.strays(step)}
        if strays:
            return self.totals(self.gradients(self.unanchored(route, strays=strays), route))
        return self.totals(by_name({leaf: sums.get(leaf) for leaf in self.program.leaves}))

    def strays(self, step: Step) -> bool:
        """Whether the operator's forward pass, in training's way, is further off than rounding explains."""
        pairs = zip(step.call.outputs, step.outputs, strict=False)
        return any(_distance(self.anchors[value], output) > WRONG_FORWARD for value, output in pairs)

    def gradients(self, values: Values, route: Route) -> Gradients:
        sums: Values = {}
        for _ in self.walk(values, route, sums):
            pass
        return by_name({leaf: sums.get(leaf) for leaf in self.program.leaves})

    def unanchored(
        self, route: Route, moved: Values | None = None, strays: Collection[Call] = (), base: Values | None = None
    ) -> Values:
        """The anchors, or `base`, with everything after the `moved` weights and the `strays` computed anew."""
        values, changed = {**(base or self.anchors), **(moved or {})}, set(moved or ())
        for call in self.program.calls:
            if not call.held and (call in strays or changed.intersection(call.inputs)):
                outputs = self.kernels.forward(call, [values[value] for value in call.inputs], route(call))
                values.update(zip(call.outputs, outputs, strict=False))
                changed.update(call.outputs)
        return values

    def walk(self, values: Values, route: Route, sums: Values) -> Iterator[Step]:
        """Backpropagates, summing in float64 and outside MXNet's autograd. Leaves the weights' gradients in `sums`."""

        def add(value: Value, gradient: Array) -> None:
            gradient = arrays.moved(arrays.cast(gradient, np.float64), values[value].context)
            sums[value] = arrays.apply("elemwise_add", sums[value], gradient) if value in sums else gradient

        for head, seed in self.seeds(values):
            add(head, seed)
        for call in reversed(self.program.calls):
            incoming = {position: sums.pop(value) for position, value in enumerate(call.outputs) if value in sums}
            wanted = [position for position, value in enumerate(call.inputs) if value in self.program.reach]
            if incoming and wanted and not call.held:
                inputs, way = [values[value] for value in call.inputs], route(call)
                outputs, gradients = self.kernels.backward(call, inputs, incoming, wanted, way)
                yield (step := Step(call, inputs, outputs, incoming, gradients))
                for position, gradient in gradients.items():
                    add(call.inputs[position], gradient)
                if way.blur and 0 in gradients and operators.saturates(call.operator, call.attributes):
                    add(call.inputs[0], _saturation_error(step) * way.blur)

    def totals(self, contributions: Gradients) -> Gradients:
        """Adds what accumulating buffers held before."""
        before = self.program.before
        held = by_name({leaf: before[leaf] for leaf in self.program.leaves if leaf.grad_req == "add"})
        return {name: part + held[name] if name in held else part for name, part in contributions.items()}


def _saturation_error(step: Step) -> Array:
    """How far one rounding unit in the output moves the input's gradient, over that unit."""
    output, operator = step.outputs[0], step.call.operator
    incoming, logits = (kernels.conform(array, output) for array in (step.incoming[0], step.inputs[0]))
    if operator in ("log_softmax", "softmax_cross_entropy"):  # they round at the size of the logits
        return arrays.apply("broadcast_mul", 1 + arrays.apply("abs", logits), incoming)
    return arrays.apply("elemwise_mul", incoming, output)


def generator(name: str, seed: int) -> np.random.Generator:
    """The same numbers for a parameter in every context, from a stream that training does not use."""
    return np.random.default_rng([zlib.crc32(name.encode()), seed])


def agree(one: Array, other: Array) -> bool:
    """Whether two runs in the same way gave the same array."""
    tolerance = 1e-2 if one.dtype == np.float16 else 1e-4
    return one.shape == other.shape and not Gap.between(arrays.flat(one), arrays.flat(other)).error > tolerance


def _distance(anchor: Array, output: Array) -> float:
    """Relative, and NaN where either is not finite."""
    if not arrays.is_float(anchor) or anchor.shape != output.shape or not arrays.count(output):
        return 0.0
    output = arrays.cast(output, np.float64)
    gap = arrays.apply("elemwise_sub", kernels.conform(anchor, output), output)
    distance, size = (float(arrays.squared_norm(array).asnumpy().sum()) ** 0.5 for array in (gap, output))
    return distance / size if size else 0.0
