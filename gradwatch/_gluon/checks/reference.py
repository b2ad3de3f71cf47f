"""Compares training's gradients with those of a replay on one other path."""

import math
from collections.abc import Iterator, Sequence
from functools import cache

import numpy as np

from gradwatch._core.checks import Finding, Request, Result
from gradwatch._core.records import Notice, Skipped
from gradwatch._gluon.capture.recording import Call
from gradwatch._gluon.checks.skipping import skipping
from gradwatch._gluon.localize.gaps import agrees, explain_gaps
from gradwatch._gluon.localize.search import blame
from gradwatch._gluon.replay import paths
from gradwatch._gluon.replay.engine import Replay
from gradwatch._gluon.replay.kernels import Settings
from gradwatch._gluon.replay.paths import Path, PathTrial
from gradwatch._gluon.replay.replayed import Replayed
from gradwatch._numerics.gap import Gap, Gradients, norm
from gradwatch._numerics.tolerances import FLOAT32_UNIT, FLOOR, PRECISION_LOSS_LIMIT
from gradwatch._numerics.verdict import Explained, Verdict, judge

ZERO_IN_TRUTH = 1e-6  # of the norm of all gradients
ABSURD = 1e3  # times that norm, and times what saturation explains


class ReferenceCheck:
    def __init__(self, path: Path) -> None:
        self._path, self._explained = path, Explained()

    def run(self, recording: Replayed, request: Request) -> Result:
        path, result = self._path, Result()
        if path.applies(recording.replay.recording):
            with skipping(path.name, result):
                result.add(self._compare(recording, request))
        elif path.name in request.options.named_paths and recording.is_first:
            result.skipped.append(Skipped(path.otherwise, path.name))
        return result

    def _compare(self, recording: Replayed, request: Request) -> Result:
        path, replay = self._path, recording.replay
        trial = PathTrial(path, replay, recording.observed)
        verdicts = list(_with_garbage_found(trial, replay, judge(trial, request.names, self._explained)))
        faults = [verdict for verdict in verdicts if verdict.kind]
        innocent = [fault for fault in faults if agrees(recording.observed, replay.float64(), fault, replay.unit)]
        wrong_in_float64: list[Call] = []

        def search() -> Iterator[Finding]:
            for each in explain_gaps(replay, [fault for fault in faults if fault not in innocent], replay.float64()):
                if isinstance(each, Call):
                    wrong_in_float64.append(each)
                    return
                yield each

        result = blame([fault for fault in faults if fault not in innocent], search())
        if fresh := [call for call in wrong_in_float64 if call not in replay.kernels.trusted]:
            replay.trust(fresh[0])
            text = (
                f"{fresh[0].name} is wrong in float64 and right in training, by finite differences, "
                "so the reference uses training's kernel for it."
            )
            result = self._compare(recording, request)
            result.notices.append(Notice(text))
            return result
        result.verdicts = [verdict for verdict in verdicts if verdict not in innocent]
        broken = [name for name in request.names if not math.isfinite(norm(trial.reference.get(name)))]
        for names, reason in (
            (
                [fault.parameter for fault in innocent],
                "that path is itself wrong here, and training agrees with float64",
            ),
            (broken, "that path gave NaN or Inf where training did not"),
        ):
            result.skipped += [Skipped(reason, path.name, tuple(names))] if names else []
        # The other paths share most of their kernels with training.
        if path in (paths.COMBINED, paths.CPU):
            result.covered = {verdict.parameter for verdict in result.verdicts}
            result.uncovered = _behind_untested_kernels(replay, request) if path is paths.COMBINED else {}
        return result


def _behind_untested_kernels(replay: Replay, request: Request) -> dict[str, str]:
    """An operator that ran on training's own kernel, or on the user's, counts only through finite differences."""
    reasons: dict[str, str] = {}
    for call, test in replay.kernel_tests().items():
        if not test.conclusive:
            reason = (
                f"{call.name} has no independent float64 kernel, and finite differences cannot settle it at these "
                "values. Test it alone in float32, on inputs without ties."
            )
        elif test.mismatches and request.options.named_paths:
            reason = (
                f"{call.name} is its own reference on these paths. Use the default paths to test its backward pass."
            )
        else:
            continue
        reasons |= dict.fromkeys(replay.recording.behind(call.inputs), reason)
    return reasons


def _with_garbage_found(trial: PathTrial, replay: Replay, verdicts: Sequence[Verdict]) -> Iterator[Verdict]:
    """A kernel that reads uninitialised memory has an error that changes with every re-roll, as rounding does.

    It is a fault all the same if other float32 kernels get the gradient right, or if the error dwarfs a gradient that
    is itself stable.
    """
    total = math.hypot(*map(norm, trial.reference.values()))
    in_float32 = cache(lambda: replay.reference(lambda call: Settings(np.float32, unfused=True, every_input=True)))
    rerolled, blurred = cache(lambda: trial.reroll(1)[1]), cache(lambda: trial.blurred() or trial.reference)

    def off(gradients: Gradients, name: str) -> Gap:
        return Gap.between(gradients[name], trial.reference[name])

    for verdict in verdicts:
        name, gap = verdict.parameter, verdict.gap
        is_large = gap.error > PRECISION_LOSS_LIMIT and gap.reference_norm > ZERO_IN_TRUTH * total
        if is_large and not verdict.kind and trial.unit <= FLOAT32_UNIT:
            is_absurd = gap.distance > ABSURD * total and gap.distance > ABSURD * off(blurred(), name).distance
            if (noise := off(rerolled() if is_absurd else in_float32(), name).error) < FLOOR:
                repeats = Gap.between(trial.observed[name], trial.repeat()[name]).distance <= gap.distance / 2
                verdict = verdict.as_fault(noise, persistent=repeats)
        yield verdict
