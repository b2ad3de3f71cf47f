"""Finds a gradient norm that jumps far above its running level."""

import math
from collections import deque
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from gradwatch._core.causes import percent
from gradwatch._core.records import Notice

WINDOW = 128
LEAST_HISTORY = 20  # early norms move too fast to have a level
LEAST_FACTOR = 10.0  # healthy runs often reach 3 to 5 times their median
LEAST_DEVIATIONS = 6.0  # for runs with heavy tails, such as those with a batch of one
LASTING_STEPS = 3
_SIGMA_PER_MAD = 1.4826


class Spikes:
    """With x = log(norm), a spike has  x - median > max(log(10), 6 * 1.4826 * MAD)  over the last 128 steps.

    It must also be twice the recent steps' largest norm, so that a lasting rise counts once or twice, not for ever.
    """

    def __init__(self) -> None:
        self._history: deque[float] = deque(maxlen=WINDOW)
        self._lowest = math.inf
        self._spiked: deque[bool] = deque(maxlen=WINDOW)

    def factor(self, norm: float) -> float | None:
        """Takes one step's norm. For a spike, returns how many times the running level it is."""
        if not 0 < norm < math.inf:
            return None
        value = math.log(norm)
        factor = None
        if len(self._history) >= LEAST_HISTORY and value - self._lowest > math.log(LEAST_FACTOR):
            history = np.array(self._history)
            level = float(np.median(history))
            self._lowest = float(history.min())
            deviation = _SIGMA_PER_MAD * float(np.median(abs(history - level)))
            ordinary = history[~np.array(self._spiked)]
            far = value - level > max(math.log(LEAST_FACTOR), LEAST_DEVIATIONS * deviation)
            lasting = all(list(self._spiked)[-LASTING_STEPS:])
            if far and not lasting and value > ordinary[-LEAST_HISTORY:].max(initial=-math.inf) + math.log(2):
                factor = math.exp(value - level)
        self._history.append(value)
        self._spiked.append(factor is not None)
        self._lowest = min(self._lowest, value)
        return factor


def spike_notice(step: int, factor: float, names: Sequence[str], norms: NDArray[np.float64]) -> Notice:
    """Names the parameters that carry 90% of the squared norm."""
    shares = (norms / norms.max()) ** 2
    shares /= shares.sum()
    order = np.argsort(-shares)
    carriers = order[: int(np.searchsorted(np.cumsum(shares[order]), 0.9)) + 1]
    listed = ", ".join(f"{names[index]} ({percent(shares[index])})" for index in carriers[:3])
    text = (
        f"step {step}: the gradient norm is {factor:.3g} times its running level, mostly in {listed}. Look at this "
        'batch. on_alert={"spike": "skip"} drops such updates, and rerun_spikes=True tells the data from the machine.'
    )
    return Notice(text, "spike", [names[index] for index in carriers], step, key="spike")
