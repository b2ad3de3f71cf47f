"""Compares a compiled region's gradients with those of its eager run."""

import math
from collections.abc import Hashable, Mapping
from dataclasses import replace

from torch import Tensor

from gradwatch._core.causes import Cause, percent
from gradwatch._core.checks import Request, Result
from gradwatch._core.errors import NotCheckable, attempt
from gradwatch._numerics.gap import Gap, difference, norm, ratio
from gradwatch._numerics.tolerances import FLOAT32_UNIT, STEADY, floor, jitter
from gradwatch._numerics.verdict import Verdict, with_sample
from gradwatch._torch import devices
from gradwatch._torch.localize.causes import affected_by, cause_at, gap_behind, renamed, result_of
from gradwatch._torch.localize.regions import narrowed
from gradwatch._torch.recording import Call, Kind, Recording, Region
from gradwatch._torch.replay.paths import FLOAT64
from gradwatch._torch.replay.step import StepProgram
from gradwatch._torch.replay.trial import Flat, Roll, named
from gradwatch._torch.tensors import is_finite

PATH = "eager"
ROLLS = 4
_TOO_NOISY = (
    "rounding inside compiled code moves them so far that a flipped sign would not show. Compile smaller parts."
)
_GOES_AWAY = "it goes away on the eager path"


class CompiledCheck:
    """The eager run is a recording of its own, and gets every other check."""

    def __init__(self) -> None:
        self._causes: dict[Hashable, Cause] = {}
        """Narrowing compiles, so it is done once for each region."""

    def run(self, recording: Recording, request: Request) -> Result:
        result = Result()
        for call in recording.calls_of(Kind.REGION):
            region, eager = call.node.region, recording.live[call.node].eager
            if (
                region is None
                or eager is None
                or not is_finite([*call.incoming.values(), *(call.outgoing or {}).values()])
            ):
                continue
            if isinstance(eager, NotCheckable):
                result.add(_refused(recording, call, request, eager))
            elif region.forward_error:
                detail = f"its forward result is {percent(region.forward_error)} off eager mode's"
                result.add(_without_figures(recording, call, request, detail))
            elif call.outgoing is None:
                result.add(gap_behind(recording, call.node, "its gradients could not be told apart.", PATH))
            else:
                verdicts, cause = _compare(call, region, eager), None
                if any(verdict.kind for verdict in verdicts):
                    right = [
                        leaf.name for v in verdicts if not v.kind and (leaf := region.leaves[int(v.parameter)]).name
                    ]
                    details, key = [_GOES_AWAY, *filter(None, [region.mismatch])], call.node.key
                    cause = self._causes.get(key) or narrowed(call.node, region, eager, right, details)
                    self._causes[key] = replace(cause, write_bundle=None)
                result.add(result_of(recording, call, request.names, verdicts, cause))
                blind = [each for each in verdicts if each.blind and not each.negligible]
                unseen = renamed(blind, affected_by(recording, call, request.names))
                result.uncovered |= {each.parameter: _TOO_NOISY for each in unseen}
        return result


def _refused(recording: Recording, call: Call, request: Request, error: NotCheckable) -> Result:
    """Eager mode raises where a saved tensor has changed. Compiled code then goes on with the wrong values."""
    if "modified by an inplace operation" not in str(error.__cause__):
        return gap_behind(recording, call.node, str(error), PATH)
    return _without_figures(recording, call, request, f"in eager mode, {error}")


def _without_figures(recording: Recording, call: Call, request: Request, detail: str) -> Result:
    gap = Gap(math.nan, math.nan, math.nan)
    faults = [Verdict(str(index), PATH, gap, math.nan, 0.0, "diverged", True) for index in call.wanted]
    return result_of(recording, call, request.names, faults, cause_at(call.node, [detail]))


def _compare(call: Call, region: Region, eager: Recording) -> list[Verdict]:
    device, unit = devices.for_float64(region.stand_ins[0].device), call.node.unit
    ours = Flat(named(call.outgoing or {}), device)
    theirs = Flat(named({i: leaf.grad for i, leaf in enumerate(region.stand_ins) if leaf.grad is not None}), device)
    gaps = {name: Gap.between(ours.get(name), theirs.get(name)) for name in map(str, call.wanted)}
    verdicts = {
        name: Verdict(name, PATH, gap, math.nan, floor(unit))
        for name, gap in gaps.items()
        if math.isfinite(gap.distance)
    }
    if suspects := [name for name, verdict in verdicts.items() if verdict.gap.error > verdict.allowance]:
        total = math.hypot(*(verdict.gap.reference_norm for verdict in verdicts.values()))
        noises, exact = _noise(region, eager, theirs, suspects, unit)
        for name in suspects:
            verdict, distance = verdicts[name], verdicts[name].gap.distance
            if name in exact:  # compiled code often keeps more digits than eager mode
                distance = min(distance, norm(difference(ours.get(name), exact[name])))
            noise = ratio(noises[name], verdict.gap.reference_norm)
            is_tiny = max(verdict.gap.norm, verdict.gap.reference_norm) < 10 * max(unit, FLOAT32_UNIT) ** 1.5 * total
            if distance > max(STEADY * noises[name], verdict.allowance * verdict.gap.reference_norm) and not is_tiny:
                verdicts[name] = with_sample(verdict.as_fault(noise, persistent=None), ours, theirs)
            else:
                is_zero = name in exact and norm(exact[name]) < 1e-3 * verdict.gap.reference_norm
                verdicts[name] = replace(verdict.as_rounding(noise=noise), negligible=is_zero or is_tiny)
    return list(verdicts.values())


def _noise(
    region: Region, eager: Recording, theirs: Mapping[str, Tensor], suspects: list[str], unit: float
) -> tuple[dict[str, float], Mapping[str, Tensor]]:
    """How far rounding moves eager mode's gradients, forward rounding included, and their float64 values."""
    program = StepProgram(eager, eager.bits(eager.parameters, others=True))
    positions = {leaf: str(index) for index, leaf in enumerate(region.leaves)}
    device = devices.for_float64(program.device)

    def by_position(gradients: Mapping[str, Tensor] | None) -> Mapping[str, Tensor]:
        leaves = {key: program.edges[key][0] for key in gradients or ()}
        return Flat(
            {positions[leaf]: gradients[key] for key, leaf in leaves.items() if gradients and leaf in positions}, device
        )

    exact = by_position(attempt(lambda: program.gradients(FLOAT64, Roll())))
    rolls = [by_position(attempt(lambda: program.free_running(roll, jitter(unit)))) for roll in range(ROLLS)]  # noqa: B023
    distances = {
        name: [norm(difference(each[name], theirs.get(name))) for each in (exact, *rolls) if name in each]
        for name in suspects
    }
    return {name: max(each, default=0.0) for name, each in distances.items()}, exact
