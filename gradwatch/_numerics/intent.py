"""Tells from a forward pass alone whether its derivative can be what the author wanted."""

import math

import numpy as np

from gradwatch._numerics.gap import Vector
from gradwatch._numerics.slopes import Function, typical_size, within_domain
from gradwatch._numerics.tolerances import FLOAT32_UNIT, kernel_floor

HALVINGS = 32  # enough to narrow a change of the input down to one rounding step of a few numbers
JUMP = 8  # how many times more an output must move then than its slope and its rounding explain
LAST_HALVINGS = 8  # over which a jump keeps its size, while a steep slope's change shrinks and a pole's grows
MOVES_TO_MEET_A_JUMP = 48  # of single numbers, so an input with fewer is moved along several lines
MOST_COUNTED = 2**20  # values; that is many rows, so a scale for each column repeats too
MOST_SCALARS = 8  # outputs of a kernel that reduces its input to scalars
ON_ONE_PIECE = 0.95  # the share of the values that a small step leaves on the piece where they began


class Line:
    """The outputs along  x + t * v,  for one input x and a direction v of its own size."""

    def __init__(self, function: Function, name: str, seed: int = 2**30) -> None:
        self._function = function
        self._name = name
        self._start = function.point[name]
        self._direction = within_domain(self._start, function.uniform(name, seed) * typical_size(self._start))

    def _at(self, t: float) -> tuple[Vector, Vector]:
        moved = self._function.rounded(self._name, self._start + t * self._direction)
        return moved, self._function.forward({self._name: moved})

    def is_identity_or_constant(self) -> bool:
        """Piece by piece: every output that moves at all moves just as an input does."""
        unit = self._function.unit
        x0, y0 = self._at(0)
        short = max(8 * unit, 2.0**-12)
        x1, y1 = self._at(short)
        moved = int((y0 != y1).sum())
        if not moved:
            return not self._rounding_hides_slope(y0, short)
        following = 0
        for start in range(0, len(y0) - len(x0) + 1, len(x0)):
            before = y0[start : start + len(x0)]
            after = y1[start : start + len(x0)]
            is_input = (abs(before - x0) <= 4 * unit * abs(x0)) | (abs(after - x1) <= 4 * unit * abs(x1))
            following += int(((before != after) & is_input).sum())
        return following >= ON_ONE_PIECE * moved

    def _rounding_hides_slope(self, outputs: Vector, t: float) -> bool:
        """As for 20 + tanh(x) in bfloat16: on a longer path, the first outputs to move do so by one rounding step.

        The path follows the gradient's sign. The numbers' effects on a loss then add up, so any change of one counts.
        """
        function = self._function
        gradient = function.backward({})[1].get(self._name, self._direction)
        move = within_domain(self._start, abs(self._direction) * (1.0 - 2.0 * (gradient < 0)))
        is_loss = len(outputs) <= MOST_SCALARS and len(outputs) < len(self._start)
        for share in np.geomspace(t, 1, 1 - round(math.log2(t))).tolist():
            moved = function.rounded(self._name, self._start + share * move)
            change = abs(function.forward({self._name: moved}) - outputs)
            if change.any():
                return is_loss or bool((change <= 4 * function.unit * abs(outputs)).all())
        return False

    def jumps(self) -> bool:
        others = (Line(self._function, self._name, seed) for seed in range(MOVES_TO_MEET_A_JUMP // len(self._start)))
        return self._has_jump() or any(line._has_jump() for line in others) or self._is_scaled_sign()

    def _is_scaled_sign(self) -> bool:
        """As sign(x) * mean|x| is. An input with one sign keeps it on every line, so none meets the jump at zero.

        Many inputs then share an output of their own sign, which halves when they do.
        """
        x, y = self._at(0)
        if len(y) != len(x) or not (x * y > 0).all() or 2 * _count_distinct(y) > _count_distinct(x):
            return False
        halved = self._function.forward({self._name: self._function.rounded(self._name, x / 2)})
        return bool((abs(2 * halved - y) <= kernel_floor(self._function.unit) * abs(y)).all())

    def _has_jump(self) -> bool:
        """Halves the interval, keeping the half with the larger change. Only a jump keeps its size."""
        unit = self._function.unit
        low = 0.0
        high = 1.0
        x0, y0 = self._at(low)
        x1, y1 = self._at(high)
        slope = _largest(y1 - y0) / max(_largest(x1 - x0), 1e-300)
        rounding = unit * max(_largest(y0), _largest(y1))
        changes = []
        for _ in range(HALVINGS):
            changes.append(_largest(y1 - y0))
            if changes[-1] <= JUMP * rounding:
                return False
            middle = (low + high) / 2
            x, y = self._at(middle)
            if _largest(y - y0) >= _largest(y1 - y):
                high = middle
                x1 = x
                y1 = y
            else:
                low = middle
                x0 = x
                y0 = y
        # Loosely, since a sum over many quantized values may still hold several jumps.
        if not 1 / 4 < changes[-1] / changes[-LAST_HALVINGS] < 4:
            return False
        margin = JUMP if unit > FLOAT32_UNIT else 100 * JUMP
        return _largest(y1 - y0) > margin * (rounding + slope * _largest(x1 - x0))


def _count_distinct(values: Vector) -> int:
    return len(set(values[:MOST_COUNTED].tolist()))


def _largest(values: Vector) -> float:
    return float(abs(values).max())
