"""A float64 function as finite differences need it: the number  sum_i <incoming[i], outputs[i]>  around one point."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from gradwatch._numerics import differences
from gradwatch._numerics.verdict import Verdict
from gradwatch._torch.recording import Gradients
from gradwatch._torch.replay.evaluate import differentiate, fitted
from gradwatch._torch.replay.paths import FLOAT64
from gradwatch._torch.replay.trial import Flat, named
from gradwatch._torch.tensors import flatten, uniform

SHIFT = 1e-4  # off the real values, which often sit exactly on a kink
HUGE = 1e8
ZERO = 1e-9


class Objective:
    """Implements `differences.Objective`. Its parameters are named by the position of the input."""

    def __init__(
        self,
        function: Callable[[Sequence[Tensor]], Sequence[Tensor | None]],
        inputs: Sequence[Tensor],
        wanted: Sequence[int],
        incoming: Gradients,
        shifted: bool = False,
    ) -> None:
        self._function = function
        self._point = [each.detach() for each in inputs]
        self._wanted = [index for index in wanted if inputs[index].layout == torch.strided and inputs[index].numel()]
        self._sizes = {str(index): _sizes(self._point[index]) for index in self._wanted}
        if shifted:
            self._point = self._moved({name: SHIFT * self.direction(name, -1) for name in self._sizes})
        leaves = [each.clone().requires_grad_(index in self._wanted) for index, each in enumerate(self._point)]
        outputs = function(leaves)
        # Masked outputs may be infinite or huge, and would swallow any change.
        present = {index: output.detach() for index in incoming if (output := outputs[index]) is not None}
        incoming = {
            i: torch.where(out.to_dense().abs() < HUGE, fitted(incoming[i], out).to_dense(), 0)
            for i, out in present.items()
        }
        self._weights = {index: flatten(each) for index, each in incoming.items()}
        self._centre = self._total(outputs)
        self.gradients = Flat(named(differentiate(outputs, incoming, leaves, self._wanted, FLOAT64)), inputs[0].device)

    @cached_property
    def outcome(self) -> differences.Outcome:
        outcome = differences.differentiate(self, list(self._sizes))
        # Where the true gradient is zero, float64 leaves its own rounding in the computed one.
        sizes = [float(each.max()) for each in self._sizes.values()]
        rounding = ZERO * max([1.0, *sizes]) * sum(float(each.norm()) for each in self._weights.values())
        real = [v for v in outcome.verdicts if not v.kind or v.gap.reference_norm or v.gap.norm > rounding]
        return replace(outcome, verdicts=real)

    def faults(self) -> list[Verdict]:
        return [verdict for verdict in self.outcome.verdicts if verdict.kind]

    def direction(self, name: str, seed: int) -> Tensor:
        return self._sizes[name] * uniform(self._sizes[name], name, seed)

    def loss(self, offsets: Mapping[str, Tensor]) -> float:
        return self._total(self._function(self._moved(offsets))) if offsets else self._centre

    def _moved(self, offsets: Mapping[str, Tensor]) -> list[Tensor]:
        return [
            each + _shaped(offsets[str(i)], each) if str(i) in offsets else each for i, each in enumerate(self._point)
        ]

    def _total(self, outputs: Sequence[Tensor | None]) -> float:
        total = 0.0
        for index, weights in self._weights.items():
            values = flatten(outputs[index])  # type: ignore[arg-type]
            total += (
                float(torch.where(weights != 0, values, 0) @ weights) if len(values) == len(weights) else float("nan")
            )
        return total


def _sizes(value: Tensor) -> Tensor:
    """Each number's own size, flat. Zeros get a typical one, and masks none."""
    sizes = flatten(value).abs()
    usable = sizes < HUGE
    sizes = torch.where(usable, sizes, 0)
    return torch.where(usable & (sizes == 0), float(sizes.mean()) or 0.01, sizes)


def _shaped(flat: Tensor, like: Tensor) -> Tensor:
    return (torch.view_as_complex(flat.reshape(-1, 2)) if like.is_complex() else flat).reshape(like.shape)
