"""Compares training's gradients with those of a replay on one other path, and reports the wrong operators."""

import math
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial

from gradwatch._core.checks import Request, Result
from gradwatch._core.records import Notice, list_names
from gradwatch._gluon.checks.skipping import skipping
from gradwatch._gluon.localize.audit import Audit, Replayed, passed_on, weakest
from gradwatch._gluon.localize.gaps import OWN_FIGURES, agrees, explain_gaps
from gradwatch._gluon.localize.search import blame
from gradwatch._gluon.replay import paths
from gradwatch._gluon.replay.engine import Replay
from gradwatch._gluon.replay.paths import Path
from gradwatch._numerics import rerolls
from gradwatch._numerics.gap import Gap, Gradients, norm
from gradwatch._numerics.tolerances import FLOAT32_UNIT, FLOOR, floor
from gradwatch._numerics.verdict import Compared, Fault, Passed, Unchecked, decide, excused

ZERO_IN_TRUTH = 1e-6  # of what training's gradient holds
RESIDUE = 100  # roundings of the norm of all gradients: what is left where they cancel


class ReferenceCheck:
    def __init__(self, path: Path) -> None:
        self._path = path

    def run(self, recording: Replayed, request: Request) -> Result:
        path = self._path
        result = Result()
        if path.applies(recording.replay.recording):
            with skipping(path.name, result, request.names if path is paths.COMBINED else ()):
                result.add(compare(path, recording, request.names))
                if path is paths.COMBINED:
                    result.add(_limits(recording.audit, request))
        elif path.name in request.options.named_paths and recording.is_first:
            result.verdicts.append(Unchecked(path.otherwise, path=path.name))
        return result


def compare(path: Path, step: Replayed, names: Collection[str]) -> Result:
    observed = step.observed
    unit = step.replay.unit
    is_float64 = path.settings_of is paths.COMBINED.settings_of
    reference = step.audit.gradients if is_float64 else path.gradients(step.replay)
    gaps = {name: Gap.between(observed[name], reference[name]) for name in names if name in reference}
    broken = [name for name, gap in gaps.items() if not math.isfinite(gap.reference_norm)]
    total = math.hypot(*(gap.reference_norm for name, gap in gaps.items() if name not in broken))
    verdicts = {name: _screened(name, path.name, gap, unit, total) for name, gap in gaps.items() if name not in broken}
    suspects = [each for each in verdicts.values() if isinstance(each, Fault)]
    # Where training agrees with float64, it is this path that is wrong.
    cleared = [each.parameter for each in suspects if agrees(observed, step.audit.gradients, each, unit)]
    verdicts = {name: each for name, each in verdicts.items() if name not in cleared}
    verdicts |= _confirmed(step, [each for each in suspects if each.parameter in verdicts], total)
    if is_float64:
        verdicts |= _subtle_faults(step, path.name, verdicts)
    faults = [each for each in verdicts.values() if isinstance(each, Fault)]
    result = blame(faults, explain_gaps(step.audit, faults) if faults else ())
    result.verdicts += verdicts.values()
    if cleared:
        reason = f"that path is itself wrong for {list_names(cleared)}, and training agrees with float64"
        result.verdicts.append(Unchecked(reason, path=path.name))
    if broken:
        result.verdicts.append(Unchecked("that path gave NaN or Inf where training did not", tuple(broken), path.name))
    return result


def _screened(name: str, path: str, gap: Gap, unit: float, total: float) -> Compared:
    """A gradient that is zero in truth, as that of a bias before BatchNorm, holds only rounding."""
    verdict = decide(name, path, gap, unit)
    if gap.reference_norm < ZERO_IN_TRUTH * gap.norm and gap.norm < min(RESIDUE * unit, FLOOR) * total:
        return replace(excused(verdict, math.inf), advisory=True)
    return verdict


def _confirmed(step: Replayed, suspects: Collection[Fault], total: float) -> dict[str, Compared]:
    """Where each operator is right, and the gradient is what they add up to, its error is their rounding."""
    if not suspects:
        return {}
    replay = step.replay
    exact = step.audit.gradients
    wrong = step.audit.faults(exact.keys())
    others = [each.parameter for each in suspects if each.parameter not in wrong]
    joined = rerolls.judge(others, "", replay.unit, step.observed, exact, partial(_roll, replay))
    verdicts: dict[str, Compared] = {}
    for fault in suspects:
        name = fault.parameter
        verdict = joined.get(name)
        if isinstance(verdict, Passed):
            matters = fault.gap.distance > RESIDUE * FLOAT32_UNIT * total
            verdicts[name] = excused(fault, verdict.allowance, precision_loss=matters)
        else:
            persistent = rerolls.is_repeated(fault.gap, step.observed, replay.repeat, name)
            fault = replace(fault, noise=(verdict or wrong[name]).noise, persistent=persistent)
            verdicts[name] = fault.with_sample(step.observed[name], exact[name])
    return verdicts


def _roll(replay: Replay, number: int) -> tuple[Gradients, Gradients]:
    rolled = replay.rerolled(number) if number else replay
    return rolled.repeat, rolled.stepwise


def _subtle_faults(step: Replayed, path: str, verdicts: Mapping[str, Compared]) -> dict[str, Fault]:
    """A few wrong rows, or a wrong forward result, may leave every parameter's gradient under the floor."""
    replay = step.replay
    found: dict[str, Fault] = {}
    for wrong, own in step.audit.wrong:
        faults = passed_on(replay.recording, wrong.call, own, verdicts)
        if any(verdicts[each.parameter].kind for each in faults):
            continue
        for fault in faults:
            observed = step.observed[fault.parameter]
            # Alone, an operator can take a branch that it did not take in training.
            if norm(observed - replay.stepwise[fault.parameter]) <= floor(replay.unit) * norm(observed):
                found.setdefault(fault.parameter, replace(fault, path=path, detail=OWN_FIGURES))
    return found


def _limits(audit: Audit, request: Request) -> Result:
    """How sharply the operators between each parameter and the loss were judged."""
    result = Result()
    recording = audit.replay.recording
    names = request.names
    coarse = {
        call: [each for each in verdicts if each.allowance > floor(each.unit) or each.detail]
        for call, verdicts in audit.verdicts.items()
    }
    result.verdicts += weakest(recording, coarse, names)
    result.verdicts += weakest(recording, {call: each.verdicts for call, each in audit.derivatives.items()}, names)
    for call, derivative in audit.derivatives.items():
        if derivative.cause and request.options.named_paths:
            reason = f"{call.name} is its own reference on these paths. Use the default paths to test its backward."
            result.verdicts.append(Unchecked(reason, tuple(sorted(recording.behind(call.inputs))), quiet=True))
        if call in audit.replay.kernels.trusted:
            text = (
                f"{call.name} is wrong in float64 and right in training, by finite differences, "
                "so the reference uses training's kernel for it."
            )
            result.notices.append(Notice(text))
    return result
