"""Records the two calls that stand for many operators at once: a derivative inside the loss, and TorchScript."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from gradwatch._core.errors import attempt, foreign
from gradwatch._torch import operators, private
from gradwatch._torch.capture.nodes import Nodes, Started
from gradwatch._torch.operators import Operator
from gradwatch._torch.recording import Body, Edge, Kind, Slot, ancestors
from gradwatch._torch.tensors import tensors_in

DERIVATIVE = "autograd.grad"
SCRIPT = "TorchScript"
_THROUGH_KERNEL = "a derivative inside the loss passes through a kernel or a hook, and cannot be computed again."
_SAMPLED = 'a derivative inside the loss needs the whole step in memory. scope="step" checks it.'


def record(nodes: Nodes, roots: Sequence[Any], factors: Sequence[Tensor], targets: Sequence[Any], result: Any) -> None:
    """One node, as a function of the leaves behind all that is differentiated. Else the result stays unrecorded."""
    tensors = [*roots, *factors, *targets]
    if not all(isinstance(each, Tensor) for each in tensors):
        return
    edges = [nodes.autograd.of(each) for each in tensors]
    behind = ancestors(edges)
    body = [node for node in behind if node.kind is not Kind.LEAF]
    for node in body:
        node.differentiated = True
    replayable = (Kind.OPERATOR, Kind.DERIVATIVE)
    if not nodes.complete or any(
        n.kind not in replayable or n.inputs is None or n.hooks or n.hides_draws for n in body
    ):
        node = nodes.new(Kind.UNRECORDED, Operator(DERIVATIVE))
        node.sources, node.name = edges, _THROUGH_KERNEL if nodes.complete else _SAMPLED
        for index, output in enumerate(tensors_in(result)):
            nodes.autograd.mark(output, (node, index))
        return
    values: dict[Edge | None, Any] = {}
    for node in body:
        for source, snapshot in zip(node.sources, node.inputs or (), strict=True):
            values.setdefault(source, snapshot)
    leaves: list[Edge | None] = [(node, 0) for node in behind if (node, 0) in values and node.kind is Kind.LEAF]
    node = nodes.new(Kind.DERIVATIVE, Operator(DERIVATIVE))
    node.sources, node.inputs = leaves, [values[edge] for edge in leaves]
    node.devices, node.unit = [values[edge].tensor.device for edge in leaves], max(each.unit for each in behind)
    node.body, node.opaque = Body(body, leaves, edges), True
    # Each slot stands for one of the body's outputs.
    given = [Slot(index) if edge else tensors[index].detach().clone() for index, edge in enumerate(edges)]
    first, second = len(roots), len(roots) + len(factors)
    node.arguments = (given[:first], given[first:second], given[second:]), {}
    nodes.finish(Started(node, []), result)


def lower_script(script: Any, args: Any, kwargs: Any) -> tuple[Operator, Callable[..., Any], tuple[Any, ...]] | None:
    """The scripted call as an operator, with its module's tensors as further arguments."""

    def lower() -> Any:
        with foreign("lowering TorchScript"):
            return private.function_of_script(script)

    lowered = None if kwargs or not tensors_in(args) else attempt(lower)
    if lowered is None:
        return None
    function, tensors, names = lowered
    inner = [operators.named(name.removesuffix("_")) for name in names]
    cuts = any(each.documented or each.documented_options or each.name == "detach" for each in inner)

    def call(*inputs: Any) -> Any:
        with private.torchscript_unoptimised():
            return function(*inputs)

    return Operator(SCRIPT, random=any(each.random for each in inner), documented=cuts), call, (*args, *tensors)
