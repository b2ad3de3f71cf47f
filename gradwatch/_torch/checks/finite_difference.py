"""Tests each operator's float64 backward against its float64 forward. It finds formulas that are always wrong."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import partial

import torch
from torch import Tensor

from gradwatch._core.causes import Cause
from gradwatch._core.checks import Request, Result
from gradwatch._core.errors import attempt
from gradwatch._numerics.differences import PATH
from gradwatch._numerics.tolerances import forward_floor
from gradwatch._numerics.verdict import Verdict
from gradwatch._torch import operators
from gradwatch._torch.localize import bundle, derivatives
from gradwatch._torch.localize.causes import cause_at, result_of
from gradwatch._torch.localize.operator import NOT_THE_DERIVATIVE
from gradwatch._torch.recording import Call, Kind, Recording
from gradwatch._torch.replay.evaluate import evaluate, prepared
from gradwatch._torch.replay.objective import Objective
from gradwatch._torch.replay.paths import FLOAT64
from gradwatch._torch.sampling.pieces import Cutter, Piece, calls_in
from gradwatch._torch.sampling.rotation import is_view
from gradwatch._torch.tensors import is_finite, relative_distance

CALLS_OF_EACH_LINE = 2  # a formula is the same in every layer, so the layers take turns
PIECE_SIZE = 2**15  # numbers


class FiniteDifferenceCheck:
    def __init__(self) -> None:
        self._turns = 0
        self._faulty: dict[Hashable, int] = {}

    def run(self, recording: Recording, request: Request) -> Result:
        self._turns += 1
        result, wanted = Result(), recording.bits(request.names, others=True)
        by_line = defaultdict[Hashable, list[Call]](list)
        for call in recording.calls_of(Kind.OPERATOR, Kind.DERIVATIVE):
            if recording.upstream[call.node] & wanted:
                by_line[call.node.signature].append(call)
        for line, calls in by_line.items():
            start = self._turns * CALLS_OF_EACH_LINE % len(calls)
            is_due = request.thorough and not (is_view(calls[0].node) or calls[0].node.operator.cast)
            in_turn, count = calls[start:] + calls[:start], CALLS_OF_EACH_LINE * is_due
            for call in in_turn[:count]:
                result.add(self._check(recording, call, request))
            for call in in_turn[count:] if line in self._faulty or request.options.wants(PATH) else ():
                result.add(self._check(recording, call, request))
        if request.options.wants(PATH) and recording.complete:
            result.covered = {verdict.parameter for verdict in result.verdicts}
        return result

    def _check(self, recording: Recording, call: Call, request: Request) -> Result:
        """A fault is looked for in the same rows again, and then in every call of its line."""
        result, line = Result(), call.node.signature
        plans = Cutter(PIECE_SIZE, self._faulty.get(line, self._turns)).plans(call) if recording.complete else []
        for part in (
            calls_in([Piece(call, plan) for plan in plans], call) if plans and not plans[0].is_whole else [call]
        ):
            verdicts = attempt(partial(_judge, part)) or []
            cause = _cause(part) if any(verdict.kind for verdict in verdicts) else None
            result.add(result_of(recording, part, request.names, verdicts, cause))
            if cause and not cause.deliberate:
                self._faulty.setdefault(line, self._turns)
        return result


def _judge(call: Call) -> list[Verdict]:
    node, operator = call.node, call.node.operator
    # Padding is left out of the gradient by request.
    if node.arguments[1].get("padding_idx") is not None or not is_finite(call.incoming.values()):
        return []
    inputs, constraint = prepared(node, call.inputs, FLOAT64), operator.constraint
    with torch.no_grad():
        if constraint and relative_distance(constraint(inputs[0]), inputs[0]) > forward_floor(node.unit) / 10:
            constraint = None

    def function(values: Sequence[Tensor]) -> list[Tensor]:
        return evaluate(call, [constraint(values[0]), *values[1:]] if constraint else values, FLOAT64)

    if operator.name == "to_dense" and (source := node.sources[0]) and source[0].operator.name == "to_sparse":
        dense = [inputs[0].detach().to_dense()]  # together they are the identity, also where a number is zero
        return Objective(lambda values: function([values[0].to_sparse()]), dense, [0], call.incoming).outcome.verdicts
    if operator.ambiguous and not operator.moves:
        return []
    return Objective(function, inputs, call.wanted, call.incoming, shifted=not operator.smooth).outcome.verdicts


def _cause(call: Call) -> Cause:
    node = call.node
    if node.kind is Kind.DERIVATIVE:
        inner = [each.operator for each in (call.body.nodes if call.body else ())]
        if higher := derivatives.first_wrong(call, derivatives.disagrees):
            detail = f"its derivative of order {higher[1] + 1} is wrong"
            return cause_at(
                higher[0].node, [detail], bundle.of_call(higher[0], PATH, higher[1]), higher[0].node.operator.documented
            )
        return cause_at(node, [NOT_THE_DERIVATIVE], deliberate=any(each.documented for each in inner))
    deliberate = operators.is_documented(node.operator, node.arguments[1])
    return cause_at(node, [NOT_THE_DERIVATIVE], bundle.of_call(call, PATH), deliberate)
