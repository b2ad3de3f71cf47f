"""What training has done that no check has seen, and when it is likely to do that again."""

import enum
from collections.abc import Hashable, Iterable
from dataclasses import dataclass

READY_CHECKS = 32  # after something without a known period; what has not come back by then may never
MISSED_PERIODS = 3
MOST_AWAITED = 64
MOST_REMEMBERED = 100_000


class Chance(enum.IntEnum):
    NONE = enum.auto()
    POSSIBLE = enum.auto()
    LIKELY = enum.auto()


@dataclass
class _Awaited:
    last_step: int
    period: int | None = None
    """The steps between the last two sightings."""
    is_regular: bool = False
    checks_since: int = 0

    def seen_at(self, step: int) -> None:
        if step > self.last_step:
            self.is_regular = self.period in (None, step - self.last_step)
            self.period = step - self.last_step
        self.last_step = step
        self.checks_since = 0

    def chance_at(self, step: int) -> Chance:
        if self.period:
            periods, rest = divmod(step - self.last_step, self.period)
            if not rest and 0 < periods <= MISSED_PERIODS:
                return Chance.LIKELY
            if self.is_regular and not periods:
                return Chance.NONE
        return Chance.POSSIBLE if self.checks_since < READY_CHECKS else Chance.NONE


class Novelty:
    """A feature is any name for a part of training: an optimizer, a parameter, a kind of operator."""

    def __init__(self) -> None:
        self._checked: set[Hashable] = set()
        self._awaited: dict[Hashable, _Awaited] = {}

    def note(self, step: int, features: Iterable[Hashable], is_checked: bool) -> None:
        for feature in features:
            if is_checked:
                self._awaited.pop(feature, None)
                if len(self._checked) < MOST_REMEMBERED:
                    self._checked.add(feature)
            elif feature not in self._checked:
                # The latest goes last, so that the one to make room is the one that has been away longest.
                awaited = self._awaited.pop(feature, None) or _Awaited(step)
                awaited.seen_at(step)
                self._awaited[feature] = awaited
                if len(self._awaited) > MOST_AWAITED:
                    del self._awaited[next(iter(self._awaited))]

    def count_check(self) -> None:
        for awaited in self._awaited.values():
            awaited.checks_since += 1

    def chance_at(self, step: int) -> Chance:
        """That this step does something that no check has seen."""
        return max((each.chance_at(step) for each in self._awaited.values()), default=Chance.NONE)
