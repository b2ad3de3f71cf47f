"""Narrows a fault in compiled code down, from the region's eager recording and which parameters are wrong."""

import types
from collections.abc import Collection
from dataclasses import replace
from functools import partial
from typing import Any

from gradwatch._core.causes import Cause, shorten
from gradwatch._core.errors import attempt, foreign
from gradwatch._core.records import list_names
from gradwatch._numerics.tolerances import MARGIN, floor
from gradwatch._numerics.verdict import Compared
from gradwatch._torch.localize import bundle
from gradwatch._torch.localize.causes import NOT_THE_DERIVATIVE, cause_at
from gradwatch._torch.recording import Call, Kind, Node, Recording, Region
from gradwatch._torch.replay.evaluate import differentiate, prepared
from gradwatch._torch.replay.paths import TRAINING
from gradwatch._torch.tensors import relative_distance, tensors_in, uniform

MOST_COMPILES = 4  # each takes seconds


def narrowed(node: Node, region: Region, eager: Recording, right: Collection[str], details: list[str]) -> Cause:
    """`right` are the parameters whose gradients agree. The fault lies where nothing behind it is right."""
    writer = bundle.of_region(region, eager)
    bits = eager.bits(right)
    if any(each.hooks or live.hooked for each, live in eager.live.items()):
        hint = "the region has a gradient hook; compiled code can skip or misplace one"
        return cause_at(node, [*details, hint], writer)
    calls = (eager.call_of[each] for each in reversed(eager.nodes) if each in eager.call_of)
    suspects = [call for call in calls if _may_be_wrong(call, eager, bits)]
    distinct = list({(call.node.operator.name, call.node.site): call for call in suspects}.values())
    for call in distinct[:MOST_COMPILES]:
        if attempt(partial(_is_wrong_when_compiled, call, region)):
            place = ", ".join(filter(None, [shorten(call.node.site.location or ""), call.node.site.module]))
            found = f"narrowed to {call.node.operator.name} ({place}), which is wrong when compiled alone"
            cause = cause_at(node, [*details, found], writer)
            return replace(cause, module=call.node.site.module or cause.module, location=call.node.site.location)
    names = [" in ".join(filter(None, [call.node.operator.name, call.node.site.module])) for call in distinct]
    among = f"; it lies at or behind {list_names(names)}" if names else ""
    return cause_at(node, [*details, f"it could not be narrowed to one operator{among}"], writer)


def _may_be_wrong(call: Call, eager: Recording, right: int) -> bool:
    """An operator that computes, and has an input that leads only to parameters whose gradient is not `right`."""
    node = call.node
    if node.kind is not Kind.OPERATOR or node.operator.moves or call.draws:
        return False
    behind = (eager.upstream[source[0]] for source in node.sources if source)
    return any(bits and not bits & right for bits in behind)


def of_graph(recording: Recording, call: Call, verdicts: Collection[Compared]) -> Cause:
    """For a compiled graph that finite differences have shown to be wrong. Its eager run drew other dropout masks."""
    region = call.node.kernel and call.node.kernel.region
    details = [NOT_THE_DERIVATIVE]
    incoming = {i: uniform(each, i) for i, each in enumerate(region.outputs) if each.requires_grad} if region else {}
    eager = region and attempt(lambda: region.record_backward(incoming, {}))
    if not (region and eager):
        return cause_at(call.node, [*details, "it could not be narrowed to one operator"])
    sources = (call.node.sources[int(each.parameter)] for each in verdicts if not each.kind)
    right = [name for source in sources for name in recording.nearest(source)]
    return narrowed(call.node, region, eager, right, details)


def _alone(function: Any, args: Any, kwargs: Any) -> Any:
    return function(*args, **kwargs)


def _is_wrong_when_compiled(call: Call, region: Region) -> bool:
    if call.node.view or call.node.written is not None or call.outgoing is None:
        return False
    # A code object of its own, so that this counts towards no recompile limit.
    compiled = region.compile(types.FunctionType(_alone.__code__.replace(), globals()))
    inputs = prepared(call.node, call.inputs, TRAINING)
    with foreign("compiling it alone"), call.node.autocast.entered():
        outputs = tensors_in(compiled(call.node.function, *call.node.filled(inputs)))
    gradients = differentiate(outputs, call.incoming, inputs, call.wanted)
    shared = gradients.keys() & call.outgoing.keys()
    return any(relative_distance(gradients[i], call.outgoing[i]) > MARGIN * floor(call.node.unit) for i in shared)
