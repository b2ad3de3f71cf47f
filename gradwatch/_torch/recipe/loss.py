"""`nonfinite_loss`: a loss that is NaN or infinite while its gradients are finite, which the sentinel cannot see."""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import filterfalse
from typing import TYPE_CHECKING, Any

from torch import Tensor

from gradwatch._core.monitor import Monitor
from gradwatch._core.records import Notice
from gradwatch._core.stages import RULED_OUT
from gradwatch._torch import private
from gradwatch._torch.capture.intercept import unheard
from gradwatch._torch.model import Model
from gradwatch._torch.recipe.follower import Numbers, RecipeFollower
from gradwatch._torch.tensors import is_finite, is_ordinary

if TYPE_CHECKING:
    from gradwatch._torch.update import Update

MOST_LOSSES = 256


def losses_among(roots: Sequence[Any]) -> list[Numbers]:
    losses = []
    with private.without_function_modes(), private.without_dispatch_modes():
        for root in roots:
            if isinstance(root, Tensor) and root.numel() == 1 and is_ordinary(root) and root.is_floating_point():
                losses.append(Numbers(root.sum() if root.dim() else root))
    return losses


class Losses(RecipeFollower):
    """Only an update's last pass is known to be applied: a loop may throw earlier ones away for their gradients."""

    def __init__(self, model: Model, monitor: Monitor) -> None:
        super().__init__(model, monitor)
        self._last: list[Numbers] = []
        self._earlier: list[Numbers] = []
        """Of a pass that was seen at once to have finite gradients, and no finite loss."""
        self._unread: deque[tuple[int, Numbers]] = deque(maxlen=MOST_LOSSES)
        """With their steps. On an accelerator, the gradient norms that they are judged beside come late."""

    def before_backward(self, roots: Sequence[Any]) -> None:
        self._last = losses_among(roots)

    def after_backward(self) -> None:
        for loss in self._last:
            if loss.is_on_host and not math.isfinite(loss.read()):
                with unheard(), self.monitor.guard("looking at the gradients of a loss that is not finite"):
                    if is_finite(each.grad for each in self.model.parameters().values() if each.grad is not None):
                        self._earlier = self._last
                return

    def suspect(self, update: "Update") -> Iterator[Notice]:
        for loss in (*self._earlier, *self._last):
            self._unread.append((update.step, loss))
        self._earlier = []
        self._last = []
        for seen in update.observations:
            values = self._take_until(seen.step)
            if values and update.check:
                self.monitor.note_examined({"nonfinite_loss": RULED_OUT})
            bad = next(filterfalse(math.isfinite, values), None)
            if bad is not None and not seen.spoiled:
                text = (
                    f"step {seen.step}: the loss is {bad}, though its gradients are finite (their norm is "
                    f"{seen.norm:.3g}). Look for a mean over no items, as when all targets "
                    "are ignored, for an infinite term, or for a sum that overflows float16."
                )
                yield Notice(text, "nonfinite_loss", step=seen.step, key="nonfinite_loss")

    def _take_until(self, last_step: int) -> list[float]:
        """The losses of that step. Those of earlier ones are dropped."""
        values = []
        while self._unread and self._unread[0][0] <= last_step and self._unread[0][1].has_arrived:
            step, loss = self._unread.popleft()
            if step == last_step:
                values.append(loss.read())
        return values
