"""Judges the digests of all ranks, on rank 0: replicas, the reduce-scatter, collectives in the loss, and clipping."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from gradwatch._core.causes import Cause
from gradwatch._core.checks import Finding, Result, unmeasured
from gradwatch._core.records import Notice
from gradwatch._numerics.gap import Gap
from gradwatch._numerics.tolerances import FLOOR, FLOOR_16_BIT
from gradwatch._numerics.verdict import Fault
from gradwatch._torch.distributed.digests import Digests, Replica

PATH = "reduction"
EXACT = 1e-3  # after an all-reduce; where each rank computes the same thing for itself, rounding differs
LOOSE = 4 * FLOOR_16_BIT
NEGLIGIBLE = 1e-3  # of the typical gradient: what is zero in truth holds only rounding
_ADVICE = (
    "ranks with the same weights must agree after the reduction. Look for a call of the module inside the wrapper, "
    "no_sync, a missing all-reduce, communication hooks and edits of .grad"
)


class RanksCheck:
    def __init__(self) -> None:
        self._unreduced: set[str] = set()
        """Without a wrapper: parameters that were equal on all ranks, and whose gradients were not."""

    def run(self, ranks: Sequence[Digests]) -> dict[int, Result]:
        """By the rank that is at fault."""
        results = defaultdict[int, Result](Result)
        for rank, finding in self._replicas(ranks):
            results[rank].findings.append(finding)
        results[0].findings += [*_reduce_scatter(ranks), *_collectives(ranks)]
        results[0].notices += _clipping(ranks)
        return results

    def _replicas(self, ranks: Sequence[Digests]) -> Iterator[tuple[int, Finding]]:
        sizes = [float(np.linalg.norm(each.gradient)) for each in ranks[0].replicas.values()]
        least, tolerance = NEGLIGIBLE * float(np.median(sizes or [0])), EXACT if ranks[0].exact else LOOSE
        dissent, agreed, drifted = defaultdict[int, list[str]](list), 0, []
        for name in dict.fromkeys(name for rank in ranks for name in rank.replicas):
            groups = defaultdict[Hashable, dict[int, Replica]](dict)
            for rank, digests in enumerate(ranks):
                if replica := digests.replicas.get(name):
                    # Under DDP they are replicas even once they have drifted apart.
                    groups[replica.shard, ranks[0].exact or tuple(replica.weight)][rank] = replica
            drifted += [name] if name in self._unreduced and len(groups) > 1 else []
            for group in (group for group in groups.values() if len(group) > 1):
                odd = _odd_ones(group, tolerance, least)
                agreed += not odd and bool(np.linalg.norm(next(iter(group.values())).gradient) > least)
                for rank in odd:
                    dissent[rank].append(name)
        self._unreduced = set()
        if ranks[0].must_agree or agreed > len({name for names in dissent.values() for name in names}):
            for rank, names in dissent.items():
                yield rank, Finding(unmeasured(names, "diverged", PATH), Cause("all_reduce", details=(_ADVICE,)))
            return
        # The optimizer may do the reduction itself, so the weights must show it. Local SGD means them to differ.
        self._unreduced = {name for names in dissent.values() for name in names}
        if drifted:
            cause = Cause("all_reduce", details=(_ADVICE,), deliberate=not agreed)
            yield 0, Finding(unmeasured(drifted, "diverged", PATH), cause)


def _odd_ones(group: dict[int, Replica], tolerance: float, least: float) -> list[int]:
    """The majority is taken to be right, or else the rank nearest to the mean of the local gradients."""
    values = np.array([each.gradient for each in group.values()])
    allowed = tolerance * float(np.linalg.norm(values, axis=1).max())
    if (
        not np.isfinite(values).all()
        or allowed <= tolerance * least
        or np.linalg.norm(np.ptp(values, axis=0)) <= allowed
    ):
        return []
    mean = np.mean([each.local or each.gradient for each in group.values()], axis=0)
    votes = Counter(map(tuple, values))
    right = max(values, key=lambda value: (votes[tuple(value)], value @ mean > 0, -np.linalg.norm(value - mean)))
    return [rank for rank, value in zip(group, values, strict=True) if np.linalg.norm(value - right) > allowed]


def _reduce_scatter(ranks: Sequence[Digests]) -> Iterator[Finding]:
    """The shards' digests must add up to those of the local gradients, times a factor common to all parameters."""
    sums = {}
    for name in ranks[0].replicas:
        parts = [rank.replicas.get(name) for rank in ranks]
        if all(part and part.local and part.reduced for part in parts):
            local, reduced = (np.array([getattr(part, side) for part in parts]) for side in ("local", "reduced"))
            if np.isfinite(local).all() and np.isfinite(reduced).all() and local.sum(0).any():
                sums[name] = reduced.sum(0), local.sum(0), float(np.linalg.norm(local))
    factor = float(np.median([ours @ theirs / (theirs @ theirs) for ours, theirs, _ in sums.values()] or [1]))
    least = NEGLIGIBLE * float(np.median([size for *_, size in sums.values()] or [0]))
    faults = []
    for name, (ours, theirs, size) in sums.items():
        gap = Gap.between(ours, abs(factor) * theirs)
        if gap.distance > LOOSE * abs(factor) * max(size, least) or not factor:
            faults.append(Fault(name, "the ranks' own gradients", gap, allowance=FLOOR))
    if faults:
        yield Finding(
            faults, Cause("reduce_scatter", details=("the shards are not those of the ranks' mean gradient",))
        )


def _collectives(ranks: Sequence[Digests]) -> Iterator[Finding]:
    """A factor of a group's size, or its inverse, is a convention: all ranks compute one loss, or sum for a mean."""
    sizes = [size for size in range(1, len(ranks) + 1) if len(ranks) % size == 0]
    for key, first in ranks[0].collectives.items():
        parts = [rank.collectives[key] for rank in ranks if key in rank.collectives]
        ours, theirs = np.sum([part.of_inputs for part in parts], 0), np.sum([part.of_outputs for part in parts], 0)
        rounding = 10 * sum(part.magnitude for part in parts)
        if len(parts) < len(ranks) or not np.isfinite(ours + theirs).all():
            continue
        gaps = [(Gap.between(ours, theirs * factor), factor) for size in sizes for factor in (size, 1 / size)]
        if all(gap.distance > max(2 * FLOOR_16_BIT * gap.reference_norm, rounding * max(f, 1)) for gap, f in gaps):
            fault = Fault("", "finite_difference", gaps[0][0], allowance=FLOOR, persistent=True)
            yield Finding([replace(fault, parameter=name) for name in first.names], first.cause)


def _clipping(ranks: Sequence[Digests]) -> list[Notice]:
    factors = [rank.clipping for rank in ranks if rank.clipping]
    if not factors or max(factors) <= (1 + FLOOR_16_BIT) * min(factors):
        return []
    text = (
        f"ranks multiplied their shards of one gradient by different factors, from {min(factors):.3g} to "
        f"{max(factors):.3g}. Clip by the whole gradient's norm: give clip_grad_norm_ the DTensors, not shards."
    )
    return [Notice(text, "clipping", ranks[0].replicas, key="clipping across ranks")]
