"""The repro bundle of one wrong kernel: its call, and the result that it should have given."""

import torch

from gradwatch._torch.aten import residuals
from gradwatch._torch.aten.call import AtenCall
from gradwatch._torch.aten.rules import rule_for
from gradwatch._torch.localize import bundle
from gradwatch._torch.localize.source import literal
from gradwatch._torch.recording import Slot
from gradwatch._torch.tensors import map_tensors


def of_kernel(call: AtenCall, home: torch.device, device: torch.device) -> bundle.Writer | None:
    if rule_for(call.kernel).factors:
        return None

    def script() -> tuple[list[str], dict[str, object]]:
        bundle.require_room(call.tensors)
        slots = {id(tensor): Slot(index) for index, tensor in enumerate(call.inputs)}
        names = [f"inputs[{index}]" for index in range(len(call.inputs))]
        arguments = map_tensors(lambda tensor: slots[id(tensor)], call.arguments)
        listed = ", ".join(f"{name!r}: {literal(value, names)}" for name, value in arguments.items())
        exact = residuals.exact_outputs(call, device)
        expected = {str(index): exact[index].cpu() for index in residuals.results(call)}  # type: ignore[union-attr]
        inputs = [each.to(home) for each in call.inputs] if device != home else call.inputs
        data: dict[str, object] = {"inputs": inputs, "trainable": [], "incoming": {}, "expected": expected}
        return [f"return torch.ops.{call.kernel}(**{{{listed}}})"], data

    return bundle.writer(call.name, "aten", script)
