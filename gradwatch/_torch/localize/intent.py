"""Tells from a kernel's forward pass alone whether its derivative can be what the author wanted."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gradwatch._numerics.tolerances import half_steps
from gradwatch._torch.replay.slopes import Forward, typical_size
from gradwatch._torch.tensors import flatten, laid_out_as, uniform

HALVINGS = 32  # enough to narrow a change of the input down to one rounding step of a few numbers
JUMP = 8  # how many times more an output must move then than its slope and its rounding explain


class Line:
    """The outputs along  x + t * v,  for one input x and a direction v of its own size."""

    def __init__(self, forward: Forward, values: Sequence[Tensor], index: int, outputs: Sequence[int]) -> None:
        self._forward, self._values, self._index, self._outputs = forward, list(values), index, outputs
        x = values[index]
        is_positive = not x.is_complex() and bool((x >= 0).all() & x.any())  # then it may have to stay so
        self._direction = uniform(x, "line") * (x.float() / 2 if is_positive else typical_size(x))

    def at(self, t: float) -> tuple[Tensor, Tensor]:
        x = self._values[self._index]
        moved = laid_out_as(x, x + t * self._direction)
        outputs = self._forward([*self._values[: self._index], moved, *self._values[self._index + 1 :]])
        flat = flatten(moved)  # a sampled call's inputs are on the host, and its outputs on the device
        kept = [flatten(output, flat.device) for index in self._outputs if (output := outputs[index]) is not None]
        return flat.nan_to_num(0, 0, 0), torch.cat(kept).nan_to_num(0, 0, 0)

    def is_identity_or_constant(self, unit: float) -> bool:
        """Piece by piece: every output that moves at all moves just as an input does."""
        (x0, y0), (x1, y1) = self.at(0), self.at(half_steps(unit)[1])
        moved = y0 != y1
        if not moved.any():  # a scalar loss may only have been rounded
            return len(y0) > 8 or torch.equal(y0, self.at(1)[1])
        parts = [(y0[i : i + len(x0)], y1[i : i + len(x0)]) for i in range(0, len(y0) - len(x0) + 1, len(x0))]
        follows = sum(
            int(((a != b) & (((a - x0).abs() <= 4 * unit * x0.abs()) | ((b - x1).abs() <= 4 * unit * x1.abs()))).sum())
            for a, b in parts
        )
        return follows >= 0.95 * int(moved.sum())

    def jumps(self, unit: float) -> bool:
        """Halves the interval, keeping the half with the larger change. Only a jump keeps its size."""
        (low, (x0, y0)), (high, (x1, y1)) = (0.0, self.at(0)), (1.0, self.at(1))
        slope = float((y1 - y0).abs().max() / (x1 - x0).abs().max().clamp(min=1e-300))
        rounding = unit * float(torch.maximum(y0.abs(), y1.abs()).max())
        for _ in range(HALVINGS):
            if float((y1 - y0).abs().max()) <= JUMP * rounding:
                return False
            x, y = self.at(middle := (low + high) / 2)
            if (y - y0).abs().max() >= (y1 - y).abs().max():
                high, x1, y1 = middle, x, y
            else:
                low, x0, y0 = middle, x, y
        return float((y1 - y0).abs().max()) > JUMP * (rounding + slope * float((x1 - x0).abs().max())) * (
            1 if unit > 2.0**-20 else 100
        )
