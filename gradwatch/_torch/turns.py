"""Which optimizer updates make up one step, and which optimizers still wait for a check."""

from collections.abc import Iterable

from torch import Tensor


class Turns:
    """A step ends when every optimizer of the step before has stepped, or when one steps again. Keys are `id`s."""

    def __init__(self, expected: Iterable[int]) -> None:
        self.steps = 0
        self.passes = self.most_passes = 0
        """The backward passes since the last update, and the most that an update has had."""
        self.since_backward: list[int] = []
        """The optimizers that have stepped since the last backward pass."""
        self.has_gradient = False
        self._expected, self._stepped = set(expected), set[int]()
        self._updated: set[int] = set()
        self._last: dict[int, int] = {}
        self._next: dict[int, int] = {}
        self._checks, self._checked = 0, dict[int, int]()

    @property
    def has_begun(self) -> bool:
        return bool(self._stepped or self.passes)

    @property
    def is_complete(self) -> bool:
        return bool(self._stepped) and self._stepped >= self._expected

    def backward(self) -> int:
        self.passes, self.since_backward, self._updated = self.passes + 1, [], set()
        return self.passes

    def starts_next_step(self, key: int) -> bool:
        return key in self._stepped

    def is_straggler(self, key: int) -> bool:
        """A new optimizer that applies the same backward pass as the step that has just ended."""
        return bool(self.since_backward) and not self._stepped and key not in self._expected

    def update(self, key: int, step: int, parameters: Iterable[Tensor], counts_steps: bool) -> set[int]:
        """Returns the ids of the parameters that other optimizers have updated from the same gradients."""
        (self._expected if counts_steps and self.is_straggler(key) else self._stepped).add(key)
        updated = set() if key in self.since_backward else self._updated
        self._updated = updated | set(map(id, parameters))
        self.since_backward.append(key)
        self.has_gradient, self.most_passes, self.passes = self.passes > 0, max(self.most_passes, self.passes), 0
        self._next[key], self._last[key] = 2 * step - self._last.get(key, step - 1), step
        del self.since_backward[:-16]
        return updated

    def end_step(self) -> None:
        if self._stepped:
            self.steps, self._expected, self._stepped = self.steps + 1, self._stepped, set()

    def checked(self, key: int) -> None:
        """An optimizer that catches up starts no new round."""
        self._checks += self._checked.get(key, -1) == self._checks or not self._checked
        self._checked[key] = self._checks

    def is_owed(self, step: int) -> bool:
        """Whether an optimizer that missed the last check, as a GAN's generator may, is likely to step now."""
        return any(self._checked.get(key) != self._checks and due == step for key, due in self._next.items()) and bool(
            self._checked
        )
