"""`nonfinite_loss`: a loss that is NaN or infinite while its gradients are finite, which the sentinel cannot see."""

import math
from collections import deque
from collections.abc import Iterator, Sequence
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
    with private.without_function_modes(), private.without_dispatch_modes():
        scalars = [each for each in roots if isinstance(each, Tensor) and each.numel() == 1 and is_ordinary(each)]
        return [Numbers(each.sum() if each.dim() else each) for each in scalars if each.is_floating_point()]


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
        self.awaits_gradients = not all(math.isfinite(each.read()) for each in self._last if each.is_on_host)

    def after_backward(self) -> None:
        with unheard():
            gradients = (each.grad for each in self.model.parameters().values() if each.grad is not None)
            if self.awaits_gradients and is_finite(gradients):
                self._earlier = self._last

    def suspect(self, update: "Update") -> Iterator[Notice]:
        self._unread += [(update.step, each) for each in (*self._earlier, *self._last)]
        self._earlier = []
        self._last = []
        for seen in update.observations:
            values = []
            while self._unread and self._unread[0][0] <= seen.step and self._unread[0][1].has_arrived:
                step, loss = self._unread.popleft()
                values += [loss.read()] if step == seen.step else []
            if values and update.check:
                self.monitor.note_examined({"nonfinite_loss": RULED_OUT})
            bad = [each for each in values if not math.isfinite(each)]
            if bad and not seen.spoiled:
                text = (
                    f"step {seen.step}: the loss is {bad[0]}, though its gradients are finite (their norm is "
                    f"{seen.norm:.3g}). Look for a mean over no items, as when all targets "
                    "are ignored, for an infinite term, or for a sum that overflows float16."
                )
                yield Notice(text, "nonfinite_loss", step=seen.step, key="nonfinite_loss")
