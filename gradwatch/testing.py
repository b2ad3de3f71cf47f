"""For the unit tests of people who write PyTorch kernels."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradwatch._core.options import Options
from gradwatch._core.outcome import conclude
from gradwatch._core.records import first_of_each_cause
from gradwatch._torch import private
from gradwatch._torch.model import Model
from gradwatch._torch.once import check_once
from gradwatch._torch.replay.rerun import MicroBatch
from gradwatch._torch.tensors import copy_of, is_inexact, uniform

__all__ = ["assert_gradients"]


def assert_gradients(function: Callable[..., Any], *inputs: Any) -> None:
    """Raises AssertionError unless the backward of `function(*inputs)` is the derivative of its forward.

    The function runs at the inputs' own precision and device, on copies. The inputs that require a gradient are tested,
    or else all floating-point ones; so are the parameters, if `function` is a module.
    """
    __tracebackhide__ = True  # pytest then points at the test
    floats = [index for index, each in enumerate(inputs) if isinstance(each, Tensor) and is_inexact(each)]
    tested = [index for index in floats if inputs[index].requires_grad] or floats
    model = Model(function if isinstance(function, torch.nn.Module) else None)
    leaves = {index: copy_of(inputs[index]).requires_grad_() for index in tested}
    for index, leaf in leaves.items():
        model.add_parameter(f"input {index}", leaf)
    if not model.parameters():
        raise ValueError("assert_gradients needs at least one floating-point tensor among the inputs")

    def weighted_sum(_: None) -> Tensor:
        given = [leaves[i].clone() if i in leaves else each for i, each in enumerate(inputs)]
        outputs = [
            each for each in private.tree_leaves(function(*given)) if isinstance(each, Tensor) and each.requires_grad
        ]
        if not outputs:
            raise AssertionError("no output of the function has a gradient")
        weighted = [
            (each * (uniform(each, i) + 0.25).to(each.dtype)).real.float().sum() for i, each in enumerate(outputs)
        ]
        return torch.stack(weighted).sum()

    options = Options(paths=["float64", "finite_difference"])
    result, trained = check_once(model, MicroBatch(weighted_sum, None), options)
    report = conclude(result, options, 0, trained=trained).report()
    if report.alerts:
        messages = (alert.message.removeprefix("step 0: ") for alert in first_of_each_cause(report.alerts))
        raise AssertionError("\n".join(messages))
    if report.uncovered or not report.comparisons:
        raise AssertionError(f"not every gradient could be tested\n{report}")
