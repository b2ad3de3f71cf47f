"""`reference=`: two spellings of one loss must have the same gradients."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from gradwatch._core.causes import Cause
from gradwatch._core.checks import Finding, Request, Result
from gradwatch._core.errors import NotCheckable, attempt
from gradwatch._core.options import TWIN
from gradwatch._numerics.gap import Vector, difference, norm
from gradwatch._numerics.tolerances import FLOAT32_UNIT, jitter
from gradwatch._numerics.verdict import Compared, Fault, Unchecked, decide
from gradwatch._torch.capture.window import Window
from gradwatch._torch.recording import add_to
from gradwatch._torch.replay.calls import Roll
from gradwatch._torch.replay.paths import TRAINING, Path
from gradwatch._torch.replay.rerun import Rerun
from gradwatch._torch.tensors import flatten, gaps_between

PATH = "reference"
ROLLS = 4


class Sum:
    """The gradients of several micro-batches, added up."""

    def __init__(self, reruns: Sequence[Rerun], mutes_dropout: bool = False) -> None:
        self.reruns = reruns
        for rerun in reruns:
            rerun.sandbox.mutes_dropout = mutes_dropout

    def gradients(self, path: Path, roll: Roll) -> dict[str, Tensor]:
        total: dict[str, Tensor] = {}
        for rerun in self.reruns:
            add_to(total, rerun.gradients(path, roll))
        return total

    def losses(self) -> list[float]:
        self.gradients(TRAINING, Roll())
        return [rerun.loss for rerun in self.reruns]


def compare(name: str, first: Sum, second: Sum, request: Request, cause: Cause) -> Result:
    """Two programs round in their own ways, so a difference in 16 bits is measured again in float32."""
    unit = first.reruns[0].unit
    verdicts = _judge(name, first, second, request, TRAINING, unit)
    if unit > FLOAT32_UNIT and any(each.kind or each.blind for each in verdicts):
        verdicts = attempt(lambda: _judge(name, first, second, request, Path(torch.float32), FLOAT32_UNIT)) or verdicts
    return Result(list(verdicts), [Finding([each for each in verdicts if isinstance(each, Fault)], cause)])


def _judge(name: str, first: Sum, second: Sum, request: Request, path: Path, unit: float) -> list[Compared]:
    """Rounding changes the difference of the two when the weights are jittered. A fault's stays."""
    ours, theirs = (each.gradients(path, Roll()) for each in (first, second))
    gaps = {
        key: gap for key, gap in gaps_between(ours, theirs).items() if key in request.names and gap.distance < torch.inf
    }
    noises = {key: 0.0 for key, gap in gaps.items() if decide(key, name, gap, unit).kind}
    rolls = ROLLS if noises else 0
    for number in range(1, rolls + 1):
        rolled = [each.gradients(path, Roll(number, jitter(unit))) for each in (first, second)]
        for key in noises:
            noises[key] = max(noises[key], norm(difference(_error(key, *rolled), _error(key, ours, theirs))))
    verdicts = [decide(key, name, gap, unit, noises.get(key)) for key, gap in gaps.items()]
    return [
        replace(each, persistent=True).with_sample(_flat(each.parameter, ours), _flat(each.parameter, theirs))
        if isinstance(each, Fault)
        else each
        for each in verdicts
    ]


def _flat(key: str, gradients: dict[str, Tensor]) -> Vector | None:
    return flatten(gradients[key]) if key in gradients else None


def _error(key: str, ours: dict[str, Tensor], theirs: dict[str, Tensor]) -> Vector:
    return difference(_flat(key, ours), _flat(key, theirs))


class SecondLossCheck:
    def run(self, window: Window, request: Request) -> Result:
        part = next(reversed(window.micro_batches), None)
        if part is None or part.reference is None:
            raise NotCheckable("reference= needs the batch, so compute the loss through watch.forward.")
        first, second = (
            Sum([Rerun(window.model, each, window.unit)]) for each in (part, replace(part, compute=part.reference))
        )
        if not second.gradients(TRAINING, Roll()):
            return Result([Unchecked(TWIN, path=PATH)])
        cause = Cause(details=("the loss given as reference= has another gradient",))
        return compare(PATH, first, second, request, cause)
