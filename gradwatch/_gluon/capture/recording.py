"""One backward pass and the forward pass behind it, as plain data that can be run again."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from gradwatch._gluon import arrays, operators
from gradwatch._gluon.capture.private import Array
from gradwatch._numerics.gap import Gradients, Vector

FUNCTION = "autograd.Function"


@dataclass(eq=False)
class Value:
    """An array. One that no recorded call computes has `data`, a copy made when it was first read."""

    data: Array = None
    parameter: str | None = None
    """Set for a watched parameter that takes a gradient. Each context has a Value of its own."""
    grad_req: str = "null"
    buffer: Array = None
    """The parameter's live gradient buffer."""
    hides: frozenset[str] = frozenset()
    """Parameters that it depends on through calls that were not recorded."""


@dataclass(eq=False)
class Region:
    """One call of a hybridized block."""

    block: str
    flags: Sequence[tuple[str, Any]]
    parameters: set[Value]
    outputs: list[Value] = field(default_factory=list)


@dataclass(frozen=True)
class Site:
    """Where and in which mode a call was made."""

    block: str | None
    location: str | None
    training: bool
    context: Any
    numpy_arrays: bool = False


@dataclass(eq=False)
class Call:
    operator: str
    attributes: Mapping[str, str]
    inputs: list[Value]
    outputs: list[Value]
    site: Site
    region: Region | None = None
    subgraphs: list[Any] = field(default_factory=list)
    """The bodies of `foreach`, `while_loop` and `cond`."""
    function: Any = None
    """An unused copy of the user's autograd.Function."""
    seen: list[Array] = field(default_factory=list)
    """What the user's own operator returned in training."""
    probed: bool = False
    """Whether a replay has tested that the user's own operator gives the same values again."""
    layouts: dict[tuple[Any, ...], list[tuple[Any, ...]]] = field(default_factory=dict)
    """For a CustomOp: the shape, context and dtype of each output, by the contexts and dtypes of its inputs."""
    source: str | None = None
    """The class, file and line of the user's backward method, once a replay has run it."""
    drawn_once: bool = False
    """It stands for random numbers that training did not show. The first replay draws them for all the others."""
    seeded: bool = False
    """It draws inside its kernel, so replays seed it, and keep its precision."""
    lost_dropout: bool = False
    label: str | None = None

    @property
    def name(self) -> str:
        """What the user calls it."""
        if self.function is not None:
            return type(self.function).__name__
        if "act_type" in self.attributes and not self.is_users:
            return f"{self.operator}({self.attributes['act_type']})"
        return self.label or self.attributes.get("op_type", self.operator)

    @property
    def is_users(self) -> bool:
        return self.operator in (FUNCTION, "Custom")

    @cached_property
    def held(self) -> bool:
        return self.drawn_once or operators.is_held(self.operator, self.attributes)


@dataclass(eq=False)
class Recording:
    calls: list[Call]
    heads: list[Value]
    head_gradients: list[Array]
    """None stands for ones."""
    train_mode: bool
    numpy_shapes: bool
    elements: int
    """About how many numbers the calls return."""
    before: dict[Value, Array] = field(default_factory=dict)
    """The gradient buffers as the backward pass found them."""
    idle: list[Value] = field(default_factory=list)
    """Parameters that no call reads."""

    @cached_property
    def sources(self) -> list[Value]:
        read = [*(value for call in self.calls for value in call.inputs), *self.heads, *self.idle]
        computed = {value for call in self.calls for value in call.outputs}
        return [value for value in dict.fromkeys(read) if value not in computed]

    @cached_property
    def leaves(self) -> list[Value]:
        return [value for value in self.sources if value.parameter]

    @cached_property
    def nearest_first(self) -> list[str]:
        """The parameters, from the loss down."""
        return list(dict.fromkeys(leaf.parameter or "" for leaf in reversed(self.leaves)))

    @cached_property
    def upstream(self) -> dict[Value, frozenset[str]]:
        """For each value that carries a gradient, the parameters that this gradient flows to."""
        upstream = {leaf: frozenset([leaf.parameter or ""]) for leaf in self.leaves}
        for call in self.calls:
            carried = [upstream[value] for value in call.inputs if value in upstream]
            if carried and not call.held:
                upstream.update(dict.fromkeys(call.outputs, carried[0].union(*carried[1:])))
        return upstream

    def behind(self, values: Iterable[Value]) -> frozenset[str]:
        """The parameters that the gradients of these values flow to."""
        return frozenset[str]().union(*(self.upstream.get(value, ()) for value in values))

    @property
    def differentiated(self) -> list[Call]:
        """The calls through which a gradient flows from the loss to a parameter."""
        reached = set(self.heads)
        found = []
        for call in reversed(self.calls):
            if call.outputs[0] in self.upstream and reached.intersection(call.outputs):
                reached.update(call.inputs)
                found.append(call)
        return found

    @property
    def hidden_draws(self) -> list[Call]:
        return [call for call in self.calls if call.drawn_once or call.seeded or call.lost_dropout]


@dataclass
class BackwardPass:
    """A backward pass that has ended."""

    recording: Recording
    losses: list[Array]
    hidden: frozenset[str]
    """Parameters that also get gradient through calls that were not recorded."""
    gradients: Gradients = field(default_factory=dict)
    """What it left in the gradient buffers, before any clipping."""

    @property
    def trained(self) -> frozenset[str]:
        """The parameters that it gave a gradient."""
        return self.hidden | self.recording.behind(self.recording.heads)

    @cached_property
    def nonfinite(self) -> list[str]:
        return [name for name, gradient in self.gradients.items() if not np.isfinite(gradient).all()]


def calls_behind(heads: Iterable[Value], calls: Sequence[Call]) -> list[Call]:
    """The calls that the heads depend on. MXNet runs the backward pass of a hybridized block as a whole."""
    needed = set(heads)
    regions = set()
    kept = []
    for call in reversed(calls):
        if call.region and call.region not in regions and needed.intersection(call.region.outputs):
            regions.add(call.region)
            needed.update(call.region.outputs)
        if needed.intersection(call.outputs):
            needed.update(call.inputs)
            kept.append(call)
    return kept[::-1]


def by_name(buffers: Mapping[Value, Array]) -> Gradients:
    """Summed over contexts. None stands for zeros."""
    totals: dict[str, Vector] = {}
    for leaf, buffer in buffers.items():
        part = np.zeros(arrays.count(leaf.data)) if buffer is None else arrays.flat(buffer)
        name = leaf.parameter or ""
        totals[name] = totals[name] + part if name in totals else part
    return totals
