"""Keeps a log's size logarithmic in the length of the run."""

from collections.abc import Callable, Mapping

Write = Callable[[int, Mapping[str, float]], None]


class Thinning:
    """Admits the first `dense` items, and then about 0.7 times as many for each doubling of their number."""

    def __init__(self, dense: int) -> None:
        self._dense = dense
        self._seen = self._next = 0

    def admits(self) -> bool:
        admitted = self._seen >= self._next
        if admitted:
            self._next = self._seen + 1 + self._seen // self._dense
        self._seen += 1
        return admitted


class ThinnedCurve:
    """Of the points that it passes over it writes the worst, so that thinning hides no fault."""

    def __init__(self, write: Write, dense: int) -> None:
        self._write = write
        self._routine = Thinning(dense)
        self._turns = Thinning(dense // 10)
        self._held: tuple[float, int, Mapping[str, float]] | None = None
        self._was_faulty = False

    def add(self, step: int, values: Mapping[str, float], severity: float, faulty: bool) -> None:
        # The point at which a fault starts or ends is written at once, unless that keeps happening.
        turned = faulty != self._was_faulty and self._turns.admits()
        self._was_faulty = faulty
        if turned:
            self.flush()
        if self._held is None or severity >= self._held[0]:
            self._held = severity, step, values
        if self._routine.admits() or turned:
            self.flush()

    def flush(self) -> None:
        held = self._held
        self._held = None
        if held:
            self._write(*held[1:])
