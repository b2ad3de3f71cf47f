"""Which optimizer updates make up one step."""

from collections import deque
from collections.abc import Iterable


class StepCounter:
    """A step ends when every optimizer of the step before has stepped, or when one steps again."""

    def __init__(self, expected: Iterable[str]) -> None:
        self.steps = 0
        self.passes = 0
        """The backward passes since the last update."""
        self.most_passes = 0
        self.has_repeated = False
        """The last update was not its optimizer's first of the step."""
        self.since_backward: deque[str] = deque(maxlen=16)
        """The optimizers that have stepped since the last backward pass."""
        self._expected = set(expected)
        self._stepped: set[str] = set()

    @property
    def has_begun(self) -> bool:
        return bool(self._stepped or self.passes)

    @property
    def is_complete(self) -> bool:
        return bool(self._stepped) and self._stepped >= self._expected

    def expect(self, label: str) -> None:
        self._expected.add(label)

    def count_backward(self) -> None:
        self.passes += 1
        self.since_backward.clear()

    def offset_of(self, label: str) -> int:
        """The step that this optimizer's update belongs to, counted from the current one."""
        if label in self._stepped:
            return 1
        is_straggler = self.since_backward and not self._stepped and label not in self._expected
        return -1 if is_straggler else 0  # a new optimizer that applies the last step's backward pass

    def count_update(self, label: str, offset: int) -> None:
        if offset > 0:
            self.end_step()
        self.has_repeated = label in self._stepped
        if offset < 0:
            self._expected.add(label)
        else:
            self._stepped.add(label)
        self.since_backward.append(label)
        self.most_passes = max(self.most_passes, self.passes)
        self.passes = 0

    def end_step(self) -> None:
        if self._stepped:
            self.steps += 1
            self._expected = self._stepped
            self._stepped = set()
