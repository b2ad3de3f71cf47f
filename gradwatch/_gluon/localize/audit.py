"""One backward pass in float64, which judges each operator on its way."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

from gradwatch._core.causes import shorten
from gradwatch._gluon.capture.recording import Call, Recording
from gradwatch._gluon.localize.derivative import PASSES_ON, Derivative, judge_formula, judge_kernel
from gradwatch._gluon.localize.operator import OUTPUT, judge_operator
from gradwatch._gluon.replay.engine import OperatorBackward, Replay, Values
from gradwatch._gluon.replay.kernels import FLOAT64
from gradwatch._numerics.gap import Gradients
from gradwatch._numerics.verdict import Compared, Fault, Passed

Judged = TypeVar("Judged", bound=Compared)

ERRATIC = 100.0  # times the measured slope


class Audit:
    def __init__(self, replay: Replay) -> None:
        self.replay = replay
        self.verdicts: dict[Call, Sequence[Compared]] = {}
        """Each operator against float64, from the loss down."""
        self.wrong: list[tuple[OperatorBackward, list[Fault]]] = []
        self.derivatives: dict[Call, Derivative] = {}
        """For each call that float64 cannot vouch for: the user's own, and those that have no float64."""
        sums: Values = {}
        for step in replay.walk(replay.anchors, lambda call: FLOAT64, sums):
            self._judge(step)
        self.gradients = replay.totals(replay.by_name(sums))

    def _judge(self, step: OperatorBackward) -> None:
        call = step.call
        kernels = self.replay.kernels
        ends_net = not set(call.outputs).isdisjoint(self.replay.recording.heads)
        if call in kernels.without_float64:
            derivative = judge_kernel(kernels, step, ends_net)
            self.derivatives[call] = derivative
            # float64 tells a kernel that is wrong in one precision from one that is altered in all.
            is_wrong = derivative.cause and derivative.intent in (None, PASSES_ON)
            # Garbage from a backward pass reads as noise, so its slopes show nothing.
            is_erratic = any(each.blind and each.gap.error > ERRATIC for each in derivative.verdicts)
            if call.is_users and (is_wrong or is_erratic):
                kernels.suspected.add(call)
                self._compute_again(step)
        verdicts = judge_operator(kernels, step)
        faults = [each for each in verdicts if isinstance(each, Fault)]
        if faults and call not in self.derivatives and judge_formula(kernels, step).cause:
            derivative = judge_kernel(kernels, step, ends_net)
            if not derivative.cause:  # it is the reference that is wrong
                kernels.trusted.add(call)
                self.derivatives[call] = derivative
                self._compute_again(step)
                return
        self.verdicts[call] = verdicts
        if faults:
            self.wrong.append((step, faults))

    def faults(self, names: Collection[str]) -> dict[str, Fault]:
        """For each parameter behind a wrong operator, the fault that is nearest the loss."""
        found: dict[str, Fault] = {}
        for step, faults in self.wrong:
            for fault in passed_on(self.replay.recording, step.call, faults, names):
                found.setdefault(fault.parameter, fault)
        return found

    def _compute_again(self, step: OperatorBackward) -> None:
        """The walk goes on from these gradients."""
        results = self.replay.kernels.backward(step.call, step.inputs, step.incoming, list(step.gradients), FLOAT64)
        step.outputs, step.gradients = results


@dataclass(frozen=True)
class Replayed:
    """A backward pass with its replay, as the checks get it."""

    replay: Replay
    observed: Gradients
    """Training's gradients where a replay computes the same function, and a repeat's where it does not."""
    is_first: bool
    """Of the backward passes before one update."""

    @cached_property
    def audit(self) -> Audit:
        return Audit(self.replay)


def passed_on(recording: Recording, call: Call, verdicts: Iterable[Judged], names: Collection[str]) -> list[Judged]:
    """A call's verdicts, as those of the parameters behind it, the nearest first."""
    found: list[Judged] = []
    for verdict in verdicts:
        inputs = call.inputs if verdict.parameter.startswith(OUTPUT) else [call.inputs[int(verdict.parameter)]]
        behind = recording.behind(inputs)
        found += [replace(verdict, parameter=name) for name in recording.nearest_first if name in behind]
    return [each for each in found if each.parameter in names]


def weakest(recording: Recording, verdicts: Mapping[Call, Sequence[Compared]], names: Collection[str]) -> list[Passed]:
    """For each parameter, the weakest pass between it and the loss, in each precision. Each names its call."""
    passes = [(call, each) for call, own in verdicts.items() for each in own if isinstance(each, Passed)]
    found: dict[tuple[str, float, str], Passed] = {}
    for call, verdict in sorted(passes, key=lambda pair: (pair[1].allowance, pair[1].gap.error)):
        place = call.name + (f" ({shorten(call.site.location)})" if call.site.location else "")
        placed = replace(verdict, detail=", ".join(filter(None, [place, verdict.detail])))
        for each in passed_on(recording, call, [placed], names):
            found[each.parameter, each.unit, place if each.precision_loss else ""] = each
    return list(found.values())
