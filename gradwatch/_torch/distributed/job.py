"""What the ranks' messages show of the job's shape: its pipeline stages, its tied weights and its losses."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from gradwatch._numerics.terms import Counting, Term
from gradwatch._numerics.tolerances import floor
from gradwatch._torch.distributed.gradients import Gradients, Measured

UNKNOWN_STAGE = -1
SAME_LOSS = 0.02  # of the floor for gradients


class Weight(NamedTuple):
    """Stages may use the same names for other weights."""

    stage: int
    name: str


class Handover(NamedTuple):
    """An activation's gradient as one rank got it, and as the ranks of the next stage computed it."""

    rank: int
    received: Term
    sent: dict[int, Term]
    names: list[str]


class Job:
    def __init__(self, ranks: Sequence[Gradients]) -> None:
        self.ranks = ranks
        self.handovers = list(_handovers(ranks))
        self.stages = self._stages()
        """By rank, how far it is from the loss."""
        self.ties = self._ties()
        self.passes = max(each.passes for each in ranks)
        self.unit = max(each.unit for each in ranks)
        self.divisors = [size for size in range(1, len(ranks) + 1) if len(ranks) % size == 0]
        """The sizes that a group of ranks can have."""
        self._with_loss = sum(bool(each.losses) for each in ranks) or len(ranks)
        is_unknown = any(each.are_losses_pooled for each in ranks) or not any(each.losses for each in ranks)
        self.losses = [0] * len(ranks) if is_unknown else self._loss_groups(floor(self.unit) * SAME_LOSS)
        """By rank, a number that is the same where the losses may be."""
        least = 1 if is_unknown else self._smallest(self._loss_groups(0.0))
        most = self._smallest(self.losses)
        self.repeats = [size for size in self.divisors if least <= size <= most] or [least]
        """How many ranks may compute each loss. Other losses can be near by chance, and copies differ by rounding."""

    def _loss_groups(self, tolerance: float) -> list[int]:
        totals = {rank: sum(each.losses) for rank, each in enumerate(self.ranks) if each.losses}
        groups = [0] * len(self.ranks)
        number = 0
        previous = math.nan
        for rank in sorted(totals, key=totals.__getitem__):
            if not math.isclose(totals[rank], previous, rel_tol=tolerance):
                number += 1
            groups[rank] = number
            previous = totals[rank]
        return groups

    def _smallest(self, groups: list[int]) -> int:
        sizes = Counter(group for group, each in zip(groups, self.ranks, strict=True) if each.losses)
        return min(sizes.values(), default=len(groups))

    def _stages(self) -> list[int]:
        stages = [0 if each.losses else UNKNOWN_STAGE for each in self.ranks]
        for stage in range(len(self.ranks)):
            earlier = {each.rank for each in self.handovers if any(stages[rank] == stage for rank in each.sent)}
            if not (new := [rank for rank in earlier if stages[rank] == UNKNOWN_STAGE]):
                break
            for rank in new:
                stages[rank] = stage + 1
        return stages

    def _ties(self) -> dict[Weight, Weight]:
        """Other weights may be equal only because each stage starts from the same seed."""
        if len(set(self.stages)) == 1:
            return {}
        by_value = [
            (Weight(stage, name), _value_of(local), name in rank.embeddings)
            for stage, rank in zip(self.stages, self.ranks, strict=True)
            for name, local in rank.local.items()
            if local and local.weight_norm
        ]
        embeddings = {value: weight for weight, value, is_embedding in by_value if is_embedding}
        tied = ((weight, embeddings[value]) for weight, value, _ in by_value if value in embeddings)
        return {weight: embedding for weight, embedding in tied if weight.stage != embedding.stage}

    def weight(self, rank: int, name: str) -> Weight:
        weight = Weight(self.stages[rank], name)
        return self.ties.get(weight, weight)

    def placed(self, rank: int, term: Term) -> Term:
        """Ranks with other losses may get equal gradients, as a last bias does, and yet both count."""
        return term._replace(place=(self.losses[rank], term.place))

    def conventions(self, counting: Counting, shares_batches: bool) -> list[float]:
        """The factors that turn the sum of the ranks' gradients into that of the mean loss, first, or of their sum.

        Where ranks share a batch, as in sequence parallelism, their losses may be parts of one.
        """
        factors = []
        for repeats in self.repeats:
            mean = (repeats if counting is Counting.ONCE else 1) / self._with_loss
            factors += [mean, mean * self._with_loss / repeats, mean * self._with_loss]
            if shares_batches:
                factors += [mean * size for size in self.divisors if size < self._with_loss / repeats]
            # A script may make up for a collective that autograd does not see.
            if any(abs(each.loss_weight / repeats - 1) < 0.01 for each in self.ranks):
                factors.append(mean / repeats)
        return factors


def _value_of(measured: Measured) -> Hashable:
    return measured.numel, *(f"{each:.3g}" for each in measured.weight)


def _handovers(ranks: Sequence[Gradients]) -> Iterator[Handover]:
    sent = defaultdict[Hashable, dict[int, Term]](dict)
    for rank, gradients in enumerate(ranks):
        for each in gradients.sent:
            sent[_value_of(each)][rank] = each.term
    for rank, gradients in enumerate(ranks):
        for each, names in gradients.received:
            senders = sent.get(_value_of(each))
            if senders and rank not in senders:  # or else it has cut its own graph in two
                yield Handover(rank, each.term, senders, names)
