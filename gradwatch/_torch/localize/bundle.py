"""Repro bundles: `inputs.pt`, and a `repro.py` that needs no gradwatch."""

import platform
import sys
from collections.abc import Callable, Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gradwatch._core.errors import NotCheckable, attempt
from gradwatch._numerics.tolerances import FLOAT32_UNIT, TF32_UNIT, kernel_floor
from gradwatch._torch import devices, private
from gradwatch._torch.localize.source import indented, statements
from gradwatch._torch.recording import Call, Edge, Kind, Node, Recording, Region
from gradwatch._torch.tensors import copy_of, is_finite, size_of

FORMAT_VERSION = 1
MOST_BYTES = 64 * 2**20
Writer = Callable[[Path], None]


def of_call(call: Call, against: str, order: int = 0) -> Writer:
    """`against` names one of the script's comparisons. With an `order`, that derivative is the one under test."""

    def script() -> tuple[list[str], dict[str, Any]]:
        lines = statements(call.node, _names(call), "outputs", arguments=call.arguments)
        data = _data(call)
        if order or not call.whole or not is_finite(call.incoming.values()):
            data["incoming"] = {}
        return [*lines, *["outputs = differentiate(outputs, inputs)"] * order, "return outputs"], data

    return writer(call.node.operator.name, against, script)


def of_kernel(call: Call, expected: Mapping[int, Tensor]) -> Writer:
    """It imports the kernel and tests it again. One that cannot be imported shows the recorded gradients."""
    imported = attempt(lambda: _import_lines(call.node))
    lines = imported and attempt(lambda: statements(call.node, _names(call), "outputs", "kernel"))
    recorded = {
        key: {str(i): each for i, each in part.items()}
        for key, part in (("outgoing", call.outgoing or {}), ("expected", expected))
    }
    unit = call.node.unit
    settings = {"step": 2.0**-3 if unit > FLOAT32_UNIT else 2.0**-8, "tolerance": kernel_floor(unit)}
    body = [*imported, *lines, "return outputs"] if imported and lines else ["raise NotImplementedError"]
    against = "kernel" if lines else "recorded"
    return writer(call.node.operator.name, against, lambda: (body, {**_data(call), **recorded, **settings}))


def of_region(region: Region, eager: Recording) -> Writer:
    """The region's eager recording, written out and compiled."""

    def script() -> tuple[list[str], dict[str, Any]]:
        if any(node.hooks or live.hooked for node, live in eager.live.items()):
            return _LATE_HOOK, _toy_data()
        tensors: list[Tensor] = []
        names: dict[Edge | None, str] = {}
        lines, trainable = list[str](), list[int]()
        for node in (node for node in eager.nodes if node.kind is not Kind.LEAF):
            if (call := eager.call_of.get(node)) is None:
                raise NotCheckable("a part of the region was not recorded")
            inputs = []
            for source, value in zip(node.sources, call.inputs, strict=True):
                if source is None or source not in names:
                    trainable += [len(tensors)] * bool(source)
                    names[source] = f"inputs[{len(tensors)}]"
                    tensors.append(value)
                inputs.append(names[source])
            lines += statements(node, inputs, f"t{len(lines)}")
            result = next(line.split()[0] for line in reversed(lines))
            names.update({(node, index): f"{result}[{index}]" for index in range(len(call.outputs))})
        outputs = ", ".join(names[edge] for edge in eager.roots)
        budget = ["from torch._functorch import config", f"config.activation_memory_budget = {region.memory_budget}"]
        body = ["def region(inputs):", *indented([*lines, f"return [{outputs}]"]), "return compile(region)(inputs)"]
        data = {"inputs": tensors, "trainable": trainable, "incoming": dict(enumerate(eager.roots.values()))}
        return budget * (region.memory_budget < 1) + body, data

    return writer("torch.compile", "eager", script)


# These faults lie in how a call is made, so any layer shows them.
_LATE_HOOK = [
    "layer = torch.nn.Tanh()",
    "model = compile(lambda x: layer(x @ inputs[1]) @ inputs[2])",
    "model(inputs[0])",
    "layer.register_full_backward_pre_hook(lambda module, gradients: (-gradients[0],))",
    "return model(inputs[0])",
]


def of_checkpoint() -> Writer:
    body = [
        "frozen, block, head = inputs",
        "return torch.utils.checkpoint.checkpoint(lambda x: x @ block, frozen, use_reentrant=True) @ head",
    ]
    return writer("checkpoint", "finite_difference", lambda: (body, _toy_data()))


def of_stale_cast() -> Writer:
    body = [
        "x, weight, other = inputs",
        "with torch.autocast('cpu', torch.bfloat16):",
        "    before = x @ weight",
        "    weight.data = other.detach()",
        "    with torch.no_grad():",
        "        after = x @ weight",
        "return (before - after).square()",
    ]
    return writer("autocast", "float64", lambda: (body, {**_toy_data(), "trainable": [1]}))


def _toy_data() -> dict[str, Any]:
    inputs = [each.clone() for each in torch.arange(48.0, device="cpu").sin().view(3, 4, 4)]
    return {"inputs": inputs, "trainable": [1, 2], "incoming": {}}


def _names(call: Call) -> list[str]:
    return [f"inputs[{index}]" for index in range(len(call.inputs))]


def _data(call: Call) -> dict[str, Any]:
    inputs = [each.to(home) for each, home in zip(call.inputs, call.node.devices, strict=True)]
    return {"inputs": inputs, "trainable": list(call.wanted), "incoming": dict(call.incoming)}


def _import_lines(node: Node) -> list[str]:
    custom = node.kernel.custom if node.kernel else None
    if custom is not None:
        module, name = custom.__module__, f"functools.reduce(getattr, {custom.__qualname__.split('.')!r}, module).apply"
    elif private.is_library_operator(node.function):
        space, _, short = private.qualified_name(node.function).partition("::")
        module, name = private.library_backward(node.function)[0], f"getattr(getattr(torch.ops, {space!r}), {short!r})"
    else:
        module = name = ""
    file = getattr(sys.modules.get(module), "__file__", None)
    if not file or module == "__main__" or "<locals>" in name or (node.kernel and node.kernel.is_graph):
        raise NotCheckable("it cannot be imported")
    return ["import functools", f"module = load({module!r}, {file!r})", f"kernel = {name}"]


def writer(operation: str, against: str, script: Callable[[], tuple[Sequence[str], dict[str, Any]]]) -> Writer:
    """The script is made now: by the time that it is written, the weights may have changed."""
    try:
        body, data = script()
        tensors = [*data["inputs"], *(t for part in data.values() if isinstance(part, dict) for t in part.values())]
        require_room(tensors)
    except NotCheckable as error:
        reason = str(error)

        def refuse(folder: Path) -> None:
            raise NotCheckable(reason)

        return refuse
    data = {**data, "inputs": [copy_of(each) for each in data["inputs"]]}
    return lambda folder: _write(folder, operation, against, body, data)


def require_room(tensors: Sequence[Tensor]) -> None:
    if (size := sum(map(size_of, tensors))) > MOST_BYTES:
        raise NotCheckable(f"its tensors take {size / 2**20:.0f} MiB, over the limit of {MOST_BYTES / 2**20:.0f}")


def _write(folder: Path, operation: str, against: str, body: Sequence[str], data: dict[str, Any]) -> None:
    device = data["inputs"][0].device
    software = f"torch {torch.__version__}, Python {platform.python_version()}"
    origin = f"{software}, {devices.name_of(device)}, {platform.machine()}"
    tf32 = devices.rounding_unit(torch.float32, device, "matmul") == TF32_UNIT
    torch.save({"version": FORMAT_VERSION, "operation": operation, "origin": origin, **data}, folder / "inputs.pt")
    template = resources.files(__package__).joinpath("repro.py.txt").read_text(encoding="utf-8")
    common, *comparisons = template.split("# --- ")
    comparison = next(each for each in comparisons if against in each.partition("\n")[0].split())
    settings = f"AGAINST = {against!r}\n" + 'torch.set_float32_matmul_precision("high")\n' * tf32
    script = common.replace("SETTINGS\n", settings).replace("    BODY", "\n".join(indented(body)))
    (folder / "repro.py").write_text(script + comparison.partition("\n")[2].rstrip() + "\n", encoding="utf-8")
