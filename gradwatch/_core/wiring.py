"""Suspicions that the gradient norms of several steps show: parameters that get no gradient, or next to none."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from gradwatch._core.records import Notice, list_names

ABSENT_UPDATES = 6
ZERO_UPDATES = 20  # zero-initialised layers, as in LoRA and adaLN, pass gradient on only after a few updates
IDLE_UPDATES = 500  # for a parameter that had a gradient once, and for an expert whose siblings get theirs
VANISHING_UPDATES = 6
VANISHING_SHARE = 1e-8  # of the largest RMS gradient; LayerScale starts its blocks at 1e-6


@dataclass(frozen=True)
class Weight:
    name: str
    size: int
    is_matrix: bool
    """A bias may have a true gradient of zero, so only matrices are said to vanish."""
    siblings: str | None = None
    """Shared by the same weight in alternative modules, such as the experts of one layer."""


class Wiring:
    """Follows the parameters of one optimizer. A step costs a few array operations, whatever their number."""

    def __init__(
        self,
        weights: Sequence[Weight],
        is_trainable: Callable[[int], bool],
        has_trained: Callable[[str], bool] = lambda name: False,
    ) -> None:
        """`has_trained` knows of other optimizers too, which may hold the same parameters for another loss."""
        self._has_trained = has_trained
        self._weights = weights
        self._is_trainable = is_trainable
        self._root_sizes = np.sqrt([max(weight.size, 1) for weight in weights])
        self._matrices = np.array([weight.is_matrix for weight in weights], bool)
        self._ever_present = np.zeros(len(weights), bool)
        self._largest = np.zeros(len(weights))
        self._recent = np.zeros(len(weights))
        """The largest norms in this window of `VANISHING_UPDATES`."""
        self._earlier = np.zeros(len(weights))
        """Those in the window before."""
        self._last_nonzero = np.zeros(len(weights))
        """The update by which each last had a gradient."""
        self._updates = 0

    def observe(self, norms: NDArray[np.float64], present: NDArray[np.bool_]) -> list[Notice]:
        """One update's finite gradient norms, with zero where the gradient is not `present`."""
        self._updates += 1
        self._ever_present |= present
        np.maximum(self._recent, norms, out=self._recent)
        if self._updates % VANISHING_UPDATES and self._updates not in (ABSENT_UPDATES, ZERO_UPDATES):
            return []
        np.maximum(self._largest, self._recent, out=self._largest)
        self._last_nonzero[self._recent > 0] = self._updates
        notices = list(self._without_gradient())
        if self._updates % VANISHING_UPDATES == 0:
            notices += self._vanishing()
            self._earlier = self._recent
            self._recent = np.zeros(len(norms))
        return notices

    def _without_gradient(self) -> Iterator[Notice]:
        updates = self._updates if self._updates in (ABSENT_UPDATES, ZERO_UPDATES) else IDLE_UPDATES
        indices = [index for index in self._idle() if self._is_trainable(index)]
        indices = [i for i in indices if self._largest[i] or not self._has_trained(self._weights[i].name)]
        if not indices:
            return
        names = [self._weights[index].name for index in indices]
        if not self._largest.any():
            advice = (
                "Nor did any other parameter of their optimizer. Check that zero_grad() does not come between "
                "backward() and step(), and that the loss is computed from these very parameters, not from a copy."
            )
        elif self._ever_present[indices].all() and updates == ZERO_UPDATES:
            advice = "It is exactly zero: look for dead units, a mask or a factor of zero on the way to the loss."
        else:
            advice = (
                f"Check that the forward pass calls {_module_of(names[0]) or 'them'}, and that no detach() or no_grad "
                "lies between it and the loss."
            )
        text = f"{list_names(names)} got no gradient in {updates} updates, though trainable. {advice}"
        yield Notice(f"{text} If that is intended, freeze them.", "no_gradient", names, key=f"no_gradient {names[0]}")

    def _idle(self) -> list[int]:
        if self._updates in (ABSENT_UPDATES, ZERO_UPDATES):
            idle = ~self._ever_present if self._updates == ABSENT_UPDATES else self._largest == 0
            routed = {self._weights[index].siblings for index in np.flatnonzero(~idle).tolist()} - {None}
            indices = [index for index in np.flatnonzero(idle).tolist() if self._weights[index].siblings not in routed]
        else:
            waited = self._updates - self._last_nonzero
            indices = np.flatnonzero((waited >= IDLE_UPDATES) & (waited < IDLE_UPDATES + VANISHING_UPDATES)).tolist()
        if not indices:
            return []
        # A bias cancels out of a difference, as a Wasserstein critic's last one does, while its layer trains.
        working = {_module_of(self._weights[index].name) for index in np.flatnonzero(self._recent > 0).tolist()}
        cancels = self._ever_present & ~self._matrices
        return [i for i in indices if not (cancels[i] and _module_of(self._weights[i].name) in working)]

    def _vanishing(self) -> Iterator[Notice]:
        if self._updates <= VANISHING_UPDATES:  # there is no earlier window yet
            return
        sizes = self._recent / self._root_sizes
        tiny = self._matrices & (sizes > 0) & (sizes < VANISHING_SHARE * sizes.max(initial=0.0))
        # In a warm-up from a zero start, gradients are tiny but grow fast.
        tiny &= self._recent < 4 * self._earlier
        if names := [self._weights[index].name for index in np.flatnonzero(tiny).tolist()]:
            text = (
                f"the gradients of {list_names(names)} are under {VANISHING_SHARE:g} of the largest, so they hardly "
                f"train. Look just after {names[-1].rpartition('.')[0] or names[-1]} for a saturated activation, a "
                "tiny scale, or depth without normalisation or residual connections."
            )
            yield Notice(text, "vanishing", names, key="vanishing")


def _module_of(name: str) -> str:
    return name.rpartition("." if "." in name else "_")[0]  # Gluon's names are like dense0_bias


def not_optimized(names: Sequence[str], updates: int) -> Notice:
    text = (
        f"{list_names(names)} got gradients but did not change in {updates} updates, because no optimizer holds them. "
        "Build the optimizer after the model's last change (resizing, replacing or adding a layer), or freeze them."
    )
    return Notice(text, "not_optimized", names, key="not_optimized")


def stepped_twice(names: Sequence[str], reason: str) -> Notice:
    text = (
        f"{list_names(names)} get two updates from one gradient, because {reason}. Where the optimizer is built, "
        "list each parameter once."
    )
    return Notice(text, "stepped_twice", names, key="stepped_twice")


def lost_update(names: Sequence[str], dtype: str) -> Notice:
    text = (
        f"the updates of {list_names(names)} are too small for {dtype}, so rounding puts the weights back and they do "
        "not train. Keep those weights in float32, where the model is cast, or use stochastic rounding."
    )
    return Notice(text, "lost_update", names, key="lost_update")
