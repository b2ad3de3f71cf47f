"""The repro bundle of one wrong kernel: its call, and the result that it should have given."""

from functools import partial

import torch
from torch import Tensor

from gradwatch._core.errors import NotCheckable
from gradwatch._numerics.tolerances import FLOOR, FLOOR_16_BIT
from gradwatch._torch import devices
from gradwatch._torch.aten import residuals
from gradwatch._torch.aten.call import Arguments, AtenCall
from gradwatch._torch.aten.rules import rule_for
from gradwatch._torch.localize import bundle, made_up
from gradwatch._torch.localize.rehearsal import Stage
from gradwatch._torch.localize.source import literal
from gradwatch._torch.recording import Slot
from gradwatch._torch.tensors import copy_of, is_inexact, map_leaves, map_tensors


def of_kernel(call: AtenCall, home: torch.device, device: torch.device) -> bundle.Writer | None:
    if rule_for(call.kernel).factors:
        return None
    try:
        bundle.require_room(call.tensors)
    except NotCheckable as error:
        return partial(bundle.refuse, str(error))
    kernel = call.kernel
    slots = {id(tensor): Slot(index) for index, tensor in enumerate(call.inputs)}
    names = [f"inputs[{index}]" for index in range(len(call.inputs))]
    arguments: Arguments = map_tensors(lambda tensor: slots[id(tensor)], call.arguments)

    def body(disguise: bundle.Disguise) -> list[str]:
        listed = ", ".join(f"{name!r}: {literal(value, names)}" for name, value in disguise(arguments, False).items())
        return [f"return torch.ops.{kernel}(**{{{listed}}})"]

    def expected(inputs: list[Tensor]) -> dict[str, Tensor]:
        disguised = made_up.arguments(arguments, takes_data=False)
        filled = map_leaves(lambda each: inputs[each.index] if isinstance(each, Slot) else each, disguised)
        return _exact(AtenCall(kernel, filled, []).repeated(copy_of), devices.CPU if inputs[0].is_cpu else device)

    is_narrow = any(each.element_size() < 4 for each in call.tensors if is_inexact(each))
    data = {
        "inputs": [each.to(home) for each in call.inputs] if device != home else call.inputs,
        "trainable": [],
        "incoming": {},
        "expected": _exact(call, device),
        "tolerance": FLOOR_16_BIT if is_narrow else FLOOR,
    }
    return bundle.writer(call.name, bundle.Case("aten", body, data, Stage(expected=expected), _refusal(call)))


def _refusal(call: AtenCall) -> str | None:
    rule = rule_for(call.kernel)
    if rule.reads_outputs or call.arguments.get("dropout_p"):
        return "it draws other numbers each time"
    if call.name.endswith("_backward") and not rule.has_twin:  # a right kernel would then differ from the formula too
        return "made-up values would not fit what its forward pass saved"
    return None


def _exact(call: AtenCall, device: torch.device) -> dict[str, Tensor]:
    exact = residuals.exact_outputs(call, device)
    return {str(index): exact[index].cpu() for index in residuals.results(call)}  # type: ignore[union-attr]
