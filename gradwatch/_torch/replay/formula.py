"""Finite differences of a function that is made of torch's operators, in float64 on the CPU."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from gradwatch._numerics import slopes
from gradwatch._numerics.tolerances import FLOAT64_UNIT, MASKED
from gradwatch._numerics.verdict import Compared, Fault, excused
from gradwatch._torch.recording import Gradients
from gradwatch._torch.replay.evaluate import differentiate
from gradwatch._torch.replay.function import TensorFunction
from gradwatch._torch.tensors import uniform

SHIFT = 1e-4  # off the real values, which often sit exactly on a kink
ZERO = 1e-9  # of the inputs and the incoming gradient: what float64 leaves of a slope that is zero in truth


def judge_formula(
    function: Callable[[Sequence[Tensor]], Sequence[Tensor | None]],
    inputs: Sequence[Tensor],
    wanted: Sequence[int],
    incoming: Gradients,
    shifted: bool,
) -> list[Compared]:
    def run(values: Sequence[Tensor], gradients: Gradients) -> tuple[Sequence[Tensor | None], Gradients]:
        leaves = [each.detach().requires_grad_(bool(gradients) and i in wanted) for i, each in enumerate(values)]
        outputs = function(leaves)
        return outputs, differentiate(outputs, gradients, leaves, wanted)

    point = [
        _shifted(each.detach(), index) if shifted and index in wanted else each.detach()
        for index, each in enumerate(inputs)
    ]
    unit = max(torch.finfo(point[index].dtype).eps / 2 for index in wanted)
    tested = TensorFunction(run, point, wanted, incoming, unit, is_local=unit == FLOAT64_UNIT)
    largest = max([1.0, *(float(each.abs().max()) for each in tested.point.values() if len(each))])
    rounding = ZERO * largest * float(tested.weights.norm())
    return [_settled(each, rounding, tested) for each in slopes.judge(tested)]


def _settled(verdict: Compared, rounding: float, tested: TensorFunction) -> Compared:
    """A slope that is zero in truth, as that of a normalised single number, holds nothing but float64's rounding."""
    if not (verdict.kind or verdict.blind):
        return verdict
    gradient = tested.backward({})[1].get(verdict.parameter)
    is_zero = gradient is None or float(gradient.norm()) <= rounding
    if is_zero and (verdict.blind or not verdict.gap.reference_norm):
        return replace(excused(verdict, verdict.allowance), advisory=True)
    return replace(verdict, persistent=True) if isinstance(verdict, Fault) else verdict


def _shifted(values: Tensor, seed: int) -> Tensor:
    """Zeros move by a typical size, and masks stay."""
    if values.layout != torch.strided:
        return values
    sizes = torch.where(values.abs() < MASKED, values.abs(), 0)
    sizes = torch.where(values == 0, float(sizes.mean()) or slopes.SIZE_OF_ZEROS, sizes)
    draws = uniform(values, "shift", seed)
    return values + SHIFT * sizes * (draws + draws.sign()) / 2
