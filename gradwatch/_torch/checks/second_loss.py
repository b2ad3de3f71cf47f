"""`reference=`: two spellings of one loss must have the same gradients."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gradwatch._core.causes import Cause
from gradwatch._core.checks import Finding, Request, Result
from gradwatch._core.errors import NotCheckable
from gradwatch._numerics.verdict import Explained, judge
from gradwatch._torch.capture.window import Window
from gradwatch._torch.recording import add_to
from gradwatch._torch.replay.paths import TRAINING, Path
from gradwatch._torch.replay.rerun import Rerun
from gradwatch._torch.replay.trial import ReplayTrial, Roll

PATH = "reference"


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


@dataclass(frozen=True)
class _Pair:
    """Implements `trial.Program`, with the second loss as its native path. User code never gets float64."""

    first: Sum
    second: Sum

    @property
    def unit(self) -> float:
        return self.first.reruns[0].unit

    @property
    def device(self) -> torch.device:
        return self.first.reruns[0].device

    def gradients(self, path: Path, roll: Roll) -> Mapping[str, Tensor]:
        if path.dtype == torch.float64:
            raise NotCheckable("user code is not run in float64.")
        return (self.second if path.native else self.first).gradients(path, roll)


def compare(name: str, first: Sum, second: Sum, request: Request, cause: Cause) -> Result:
    verdicts = judge(ReplayTrial(name, _Pair(first, second), Path(native=True), None), request.names, Explained())
    verdicts = [verdict for verdict in verdicts if verdict.kind != "nonfinite"]
    return Result(verdicts, [Finding([each for each in verdicts if each.kind], cause)])


class SecondLossCheck:
    def run(self, window: Window, request: Request) -> Result:
        part = next(reversed(window.micro_batches), None)
        if part is None or part.reference is None:
            raise NotCheckable("reference= needs the batch, so compute the loss through watch.forward.")
        first, second = (
            Sum([Rerun(window.model, each, window.unit)]) for each in (part, replace(part, compute=part.reference))
        )
        return compare(
            PATH, first, second, request, Cause(details=("the loss given as reference= has another gradient",))
        )
