"""Decides when the heat map is drawn."""

import math

ROUTINE_SECONDS = 60.0  # a shorter run that is healthy draws once, as it closes
URGENT_SECONDS = 10.0
TIME_SHARE = 0.0005
GROWTH = 0.05  # of the run's age between two heat maps: about 200 of them in a month
MOST_URGENT = 8


class DrawingTimes:
    def __init__(self, started: float) -> None:
        self._started = started
        self._last_drawn = started
        self._due = started + ROUTINE_SECONDS
        self._urgent = 0

    def hurry(self) -> bool:
        """For a new cause of alerts: someone is about to look. Returns whether it is one of the first few."""
        self._urgent += 1
        if self._urgent <= MOST_URGENT:
            self._due = min(self._due, self._last_drawn + URGENT_SECONDS)
        return self._urgent <= MOST_URGENT

    def take_turn(self, now: float) -> bool:
        """After a yes, the answer is no until `drawn`, so a drawing that fails is not tried at every step."""
        if now < self._due:
            return False
        self._last_drawn = now
        self._due = math.inf
        return True

    def drawn(self, seconds: float) -> None:
        age = self._last_drawn - self._started
        self._due = self._last_drawn + max(ROUTINE_SECONDS, seconds / TIME_SHARE, GROWTH * age)
