"""One optimizer's updates: how many were checked, and which of its parameters have trained."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from gradwatch._core.coverage import RunCoverage
from gradwatch._core.novelty import Novelty


class OptimizerLog:
    def __init__(self, label: str, coverage: RunCoverage, novelty: Novelty) -> None:
        self.label = label
        self.updates = 0
        self.checked_updates = 0
        self.has_trained = False
        self.trained_names: set[str] = set()
        self._coverage = coverage
        self._novelty = novelty
        self.hold(())

    def hold(self, names: Sequence[str]) -> None:
        """The optimizer's parameters, in the order of the norms to come."""
        self.names = names
        self._trained = np.zeros(len(names), bool)
        self._checked = np.zeros(len(names), bool)
        self._are_all_checked = False

    def note(self, step: int, norms: NDArray[np.float64], is_checked: bool) -> None:
        """One update's gradient norms, with zero where there is no gradient."""
        self.updates += 1
        if is_checked:
            self.checked_updates += 1
        if is_checked or np.count_nonzero(norms):
            self.has_trained = True
            self._novelty.note(step, [("optimizer", self.label)], is_checked)
        if self._are_all_checked:
            return
        new = (norms != 0) & ~self._checked
        if not new.any():
            return
        first_trained = self._names_at(new & ~self._trained)
        self._coverage.note_trained(first_trained)
        self.trained_names.update(first_trained)
        self._trained |= new
        if is_checked:
            self._checked |= new
            self._are_all_checked = bool(self._checked.all())
            names = self._names_at(new)
        else:
            names = [self.names[int(new.argmax())]]  # one stands for those that train with it
        self._novelty.note(step, [("parameter", name) for name in names], is_checked)

    def _names_at(self, mask: NDArray[np.bool_]) -> list[str]:
        return [self.names[index] for index in np.flatnonzero(mask).tolist()]
