"""Compares a compiled region's gradients with those of its eager run."""

import math
from collections.abc import Hashable, Mapping
from dataclasses import replace
from functools import partial

from torch import Tensor

from gradwatch._core.causes import Cause, percent
from gradwatch._core.checks import Request, Result
from gradwatch._core.errors import NotCheckable, attempt
from gradwatch._numerics.gap import Gap
from gradwatch._numerics.tolerances import FLOAT32_UNIT, jitter
from gradwatch._numerics.verdict import Compared, Fault, Passed, decide, excused
from gradwatch._torch.localize.causes import cause_at
from gradwatch._torch.localize.nonfinite import has_finite_gradients
from gradwatch._torch.localize.reach import Bearing, blame, by_input, passed_on, unchecked_behind
from gradwatch._torch.localize.regions import narrowed
from gradwatch._torch.recording import Call, Edge, Gradients, Kind, Recording, Region
from gradwatch._torch.replay.paths import FLOAT64
from gradwatch._torch.replay.step import StepReplay
from gradwatch._torch.tensors import flatten, gaps_between

PATH = "eager"
ROLLS = 4
_GOES_AWAY = "it goes away on the eager path"


class CompiledCheck:
    """The eager run is a recording of its own, and gets every other check."""

    def __init__(self) -> None:
        self._causes: dict[Hashable, Cause] = {}
        """Narrowing compiles, so it is done once for each region."""

    def run(self, recording: Recording, request: Request) -> Result:
        result = Result()
        bearings: list[Bearing] = []
        for call in recording.calls_of(Kind.REGION):
            region = call.node.region
            eager = recording.live[call.node].eager
            if region is None or eager is None or not has_finite_gradients(call):
                continue
            if isinstance(eager, NotCheckable):
                result.add(_refused(recording, call, request, eager))
            elif region.forward_error:
                detail = f"its forward result is {percent(region.forward_error)} off eager mode's"
                result.add(_without_figures(recording, call, request, detail))
            elif call.outgoing is None:
                result.add(unchecked_behind(recording, [call.node], "its gradients could not be told apart.", PATH))
            else:
                verdicts = _compare(call, region, eager)
                bearings += by_input(call.node, verdicts)
                if faults := by_input(call.node, [each for each in verdicts if each.kind]):
                    result.add(blame(recording, request.names, faults, self._cause(call, region, eager, verdicts)))
        result.add(passed_on(recording, request.names, bearings))
        return result

    def _cause(self, call: Call, region: Region, eager: Recording, verdicts: list[Compared]) -> Cause:
        right = [name for each in verdicts if not each.kind and (name := region.leaves[int(each.parameter)].name)]
        details = [_GOES_AWAY, *filter(None, [region.mismatch])]
        key = call.node.key
        cause = self._causes.get(key) or narrowed(call.node, region, eager, right, details)
        self._causes[key] = replace(cause, write_bundle=None)
        return cause


def _refused(recording: Recording, call: Call, request: Request, error: NotCheckable) -> Result:
    """Eager mode raises where a saved tensor has changed. Compiled code then goes on with the wrong values."""
    if "modified by an inplace operation" not in str(error.__cause__):
        return unchecked_behind(recording, [call.node], str(error), PATH)
    return _without_figures(recording, call, request, f"in eager mode, {error}")


def _without_figures(recording: Recording, call: Call, request: Request, detail: str) -> Result:
    fault = Fault("", PATH, Gap(math.nan, math.nan, math.nan), persistent=True)
    return blame(recording, request.names, [Bearing(call.node, fault, call.wanted)], cause_at(call.node, [detail]))


def _compare(call: Call, region: Region, eager: Recording) -> list[Compared]:
    unit = call.node.unit
    ours = {index: each for index, each in (call.outgoing or {}).items() if index in call.wanted}
    theirs = {index: gradient for index in call.wanted if (gradient := region.stand_ins[index].grad) is not None}
    gaps = {index: gap for index, gap in gaps_between(ours, theirs).items() if math.isfinite(gap.distance)}
    verdicts = {index: decide(str(index), PATH, gap, unit) for index, gap in gaps.items()}
    suspects = [index for index, verdict in verdicts.items() if verdict.kind]
    if not suspects:
        return list(verdicts.values())
    exact, noises = _noise(region, eager, {index: theirs[index] for index in suspects if index in theirs}, unit)
    from_exact = gaps_between({index: ours[index] for index in exact if index in ours}, exact)
    rounding = 10 * max(unit, FLOAT32_UNIT) ** 1.5 * math.hypot(*(gap.reference_norm for gap in gaps.values()))
    for index in suspects:
        # Compiled code often keeps more digits than eager mode.
        gap = min(gaps[index], from_exact.get(index, gaps[index]), key=lambda gap: gap.distance)
        verdict = decide(str(index), PATH, gap, unit, noises.get(index, 0.0))
        is_zero = index in exact and from_exact[index].reference_norm < 1e-3 * gaps[index].reference_norm
        if max(gap.norm, gap.reference_norm) < rounding or (is_zero and isinstance(verdict, Passed)):
            verdict = replace(excused(verdict, math.inf), advisory=True)
        if isinstance(verdict, Fault):
            verdict = verdict.with_sample(*(flatten(each[index]) if index in each else None for each in (ours, theirs)))
        verdicts[index] = verdict
    return list(verdicts.values())


def _noise(region: Region, eager: Recording, theirs: Gradients, unit: float) -> tuple[Gradients, dict[int, float]]:
    """The float64 values of eager mode's gradients, and how far rounding moves them, forward rounding included."""
    replay = StepReplay(eager, eager.bits(eager.parameters, others=True))

    def by_position(gradients: Mapping[Edge, Tensor] | None) -> Gradients:
        found = ((index, (gradients or {}).get((region.leaves[index], 0))) for index in theirs)
        return {index: gradient for index, gradient in found if gradient is not None}

    exact = by_position(replay.gradients(FLOAT64))
    noises: dict[int, float] = {}
    rolls = (by_position(attempt(partial(replay.free_running, roll, jitter(unit)))) for roll in range(ROLLS))
    for gradients in (exact, *rolls):
        for index, gap in gaps_between(gradients, {index: theirs[index] for index in gradients}).items():
            noises[index] = max(noises.get(index, 0.0), gap.distance)
    return exact, noises
