"""Compares the gradients of torch's own operators with those on another path: float64, or native kernels."""

import math
from collections.abc import Collection, Iterable
from dataclasses import replace

from gradwatch._core.causes import Cause
from gradwatch._core.checks import Finding, Request, Result
from gradwatch._core.errors import NotCheckable, attempt
from gradwatch._numerics.tolerances import floor
from gradwatch._numerics.verdict import Explained, Verdict, confirm, is_suspect, screen, with_sample
from gradwatch._torch.localize.causes import gap_behind, in_model_order, renamed, result_of
from gradwatch._torch.localize.operator import Judged, judge_backward, judge_forward, judge_slopes
from gradwatch._torch.recording import Call, Edge, Kind, Node, Recording
from gradwatch._torch.replay.paths import Path
from gradwatch._torch.replay.step import REPLAYED, StepProgram
from gradwatch._torch.replay.trial import ReplayTrial

_OVERWRITTEN = "its values were overwritten before they could be kept."
_BETWEEN_OPERATORS = "each operator is right on its own, so the gradient changes between two of them"


class ReferenceCheck:
    def __init__(self, name: str, path: Path) -> None:
        self._name, self._path, self._explained = name, path, Explained()

    def run(self, recording: Recording, request: Request) -> Result:
        result = Result()
        for node in recording.nodes:
            if node.kind is Kind.UNRECORDED:
                result.add(gap_behind(recording, node, node.name or ""))
        if recording.complete:
            result.add(self._whole_pass(recording, request.names))
        for call in () if recording.complete else recording.calls_of(Kind.OPERATOR):
            result.add(self._alone(recording, call, request.names))
        return result

    def _alone(self, recording: Recording, call: Call, names: Collection[str]) -> Result:
        try:
            judged = attempt(lambda: self._judge(recording, call)) or judge_slopes(call)
        except NotCheckable as error:
            return gap_behind(recording, call.node, str(error), self._name)
        if judged.strayed:
            forward = attempt(lambda: judge_forward(call, self._name, self._path))
            judged = forward if forward and forward.faults else judged
        return result_of(recording, call, names, judged.verdicts, judged.cause)

    def _judge(self, recording: Recording, call: Call) -> Judged:
        return judge_backward(call, self._name, self._path, Explained(), recording)

    def _whole_pass(self, recording: Recording, names: Collection[str]) -> Result:
        program = StepProgram(recording, recording.bits(names, others=True))
        trial = ReplayTrial(self._name, program, self._path, program.live)
        screened = [each for each in screen(trial, list(program.edges), self._explained) if each.kind is None]
        for index, each in enumerate(screened):
            if each.allowance == floor(trial.unit):
                screened[index] = replace(each, allowance=floor(program.unit_of(each.parameter)))
        search = _Search(recording, program, screened, names)
        # Confirming one operator is far cheaper than confirming the pass, so the likely ones are tried first.
        self._localize(search, trial, search.candidates(likely=True))
        search.verdicts = {v.parameter: v for v in confirm(trial, list(search.verdicts.values()), self._explained)}
        search.open = {key for key, verdict in search.verdicts.items() if verdict.kind and key not in search.blamed}
        self._localize(search, trial, search.candidates(likely=False))
        search.blame(search.open, Cause(details=(_BETWEEN_OPERATORS,)))
        result = Result(search.named(search.verdicts.values(), spreads=False), search.findings)
        result.covered = {verdict.parameter for verdict in result.verdicts} if self._path.dtype else set()
        for call in program.strayed:
            if (judged := attempt(lambda: judge_forward(call, self._name, self._path))) and judged.faults:  # noqa: B023
                result.add(result_of(recording, call, names, judged.verdicts, judged.cause))
        for call in filter(lambda call: call.incoming, program.refused):
            alone = self._alone(recording, call, names)
            alone.covered = {verdict.parameter for verdict in alone.verdicts} if self._path.dtype else set()
            result.add(alone)
        for node in program.nodes:
            if node.kind in REPLAYED and node not in recording.call_of and recording.live[node].reached:
                result.add(gap_behind(recording, node, _OVERWRITTEN))
        return result

    def _localize(self, search: "_Search", trial: ReplayTrial, candidates: Iterable[Call]) -> None:
        for call in candidates:
            judged = attempt(lambda: self._judge(search.recording, call))  # noqa: B023
            if judged and judged.cause and judged.faults:
                fault = judged.faults[0]
                keys = search.reached(call.node.sources[int(each.parameter)] for each in judged.faults)
                for key in keys:
                    verdict = search.verdicts[key]
                    if verdict.kind is None:
                        verdict = verdict.as_fault(fault.noise, None, fault.persistent)
                    verdict = replace(verdict, persistent=fault.persistent)
                    search.verdicts[key] = with_sample(verdict, trial.observed, trial.reference)
                search.blame(keys, judged.cause)


class _Search:
    """Which operators can explain the gradients that disagree. Each compared gradient has one bit."""

    def __init__(self, recording: Recording, program: StepProgram, screened: list[Verdict], names: Collection[str]):
        self.recording, self._program, self._names = recording, program, names
        self.verdicts = {verdict.parameter: verdict for verdict in screened}
        self.open = {verdict.parameter for verdict in screened if is_suspect(verdict)}
        self.blamed: set[str] = set()
        self.findings: list[Finding] = []
        self._tried: set[Node] = set()
        self._bits = {key: 1 << index for index, key in enumerate(self.verdicts)} if self.open else {}
        self._at = {program.edges[key]: bit for key, bit in self._bits.items()}
        self._reach: dict[Node, int] = {}
        for node in program.calls if self.open else ():
            self._reach[node] = self._bits_of(node.sources)

    def _bits_of(self, edges: Iterable[Edge | None]) -> int:
        bits = 0
        for edge in filter(None, edges):
            bits |= self._at.get(edge) or self._reach.get(edge[0], 0)
        return bits

    def reached(self, edges: Iterable[Edge | None]) -> set[str]:
        bits = self._bits_of(edges)
        return {key for key in self.open if self._bits[key] & bits}

    def candidates(self, likely: bool) -> Iterable[Call]:
        """From the loss backwards. Behind a `likely` one, no gradient is right."""
        if not self.open:
            return
        agreeing = (key for key, v in self.verdicts.items() if key not in self.open and not (v.blind or v.negligible))
        right, count, wrong = sum(map(self._bits.__getitem__, agreeing)) if likely else 0, 0, 0
        for node, call in reversed(self._program.calls.items()):
            if count != len(self.open):
                count, wrong = len(self.open), sum(map(self._bits.__getitem__, self.open))
            behind = [self._bits_of([source]) for source in node.sources]
            if node not in self._tried and call.incoming and any(bits & wrong and not bits & right for bits in behind):
                self._tried.add(node)
                yield call

    def blame(self, keys: set[str], cause: Cause) -> None:
        faults = self.named([self.verdicts[key] for key in self.verdicts if key in keys], spreads=True)
        self.findings += [Finding(in_model_order(self.recording, faults), cause)] if faults else []
        self.blamed |= keys
        self.open = self.open - keys
        for key in keys if cause.deliberate else ():
            self.verdicts[key] = replace(self.verdicts[key], kind=None).as_rounding(noise=math.nan)

    def named(self, verdicts: Iterable[Verdict], spreads: bool) -> list[Verdict]:
        """A gradient that was compared on its way, as before a kernel, is named after the parameters behind it."""
        named = []
        for verdict in verdicts:
            if verdict.parameter in self._names:
                named.append(verdict)
            elif verdict.kind or spreads:
                named += renamed(
                    [verdict], {verdict.parameter: self.recording.nearest(self._program.edges[verdict.parameter])}
                )
        return named
