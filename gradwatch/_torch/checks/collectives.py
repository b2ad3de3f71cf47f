"""On rank 0: is the backward of each call that crosses ranks the derivative of its forward, summed over the ranks?"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from gradwatch._core.causes import Cause
from gradwatch._core.checks import Finding
from gradwatch._numerics.gap import Gap, Kind
from gradwatch._numerics.terms import Counting, Term, are_alike, counted, total
from gradwatch._numerics.tolerances import FLOOR, MARGIN, floor, kernel_floor
from gradwatch._numerics.verdict import Fault
from gradwatch._torch.distributed.crossings import Crossed, Unseen
from gradwatch._torch.distributed.job import Job

PATH = "applied"
Sides = Mapping[int, Crossed]
"""One call, by rank."""
_NOT_THE_DERIVATIVE = "summed over the ranks, its backward is not the derivative of its forward"
_NOT_SUMMED = (
    "ranks give it the same input and get other gradients for it, but its backward does not sum them. "
    "An all-reduce is missing"
)


@dataclass(frozen=True)
class WrongCall:
    names: list[str]
    cause: Cause
    gap: Gap
    rank: int
    factor: float | None = None
    """What it multiplies the gradient by, if that is the size of a group of ranks, or its inverse."""
    behind: Sequence[str] = ()
    """The parameters whose whole gradient has that factor."""

    def finding(self, culprit: Cause | None) -> Finding:
        gap = Gap(self.factor, 1.0, abs(self.factor - 1)) if self.factor else self.gap
        kind: Kind = "scale" if self.factor else "diverged"
        faults = [Fault(name, PATH, gap, allowance=FLOOR, kind=kind) for name in self.names]
        return Finding(faults, culprit or self.cause)


def by_call(job: Job, crossed: Sequence[Mapping[Hashable, Crossed]]) -> tuple[list[Sides], list[Crossed]]:
    """From the loss backwards; and those that only some of a stage's ranks have measured."""
    calls = defaultdict[Hashable, dict[int, Crossed]](dict)
    for rank in sorted(range(len(crossed)), key=job.stages.__getitem__):
        for key, side in crossed[rank].items():
            calls[job.stages[rank], key][rank] = side
    whole: list[Sides] = []
    partial = []
    for sides in calls.values():
        rank, side = next(iter(sides.items()))
        if len(sides) == job.stages.count(job.stages[rank]):
            whole.append(sides)
        elif side.is_required:
            partial.append(side)
    return whole, partial


def wrong_calls(job: Job, calls: Sequence[Sides], counting: Counting) -> Iterator[WrongCall]:
    for sides in calls:
        rank, first = next(iter(sides.items()))
        if not any(each.communicates for each in sides.values()):
            continue
        entering, size = _total(job, {rank: each.entering for rank, each in sides.items()}, counting)
        leaving, other_size = _total(job, {rank: each.leaving for rank, each in sides.items()}, counting)
        rounding = MARGIN * math.hypot(*(each.rounding for each in sides.values()))
        allowed = max(kernel_floor(first.unit) * max(size, other_size), rounding)
        if not abs(leaving - entering) > allowed:  # a NaN is the sentinel's business
            continue
        factors = (each for group in job.divisors[1:] for each in (group, 1 / group))
        factor = min(factors, key=lambda each: abs(leaving - each * entering))
        cause = replace(first.cause, details=(_NOT_THE_DERIVATIVE, *first.cause.details))
        wrong = WrongCall(first.names, cause, Gap(math.nan, max(size, other_size), abs(leaving - entering)), rank)
        if abs(leaving - factor * entering) <= allowed / 2:
            wrong = replace(wrong, factor=factor, behind=first.behind)
        yield wrong


def _total(job: Job, by_rank: Mapping[int, Mapping[int, Term]], counting: Counting) -> tuple[float, float]:
    terms = []
    for index in {index for each in by_rank.values() for index in each}:
        terms += counted((job.placed(rank, each[index]) for rank, each in by_rank.items() if index in each), counting)
    if not terms:
        return 0.0, 0.0
    slopes, size = total(terms)
    return float(slopes[0]), size


def wrong_unseen(job: Job, unseen: Sequence[Mapping[Hashable, Unseen]], counting: Counting) -> Iterator[WrongCall]:
    """The identity is the right backward only among ranks that compute one loss, and then by one convention."""
    found = {key: (rank, each) for rank, own in reversed(list(enumerate(unseen))) for key, each in own.items()}
    for rank, each in found.values():
        shares_loss = job.losses.count(job.losses[rank]) > 1
        if not shares_loss or each.averages == (counting is Counting.ONCE):
            factor = 1 / job.repeats[0] if job.repeats[0] > 1 and not each.averages else None
            yield WrongCall(each.names, each.cause, Gap(math.nan, math.nan, math.nan), rank, factor)


def missing_reduction(job: Job, calls: Sequence[Sides]) -> Cause | None:
    """The last Function that is given one tensor on several ranks, and leaves its gradients unlike."""
    for sides in calls:
        first = next(iter(sides.values()))
        pairs = zip(first.entering.values(), first.leaving.values(), strict=False)
        is_identity = len(first.leaving) == 1 and any(one.is_copy_of(other) for one, other in pairs)
        for index in first.leaving if is_identity else first.bare_inputs:
            terms = [job.placed(rank, each.leaving[index]) for rank, each in sides.items() if index in each.leaving]
            twins = [each for each in terms if each.place == terms[0].place]
            twins = [each for each in twins if are_alike(each.marks[1], terms[0].marks[1])]
            if len(counted(twins, Counting.ONCE)) > 1 and not first.is_required:
                return replace(first.cause, details=(_NOT_SUMMED, *first.cause.details), deliberate=False)
    return None


def wrong_handovers(job: Job) -> Iterator[tuple[int, Finding]]:
    """Each stage of a pipeline must go on from the gradient that the next has computed for its output."""
    for rank, received, sent, names in job.handovers:
        options = [total([each]) for each in sent.values()]
        options.append(total(counted(sent.values(), Counting.ONCE)))  # several stages may use it
        gaps = [(Gap.between(np.array(received.slopes), slopes), size) for slopes, size in options]
        if all(gap.distance / 2 > floor(job.unit) * size for gap, size in gaps):
            detail = f"this stage went on from another gradient than rank {min(sent)} had computed for its output"
            faults = [Fault(name, PATH, gaps[0][0], allowance=floor(job.unit), kind=gaps[0][0].kind) for name in names]
            yield rank, Finding(faults, Cause("the pipeline's send and receive", details=(detail,)))
