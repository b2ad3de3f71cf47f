"""Tells from a forward pass alone whether its derivative can be what the author wanted."""

from gradwatch._numerics.gap import Vector
from gradwatch._numerics.slopes import Function, typical_size, within_domain
from gradwatch._numerics.tolerances import FLOAT32_UNIT

HALVINGS = 32  # enough to narrow a change of the input down to one rounding step of a few numbers
JUMP = 8  # how many times more an output must move then than its slope and its rounding explain
ON_ONE_PIECE = 0.95  # the share of the values that a small step leaves on the piece where they began


class Line:
    """The outputs along  x + t * v,  for one input x and a direction v of its own size."""

    def __init__(self, function: Function, name: str) -> None:
        self._function = function
        self._name = name
        self._start = function.point[name]
        self._direction = within_domain(self._start, function.uniform(name, 2**30) * typical_size(self._start))

    def _at(self, t: float) -> tuple[Vector, Vector]:
        moved = self._function.rounded(self._name, self._start + t * self._direction)
        return moved, self._function.forward({self._name: moved})

    def is_identity_or_constant(self) -> bool:
        """Piece by piece: every output that moves at all moves just as an input does."""
        unit = self._function.unit
        x0, y0 = self._at(0)
        x1, y1 = self._at(max(8 * unit, 2.0**-12))
        moved = int((y0 != y1).sum())
        if not moved:  # a scalar loss may only have been rounded
            return len(y0) > 8 or bool((y0 == self._along_gradient()).all())
        following = 0
        for start in range(0, len(y0) - len(x0) + 1, len(x0)):
            before = y0[start : start + len(x0)]
            after = y1[start : start + len(x0)]
            is_input = (abs(before - x0) <= 4 * unit * abs(x0)) | (abs(after - x1) <= 4 * unit * abs(x1))
            following += int(((before != after) & is_input).sum())
        return following >= ON_ONE_PIECE * moved

    def _along_gradient(self) -> Vector:
        """The outputs after a long move in which the numbers' effects add up, if the backward pass is near right."""
        gradient = self._function.backward({})[1].get(self._name, self._direction)
        move = within_domain(self._start, abs(self._direction) * (1.0 - 2.0 * (gradient < 0)))
        return self._function.forward({self._name: self._function.rounded(self._name, self._start + move)})

    def jumps(self) -> bool:
        """Halves the interval, keeping the half with the larger change. Only a jump keeps its size."""
        unit = self._function.unit
        low = 0.0
        high = 1.0
        x0, y0 = self._at(low)
        x1, y1 = self._at(high)
        slope = _largest(y1 - y0) / max(_largest(x1 - x0), 1e-300)
        rounding = unit * max(_largest(y0), _largest(y1))
        for _ in range(HALVINGS):
            if _largest(y1 - y0) <= JUMP * rounding:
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
        margin = JUMP if unit > FLOAT32_UNIT else 100 * JUMP
        return _largest(y1 - y0) > margin * (rounding + slope * _largest(x1 - x0))


def _largest(values: Vector) -> float:
    return float(abs(values).max())
