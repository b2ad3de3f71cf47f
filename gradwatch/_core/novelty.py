"""What training has done that checks have missed, and when it is likely to do that again."""

import enum
from collections import deque
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from functools import partial

READY_CHECKS = 32  # after something without a known period; what has not come back by then may never
MISSED_PERIODS = 3
REMEMBERED_GAPS = 4
MOST_AWAITED = 64
MOST_REMEMBERED = 100_000


class Chance(enum.IntEnum):
    NONE = enum.auto()
    POSSIBLE = enum.auto()
    LIKELY = enum.auto()


@dataclass
class _Sightings:
    last_step: int
    gaps: deque[int] = field(default_factory=partial(deque, maxlen=REMEMBERED_GAPS))
    """The steps between the last sightings. They vary where tasks of different periods share an optimizer."""
    checks_since: int = 0
    checked_at: int | None = None

    def seen_at(self, step: int) -> None:
        if step > self.last_step:
            self.gaps.append(step - self.last_step)
        self.last_step = step
        self.checks_since = 0

    def chance_at(self, step: int) -> Chance:
        if self.gaps:
            waited = step - self.last_step
            periods, rest = divmod(waited, self.gaps[-1])
            is_usual = waited in self.gaps or waited - 1 in self.gaps  # it may be one step late
            if is_usual or (not rest and 0 < periods <= MISSED_PERIODS):
                return Chance.LIKELY
            if not periods and len(set(self.gaps)) == 1:
                return Chance.NONE
        return Chance.POSSIBLE if self.checks_since < READY_CHECKS else Chance.NONE


class Novelty:
    """A feature is any name for a part of training: an optimizer, a parameter, a kind of operator.

    It is awaited when it turns up between checks, and no check has seen it since before the last planned one.
    """

    def __init__(self) -> None:
        self._seen: dict[Hashable, _Sightings] = {}
        self._awaited: dict[Hashable, _Sightings] = {}
        self._last_planned = 0

    def note(self, step: int, features: Iterable[Hashable], is_checked: bool) -> None:
        for feature in features:
            sightings = self._seen.get(feature) or _Sightings(step)
            sightings.seen_at(step)
            if len(self._seen) < MOST_REMEMBERED:
                self._seen[feature] = sightings
            self._awaited.pop(feature, None)
            if is_checked:
                sightings.checked_at = step
            elif sightings.checked_at is None or sightings.checked_at < self._last_planned:
                self._awaited[feature] = sightings
                if len(self._awaited) > MOST_AWAITED:
                    del self._awaited[next(iter(self._awaited))]  # the one that has been away longest

    def count_check(self, step: int, is_planned: bool) -> None:
        if is_planned:
            self._last_planned = step
        for sightings in self._awaited.values():
            sightings.checks_since += 1

    @property
    def awaits_any(self) -> bool:
        return bool(self._awaited)

    def chance_at(self, step: int) -> Chance:
        """That this step does something that is awaited."""
        best = Chance.NONE
        of_unchecked = []
        for each in self._awaited.values():
            chance = each.chance_at(step)
            best = max(best, chance)
            if each.checked_at is None and each.checks_since < READY_CHECKS:
                of_unchecked.append(chance)
        if of_unchecked and Chance.LIKELY not in of_unchecked:
            return min(best, Chance.POSSIBLE)  # the last of the budget is kept for what no check has seen yet
        return best
