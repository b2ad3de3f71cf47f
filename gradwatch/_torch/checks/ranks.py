"""Judges the digests of all ranks, on rank 0."""

from collections import defaultdict
from collections.abc import Sequence

from gradwatch._core.causes import shorten
from gradwatch._core.checks import Result
from gradwatch._core.records import Notice
from gradwatch._numerics.terms import Counting
from gradwatch._numerics.tolerances import FLOOR_16_BIT
from gradwatch._torch.checks import collectives
from gradwatch._torch.checks.applied import AppliedCheck
from gradwatch._torch.checks.collectives import WrongCall
from gradwatch._torch.checks.replicas import ReplicasCheck
from gradwatch._torch.distributed.crossings import Crossed
from gradwatch._torch.distributed.digests import Digests
from gradwatch._torch.distributed.job import Job


class RanksCheck:
    def __init__(self) -> None:
        self._replicas = ReplicasCheck()
        self._applied = AppliedCheck()
        self._wrong_calls: dict[Counting, list[WrongCall]] = {}
        """From the last update that had any calls: a step's second optimizer applies the same backward pass."""
        self._communicates = False

    def run(self, ranks: Sequence[Digests]) -> dict[int, Result]:
        """By the rank that is at fault."""
        results = defaultdict[int, Result](Result)
        job = Job([each.gradients for each in ranks])
        calls, partial = collectives.by_call(job, [each.crossed for each in ranks])
        unseen = [each.unseen for each in ranks]
        has_calls = bool(calls) or any(unseen)
        if has_calls:
            self._communicates |= any(unseen) or any(each.communicates for call in calls for each in call.values())
            self._wrong_calls = {
                counting: [
                    *collectives.wrong_calls(job, calls, counting),
                    *collectives.wrong_unseen(job, unseen, counting),
                ]
                for counting in Counting
            }
        missing = collectives.missing_reduction(job, calls)
        blamed: set[str] = set()
        unlike = self._replicas.run(job, ranks, missing, self._communicates)
        for rank, finding in (*unlike, *collectives.wrong_handovers(job)):
            results[rank].findings.append(finding)
            blamed.update(fault.parameter for fault in finding.faults)
        if self._communicates and self._replicas.has_blamed:
            return results  # the ranks no longer compute parts of one function, so all else would follow from that
        result, wrong = self._applied.run(job, self._wrong_calls, self._communicates or bool(job.handovers), blamed)
        results[0].add(result)
        if wrong and has_calls:  # those further from the loss may only have been given a wrong gradient
            first = min(wrong, key=lambda call: call.cause.deliberate)
            results[first.rank].findings.append(first.finding(None if first.factor else missing))
        results[0].notices += [*map(_not_on_all_ranks, partial), *_clipping(job, ranks)]
        if job.handovers or _applies_shards(ranks[0]):
            results[0].examined["whole_norm"] = "the curve grad_norm shows only rank 0's part"
        return results


def _applies_shards(rank: Digests) -> bool:
    """Under ZeRO, a backward pass gives the whole gradient, and the optimizer gets a part of it."""
    gradients = rank.gradients
    pairs = [(applied, gradients.local.get(name)) for name, (applied, _) in gradients.applied.items()]
    return rank.is_sharded or any(local and applied.numel < local.numel for applied, local in pairs)


def _not_on_all_ranks(side: Crossed) -> Notice:
    place = f"{side.cause.operation} ({shorten(side.cause.location or '')})"
    text = (
        f"{place} communicates, and was not checked: only some of the ranks run it at that line, or could measure it."
    )
    return Notice(text, "unchecked", side.names, key=f"not on all ranks {place}")


def _clipping(job: Job, ranks: Sequence[Digests]) -> list[Notice]:
    factors = [each.factor for each in job.ranks if each.factor]
    is_one_model = ranks[0].is_sharded or bool(job.handovers)
    if not (is_one_model and factors) or max(factors) <= (1 + FLOOR_16_BIT) * min(factors):
        return []
    if any(abs(max(factors) / min(factors) / count - 1) < 0.005 for count in (*job.divisors, job.passes or 1)):
        return []  # a division too many, which the applied check names
    text = (
        f"ranks multiplied their parts of one gradient by different factors, from {min(factors):.3g} to "
        f"{max(factors):.3g}. Clip by the whole gradient's norm: give clip_grad_norm_ the DTensors, not shards, and "
        "sum the squared norms over a pipeline's stages."
    )
    return [Notice(text, "clipping", job.ranks[0].applied, key="clipping across ranks")]
