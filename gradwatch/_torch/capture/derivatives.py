"""Records the two calls that stand for many operators at once: a derivative inside the loss, and TorchScript."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from gradwatch._core.errors import attempt, foreign
from gradwatch._torch import operators, private
from gradwatch._torch.capture.nodes import Nodes, Started
from gradwatch._torch.operators import Operator
from gradwatch._torch.recording import Body, Edge, Kind, Node, Slot, all_sources, ancestors
from gradwatch._torch.tensors import is_ordinary, tensors_in

DERIVATIVE = "autograd.grad"
SCRIPT = "TorchScript"
_THROUGH_KERNEL = "a derivative inside the loss passes through a kernel or a hook, and cannot be computed again."
_SAMPLED = 'a derivative inside the loss needs the whole step in memory. scope="step" checks it.'


def record(nodes: Nodes, roots: Sequence[Any], factors: Sequence[Tensor], targets: Sequence[Any], result: Any) -> None:
    """One node, as a function of all that enters the differentiated nodes. Else the result stays unrecorded."""
    tensors = [*roots, *factors, *targets]
    if not all(isinstance(each, Tensor) for each in tensors):
        return
    edges = [nodes.autograd.of(each) for each in tensors]
    wanted = set(edges[len(roots) + len(factors) :])
    body = _computed_from(wanted, ancestors(edges))
    for node in body:
        node.differentiated = True
    if not (nodes.complete and all(map(is_ordinary, tensors)) and all(_can_replay(each, wanted) for each in body)):
        _leave_unrecorded(nodes, edges, body, result)
        return
    values: dict[Edge | None, Any] = {}
    for node in body:
        for source, snapshot in zip(node.sources, node.inputs or (), strict=True):
            values.setdefault(source, snapshot)
    for edge, tensor in zip(edges, tensors, strict=True):
        if edge and edge not in values:
            values[edge] = nodes.snapshots.take(tensor)
    inside = set(body)
    leaves: list[Edge | None] = [edge for edge in values if edge and edge[0] not in inside]
    node = nodes.new(Kind.DERIVATIVE, Operator(DERIVATIVE))
    node.sources = leaves
    node.inputs = [values[edge] for edge in leaves]
    node.devices = [values[edge].tensor.device for edge in leaves]
    node.unit = max(each.unit for each in ancestors(edges))
    node.body = Body(body, leaves, edges)
    node.opaque = True
    # Each slot stands for one of the body's outputs.
    given = [Slot(index) if edge else tensors[index].detach().clone() for index, edge in enumerate(edges)]
    first = len(roots)
    second = len(roots) + len(factors)
    node.arguments = (given[:first], given[first:second], given[second:]), {}
    nodes.finish(Started(node, []), result)


def _leave_unrecorded(nodes: Nodes, edges: list[Edge | None], body: list[Node], result: Any) -> None:
    node = nodes.new(Kind.UNRECORDED, Operator(DERIVATIVE))
    # Its gradient enters the body anywhere.
    node.sources = [*edges, *dict.fromkeys(source for each in body for source in all_sources(each))]
    node.name = _THROUGH_KERNEL if nodes.complete else _SAMPLED
    for index, output in enumerate(tensors_in(result)):
        nodes.autograd.mark(output, (node, index))


def _computed_from(targets: set[Edge | None], nodes: Sequence[Node]) -> list[Node]:
    found: dict[Node, None] = {}
    for node in nodes:
        if any(source in targets or source[0] in found for source in all_sources(node)) or _hides(node, targets):
            found[node] = None
    return list(found)


def _hides(node: Node, targets: set[Edge | None]) -> bool:
    """An earlier derivative computes its body afresh, which cuts it off from a target in there."""
    inner = node.body.nodes if node.kind is Kind.DERIVATIVE and node.body else ()
    return any(target and target[0] in inner for target in targets)


def _can_replay(node: Node, targets: set[Edge | None]) -> bool:
    is_whole = node.kind in (Kind.OPERATOR, Kind.DERIVATIVE) and node.inputs is not None
    return is_whole and not (node.hooks or node.hides_draws or _hides(node, targets))


def lower_script(script: Any, args: Any, kwargs: Any) -> tuple[Operator, Callable[..., Any], tuple[Any, ...]] | None:
    """The scripted call as an operator, with its module's tensors as further arguments."""

    def lower() -> Any:
        with foreign("lowering TorchScript"):
            return private.function_of_script(script)

    lowered = attempt(lower) if tensors_in((args, kwargs)) else None
    if lowered is None:
        return None
    function, tensors, names = lowered
    args = private.script_arguments(script, args, kwargs)
    inner = [operators.named(name.removesuffix("_")) for name in names]
    cuts = any(each.documented or each.documented_options or each.name == "detach" for each in inner)

    def call(*inputs: Any) -> Any:
        with private.torchscript_unoptimised():
            return function(*inputs)

    return Operator(SCRIPT, random=any(each.random for each in inner), documented=cuts), call, (*args, *tensors)
