"""On rank 0: ranks that hold the same weight must apply the same gradient to it, and keep it the same."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from gradwatch._core.causes import Cause
from gradwatch._core.checks import Finding, unmeasured
from gradwatch._numerics.tolerances import FLOAT32_UNIT, FLOOR_16_BIT
from gradwatch._torch.checks.applied import NEGLIGIBLE
from gradwatch._torch.distributed.digests import Digests, Numbers, Replica
from gradwatch._torch.distributed.job import Job, Weight

PATH = "reduction"
EXACT = 1e-3  # after an all-reduce; where each rank computes the same thing for itself, rounding differs
LOOSE = 4 * FLOOR_16_BIT
_UNREDUCED = Cause(
    "all_reduce",
    details=(
        "ranks with the same weights must agree after the reduction. Look for a call of the module inside the wrapper, "
        "no_sync, a missing all-reduce, communication hooks and edits of .grad",
    ),
)
_DRIFTED = Cause(
    "the broadcast of the weights",
    details=("its replicas have drifted apart. Each rank must take the same update, or get its result from the owner",),
)


class ReplicasCheck:
    def __init__(self) -> None:
        self._unreduced: set[Weight] = set()
        """Without a wrapper: weights that were equal on all ranks, and whose gradients were not."""
        self._blamed: set[str] = set()
        """Their drift is no news."""

    @property
    def has_blamed(self) -> bool:
        return bool(self._blamed)

    def run(
        self, job: Job, ranks: Sequence[Digests], culprit: Cause | None, communicates: bool
    ) -> list[tuple[int, Finding]]:
        """Each with the rank at fault. `culprit` is a call that should have summed the gradients."""
        copies = defaultdict[Weight, dict[int, Replica]](dict)
        for rank, digests in enumerate(ranks):
            for name, replica in digests.replicas.items():
                copies[job.weight(rank, name)][rank] = replica
        # Ranks that compute one loss together have no experts or local updates of their own.
        must_agree = ranks[0].has_ddp or ranks[0].is_sharded or (communicates and job.repeats[0] > 1)
        findings = list(self._gradients(job, ranks, copies, culprit, must_agree))
        self._blamed.update(fault.parameter for _, finding in findings for fault in finding.faults)
        return [*findings, *self._weights(job, copies)]

    def _gradients(
        self,
        job: Job,
        ranks: Sequence[Digests],
        copies: Mapping[Weight, dict[int, Replica]],
        culprit: Cause | None,
        must_agree: bool,
    ) -> Iterator[tuple[int, Finding]]:
        sizes = [float(np.linalg.norm(each.gradient)) for each in ranks[0].replicas.values() if each.gradient]
        least = NEGLIGIBLE * float(np.median(sizes or [0]))
        dissent = defaultdict[int, list[Weight]](list)
        agreed = 0
        drifted = []
        for weight, by_rank in copies.items():
            groups = defaultdict[Hashable, dict[int, Numbers]](dict)
            # Under DDP they are replicas even once they have drifted apart.
            is_exact = ranks[0].has_ddp and all(each.group is not None for each in by_rank.values())
            for rank, replica in by_rank.items():
                if replica.gradient:
                    groups[replica.shard, is_exact or replica.weight][rank] = replica.gradient
            if weight in self._unreduced and len(groups) > 1:
                drifted.append(weight.name)
            for group in groups.values():
                odd = _odd_ones(group, EXACT if is_exact else LOOSE, least, _hint(job, weight.name, group))
                agreed += len(group) > 1 and not odd and bool(np.linalg.norm(next(iter(group.values()))) > least)
                for rank in odd:
                    dissent[rank].append(weight)
        self._unreduced = {weight for weights in dissent.values() for weight in weights}
        is_tied = not self._unreduced.isdisjoint(job.ties.values())
        if must_agree or is_tied or agreed > len(self._unreduced):
            self._unreduced = set()
            for rank, weights in dissent.items():
                faults = unmeasured((each.name for each in weights), "diverged", PATH)
                yield rank, Finding(faults, culprit or _UNREDUCED)
        elif drifted:  # the optimizer may do the reduction itself, so the weights must show it
            # Local SGD means them all to differ.
            yield 0, Finding(unmeasured(drifted, "diverged", PATH), replace(_UNREDUCED, deliberate=not agreed))

    def _weights(self, job: Job, copies: Mapping[Weight, dict[int, Replica]]) -> Iterator[tuple[int, Finding]]:
        tolerance = FLOOR_16_BIT if job.unit > FLOAT32_UNIT else EXACT
        dissent = defaultdict[int, list[str]](list)
        for weight, by_rank in copies.items():
            groups = defaultdict[Hashable, dict[int, Numbers]](dict)
            for rank, replica in by_rank.items():
                if replica.group is not None and weight.name not in self._blamed:
                    groups[replica.group, replica.shard][rank] = replica.weight
            for group in groups.values():
                for rank in _odd_ones(group, tolerance, 0.0, next(iter(group.values()))):
                    dissent[rank].append(weight.name)
        for rank, names in dissent.items():
            yield rank, Finding(unmeasured(names, "diverged", "weights"), _DRIFTED)


def _hint(job: Job, name: str, group: Mapping[int, Numbers]) -> Numbers:
    """Of two ranks that disagree, the one whose gradient points along the ranks' own is taken to be right."""
    if len(group) != 2:
        return next(iter(group.values()))

    def alignment(rank: int) -> float:
        applied = job.ranks[rank].applied.get(name)
        own = [local.term.slopes for other in group if (local := job.ranks[other].local.get(name))]
        return -float(np.linalg.norm(np.mean(own, 0) - applied[0].term.slopes)) if applied and own else 0.0

    return group[max(group, key=alignment)]


def _odd_ones(group: Mapping[int, Numbers], tolerance: float, least: float, hint: Numbers) -> list[int]:
    """The majority is taken to be right, or else the `hint`."""
    votes = Counter(group.values())
    if len(votes) == 1:
        return []
    size = float(np.linalg.norm(list(votes), axis=1).max())
    if not size > least or not np.isfinite(size):
        return []
    right = max(votes, key=lambda value: (votes[value], value == hint))
    return [rank for rank, value in group.items() if np.linalg.norm(np.subtract(value, right)) > tolerance * size]
