"""`gradwatch.check` for PyTorch."""

import math
from functools import partial
from typing import Any

import torch
from torch import nn

from gradwatch._core.checks import Result
from gradwatch._core.options import LossFunction, Options
from gradwatch._core.outcome import BundleWriter, conclude
from gradwatch._core.records import Report
from gradwatch._numerics.verdict import Unchecked
from gradwatch._torch import devices, private
from gradwatch._torch.capture.recorder import Recorder
from gradwatch._torch.checked_update import CheckedUpdate
from gradwatch._torch.checker import Checker
from gradwatch._torch.model import Model
from gradwatch._torch.replay.rerun import MicroBatch, loss_in, own_copy
from gradwatch._torch.replay.sandbox import Sandbox


def check(
    module: nn.Module, loss_fn: LossFunction, batch: Any, options: Options, bundles: BundleWriter | None
) -> Report:
    model = Model(module)
    parameters = model.parameters()
    if not any(parameters[name].requires_grad for name in options.select(parameters)):
        raise ValueError("none of the chosen parameters requires a gradient")
    part = MicroBatch(partial(loss_fn, module), batch, options.reference and partial(options.reference, module))
    result, trained = check_once(model, part, options)
    outcome = conclude(result, options, 0, None, bundles, trained, options.select(parameters))
    full_names = {id(parameter): name for name, parameter in module.named_parameters()}
    return outcome.report({name: full_names.get(id(each), name) for name, each in parameters.items()})


def check_once(model: Model, part: MicroBatch, options: Options) -> tuple[Result, list[str]]:
    """Also returns the parameters that have a gradient."""
    parameters = model.parameters()
    if symbol := private.missing_features().get(private.RECORDING):
        return Result([Unchecked(f"this torch lacks {symbol}. Upgrade gradwatch.")]), list(parameters)
    check = CheckedUpdate(Checker(model, options, most_bytes=math.inf), thorough=True)
    window = check.follow(0, parameters)
    try:
        _run(model, part, check.recorder)
        window.passes = []  # it is no accumulation, however many the loss function runs
        checked = check.check_gradients(0, [], 1.0, [part])
    finally:
        check.close()
    return (checked.result, checked.trained) if checked else (check.take_news(), [])


def _run(model: Model, part: MicroBatch, recorder: Recorder) -> None:
    """An error in here is the user's to see."""
    with Sandbox(model, is_replay=False).entered(recorder):
        loss = loss_in(part.compute(own_copy(part.batch)))
        if loss is None:
            raise ValueError("loss_fn must return a loss that depends on the parameters, or a tuple starting so")
        with devices.NO_AUTOCAST.entered():
            loss.backward(torch.ones_like(loss))
