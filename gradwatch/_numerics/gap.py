"""How far one gradient is from another, and what that difference looks like."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

Kind = Literal["nonfinite", "sign_flip", "scale", "zero", "diverged"]

Vector = Any
"""A flat, real, float64 array of any library that has `len`, `+`, `-`, `*` and `@`."""

Gradients = Mapping[str, Vector]
"""By parameter name. A parameter that received no gradient is absent."""


def ratio(top: float, bottom: float) -> float:
    """Division in which nothing over nothing is zero, and something over nothing is infinite."""
    return top / bottom if bottom else (math.inf if top > 0 else top)


def norm(vector: Vector | None) -> float:
    return 0.0 if vector is None else math.sqrt(float(vector @ vector))


def difference(one: Vector | None, other: Vector | None) -> Vector:
    if other is None:
        return one
    return other * -1.0 if one is None else one - other


@dataclass(frozen=True)
class Gap:
    norm: float
    reference_norm: float
    distance: float

    @classmethod
    def between(cls, observed: Vector | None, reference: Vector | None) -> "Gap":
        return cls(norm(observed), norm(reference), norm(difference(observed, reference)))

    @property
    def error(self) -> float:
        return ratio(self.distance, self.reference_norm)

    @property
    def scale(self) -> float:
        return ratio(self.norm, self.reference_norm) if self.distance else 1.0

    @property
    def cosine(self) -> float:
        if not math.isfinite(self.distance):
            return math.nan
        if not (self.norm and self.reference_norm):
            return 0.0 if self.distance else 1.0
        error = self.error
        return max(-1.0, min(1.0, (self.scale + (1 - error * error) / self.scale) / 2))

    @property
    def kind(self) -> Kind:
        """What to call this gap, once it is known to be a fault."""
        if not math.isfinite(self.norm):
            return "nonfinite"
        if self.scale < 1e-7:
            return "zero"
        if self.cosine < -0.9:
            return "sign_flip"
        stretch = 1 - min(self.scale, ratio(1, self.scale))
        turn = math.sqrt(1 - self.cosine**2)
        return "scale" if self.cosine > 0.9 and stretch > 2 * turn else "diverged"
