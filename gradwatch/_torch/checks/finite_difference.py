"""Tests each operator's float64 backward against its float64 forward, on the CPU. It finds formulas that are wrong."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from gradwatch._core.causes import Cause
from gradwatch._core.checks import Request, Result
from gradwatch._core.errors import NotCheckable, attempt
from gradwatch._numerics.slopes import PATH
from gradwatch._numerics.tolerances import FLOAT32_UNIT, forward_floor
from gradwatch._numerics.verdict import Compared
from gradwatch._torch import operators
from gradwatch._torch.capture.samples import SMALL, has_formula
from gradwatch._torch.checks.lines import Lines
from gradwatch._torch.localize import bundle, derivatives
from gradwatch._torch.localize.causes import NOT_THE_DERIVATIVE, cause_at
from gradwatch._torch.localize.reach import Bearing, blame, by_input, passed_on
from gradwatch._torch.recording import Call, Gradients, Kind, Node, Recording
from gradwatch._torch.replay.evaluate import evaluate, prepared
from gradwatch._torch.replay.formula import judge_formula
from gradwatch._torch.replay.paths import CPU, Path
from gradwatch._torch.tensors import is_finite, relative_distance

_DERIVATIVES = "derivatives inside the loss"  # they count as one line


class FiniteDifferenceCheck:
    """A formula does not change, so a line is tested when it is new, rarely after that, and always once it is wrong."""

    def __init__(self) -> None:
        self._lines = Lines()
        self._faulty: set[Hashable] = set()
        self._limited: set[Hashable] = set()
        """The lines that could not be tested sharply, as on a step that overflowed. Each check tries again."""

    def run(self, recording: Recording, request: Request) -> Result:
        operators_reached = (node for node in recording.reached(request.names) if node.kind is Kind.OPERATOR)
        reached = list(filter(has_formula, operators_reached))
        calls = self._due_calls(recording, request, reached)
        self._limited -= {call.node.signature for call in calls}
        result = Result()
        bearings: list[Bearing] = []
        wrong: dict[Hashable, tuple[Cause, list[Bearing]]] = {}
        for call in sorted(calls, key=lambda call: -call.node.order):
            node = call.node
            try:
                verdicts = _judge(call)
            except NotCheckable as error:
                self._lines.note_refusal(node, f"its formula could not be tested: {error}")
                self._limited.add(node.signature)
                continue
            self._lines.note(node, verdicts)
            bearings += by_input(node, verdicts)
            if any(each.blind for each in verdicts):
                self._limited.add(node.signature)
            if faults := by_input(node, [each for each in verdicts if each.kind]):
                if node.signature not in wrong:
                    wrong[node.signature] = _cause(call), []
                wrong[node.signature][1].extend(faults)
        for line, (cause, faults) in wrong.items():
            result.add(blame(recording, request.names, faults, cause))
            if not cause.deliberate:
                self._faulty.add(line if faults[0].node.kind is Kind.OPERATOR else _DERIVATIVES)
        judged = {bearing.node for bearing in bearings}
        unsettled = (node for node in reached if node not in self._lines or node.signature in self._limited)
        result.add(self._lines.stand_in(recording, [node for node in unsettled if node not in judged], bearings))
        result.add(passed_on(recording, request.names, bearings))
        return result

    def _due_calls(self, recording: Recording, request: Request, reached: list[Node]) -> list[Call]:
        are_all_due = request.thorough or request.options.wants(PATH)
        again = self._faulty | self._limited
        due = {node for node in reached if are_all_due or node not in self._lines or node.signature in again}
        calls = [call for call in recording.samples if call.node in due]
        calls += _for_unsampled_lines(recording, due, calls)
        if are_all_due or _DERIVATIVES in self._faulty:
            calls += recording.calls_of(Kind.DERIVATIVE)
        return calls


def _for_unsampled_lines(recording: Recording, due: set[Node], samples: Sequence[Call]) -> list[Call]:
    """A line's samples may all be of calls that got no gradient, as a solver's rejected steps do."""
    sampled = {call.node.signature for call in samples}
    small = (
        call
        for call in recording.calls
        if call.node in due and call.incoming and all(each.numel() <= SMALL for each in call.inputs)
    )
    return list({call.node.signature: call for call in small if call.node.signature not in sampled}.values())


def _judge(call: Call) -> list[Compared]:
    node = call.node
    operator = call.node.operator
    if not is_finite(call.incoming.values()):
        return []  # the sentinel's business
    # In float64, nearest interpolation computes its indices in float64 going forward, and in float32 going back.
    is_nearest = operator.name == "interpolate" and str(node.arguments[1].get("mode", "nearest")).startswith("nearest")
    if is_nearest:
        return _judge_on(call, replace(CPU, dtype=torch.float32))
    verdicts = attempt(lambda: _judge_on(call, CPU))
    if verdicts is None:  # it has no float64
        return _judge_on(call, Path(torch.float32, cpu=True))
    return verdicts


def _judge_on(call: Call, path: Path) -> list[Compared]:
    node = call.node
    operator = call.node.operator
    inputs = prepared(node, call.inputs, path)
    constraint = operator.constraint
    with torch.no_grad():
        if constraint and relative_distance(constraint(inputs[0]), inputs[0]) > forward_floor(node.unit) / 10:
            constraint = None
    # Together these two are the identity, also where a number is zero.
    source = node.sources[0] if operator.name == "to_dense" else None
    is_round_trip = source is not None and source[0].operator.name == "to_sparse"

    def function(values: Sequence[Tensor]) -> list[Tensor]:
        first = values[0]
        if is_round_trip:
            first = first.to_sparse()
        elif constraint:
            first = constraint(first)
        return evaluate(call, [first, *values[1:]], path)

    if is_round_trip:
        inputs = [inputs[0].detach().to_dense()]
    is_shifted = not (operator.smooth or is_round_trip)
    verdicts = judge_formula(function, inputs, call.wanted, _without_padding(call), is_shifted)
    return [replace(each, unit=min(each.unit, FLOAT32_UNIT)) for each in verdicts]


def _without_padding(call: Call) -> Gradients:
    """An embedding's padding is left out of the gradient by request."""
    if call.node.operator.name != "embedding":
        return call.incoming
    args, kwargs = call.node.filled(call.inputs, call.arguments)
    padding = operators.argument((2, "padding_idx"), args, kwargs)
    if padding is None or (padding < 0 and args[0].is_floating_point()):  # `torch.embedding` takes -1 for none
        return call.incoming
    indices, table = (args[1], args[0]) if args[0].is_floating_point() else args[:2]
    return {0: call.incoming[0] * (indices != padding % len(table)).unsqueeze(-1)}


def _cause(call: Call) -> Cause:
    node = call.node
    if node.kind is Kind.DERIVATIVE:
        inner = [each.operator for each in (call.body.nodes if call.body else ())]
        if higher := derivatives.first_wrong(call, derivatives.disagrees):
            wrong, order = higher
            detail = f"its derivative of order {order + 1} is wrong"
            return cause_at(wrong.node, [detail], bundle.of_call(wrong, PATH, order), wrong.node.operator.documented)
        return cause_at(node, [NOT_THE_DERIVATIVE], deliberate=any(each.documented for each in inner))
    deliberate = operators.is_documented(node.operator, node.arguments[1])
    return cause_at(node, [NOT_THE_DERIVATIVE], bundle.of_call(call, PATH), deliberate)
