"""Repro bundles: `inputs.pt`, and a `repro.py` that needs no gradwatch. Unless allowed, they hold no training data."""

import platform
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from importlib import resources
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gradwatch._core.errors import NotCheckable, attempt
from gradwatch._numerics.tolerances import FLOAT32_UNIT, TF32_UNIT, kernel_floor
from gradwatch._torch import devices, private
from gradwatch._torch.capture.intercept import unheard
from gradwatch._torch.localize import made_up
from gradwatch._torch.localize.rehearsal import Data, Stage, rehearse
from gradwatch._torch.localize.source import indented, statements
from gradwatch._torch.model import Model
from gradwatch._torch.recording import Call, Edge, Kind, Node, Recording, Region
from gradwatch._torch.replay.evaluate import evaluate
from gradwatch._torch.replay.paths import CPU
from gradwatch._torch.tensors import copy_of, is_finite, map_tensors, size_of, tensors_in

FORMAT_VERSION = 1
MOST_BYTES = 64 * 2**20
ASK_FOR_DATA = 'For one that holds training data, pass repro_bundles="data", or use `gradwatch run --bundle-data`.'
_INDEXING = ("getitem", "setitem")
_INDEX_TYPES = (torch.int32, torch.int64)

Writer = Callable[[Path, bool], None]
"""Takes the folder, and whether training data is allowed in it."""
Disguise = Callable[[Any, bool], Any]
"""`made_up.arguments`, or a function that leaves the arguments as they are."""


@dataclass(frozen=True)
class Case:
    """One fault, as training met it."""

    against: str
    """Names one of the script's comparisons."""
    body: Callable[[Disguise], list[str]]
    """The lines of the script's `compute`."""
    data: Data
    stage: Stage = field(default_factory=Stage)
    refusal: str | None = None
    """Why it must not be run on made-up inputs."""


def of_call(call: Call, against: str, order: int = 0) -> Writer:
    """With an `order`, that derivative is the one under test."""
    node = call.node
    arguments = call.arguments or node.arguments
    takes_data = node.operator.name in _INDEXING
    names = _names(call)
    bare = replace(call, inputs=[], outputs=[], incoming={}, outgoing=None)

    def body(disguise: Disguise) -> list[str]:
        lines = statements(node, names, "outputs", arguments=disguise(arguments, takes_data))
        derivatives = ["outputs = differentiate(outputs, inputs)" for _ in range(order)]
        return [*lines, *derivatives, "return outputs"]

    def reference(inputs: list[Tensor]) -> list[Tensor]:
        return evaluate(replace(bare, arguments=made_up.arguments(arguments, takes_data)), inputs, CPU)

    data = _data(call)
    if order or not call.whole or not is_finite(call.incoming.values()):
        data["incoming"] = {}
    draws = against == "float64" and (call.draws or node.hides_draws)
    refusal = "it draws other numbers in float64" if draws else None
    return writer(node.operator.name, Case(against, body, data, Stage(reference=reference), refusal))


def of_kernel(call: Call, expected: Mapping[int, Tensor], model: Model) -> Writer:
    """It imports the kernel and tests it again. One that cannot be imported shows what it gave in the job."""
    node = call.node
    names = _names(call)

    def importing(disguise: Disguise) -> list[str]:
        lines = statements(node, names, "outputs", "kernel", disguise(node.arguments, True))
        return [*_import_lines(node), *lines, "return outputs"]

    data = {
        **_data(call),
        "outgoing": {str(index): each for index, each in (call.outgoing or {}).items()},
        "expected": {str(index): each for index, each in expected.items()},
        "step": 2.0**-3 if node.unit > FLOAT32_UNIT else 2.0**-8,
    }
    case = Case("kernel", importing, data, Stage(model, node), _kernel_refusal(call))
    if attempt(lambda: importing(_undisguised)) is None:
        stage = replace(case.stage, compute=partial(_call_kernel, node))
        case = replace(case, against="recorded", body=lambda _: ["raise NotImplementedError"], stage=stage)
    return writer(node.operator.name, case)


def _kernel_refusal(call: Call) -> str | None:
    kernel = call.node.kernel
    if kernel is None or kernel.is_graph or kernel.closure or kernel.communicates:
        return "it cannot run apart from its step"
    constants = [each for each, source in zip(call.inputs, call.node.sources, strict=False) if source is None]
    if not (kernel.plain and kernel.custom) and any(map(made_up.may_hold_indices, constants)):
        return "it may use its inputs as addresses, so made-up ones are not safe"
    return None


def _call_kernel(node: Node, inputs: list[Tensor]) -> Any:
    assert node.function is not None
    if node.kernel and node.kernel.dirty:
        inputs = [each.clone() for each in inputs]
    args, kwargs = node.filled(inputs)
    with node.autocast.entered():
        return node.function(*args, **kwargs)


def of_region(region: Region, eager: Recording) -> Writer:
    """The region's eager recording, written out and compiled."""
    if any(node.hooks or live.hooked for node, live in eager.live.items()):
        return _toy("torch.compile", "eager", _LATE_HOOK, [1, 2])
    nodes = [node for node in eager.nodes if node.kind is not Kind.LEAF]
    if not all(node in eager.call_of for node in nodes):
        return partial(refuse, "a part of the region was not recorded")
    tensors: list[Tensor] = []
    trainable: list[int] = []
    names: dict[Edge | None, str] = {}
    operands: dict[Node, list[str]] = {}
    for number, node in enumerate(nodes):
        call = eager.call_of[node]
        for source, value in zip(node.sources, call.inputs, strict=True):
            if source is None or source not in names:
                if source:
                    trainable.append(len(tensors))
                names[source] = f"inputs[{len(tensors)}]"
                tensors.append(value)
            operands.setdefault(node, []).append(names[source])
        names.update({(node, index): f"t{number}[{index}]" for index in range(len(call.outputs))})
    body = partial(_region_lines, nodes, operands, [names[edge] for edge in eager.roots], region.memory_budget)
    data = {"inputs": tensors, "trainable": trainable, "incoming": dict(enumerate(eager.roots.values()))}
    data["tolerance"] = kernel_floor(max((node.unit for node in nodes), default=FLOAT32_UNIT))
    draws = any(eager.call_of[node].draws or node.hides_draws for node in nodes)
    refusal = "compiled code that draws cannot run again without moving the random streams" if draws else None
    return writer("torch.compile", Case("eager", body, data, Stage(compiles=True), refusal))


def _region_lines(
    nodes: list[Node], operands: dict[Node, list[str]], outputs: list[str], memory_budget: float, disguise: Disguise
) -> list[str]:
    lines = []
    for number, node in enumerate(nodes):
        arguments = disguise(node.arguments, node.operator.name in _INDEXING)
        lines += statements(node, operands.get(node, []), f"t{number}", arguments=arguments)
    call = ["return compile(region)(inputs)"]
    if memory_budget < 1:
        budget = f"with config.patch(activation_memory_budget={memory_budget}):"
        call = ["from torch._functorch import config", budget, *indented(call)]
    return ["def region(inputs):", *indented([*lines, f"return [{', '.join(outputs)}]"]), *call]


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
    return _toy("checkpoint", "finite_difference", body, [1, 2])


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
    return _toy("autocast", "float64", body, [1])


def _toy(operation: str, against: str, body: list[str], trainable: list[int]) -> Writer:
    def write(folder: Path, allows_data: bool) -> None:
        inputs = [each.clone() for each in torch.arange(48.0, device="cpu").sin().view(3, 4, 4)]
        data = {"inputs": inputs, "trainable": trainable, "incoming": {}, "holds_data": False}
        _write(folder, operation, against, body, data)

    return write


def _names(call: Call) -> list[str]:
    return [f"inputs[{index}]" for index in range(len(call.inputs))]


def _data(call: Call) -> Data:
    inputs = [each.to(home) for each, home in zip(call.inputs, call.node.devices, strict=True)]
    tolerance = kernel_floor(call.node.unit)
    return {"inputs": inputs, "trainable": list(call.wanted), "incoming": dict(call.incoming), "tolerance": tolerance}


def _import_lines(node: Node) -> list[str]:
    custom = node.kernel.custom if node.kernel else None
    if custom is not None:
        module = custom.__module__
        name = f"functools.reduce(getattr, {custom.__qualname__.split('.')!r}, module).apply"
    elif private.is_library_operator(node.function):
        space, _, short = private.qualified_name(node.function).partition("::")
        module = private.library_backward(node.function)[0]
        name = f"getattr(getattr(torch.ops, {space!r}), {short!r})"
    else:
        module = name = ""
    file = getattr(sys.modules.get(module), "__file__", None)
    if not file or module == "__main__" or "<locals>" in name or (node.kernel and node.kernel.is_graph):
        raise NotCheckable("it cannot be imported")
    return ["import functools", f"module = load({module!r}, {file!r})", f"kernel = {name}"]


def writer(operation: str, case: Case) -> Writer:
    """The inputs are copied now: by the time that they are written, the weights may have changed."""
    try:
        body = case.body(_undisguised)
        require_room(tensors_in(case.data))
    except NotCheckable as error:
        return partial(refuse, str(error))
    case = replace(case, data={**case.data, "inputs": [copy_of(each) for each in case.data["inputs"]]})

    def write(folder: Path, allows_data: bool) -> None:
        if allows_data:
            _write(folder, operation, case.against, body, {**case.data, "holds_data": True})
            return
        try:
            with unheard():
                lines, data = _made_up(case)
        except NotCheckable as error:
            raise NotCheckable(f"{error}. {ASK_FOR_DATA}") from error
        _write(folder, operation, case.against, lines, {**data, "holds_data": False})

    return write


def _undisguised(arguments: Any, takes_data: bool) -> Any:
    return arguments


def refuse(reason: str, folder: Path, allows_data: bool) -> None:
    raise NotCheckable(reason)


def require_room(tensors: Sequence[Tensor]) -> None:
    if (size := sum(map(size_of, tensors))) > MOST_BYTES:
        raise NotCheckable(f"its tensors take {size / 2**20:.0f} MiB, over the limit of {MOST_BYTES / 2**20:.0f}")


def _made_up(case: Case) -> tuple[list[str], Data]:
    """The script's lines and its data, with which it has just shown the fault."""
    if case.refusal:
        raise NotCheckable(case.refusal)
    body = case.body(made_up.arguments)
    script = _script("kernel" if case.against == "recorded" else case.against, body, devices.CPU)
    real = case.data
    for seed, in_runs in enumerate([False, True]):
        inventor = made_up.Inventor(seed, in_runs)
        data: Data = {key: real[key] for key in ("trainable", "step", "tolerance") if key in real}
        data["inputs"] = [inventor.like(each, index in real["trainable"]) for index, each in enumerate(real["inputs"])]
        data["incoming"] = {index: inventor.like(each) for index, each in real["incoming"].items()}
        with suppress(NotCheckable):
            if any(not each.is_cpu and each.dtype in _INDEX_TYPES for each in data["inputs"]):
                # An index that is out of range ends a process's use of CUDA. On the CPU it only raises.
                rehearse(script, map_tensors(Tensor.cpu, data), case.stage)
            rehearsal = rehearse(script, data, case.stage)
            if rehearsal.shows_fault:
                return body, rehearsal.data
    raise NotCheckable("made-up inputs do not show this fault")


def _script(against: str, body: Sequence[str], device: torch.device) -> str:
    template = resources.files(__package__).joinpath("repro.py.txt").read_text(encoding="utf-8")
    common, *sections = template.split("# --- ")
    parts = {name: text for name, _, text in (each.partition("\n") for each in sections)}
    tf32 = devices.rounding_unit(torch.float32, device, "matmul") == TF32_UNIT
    common = common.replace("SETTINGS", f"AGAINST = {against!r}\nTF32 = {tf32}")
    return common.replace("    BODY", "\n".join(indented(body))) + parts[against] + "\n\n" + parts["main"]


def _write(folder: Path, operation: str, against: str, body: Sequence[str], data: Data) -> None:
    device = data["inputs"][0].device
    software = f"torch {torch.__version__}, Python {platform.python_version()}"
    origin = f"{software}, {devices.name_of(device)}, {platform.machine()}"
    torch.save({"version": FORMAT_VERSION, "operation": operation, "origin": origin, **data}, folder / "inputs.pt")
    (folder / "repro.py").write_text(_script(against, body, device), encoding="utf-8")
