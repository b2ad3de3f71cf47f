"""Is the gradient that the optimizers apply the sum of what the ranks' backward passes gave, times one right factor?

The kernels are right on each rank, and `collectives` has followed the gradient across ranks. With this last link, the
applied gradient is the slope of the job's loss.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from gradwatch._core.causes import Cause
from gradwatch._core.checks import Finding, Result, unmeasured
from gradwatch._core.records import Notice, list_names
from gradwatch._numerics.gap import Gap
from gradwatch._numerics.terms import Counting, counted, root_mean_square, total
from gradwatch._numerics.tolerances import MARGIN, floor
from gradwatch._numerics.verdict import Fault, Passed
from gradwatch._torch.checks.collectives import PATH, WrongCall
from gradwatch._torch.distributed.gradients import Measured, Origin
from gradwatch._torch.distributed.job import Job, Weight

NEGLIGIBLE = 1e-3  # of the typical gradient: what is zero in truth holds only rounding
SAME_WEIGHT = 2e-3  # of its norm; any number that differs gets another direction
_REDUCTION = "the gradient reduction"
_NOT_THE_SUM = "the optimizer gets another gradient than the ranks' backward passes gave, summed over micro-batches"
_ADVICE = {
    Origin.ENGINE: "Look at the engine's version and settings, and at communication hooks",
    Origin.COPY: "It was copied from another buffer, such as main_grad. Is that cleared after each update",
    Origin.SCRIPT: "The script, a hook or a pipeline's schedule has changed .grad since",
}
_STALE = "the optimizer's copy of it has changed since the last check, and the model still computes with the old values"


@dataclass
class _Records:
    """Of one weight, by rank."""

    local: dict[int, Measured] = field(default_factory=dict)
    applied: dict[int, Measured] = field(default_factory=dict)
    origin: Origin = Origin.ENGINE
    is_whole: bool = True
    """Nothing but the recorded passes went into it."""


@dataclass(frozen=True)
class _Pair:
    name: str
    origin: Origin
    applied: NDArray[np.float64]
    local: NDArray[np.float64]
    size: float
    allowance: float

    @property
    def ratio(self) -> float:
        return float(self.applied @ self.local / (self.local @ self.local))

    @property
    def is_telling(self) -> bool:
        """Not if it happens to be flat along all directions, so that any factor would fit."""
        return root_mean_square(self.local) > self.size / 4

    @property
    def is_scaled(self) -> bool:
        return bool(self.local.any()) and self.fits(self.ratio)

    def fits(self, factor: float) -> bool:
        return root_mean_square(self.applied - factor * self.local) <= self.allowance * abs(factor) * self.size

    def gap(self, factor: float) -> Gap:
        return Gap.between(self.applied, factor * self.local)


@dataclass
class _Fit:
    """The ranks' numbers, read by one convention."""

    pairs: list[_Pair]
    calls: list[WrongCall]
    conventions: list[float]
    factor: float
    is_conventional: bool

    @property
    def telling(self) -> list[_Pair]:
        return [pair for pair in self.pairs if pair.is_telling]

    @cached_property
    def odd(self) -> list[_Pair]:
        return [pair for pair in self.pairs if not pair.fits(self.factor)]

    @cached_property
    def distorted(self) -> set[Origin]:
        """Who has changed some gradient by more than a factor."""
        return {pair.origin for pair in self.odd if not pair.is_scaled}

    @property
    def faults(self) -> int:
        """A wrong factor that all have in common is one."""
        return sum(not each.behind for each in self.calls) + len(self.odd) + (not self.is_conventional)


class AppliedCheck:
    def __init__(self) -> None:
        self._weights: dict[Weight, tuple[object, object]] = {}
        """At the last check, as the model used it and as the optimizer held it."""
        self._extra_division: int | None = None

    def run(
        self,
        job: Job,
        calls: dict[Counting, list[WrongCall]] | None = None,
        communicates: bool = False,
        blamed: Collection[str] = (),
    ) -> tuple[Result, list[WrongCall]]:
        """`calls` are those that are wrong by each convention. Also returns them for the one that the job follows."""
        result = Result()
        known = _known_factor(job)
        records = self._comparable(job, _records(job, known, blamed), result)
        if not communicates and len(job.ranks) > 1:
            records = {weight: each for weight, each in records.items() if _is_shared(each)}
        fits = [_fit(job, records, each, (calls or {}).get(each, []), communicates, known) for each in Counting]
        # Of two readings of one fault, the one that names a call says more.
        fit = min(fits, key=lambda each: (each.faults, bool(each.calls) != bool(each.faults)))
        if fit.pairs:
            result.add(_verdicts(job, fit))
            result.notices += self._divided_again(job, fit, known)
            if reason := _unexplained_factor(job, fit, known):
                result.examined["common_factor"] = reason
        else:
            result.examined[PATH] = "no gradient was shared by all ranks, and left as the backward passes gave it"
        return result, [each for each in fit.calls if not each.behind]

    def _comparable(self, job: Job, records: dict[Weight, _Records], result: Result) -> dict[Weight, _Records]:
        """The directions follow the weights' values, so the model and the optimizer must have the same."""
        comparable = {}
        stale = []
        mixed = []
        changed = []
        for weight, each in records.items():
            now = [m.weight for m in each.local.values()], [m.weight for m in each.applied.values()]
            before = self._weights.get(weight)
            self._weights[weight] = now
            if not each.is_whole:
                mixed.append(weight.name)
            elif _have_same_weight(each):
                comparable[weight] = each
            elif each.origin is Origin.GUESSED:
                continue
            elif before and before[0] == now[0] and before[1] != now[1]:
                stale.append(weight.name)
            else:
                changed.append(weight.name)
        if stale:
            cause = Cause("the copy back from the optimizer", details=(_STALE,))
            result.findings.append(Finding(unmeasured(stale, "diverged", "weights"), cause))
        result.notices += _not_checked(mixed, "more than this step's backward passes went into them")
        result.notices += _not_checked(changed, "the optimizer holds other values than the forward pass used")
        return comparable

    def _divided_again(self, job: Job, fit: _Fit, known: float | None) -> list[Notice]:
        """Clipping may hit such a factor by chance, but not twice in a row."""
        factor = fit.factor * (known or 1.0)
        is_allowed = any(abs(factor / each - 1) < 0.005 for each in fit.conventions)
        shrunk = math.nan if is_allowed or not factor else fit.conventions[0] / factor
        needless = {size * times for size in (*job.divisors, job.passes) for times in (1, job.passes)} - {1, job.passes}
        previous = self._extra_division
        self._extra_division = next((each for each in needless if each and abs(shrunk / each - 1) < 0.005), None)
        if not (fit.is_conventional and previous and previous == self._extra_division):
            return []
        names = [pair.name for pair in fit.pairs]
        text = (
            f"the optimizer gets 1/{previous} of the gradient of the job's mean loss, for {list_names(names)}. Is it "
            "divided by the number of ranks or micro-batches once more than it should be?"
        )
        return [Notice(text, "altered_gradient", names, key="divided again")]


def _unexplained_factor(job: Job, fit: _Fit, known: float | None) -> str | None:
    """A common factor that came in out of sight passes as clipping, though it may be a fault."""
    factor = fit.factor * (known or 1.0)
    readings = (factor, fit.factor, fit.factor * job.passes)  # a pipeline takes the mean over its micro-batches
    distance = min(abs(reading / each - 1) for reading in readings for each in fit.conventions)
    if not fit.is_conventional or distance <= fit.pairs[0].allowance:
        return None
    return (
        f"the optimizer gets {factor / fit.conventions[0]:.3g} times the gradient of the job's mean loss, which "
        "clipping or a loss scale would explain"
    )


def _known_factor(job: Job) -> float | None:
    """What the gradients have been multiplied by since the backward passes."""
    factors = [each.factor for each in job.ranks if each.applied]
    return None if None in factors or not factors else max(filter(None, factors), key=abs, default=None)


def _records(job: Job, known: float | None, blamed: Collection[str]) -> dict[Weight, _Records]:
    records = defaultdict[Weight, _Records](_Records)
    for rank, gradients in enumerate(job.ranks):
        for name, local in gradients.local.items():
            each = records[job.weight(rank, name)]
            each.is_whole &= local is not None
            if local:
                each.local[rank] = local
        is_scaled_alike = known is None or abs((gradients.factor or 0.0) / known - 1) < 0.005
        for name, (applied, origin) in gradients.applied.items():
            each = records[job.weight(rank, name)]
            each.applied[rank] = applied
            each.origin = max(each.origin, origin if is_scaled_alike else Origin.SCRIPT)
    return {
        weight: each
        for weight, each in records.items()
        if each.applied and (each.local or not each.is_whole) and weight.name not in blamed
    }


def _have_same_weight(records: _Records) -> bool:
    """By the mean over all numbers, which is the same however they are sharded and copied."""
    sides = [list(side.values()) for side in (records.local, records.applied)]
    counts = [sum(each.numel for each in side) or 1 for side in sides]
    used, held = (np.sum([each.weight for each in side], 0) / n for side, n in zip(sides, counts, strict=True))
    norm = math.hypot(*(each.weight_norm for each in sides[counts.index(min(counts))]))
    return not root_mean_square(used - held) * min(counts) > SAME_WEIGHT * norm


def _is_shared(records: _Records) -> bool:
    """Not if ranks, or groups of them, each apply their own gradient. The comparison of replicas judges that."""
    sizes = {each.term: each.numel for each in records.applied.values()}
    applied = sum(sizes[term] for term in counted(sizes, Counting.ONCE))
    is_alone = len(records.local) == len(records.applied) == 1
    return applied <= max(each.numel for each in records.local.values()) and not is_alone


def _fit(
    job: Job,
    records: dict[Weight, _Records],
    counting: Counting,
    calls: list[WrongCall],
    communicates: bool,
    known: float | None,
) -> _Fit:
    # A backward may multiply by the number of ranks to make up for DDP's mean. Only the product has to be right.
    lines = {(each.cause.operation, each.cause.location): each for each in calls if each.behind}.values()
    multipliers = defaultdict[str, float](lambda: 1.0)
    for line in lines:
        for name in line.behind:
            multipliers[name] *= line.factor or 1.0
    pairs = _pairs(job, records, counting, multipliers, known or 1.0)
    conventions = job.conventions(counting, communicates)
    telling = [pair for pair in pairs if pair.is_telling]
    factor = max(conventions, key=lambda each: sum(pair.fits(each) for pair in telling))
    common = statistics.median_low([pair.ratio for pair in telling] or [factor])
    fitting = sum(pair.fits(factor) for pair in telling)
    is_common = common and sum(pair.fits(common) for pair in telling) > max(fitting, len(telling) / 2)
    if is_common and not (known and fitting):
        by_engine = known is not None and any(pair.origin is Origin.ENGINE for pair in pairs)
        return _Fit(pairs, calls, conventions, common, is_conventional=not by_engine)
    return _Fit(pairs, calls, conventions, factor, is_conventional=True)


def _pairs(
    job: Job, records: dict[Weight, _Records], counting: Counting, multipliers: dict[str, float], known: float
) -> list[_Pair]:
    # A sum in 16 bits rounds once for each micro-batch, and for each rank of a ring.
    allowance = max(floor(job.unit), MARGIN * job.unit * math.sqrt(job.passes + len(job.ranks)) / 2)
    pairs = []
    for weight, each in records.items():
        local, size = total(counted((job.placed(rank, one.term) for rank, one in each.local.items()), counting))
        applied, _ = total(counted((one.term for one in each.applied.values()), Counting.ONCE))
        multiplier = multipliers[weight.name]
        if size and np.isfinite(local + applied).all():
            pairs.append(
                _Pair(weight.name, each.origin, applied / known, local / multiplier, size / multiplier, allowance)
            )
    least = NEGLIGIBLE * statistics.median([pair.size for pair in pairs] or [0.0])
    return [replace(pair, size=max(pair.size, least)) for pair in pairs]


def _verdicts(job: Job, fit: _Fit) -> Result:
    result = Result()
    factor = fit.factor if fit.is_conventional else fit.conventions[0]
    groups = defaultdict[Cause, list[Fault]](list)
    edited = []
    for pair in fit.pairs:
        gap = pair.gap(factor)
        if pair.fits(factor):
            norm = abs(factor) * pair.size
            gap = Gap(norm, norm, root_mean_square(pair.applied - factor * pair.local))
            result.verdicts.append(Passed(pair.name, PATH, gap, allowance=pair.allowance, unit=job.unit))
        elif pair.origin is Origin.GUESSED:
            continue
        elif cause := _cause(job, fit, pair, factor):
            groups[cause].append(Fault(pair.name, PATH, gap, allowance=pair.allowance, unit=job.unit, kind=gap.kind))
        else:
            edited.append(pair.name)
    for cause, faults in groups.items():
        result.add(Result([] if cause.deliberate else list(faults), [Finding(faults, cause)]))
    result.notices += _not_checked(edited, "the script changes their .grad by more than a common factor")
    return result


def _cause(job: Job, fit: _Fit, pair: _Pair, factor: float) -> Cause | None:
    """None for an edit by the script that may be clipping or noise."""
    # Where all weights are equal, so are the directions, and any error looks like a factor.
    is_scaled = pair.is_scaled and pair.origin not in fit.distorted
    for call in fit.calls:
        behind = (each for each in fit.telling if each.name in call.behind)
        if is_scaled and pair.name in call.behind and not any(each.fits(factor) for each in behind):
            return call.cause
    counts = {*job.divisors, job.passes}
    is_miscounted = is_scaled and any(pair.fits(factor * each) or pair.fits(factor / each) for each in counts if each)
    if pair.origin is Origin.SCRIPT and not is_miscounted:
        return None
    is_compressed = any(each.has_hook for each in job.ranks) and not is_scaled
    deliberate = pair.origin is not Origin.ENGINE or is_compressed
    return Cause(_REDUCTION, details=(_NOT_THE_SUM, _ADVICE[pair.origin]), deliberate=deliberate)


def _not_checked(names: Sequence[str], reason: str) -> Iterable[Notice]:
    if names := list(dict.fromkeys(names)):
        text = f"the reduction of {list_names(names)} was not checked: {reason}."
        yield Notice(text, "unchecked", names, key=f"reduction {reason}")
