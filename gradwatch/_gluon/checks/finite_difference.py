"""Is the float64 gradient the slope of the float64 loss? It finds what is wrong in every precision."""

from gradwatch._core.checks import Finding, Request, Result
from gradwatch._core.errors import NotCheckable
from gradwatch._core.records import Skipped
from gradwatch._gluon import operators
from gradwatch._gluon.checks.skipping import skipping
from gradwatch._gluon.localize.search import blame
from gradwatch._gluon.localize.slopes import explain_slopes
from gradwatch._gluon.operators import Trait
from gradwatch._gluon.replay.engine import Replay
from gradwatch._gluon.replay.objectives import LossObjective
from gradwatch._gluon.replay.replayed import Replayed
from gradwatch._numerics.differences import PATH, differentiate

_NOT_TRAININGS = 'finite differences test the float64 gradient, not training\'s own. Add "float64" to paths=.'


class FiniteDifferenceCheck:
    def run(self, recording: Replayed, request: Request) -> Result:
        result, options = Result(), request.options
        leaves = {leaf.parameter for leaf in recording.replay.recording.leaves}
        if names := [name for name in request.names if name in leaves]:
            if options.named_paths and not (options.wants("float64") or options.wants("cpu")):
                result.uncovered = dict.fromkeys(names, _NOT_TRAININGS)
            if recording.is_first:
                with skipping(PATH, result):
                    result.add(_differentiate(recording.replay, names))
        return result


def _differentiate(replay: Replay, names: list[str]) -> Result:
    for call in replay.recording.calls:
        if operators.has(call.operator, Trait.LOSS_LAYER) and call.outputs[0] in replay.recording.heads:
            raise NotCheckable(f"{call.name} never computes the loss that it differentiates. Use gluon.loss.")
    tested = replay.kernel_tests()  # first, since that settles which of the user's kernels may be given float64
    objective = LossObjective(replay)
    outcome = differentiate(objective, names)
    flat = [v for v in outcome.verdicts if v.kind not in (None, "zero") and objective.is_saturated(v.parameter)]
    faults = [verdict for verdict in outcome.verdicts if verdict.kind and verdict not in flat]
    result = blame(faults, explain_slopes(replay, objective, faults))
    # Behind a kernel that stays in float32, its rounding can swallow a step. There a fault needs a wrong operator.
    coarse = replay.recording.behind(value for call in tested for value in call.inputs)
    if result.findings and not result.findings[-1].cause.operation:
        unexplained = result.findings.pop()
        flat += [fault for fault in unexplained.faults if fault.parameter in coarse]
        if rest := [fault for fault in unexplained.faults if fault.parameter not in coarse]:
            result.findings.append(Finding(rest, unexplained.cause))
    result.verdicts = [verdict for verdict in outcome.verdicts if verdict not in flat]
    if flat:
        reason = "saturation or rounding leaves the loss too flat to show their slope"
        result.skipped.append(Skipped(reason, PATH, tuple(verdict.parameter for verdict in flat)))
    if outcome.inconclusive:
        result.skipped.append(Skipped("the loss is too rough or too flat around these weights for any step size", PATH))
    if outcome.truncated:
        result.skipped.append(Skipped("the search stopped at the first wrong parameters; narrow it with params=", PATH))
    return result
