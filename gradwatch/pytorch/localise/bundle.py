"""Repro bundles: `inputs.pt`, and a `repro.py` that needs neither gradwatch nor the user's code."""

import platform
from collections.abc import Callable, Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gradwatch.outputs.bundles import MOST_BYTES
from gradwatch.pytorch.calls import Call
from gradwatch.pytorch.localise.trace import Tracing, call_source, indented, under_autocast
from gradwatch.pytorch.replay import RecordedStep, Setup
from gradwatch.pytorch.routes import TF32_UNIT, rounding_unit
from gradwatch.records import NotCheckable

FORMAT_VERSION = 1
Writer = Callable[[Path], None]


def of_call(call: Call, against: str, expected: Mapping[str, Tensor]) -> Writer:
    """`against` names one of the script's comparisons."""

    def write(folder: Path) -> None:
        data: dict[str, Any] = {"inputs": call.inputs, "trainable": call.trainable, "incoming": call.incoming}
        if call.custom or call.hand_written:
            recorded = {"outgoing": call.outgoing, "expected": dict(expected)}
            _write(folder, call.name, "recorded", ["raise NotImplementedError"], {**data, **recorded})
            return
        source = call_source(call.name, call.function, call.arguments, lambda slot: f"inputs[{slot.index}]")
        lines = [source, "outputs = inputs[0]"] if call.name == "__setitem__" else [f"outputs = {source}"]
        lines = [
            "inputs = [each.clone() for each in inputs]",
            *under_autocast(call.modes, lines),
            *["outputs = differentiate(outputs, inputs)"] * call.order,
        ]
        if call.order or (against == "nonfinite" and not all(g.isfinite().all() for g in call.incoming.values())):
            data["incoming"] = {}
        _write(folder, call.name, against, [*lines, "return outputs"], data)

    return write


def of_step(step: RecordedStep, operation: str, against: str) -> Writer:
    """For a fault that no single operator shows: the whole forward pass, written out."""

    def write(folder: Path) -> None:
        tracing = Tracing()
        step.part(-1).run(Setup(listener=tracing, backward=False))
        budget = ["from torch._functorch import config", f"config.activation_memory_budget = {tracing.memory_budget}"]
        data = {"inputs": tracing.inputs, "trainable": tracing.trainable, "incoming": {}}
        _write(folder, operation, against, budget * (tracing.memory_budget < 1) + tracing.body(), data)

    return write


def of_checkpoint(folder: Path) -> None:
    """This fault lies in how the call is made, so any block shows it."""
    body = [
        "frozen, block, head = inputs",
        "return torch.utils.checkpoint.checkpoint(lambda x: x @ block, frozen, use_reentrant=True) @ head",
    ]
    _write(folder, "checkpoint", "finite_difference", body, _toy_data())


def of_late_hook(folder: Path) -> None:
    """Likewise: any layer and any hook show it."""
    body = [
        "layer = torch.nn.Tanh()",
        "model = compile(lambda x: layer(x @ inputs[1]) @ inputs[2])",
        "model(inputs[0])",
        "layer.register_full_backward_pre_hook(lambda module, gradients: (-gradients[0],))",
        "return model(inputs[0])",
    ]
    _write(folder, "torch.compile", "eager", body, _toy_data())


def _toy_data() -> dict[str, Any]:
    return {
        "inputs": [each.clone() for each in torch.arange(48.0).sin().view(3, 4, 4)],
        "trainable": [1, 2],
        "incoming": {},
    }


def _write(folder: Path, operation: str, against: str, body: Sequence[str], data: dict[str, Any]) -> None:
    tensors = [*data["inputs"], *(t for part in data.values() if isinstance(part, dict) for t in part.values())]
    size = sum(tensor.numel() * tensor.element_size() for tensor in tensors)
    if size > MOST_BYTES:
        raise NotCheckable(f"its tensors take {size / 2**20:.0f} MiB, over the limit of {MOST_BYTES / 2**20:.0f}")
    device = tensors[0].device
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine()
    origin = f"torch {torch.__version__}, Python {platform.python_version()}, {device} ({hardware})"
    tf32 = device.type == "cuda" and rounding_unit(torch.float32, device) == TF32_UNIT
    torch.save({"version": FORMAT_VERSION, "operation": operation, "origin": origin, **data}, folder / "inputs.pt")
    template = resources.files(__package__).joinpath("repro.py.txt").read_text(encoding="utf-8")
    common, *comparisons = template.split("# --- ")
    comparison = next(each for each in comparisons if against in each.partition("\n")[0].split())
    settings = f"AGAINST = {against!r}\n" + 'torch.set_float32_matmul_precision("high")\n' * tf32
    script = common.replace("SETTINGS\n", settings).replace("    BODY", "\n".join(indented(list(body))))
    (folder / "repro.py").write_text(script + comparison.partition("\n")[2].rstrip() + "\n", encoding="utf-8")
