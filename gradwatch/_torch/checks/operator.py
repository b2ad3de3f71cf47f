"""Judges torch's operators as a whole, for what lies between right kernels.

That is a formula that loses its digits, a saved tensor that has changed, or kernels that cannot be judged alone.
"""

import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from functools import partial

from gradwatch._core.causes import Cause
from gradwatch._core.checks import Request, Result
from gradwatch._core.errors import NotCheckable, attempt, within_memory
from gradwatch._numerics.gap import Gap
from gradwatch._numerics.tolerances import FLOAT32_UNIT, MARGIN, floor
from gradwatch._numerics.verdict import Compared, Fault, Passed, Unchecked, excused
from gradwatch._torch.checks.lines import Lines
from gradwatch._torch.localize import bundle
from gradwatch._torch.localize.causes import cause_at, cures, hook_cause, is_closer
from gradwatch._torch.localize.kernel import judge_by_slopes
from gradwatch._torch.localize.nonfinite import has_finite_gradients
from gradwatch._torch.localize.reach import Bearing, blame, by_input, passed_on, place_of
from gradwatch._torch.localize.saved import why_a_repeat_differs
from gradwatch._torch.recording import Call, Edge, Gradients, Kind, Node, Recording
from gradwatch._torch.replay.calls import backward_of, jittered, judge_gradients
from gradwatch._torch.replay.paths import FLOAT64, TRAINING, Path
from gradwatch._torch.replay.step import REPLAYED, StepReplay
from gradwatch._torch.tensors import is_finite

_WITHOUT_DROPOUT = "keeps a dropout state that cannot be held, so it was checked with its dropout off."


class OperatorCheck:
    def __init__(self, name: str, path: Path) -> None:
        self._name = name
        self._path = path
        self._lines = Lines()

    def run(self, recording: Recording, request: Request) -> Result:
        result = Result()
        calls = recording.samples
        gaps = within_memory(partial(self._replay, recording, request)) if recording.complete else None
        if gaps is not None:
            result.verdicts += self._figures(recording, request, gaps)
            calls = _before_disagreements(recording, gaps)
        elif self._path.dtype:
            result.examined["additions"] = "the step was not recorded whole"
        reached = set(recording.reached(request.names))
        bearings: list[Bearing] = []
        wrong: dict[Hashable, tuple[Cause, list[Bearing]]] = {}
        for call in sorted(calls, key=lambda call: -call.node.order):
            node = call.node
            if node not in reached or node.kind not in REPLAYED or not (call.compared or (node.opaque and call.whole)):
                continue
            try:
                verdicts, cause = self._judge(recording, call, is_sample=gaps is None)
            except NotCheckable as error:
                self._lines.note_refusal(node, str(error))
                continue
            self._lines.note(node, verdicts)
            bearings += by_input(node, verdicts)
            if cause:
                faults = by_input(node, [each for each in verdicts if each.kind])
                wrong.setdefault((node.signature, cause.operation), (cause, []))[1].extend(faults)
            if node.hides_draws and node.operator.family == "rnn":
                result.verdicts.append(Unchecked(f"{place_of(node)} {_WITHOUT_DROPOUT}", quiet=True))
        for cause, faults in wrong.values():
            result.add(blame(recording, request.names, faults, cause, {}))
        judged = {bearing.node for bearing in bearings}
        opaque = [node for node in reached if node.opaque and node.kind in REPLAYED and node not in judged]
        result.add(self._lines.stand_in(recording, opaque, bearings))
        result.add(passed_on(recording, request.names, bearings))
        return result

    def _replay(self, recording: Recording, request: Request) -> dict[Edge, Gap]:
        return StepReplay(recording, recording.bits(request.names, others=True)).gaps(self._path)

    def _figures(self, recording: Recording, request: Request, gaps: dict[Edge, Gap]) -> Iterator[Passed]:
        """What all the roundings on its way do to each parameter's gradient, though no kernel is wrong."""
        unit = max(node.unit for node in recording.nodes)
        named = {edge[0].name: gap for edge, gap in gaps.items() if edge[0].kind is Kind.LEAF}
        for name in request.names:
            gap = named.get(name)
            if gap and math.isfinite(gap.distance):
                allowance = max(floor(unit), MARGIN * gap.error)
                is_lossy = gap.error > floor(unit)
                yield Passed(name, self._name, gap, math.nan, allowance, unit, precision_loss=is_lossy, advisory=True)

    def _judge(self, recording: Recording, call: Call, is_sample: bool) -> tuple[list[Compared], Cause | None]:
        node = call.node
        if not has_finite_gradients(call):
            return [], None  # the sentinel's business
        if node.hides_draws and node.operator.family != "rnn":
            return judge_by_slopes(recording, call)
        # A sample lies on the host, and stays there unless the device's own kernels are what is to be judged.
        path = replace(self._path, cpu=bool(self._path.dtype)) if is_sample and not node.opaque else self._path
        exact = attempt(lambda: backward_of(call, call.inputs, call.incoming, path))
        if exact is None:
            return judge_by_slopes(recording, call) if node.opaque else ([], None)
        if not is_finite(exact.values()):
            return [], None
        repeat = partial(backward_of, call, call.inputs, call.incoming, TRAINING)
        is_live = bool(call.compared) and not node.hides_draws
        judge = self._judge_against(call, exact, path, call.compared if is_live else call.wanted)
        verdicts = judge((call.outgoing or {}) if is_live else repeat())
        if not any(each.kind for each in verdicts):
            return [_as_passed(call, each) for each in verdicts], None
        if call.hooked:
            return verdicts, hook_cause(call)
        if is_live and not any(each.kind for each in judge(repeat())):
            return self._with_changed_inputs(recording, call, verdicts)
        if self._has_wrong_kernel(recording, node):
            return [], None
        if not (node.opaque or self._path.dtype is None or _must_keep_its_digits(node)):
            return [_as_passed(call, each) for each in verdicts], None
        first = next(int(each.parameter) for each in verdicts if each.kind)
        details = cures(call, is_closer(call, first))
        return _with_persistence(verdicts, True), cause_at(node, details, bundle.of_call(call, "float64"))

    def _judge_against(self, call: Call, exact: Gradients, path: Path, wanted: list[int]) -> partial[list[Compared]]:
        wide = replace(FLOAT64, cpu=path.cpu)
        rolls = jittered(partial(backward_of, call, path=wide), call, wide, not _must_keep_its_digits(call.node))
        if path.dtype is None:  # the noise is measured in float64, around float64's own result
            rolls = partial(_shifted, rolls, exact, partial(backward_of, call, call.inputs, call.incoming, wide))
        return partial(
            judge_gradients, exact=exact, wanted=wanted, path=self._name, unit=call.node.unit, jittered=rolls
        )

    def _has_wrong_kernel(self, recording: Recording, node: Node) -> bool:
        """Then the alert names that kernel."""
        judged = (*node.judged, *recording.live[node].judged) if self._path.dtype else ()
        return any(verdict.kind for each in judged for verdict in each.verdicts.values())

    def _with_changed_inputs(
        self, recording: Recording, call: Call, verdicts: list[Compared]
    ) -> tuple[list[Compared], Cause | None]:
        """The operator is right on its recorded inputs, so training's backward pass read other values, or misfired."""
        if self._has_wrong_kernel(recording, call.node):
            return [], None
        cause = why_a_repeat_differs(call, recording)
        return _with_persistence(verdicts, cause is not None), cause or cause_at(call.node, [])


def _shifted(rolls: Callable[[int], Gradients], exact: Gradients, centre: partial[Gradients], roll: int) -> Gradients:
    moved = rolls(roll)
    still = centre()
    return {
        index: each.to(moved[index]) + moved[index] - still[index] for index, each in exact.items() if index in moved
    }


def _must_keep_its_digits(node: Node) -> bool:
    """The derivative of an elementwise function has no sum to cancel in, and float32 has digits to spare."""
    return node.operator.elementwise and not node.operator.saturates and node.unit <= FLOAT32_UNIT


def _as_passed(call: Call, verdict: Compared) -> Passed:
    """Its kernels decide what is covered, if they could be judged. This only says that digits were lost among them."""
    # Cutting a corner out may itself make a sum cancel.
    is_lossy = bool(verdict.kind or verdict.blind) and (call.whole or bool(call.compared))
    passed = excused(verdict, verdict.allowance, precision_loss=is_lossy)
    return replace(passed, advisory=not call.node.opaque)


def _with_persistence(verdicts: list[Compared], persistent: bool) -> list[Compared]:
    return [replace(each, persistent=persistent) if isinstance(each, Fault) else each for each in verdicts]


def _before_disagreements(recording: Recording, gaps: dict[Edge, Gap]) -> list[Call]:
    """The calls that a gradient has passed which is further from the replay's than the floor, and the opaque ones."""
    unit = min(node.unit for node in recording.nodes)
    suspects = {edge[0] for edge, gap in gaps.items() if gap.error > floor(unit)}
    for node in recording.nodes:
        if node.hooks or any(source[0] in suspects for source in filter(None, node.sources)):
            suspects.add(node)
    return [call for call in recording.calls if call.incoming and (call.node.opaque or call.node in suspects)]
