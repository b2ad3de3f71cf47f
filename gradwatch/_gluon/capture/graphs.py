"""Turns a hybridized block's graph into calls, and calls back into a graph."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import mxnet as mx

from gradwatch._gluon import operators
from gradwatch._gluon.capture import draws, private
from gradwatch._gluon.capture.private import Array, Block, Symbol
from gradwatch._gluon.capture.recording import Call, Region, Site, Value

_FORMAT = json.loads(mx.sym.var("any").tojson())["attrs"]  # the version; without it MXNet "upgrades" a graph, aloud


class HybridGraph:
    """The graph of one hybridized block."""

    def __init__(self, block: Block, arguments: Sequence[Any]) -> None:
        self.block = block
        self._symbol, self._flags, self._is_parameter = private.hybrid_graph(block, arguments)
        self._json = json.loads(self._symbol.tojson())
        self._nodes: list[dict[str, Any]] = self._json["nodes"]

    @property
    def is_stateless(self) -> bool:
        """Whether a newly compiled copy behaves exactly as the block's own does."""
        static = any(value for flag, value in self._flags if flag.startswith("static"))
        return not static and not private.has_operator_hook(self.block)

    @property
    def is_random(self) -> bool:
        """Whether it draws anything but dropout masks."""
        return _is_random(self._json)

    def visible_draws(self, site: Site) -> dict[int, int]:
        """For each node whose random numbers can be had as an output, the position of that output."""
        found = {}
        for index, node in enumerate(self._nodes):
            if draws.shows_mask(node["op"], node.get("attrs", {}), site):
                found[index] = 1
            elif draws.is_constant(node["op"], node.get("attrs", {}), len(node["inputs"])):
                found[index] = 0
        return found

    def compile_showing(self, shown: Mapping[int, int]) -> Callable[..., Any]:
        """A copy of the graph that returns those random numbers after its own outputs."""
        heads = [*self._json["heads"], *([node, position, 0] for node, position in shown.items())]
        symbol = mx.sym.load_json(json.dumps({**self._json, "heads": heads}))
        if type(self._symbol) is not mx.sym.Symbol:
            symbol = mx.sym.Group([part.as_np_ndarray() for part in symbol], type(self._symbol))
        compiled: Callable[..., Any] = private.compile_graph(symbol, self._flags, self._is_parameter)
        return compiled

    def expand(
        self, inputs: Sequence[Value], shapes: Sequence[tuple[int, ...]], drawn: Mapping[int, Array], site: Site
    ) -> tuple[list[Call], list[Value], int]:
        """The calls of one run, the values that it returns, and about how many numbers it computes."""
        parameters = {value for value, flag in zip(inputs, self._is_parameter, strict=True) if flag}
        region = Region(self.block.name or type(self.block).__name__, self._flags, parameters)
        rows = self._json["node_row_ptr"]  # where each node's outputs begin, among those of all nodes
        outputs = {node: [value] for node, value in zip(self._json["arg_nodes"], inputs, strict=True)}
        owners = sorted(private.blocks_in(self.block), key=lambda block: -len(block.prefix))
        calls: dict[int, Call] = {}
        for index, node in enumerate(self._nodes):
            if index not in outputs:
                outputs[index] = [Value() for _ in range(rows[index + 1] - rows[index])]
                owner = next((block for block in owners if node["name"].startswith(block.prefix)), self.block)
                attributes = {key: text for key, text in node.get("attrs", {}).items() if not key.startswith("__")}
                read = [outputs[source][position] for source, position, *_ in node["inputs"]]
                place = replace(site, block=owner.name or site.block)
                bodies = node.get("subgraphs", [])
                calls[index] = Call(node["op"], attributes, read, outputs[index], place, region, bodies)
        region.outputs = [outputs[node][position] for node, position, *_ in self._json["heads"]]
        elements = _complete_shapes(list(calls.values()), dict(zip(inputs, shapes, strict=True)))
        plain = [each for index, call in calls.items() for each in draws.without_draws(call, drawn.get(index))]
        return plain, region.outputs, elements


def _is_random(graph: dict[str, Any]) -> bool:
    nodes = graph["nodes"]
    return any(operators.is_random(node["op"]) or any(map(_is_random, node.get("subgraphs", []))) for node in nodes)


def _complete_shapes(calls: list[Call], shapes: Mapping[Value, tuple[int, ...]]) -> int:
    """Inside a graph, a recurrent layer's first state has a batch size of 0, which MXNet infers from its uses."""
    if not calls:
        return 0
    symbol, variables = _symbol(calls, [call.outputs[0] for call in calls])
    known = {name: shapes[variables[name]] for name in symbol.list_arguments()}
    inferred = symbol.infer_shape_partial(**known)[1] or [None] * len(calls)
    for call, shape in zip(calls, inferred, strict=True):
        if not call.inputs and "shape" in call.attributes and shape:
            call.attributes = {**call.attributes, "shape": str(tuple(map(int, shape)))}
    return sum(abs(math.prod(shape)) for shape in inferred if shape)


def run_compiled(
    calls: Sequence[Call], outputs: Sequence[Value], read: Callable[[Value], Array], region: Region | None = None
) -> list[Array]:
    """Runs the calls as one graph, compiled as their region was."""
    symbol, variables = _symbol(calls, outputs)
    inputs = [variables[name] for name in symbol.list_inputs()]
    is_parameter = [region is not None and value in region.parameters for value in inputs]
    compiled = private.compile_graph(symbol, region.flags if region else [], is_parameter)
    return private.as_list(compiled(*map(read, inputs)))


def _symbol(calls: Sequence[Call], outputs: Sequence[Value]) -> tuple[Symbol, dict[str, Value]]:
    nodes: list[dict[str, Any]] = []
    entries: dict[Value, list[int]] = {}
    variables: dict[str, Value] = {}
    for call in calls:
        for value in call.inputs:
            if value not in entries:
                name = f"in{len(nodes)}"
                entries[value] = [len(nodes), 0, 0]
                variables[name] = value
                nodes.append({"op": "null", "name": name, "inputs": []})
        node: dict[str, Any] = {"op": call.operator, "name": f"op{len(nodes)}", "attrs": dict(call.attributes)}
        if call.subgraphs:
            node["subgraphs"] = [_untyped(body) for body in call.subgraphs]
        node["inputs"] = [entries[value] for value in call.inputs]
        entries.update({value: [len(nodes), position, 0] for position, value in enumerate(call.outputs)})
        nodes.append(node)
    arguments = [index for index, node in enumerate(nodes) if node["op"] == "null"]
    graph = {"nodes": nodes, "arg_nodes": arguments, "heads": [entries[value] for value in outputs], "attrs": _FORMAT}
    return mx.sym.load_json(json.dumps(graph)), variables


def _untyped(graph: dict[str, Any]) -> dict[str, Any]:
    """A loop's body names the precision of its parameters, which would keep it out of float64."""
    nodes = [
        {**node, "attrs": {key: text for key, text in node.get("attrs", {}).items() if key != "__dtype__"}}
        for node in graph["nodes"]
    ]
    return {**graph, "nodes": nodes}
