"""Gradient accumulation: does every item of the window weigh the same, and is the total the sum of its parts?"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from gradwatch._core.causes import Cause, shorten
from gradwatch._core.checks import Finding, Request, Result
from gradwatch._core.errors import NotCheckable, contained
from gradwatch._core.records import Notice
from gradwatch._numerics.gap import Gap
from gradwatch._numerics.verdict import Fault, Unchecked, decide
from gradwatch._torch import private
from gradwatch._torch.capture.window import Window
from gradwatch._torch.checks.second_loss import Sum, compare
from gradwatch._torch.replay.rerun import MicroBatch, Rerun
from gradwatch._torch.tensors import flatten

PATH = "accumulation"
UNEVEN = 1.2  # the largest weight of an item over the smallest


class WeightsCheck:
    """With weight w on a mean over n items, each item weighs w / n."""

    def run(self, window: Window, request: Request) -> Result:
        passes = [each for each in window.passes if each]
        if len(passes) < 2:
            return Result()
        shared = [key for key in passes[0] if all(key in each for each in passes)]
        if not shared:
            return Result()
        main = max(reversed(shared), key=lambda key: (passes[0][key].is_loss, abs(float(passes[0][key].weight))))
        means = [each[main] for each in passes]
        weights = [float(mean.weight) / window.scale for mean in means]
        counts = [int(mean.items) for mean in means]
        if min(counts) < 1 or not all(math.isfinite(weight) and weight for weight in weights):
            return Result()  # a sum weighs its items alike, and is often divided afterwards
        each_item = [abs(weight) / count for weight, count in zip(weights, counts, strict=True)]
        place = shorten(means[0].site.location or "the loss")
        length = len(means)
        is_divided_later = window.factor is not None and abs(window.factor * length - 1) < 0.01
        are_summed = all(abs(abs(weight) - 1) < 0.01 for weight in weights)
        if are_summed and not (is_divided_later or window.may_be_averaged_later):
            text = (
                f"{length} micro-batches' mean losses ({place}) are summed, not averaged, so the gradient is {length} "
                "times that of one large batch. Divide each loss by the number of micro-batches."
            )
        elif max(each_item) > UNEVEN * min(each_item):
            text = (
                f"the micro-batches' mean losses ({place}) are over {min(counts)} to {max(counts)} items, so some "
                f"weigh {max(each_item) / min(each_item):.2g} times as much as others. Sum each loss, and divide by "
                "the window's count of items."
            )
        else:
            return Result()
        names = [name for name in window.parameters if name in window.received]
        return Result(notices=[Notice(text, "accumulation", names, key="accumulation")])


class AccumulationCheck:
    def run(self, window: Window, request: Request) -> Result:
        if len(window.passes) < 2:
            is_named = PATH in request.options.named_paths
            return Result([Unchecked("the step has only one micro-batch.", path=PATH)] if is_named else [])
        result = _against_sum(window, request)
        if len(parts := window.micro_batches) > 1:
            detail = (
                "one large batch gives another gradient: are micro-batch means averaged, though their counts differ?"
            )
            cause = Cause(PATH, details=(detail,), deliberate=True)
            with contained("the comparison with one large batch", result.notices.append):
                result.add(compare(PATH, *_parts_and_whole(window, parts), request, cause))
        return result


def _against_sum(window: Window, request: Request) -> Result:
    if window.summed is None or window.factor is None or torch.distributed.is_initialized():
        return Result()
    verdicts = []
    for name, total in window.summed.items():
        gradient = window.parameters[name].grad
        if name in request.names and name not in window.carried and gradient is not None:
            gap = Gap.between(flatten(gradient), flatten(total) * (window.factor / window.unscaled_by))
            verdicts.append(decide(name, PATH, gap, torch.finfo(gradient.dtype).eps / 2))
    cause = Cause(PATH, details=("the total is not the sum of its micro-batches' gradients",))
    return Result(list(verdicts), [Finding([each for each in verdicts if isinstance(each, Fault)], cause)])


def _parts_and_whole(window: Window, parts: Sequence[MicroBatch]) -> tuple[Sum, Sum]:
    flattened = [private.tree_flatten(part.batch) for part in parts]
    weights = [part.weight for part in parts if part.weight is not None and part.weight.numel() == 1]
    if len(weights) < len(parts) or any(shape != flattened[0][1] for _, shape in flattened):
        raise NotCheckable("the micro-batches cannot be joined into one.")
    if any(
        isinstance(each, torch.nn.modules.batchnorm._BatchNorm) and each.training for each in window.model.modules()
    ):
        raise NotCheckable("batch statistics make one large batch differ from its parts.")
    columns = zip(*(leaves for leaves, _ in flattened), strict=True)
    batch = private.tree_unflatten([_join(column) for column in columns], flattened[0][1])
    joined = replace(parts[0], batch=batch, weight=torch.stack(weights).sum())
    apart, whole = (Sum([Rerun(window.model, part, window.unit) for part in each], True) for each in (parts, [joined]))
    losses = apart.losses()
    loss = whole.losses()[0]
    if any(rerun.sandbox.drew for rerun in apart.reruns):
        raise NotCheckable("random draws make one large batch differ from its parts.")
    if abs(loss - sum(losses)) < abs(loss - sum(losses) / len(losses)):  # the loss is a sum over samples, not a mean
        joined.weight = weights[0]
    return apart, whole


def _join(column: tuple[Any, ...]) -> Any:
    if not isinstance(column[0], Tensor) or not column[0].dim():
        return column[0]
    if len({each.shape[1:] for each in column}) > 1:
        raise NotCheckable("the micro-batches are padded to different lengths, so they cannot be joined into one.")
    return torch.cat(column)
