"""Tests one kernel's backward pass against its own forward pass, at training's precision.

For a step v, as it was rounded, and an incoming gradient g:
    <backward(g), v>  must equal  <g, f(x + v/2) - f(x - v/2)>.
"""

import enum
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from gradwatch._gluon import arrays, operators
from gradwatch._gluon.capture.private import Array
from gradwatch._gluon.capture.recording import Call
from gradwatch._gluon.operators import Trait
from gradwatch._gluon.replay.kernels import TRAINING, Kernels
from gradwatch._numerics.gap import Gap, Vector, norm, ratio
from gradwatch._numerics.tolerances import FLOAT32_UNIT, SATURATED, STEADY, half_steps, kernel_floor

DIRECTIONS = 8
SIZE_OF_ZEROS = 0.01  # the size given to an array that is still all zeros
SMALLEST_JUMP = 2.0**-9  # of the largest output: above float16's rounding, below an 8-bit quantizer's step
BETWEEN_JUMPS = 0.5  # the error that leaving out the values at a jump cannot explain
ON_ONE_PIECE = 0.9  # the share of values that a small step leaves on the piece where they began


class Intent(enum.Enum):
    """What shows that no derivative is wanted."""

    PASSES_ON = "its forward pass is, piece by piece, the identity or a constant"
    JUMPS = "its forward pass jumps"
    LOSS_LAYER = "it ends the net and ignores the gradient that reaches it, as a loss layer does"
    DOCUMENTED = "MXNet documents it so"


@dataclass(frozen=True)
class Mismatch:
    position: int
    """Of the input whose gradient is wrong."""
    gap: Gap
    noise: float
    floor: float
    in_this_step: bool
    """If not, it is right for the gradient that reached it in training, and wrong for a random one."""


@dataclass(frozen=True)
class KernelTest:
    mismatches: list[Mismatch]
    conclusive: bool
    intent: Intent | None = None


@dataclass(frozen=True)
class _Slopes:
    """For one step size and one incoming gradient. Each vector has an entry for each direction."""

    half_step: float
    claimed: Vector
    measured: Vector
    bend: Vector
    """<g, f(x + v/2) + f(x - v/2) - 2 f(x)>, over the step size as the others are."""
    smooth: Vector
    """`measured`, without the outputs that moved on one side only."""
    rounding: float

    @property
    def gap(self) -> Gap:
        return Gap.between(self.claimed, self.measured)


def compare_with_slopes(
    kernels: Kernels,
    call: Call,
    inputs: Sequence[Array],
    incoming: Mapping[int, Array],
    wanted: Collection[int],
    ends_net: bool,
) -> KernelTest:
    with np.errstate(all="ignore"):
        test = _Test(kernels, call, inputs, incoming, wanted).run(ends_net)
        if test.mismatches and test.intent not in (Intent.LOSS_LAYER, Intent.DOCUMENTED):
            halved = [each / 2 if position in wanted else each for position, each in enumerate(inputs)]
            if all(map(_Test(kernels, call, halved, incoming, wanted).dwarfs, test.mismatches)):
                return KernelTest([], False)
        return test


class _Test:
    def __init__(
        self,
        kernels: Kernels,
        call: Call,
        inputs: Sequence[Array],
        incoming: Mapping[int, Array],
        wanted: Collection[int],
    ) -> None:
        self._kernels, self._call, self._inputs = kernels, call, kernels.prepare(call, inputs)
        outputs = kernels.forward(call, self._inputs, TRAINING)
        self._outputs = {at: outputs[at] for at in incoming if arrays.is_float(outputs[at])}
        self._centre = _joined(list(self._outputs.values()))
        self._unit = arrays.rounding_unit([*self._inputs, *outputs])
        live = {at: arrays.shaped_like(arrays.flat(incoming[at]), like) for at, like in self._outputs.items()}
        seeds = [live, {at: _random_like(array, at) for at, array in live.items()}]
        self._seeds = [_joined(list(each.values())) for each in seeds]
        found = [kernels.backward(call, self._inputs, each, wanted, TRAINING)[1] for each in seeds]
        self._gradients = [{at: arrays.flat(array) for at, array in each.items()} for each in found]
        self._points = {at: arrays.flat(self._inputs[at]) for at in found[0]}

    def run(self, ends_net: bool) -> KernelTest:
        live, random = self._gradients
        is_loss_layer = ends_net and all(np.array_equal(live[at], random[at]) for at in live)
        mismatches: list[Mismatch] = []
        unsettled: list[Mismatch] = []
        floor, (first, second) = kernel_floor(self._unit), half_steps(self._unit)[:2]
        steps = first, second, min(first * first / second, 0.25)  # the widest is for an input that is barely felt
        for position in self._points:
            slopes = cache(partial(self._slopes, position))
            for seed in range(1 if is_loss_layer else 2):
                if any(self._agrees(slopes(step)[seed], step == steps[-1]) for step in steps):
                    continue
                middle, narrow, wide = (slopes(step)[seed] for step in steps)
                noise, gap = min((_noise(middle, narrow), narrow.gap), (_noise(wide, middle), middle.gap), key=_first)
                if gap.distance > STEADY * noise or not np.isfinite(self._gradients[seed][position]).all():
                    share = ratio(noise, max(gap.norm, gap.reference_norm))
                    mismatches.append(Mismatch(position, gap, share, floor, seed == 0))
                else:
                    unsettled.append(
                        Mismatch(position, Gap.between(narrow.claimed, narrow.smooth), 0, floor, seed == 0)
                    )
                break
        if mismatches:
            return KernelTest(mismatches, True, Intent.LOSS_LAYER if is_loss_layer else self._intent(mismatches))
        if unsettled and self._jumps():  # that is what upset the slopes, so only those between the jumps count
            altered = [each for each in unsettled if each.gap.error > BETWEEN_JUMPS]
            return KernelTest(altered, True, Intent.JUMPS if altered else None)
        return KernelTest([], not unsettled)

    def dwarfs(self, mismatch: Mismatch) -> bool:
        """On a memorised batch a loss's slopes are steadily off. At half the inputs they are far larger, and right."""
        gap = self._slopes(mismatch.position, half_steps(self._unit)[0])[not mismatch.in_this_step].gap
        size = max(mismatch.gap.norm, mismatch.gap.reference_norm)
        return gap.error <= kernel_floor(self._unit) and size < SATURATED * gap.reference_norm

    def _agrees(self, slopes: _Slopes, is_widest: bool) -> bool:
        gap = slopes.gap
        is_flat = is_widest and max(gap.norm, gap.reference_norm) <= STEADY * slopes.rounding
        return gap.error <= kernel_floor(self._unit) or is_flat

    def _forward(self, moved: Mapping[int, Vector]) -> Vector:
        inputs = list(self._inputs)
        for position, values in moved.items():
            inputs[position] = arrays.shaped_like(values, inputs[position])
        outputs = self._kernels.forward(self._call, inputs, TRAINING)
        return _joined([outputs[at] for at in self._outputs])

    def _around(self, position: int, half_step: float, direction: int) -> tuple[Vector, Vector]:
        """In proportion to each value, so that zeros stay on their kink and signs stay inside a domain."""
        point, dtype = self._points[position], self._inputs[position].dtype
        sizes = np.where(np.isfinite(point), point, 0) if point.any() else SIZE_OF_ZEROS
        offset = half_step * sizes * arrays.generator(str(position), direction).uniform(-1, 1, len(point)) * 3**0.5
        return (point + offset).astype(dtype).astype(np.float64), (point - offset).astype(dtype).astype(np.float64)

    def _slopes(self, position: int, half_step: float) -> list[_Slopes]:
        rows = np.empty((len(self._seeds), 4, DIRECTIONS))
        finite = np.isfinite(self._centre)  # masked scores are infinite on both sides
        for direction in range(DIRECTIONS):
            above, below = self._around(position, half_step, direction)
            step = np.where(above == below, 0, above - below)
            high, low = (self._forward({position: side})[finite] for side in (above, below))
            change, bend = high - low, high + low - 2 * self._centre[finite]
            parts = change, bend, np.where(abs(bend) > abs(change) / 2, 0, change)
            for index, seed in enumerate(self._seeds):
                claimed = self._gradients[index][position] @ step
                rows[index, :, direction] = claimed, *(seed[finite] @ part for part in parts)
        rounding = [self._unit * norm((seed * self._centre)[finite]) * DIRECTIONS**0.5 for seed in self._seeds]
        return [
            _Slopes(half_step, claimed, measured, bend, smooth, rounding[index] / half_step)
            for index, (claimed, measured, bend, smooth) in enumerate(rows / half_step)
        ]

    def _intent(self, mismatches: Sequence[Mismatch]) -> Intent | None:
        if not self._call.is_users:
            return Intent.DOCUMENTED if operators.has(self._call.operator, Trait.ALTERS_GRADIENT) else None
        if self._jumps():
            return Intent.JUMPS
        return Intent.PASSES_ON if all(self._passes_on(each.position) for each in mismatches) else None

    def _passes_on(self, position: int) -> bool:
        """Whether each output equals the input in its place, or stays as it is, when the input moves a little."""
        above, below = self._around(position, half_steps(self._unit)[1], 0)
        high, low = self._forward({position: above}), self._forward({position: below})
        start = 0
        for size in map(arrays.count, self._outputs.values()):
            part = slice(start, start := start + size)
            plain = high[part] == low[part]
            if size == len(above):
                plain |= (high[part] == above) & (low[part] == below)
            if plain.mean() < ON_ONE_PIECE or (size != len(above) and not plain.all()):
                return False
        return True

    def _jumps(self) -> bool:
        """Halves a long line again and again, following the larger change. Only a jump keeps its height."""
        line = {
            at: 2 * _size(point) * arrays.generator(str(at), DIRECTIONS).standard_normal(len(point))
            for at, point in self._points.items()
        }

        def output(share: float) -> Vector:
            return self._forward({at: self._points[at] + share * line[at] for at in line})

        ends, values, heights = [0.0, 1.0], [self._centre, output(1.0)], []
        for _ in range(18 if self._unit <= FLOAT32_UNIT else 10):
            value = output(middle := sum(ends) / 2)
            changes = [_largest(value - each) for each in values]
            dropped = int(changes[0] > changes[1])
            ends[dropped], values[dropped] = middle, value
            heights.append(max(changes))
        return heights[-1] > SMALLEST_JUMP * _largest(value) and heights[-5] / 2 < heights[-1] < heights[-5] * 2


def _noise(wide: _Slopes, narrow: _Slopes) -> float:
    """What the two step sizes disagree by, and what is left of the bend at a step of zero: a kink, such as a tie."""
    kink = (narrow.bend * wide.half_step - wide.bend * narrow.half_step) / (wide.half_step - narrow.half_step)
    drift = (wide.measured - wide.claimed) - (narrow.measured - narrow.claimed)
    noise = norm(drift) + norm(kink) + narrow.rounding
    return noise if math.isfinite(noise) else math.inf


def _first(pair: tuple[float, Gap]) -> float:
    return pair[0]


def _joined(parts: Sequence[Array]) -> Vector:
    return np.concatenate([np.zeros(0), *map(arrays.flat, parts)])


def _random_like(array: Array, position: int) -> Array:
    values = arrays.flat(array)
    return arrays.shaped_like(
        _size(values) * arrays.generator("incoming", position).standard_normal(len(values)), array
    )


def _size(values: Vector) -> float:
    finite = values[np.isfinite(values)]
    return norm(finite) / math.sqrt(max(len(finite), 1)) or SIZE_OF_ZEROS


def _largest(values: Vector) -> float:
    return float(np.abs(values[np.isfinite(values)]).max(initial=0.0))
