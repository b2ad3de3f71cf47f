"""Suspects what the loop does between two updates: not clearing, weighing micro-batches, and clipping."""

import math

from gradwatch._core.causes import shorten
from gradwatch._core.checks import Request, Result
from gradwatch._core.records import Notice, list_names
from gradwatch._gluon.capture import private
from gradwatch._gluon.capture.window import Window

UNEVEN = 1.2  # the largest weight of an item over the smallest
LEAST_SCALE = 64  # under it, ordinary clipping shrinks a gradient as much


class StaleGradientCheck:
    def run(self, recording: Window, request: Request) -> Result:
        if not (names := recording.carried):
            return Result()
        text = (
            f"{list_names(names)} have grad_req='add', and still held the gradient of the last update when this "
            "step's was added. Is zero_grad() missing?"
        )
        return _suspect(text, "stale_gradient", names)


class ClippingCheck:
    """Clipping a gradient that carries the loss scale s shrinks it by about 1 / s. No other edit comes near that."""

    def run(self, recording: Window, request: Request) -> Result:
        scale = private.loss_scale(recording.trainer) or 1.0
        if scale < LEAST_SCALE or private.is_unscaled(recording.trainer):
            return Result()
        factor = recording.shrinkage()
        if not 0 < factor < scale**-0.5 / 2:
            return Result()
        text = (
            f"the gradients were clipped while they carried the loss scale of {scale:g}, so the update gets "
            f"{factor:.2g} of them. Call amp.unscale(trainer) before clipping."
        )
        return _suspect(text, "clipping", recording.received)


class LossWeightCheck:
    """With weight w on a mean over n items, each item weighs w / n, times what `Trainer.step` divides by."""

    def run(self, recording: Window, request: Request) -> Result:
        passes = recording.passes
        trainer = recording.trainer
        means = [mean for each in passes for mean in each]
        if len(passes) < 2 or not all(passes) or len({mean.location for mean in means}) > 1:
            return Result()  # other losses, not micro-batches of one
        if not all(0 < mean.weight < math.inf and mean.items for mean in means):
            return Result()
        unscaling = 1 / (private.loss_scale(trainer) or 1.0) if private.is_unscaled(trainer) else 1.0
        rescaling = unscaling * private.optimizer_of(trainer).rescale_grad
        each_item = [mean.weight / mean.items for mean in means]
        counts = [mean.items for mean in means]
        place = shorten(means[0].location or "the loss")
        is_summed = all(abs(mean.weight * rescaling - 1) < 0.01 for mean in means)
        # The loop may also divide the buffers themselves, which a sum over other ranks would hide.
        is_summed &= private.distributed_rank(trainer) is None
        if is_summed and recording.shrinkage() / unscaling * len(means) / recording.contexts > 1.01:
            text = (
                f"{len(means)} micro-batches' mean losses ({place}) are summed, not averaged, so the gradient is "
                f"{len(means)} times that of one large batch. Pass the number of micro-batches to trainer.step."
            )
        elif max(each_item) > UNEVEN * min(each_item):
            text = (
                f"the micro-batches' mean losses ({place}) are over {min(counts)} to {max(counts)} items, so some "
                f"items weigh {max(each_item) / min(each_item):.2g} times as much as others. Leave out the mean, and "
                "pass the count of all their items to trainer.step."
            )
        else:
            return Result()
        return _suspect(text, "accumulation", recording.received)


def _suspect(text: str, code: str, names: list[str]) -> Result:
    return Result(notices=[Notice(text, code, names, key=code)])
