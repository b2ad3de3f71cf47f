"""Takes operators in turn, a few at each check, and turns what the worker finds into verdicts."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import nn

from gradwatch.examination import Examination
from gradwatch.gap import Gap
from gradwatch.pytorch.examine import examine
from gradwatch.pytorch.localise import disagreement, nonfinite
from gradwatch.pytorch.operators import worker
from gradwatch.pytorch.operators.probe import Probe
from gradwatch.pytorch.operators.sampler import Allowance, Sample, Sampler
from gradwatch.pytorch.routes import FLOAT64, FUSED_DROPOUT, TRAINING, Route, rounding_unit
from gradwatch.pytorch.sentinel import local_part
from gradwatch.pytorch.sites import parameters_by_name
from gradwatch.pytorch.snapshot import Snapshot, size_of
from gradwatch.pytorch.trials import Reference, ReplayTrial, Subject, in_float64
from gradwatch.records import list_names
from gradwatch.verdict import FLOAT32_UNIT, PRECISION_LOSS_LIMIT, Explained, Verdict, floor, judge

SHARE_OF_MEMORY = 0.03  # of weights, gradients and activations; with the queue and float64, under 15% in all
LEAST_BYTES = 2**22
MOST_BYTES = 2**28
QUEUED_STEPS = 2


@dataclass(frozen=True)
class _Job:
    examination: Examination
    samples: list[Sample]
    screened: "Future[worker.Screened]"


class Rotation:
    def __init__(
        self,
        model: nn.Module,
        timing: Callable[[], AbstractContextManager[object]] = nullcontext,
        distributed: bool = False,
    ) -> None:
        self.dropped = 0
        self.rounds = 0
        self._model, self._timing, self._distributed = model, timing, distributed
        self._next_place = self._places = self._activation_bytes = self._turns = 0
        self._checked: set[int] = set()
        self._ineligible: set[int] = set()
        self._parameters_in_view = 1.0
        self._explained: defaultdict[int, Explained] = defaultdict(Explained)
        self._jobs: deque[_Job] = deque()
        self._pool = ThreadPoolExecutor(1, "gradwatch")

    @property
    def pending(self) -> bool:
        return bool(self._jobs)

    @property
    def coverage(self) -> float:
        """The share of operators that have been checked so far."""
        wanted = set(range(self._places)) - self._ineligible
        return self._parameters_in_view * len(self._checked & wanted) / len(wanted) if wanted else 0.0

    def probe(self, chosen: Sequence[str]) -> Probe | None:
        """None while the worker is behind: training never waits for it."""
        if sum(not job.screened.done() for job in self._jobs) >= QUEUED_STEPS:
            self.dropped += 1
            return None
        self._turns += 1
        held = 2 * sum(size_of(local_part(each)) for each in self._model.parameters()) + self._activation_bytes
        budget = min(max(SHARE_OF_MEMORY * held, LEAST_BYTES), MOST_BYTES)
        allowance = Allowance(self._next_place, budget, numbers_each=int(budget) // 128)
        sampler = Sampler(self._model, frozenset(chosen), allowance, self._turns, self._timing)
        return Probe(self._model, sampler, self._timing, self._distributed)

    def submit(self, probe: Probe, examination: Examination, later: Examination) -> None:
        """What must run on the device goes into `examination` now; the rest comes back in `later`, from `finished`."""
        probe.sampler.close()
        survey = probe.sampler.survey
        self._next_place, self._places = survey.next_place, survey.places
        self.rounds += not survey.next_place
        self._activation_bytes = survey.activation_bytes
        self._ineligible |= survey.ineligible
        self._note_gaps(probe, examination)
        if block := probe.block:
            names, examination.names = examination.names, [n for n in examination.names if n in block.parameters]
            if examination.names:
                examine(examination, self._model, block.parameters, block.recorder.window)
                self._checked.update([block.place] * (examination.coverage > 0))
            else:
                self._ineligible.add(block.place)
            examination.names = names
        self._ineligible.update(sample.place for sample in probe.sampler.samples if not sample.call.incoming)
        samples = [sample for sample in reversed(probe.sampler.samples) if sample.call.incoming]
        if any(sample.differentiated for sample in samples):
            examination.skip(
                "operators whose derivative is part of the loss cannot be checked alone. Try scope='step'."
            )
        for sample in samples if probe.sampler.restricted else ():
            sample.affected = {leaf: names for leaf, names in sample.affected.items() if leaf in sample.call.outgoing}
        samples = [sample for sample in samples if sample.affected and not sample.differentiated]
        for sample in samples:
            if not worker.can_screen(sample):
                self._confirm(sample, examination)
        if samples := list(filter(worker.can_screen, samples)):
            self._jobs.append(_Job(later, samples, self._pool.submit(worker.screen, samples)))

    def _note_gaps(self, probe: Probe, examination: Examination) -> None:
        survey = probe.sampler.survey
        parameters = {name: p for name, p in parameters_by_name(self._model).items() if name in examination.names}
        unseen = [name for name, each in parameters.items() if each.grad is not None and name not in survey.parameters]
        self._parameters_in_view = 1 - len(unseen) / max(len(parameters), 1)
        if unseen:
            where = "after a compiled function" if probe.cut_short else "inside reentrant checkpointing or TorchScript"
            examination.skip(f"operators cannot be sampled {where}. Try scope='step'.", parameters=unseen)
        if survey.too_large:
            examination.skip(
                f"{list_names(sorted(survey.too_large))} is too large to copy, and cannot be cut into rows."
            )
        if probe.sampler.failure:
            with examination.attempt():
                raise probe.sampler.failure

    def finished(self, wait: bool) -> Iterator[tuple[Examination, float]]:
        """Each examination that the worker is done with, and the seconds for which it took the CPU from training."""
        while self._jobs and (wait or self._jobs[0].screened.done()):
            job = self._jobs.popleft()
            screened = job.screened.result()
            for sample, gaps in zip(job.samples, screened.gaps, strict=True):
                self._review(sample, gaps, job.examination)
            yield job.examination, screened.seconds * job.samples[0].call.inputs[0].is_cpu

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        self._jobs.clear()

    def _review(self, sample: Sample, gaps: dict[str, Gap] | None, examination: Examination) -> None:
        allowed = floor(_unit(sample))
        if gaps is None or not all(gap.error <= allowed for gap in gaps.values()):
            self._confirm(sample, examination)
            return
        self._checked.add(sample.place)
        path = _path(sample)
        examination.verdicts += _named(
            [Verdict(leaf, path, gap, gap.error, allowed) for leaf, gap in gaps.items()], sample
        )

    def _confirm(self, sample: Sample, examination: Examination) -> None:
        call, path = sample.call, _path(sample)
        if not nonfinite.finite([*call.incoming.values(), *call.outgoing.values()]):
            return  # the sentinel's business
        with examination.attempt(f"{path} in {call.name}"):
            if call.custom:
                call.shelter = partial(Snapshot([call.arguments]).installed, lambda _, saved: saved.clone())
            # A piece draws another dropout mask than the whole did.
            subject = Subject(call, live=None if sample.random and not sample.whole else call.outgoing)
            if subject.tape.draws.hidden:
                subject = Subject(call, replace(TRAINING, muted=FUSED_DROPOUT))
            trial = _best_trial(path, subject, call.hand_written)
            verdicts = judge(trial, list(sample.affected), self._explained[sample.place])
            verdicts = [verdict for each in verdicts if (verdict := _allowing_for_the_cut(each, sample, trial.unit))]
            self._checked.update([sample.place] * (trial.path != "native" and not all(v.blind for v in verdicts)))
            examination.verdicts += _named(verdicts, sample)
            if faults := [verdict for verdict in verdicts if verdict.kind]:
                examination.blame(_named(faults, sample), disagreement.describe(call, trial, faults[0].parameter, path))


def _path(sample: Sample) -> str:
    return "float64" if sample.call.inputs[0].is_cpu or sample.call.hand_written else "cpu"


def _unit(sample: Sample) -> float:
    tensors = [each for each in sample.call.incoming.values() if each.is_floating_point()]
    return max((rounding_unit(each.dtype, each.device) for each in tensors), default=FLOAT32_UNIT)


def _best_trial(path: str, subject: Subject, hand_written: bool) -> ReplayTrial:
    """A kernel that exists only on the GPU is compared there, and one without float64 in float32."""
    references: list[tuple[str, Reference]] = [("float64", in_float64)]
    if path == "cpu":
        references.insert(0, ("cpu", lambda each: each.follow(replace(FLOAT64, cpu=True))))
    for name, reference in references:
        try:
            return ReplayTrial(name, subject, reference)
        except Exception:
            if name == "float64" and subject.unit <= FLOAT32_UNIT:
                raise
    return ReplayTrial("native", subject, lambda each: each.follow(Route(torch.float32, native=True)))


def _allowing_for_the_cut(verdict: Verdict, sample: Sample, unit: float) -> Verdict | None:
    """A repeat of a piece, or of a function with state of its own, need not give what the live call gave."""
    if verdict.persistent is not False or (sample.whole and not sample.call.hand_written):
        return verdict
    if sample.call.hand_written or (unit > FLOAT32_UNIT and verdict.gap.error < PRECISION_LOSS_LIMIT):
        return None
    return replace(verdict, persistent=None)


def _named(verdicts: Sequence[Verdict], sample: Sample) -> list[Verdict]:
    return [replace(verdict, parameter=name) for verdict in verdicts for name in sample.affected[verdict.parameter]]
