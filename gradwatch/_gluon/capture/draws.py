"""Takes the random numbers out of a recorded call, so that every replay computes the same function."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from gradwatch._core.errors import NotCheckable
from gradwatch._gluon import devices, operators
from gradwatch._gluon.capture.private import Array
from gradwatch._gluon.capture.recording import Call, Site, Value


def shows_mask(operator: str, attributes: Mapping[str, str], site: Site) -> bool:
    """Whether it is a dropout whose hidden second output is its mask. cuDNN's has a format of its own."""
    plain = not devices.is_accelerator(site.context) or operators.is_set(attributes, "cudnn_off")
    return plain and operator == "Dropout" and operators.draws(operator, attributes, site.training)


def without_draws(call: Call, drawn: Array = None) -> list[Call]:
    """`drawn` is the dropout mask or the sample that training used, where it could be seen."""
    if call.attributes.get("act_type") == "rrelu":
        raise NotCheckable("MXNet's rrelu crashes the process when it is run alone. Use another activation.")
    if any(_draws_inside(graph, call.site.training) for graph in call.subgraphs):
        return [replace(call, seeded=True)]
    if call.is_users or not operators.draws(call.operator, call.attributes, call.site.training):
        return [call]
    if call.operator == "Dropout":
        return list(_as_product(call, drawn))
    if call.operator == "RNN":
        return [replace(call, attributes={**call.attributes, "p": "0"}, lost_dropout=True)]
    if drawn is not None:
        call.outputs[0].data = drawn
        return []
    if is_constant(call.operator, call.attributes, len(call.inputs)):
        return [replace(call, drawn_once=True)]
    return [replace(call, seeded=True)]


def is_constant(operator: str, attributes: Mapping[str, str], inputs: int) -> bool:
    """Whether an operator's output is a sample that does not move with the weights."""
    return operators.is_sample(operator, attributes) or (not inputs and operators.draws(operator, attributes, True))


def _as_product(dropout: Call, mask: Array) -> Iterator[Call]:
    factor = Value(mask)
    if mask is None:
        ones = Value()
        yield replace(dropout, operator="ones_like", attributes={}, outputs=[ones])
        yield replace(dropout, inputs=[ones], outputs=[factor], drawn_once=True)
    inputs = [dropout.inputs[0], factor]
    yield replace(dropout, operator="broadcast_mul", attributes={}, inputs=inputs, label="Dropout")


def _draws_inside(graph: dict[str, Any], training: bool) -> bool:
    return any(
        operators.draws(node["op"], node.get("attrs", {}), training)
        or any(_draws_inside(inner, training) for inner in node.get("subgraphs", []))
        for node in graph["nodes"]
    )
