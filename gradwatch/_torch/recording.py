"""What the recorder leaves of one backward pass: a graph of operators, with their values and live gradients."""

import enum
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from gradwatch._core.errors import NotCheckable
from gradwatch._numerics.tolerances import FLOAT32_UNIT
from gradwatch._torch.capture.snapshots import Snapshot
from gradwatch._torch.devices import NO_AUTOCAST, Autocast
from gradwatch._torch.model import Model, Site
from gradwatch._torch.operators import Operator
from gradwatch._torch.tensors import map_leaves

if TYPE_CHECKING:
    from gradwatch._torch.aten.judge import Judged
    from gradwatch._torch.capture.samples import Sample
    from gradwatch._torch.distributed.crossings import Crossing
    from gradwatch._torch.distributed.gradients import Arrival
    from gradwatch._torch.recipe.objective import Objective

_orders = count()
MOST_NEAREST = 12
IN_CONTAINER = "in a container"
"""The place of a leak that a Function has returned inside a list or a dictionary."""
OUTSIDE = "a tensor outside the model"
Edge = tuple["Node", int]
"""One output of a node."""
Gradients = dict[int, Tensor]
"""By the position of an input or an output."""
Fingerprints = dict[tuple[str, torch.Size], list[tuple[Tensor, Tensor, Site]]]
"""By operator and shape: a sample of each call's first input, and of its output."""


class Kind(enum.Enum):
    LEAF = enum.auto()
    OPERATOR = enum.auto()
    """One of torch's own, which can run on any path."""
    DERIVATIVE = enum.auto()
    """`autograd.grad(create_graph=True)`, with all that it differentiates as its body."""
    KERNEL = enum.auto()
    """Code that can run only as training runs it: a Function, a library operator, a transform or a compiled graph."""
    REGION = enum.auto()
    """One call of compiled code, with an eager run beside it."""
    UNRECORDED = enum.auto()


@dataclass(frozen=True, slots=True)
class Slot:
    """Stands for one of a node's inputs in its arguments."""

    index: int


class View(NamedTuple):
    """The part of its base that a view covers."""

    base_strides: tuple[int, ...]
    size: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


class Leak(NamedTuple):
    """A tensor that left a checkpoint or a compiled region without its graph."""

    origin: "Node"
    place: Hashable = None
    """Of a checkpoint, the operator inside that made it."""
    weights: tuple[str, ...] = ()
    """Of a region, the parameters that it depends on in eager mode."""


class Body(NamedTuple):
    """The operators inside a node, as a function from its inputs to its outputs."""

    nodes: Sequence["Node"]
    inputs: Sequence[Edge | None]
    outputs: Sequence[Edge | None]


@dataclass
class Kernel:
    """What was seen of a kernel while it ran."""

    custom: type | None = None
    """The `autograd.Function`, if it is one."""
    plain: bool = True
    """Its forward pass called only torch's own operators."""
    communicates: bool = False
    computes: bool = False
    """Its forward pass does more than to move values."""
    detaches: bool = False
    """Something inside it may stop or alter a gradient on purpose."""
    draws: bool = False
    hidden: dict[str, Edge] = field(default_factory=dict)
    """The trainable parameters that it used, though they are not among its inputs."""
    strays: list[Edge] = field(default_factory=list)
    """The activations that its result depends on, though autograd does not know them as its inputs."""
    fingerprints: Fingerprints = field(default_factory=dict)
    closure: list[Tensor] = field(default_factory=list)
    """For a transform: the tensors that its function refers to. They are its last inputs."""
    originals: dict[int, Callable[[], Tensor | None]] = field(default_factory=dict)
    """By position, the inputs that it may also reach in another way, as an ODE solver does through its module."""
    takes_code: bool = False
    dirty: bool = False
    """It returns one of its inputs."""
    is_graph: bool = False
    """It is a compiled graph."""
    wrappers: dict[int, Callable[[Tensor], Tensor]] = field(default_factory=dict)
    """For the inputs of a tensor subclass, whose plain values are kept: what gives them their class again."""
    device_modes: list[Any] = field(default_factory=list)
    """What set the default device while it ran."""
    region: "Region | None" = None
    """For a compiled graph whose eager run drew other dropout masks, and so serves only to narrow a fault down."""


@dataclass
class Region:
    """The eager run of a compiled region."""

    graphs: list["Node"]
    outputs: list[Tensor]
    stand_ins: list[Tensor]
    """For each source, the leaf that took its place."""
    leaves: list["Node"]
    """The nodes of those."""
    record_backward: Callable[..., "Recording"]
    compile: Callable[[Callable[..., Any]], Callable[..., Any]]
    memory_budget: float
    hooks: dict[int, Callable[..., Any]] = field(default_factory=dict)
    forward_error: float = 0.0
    """The relative distance of an output from eager mode's, if rounding cannot explain it."""
    mismatch: str | None = None
    """How its outputs differ from eager mode's in whether they take a gradient."""


@dataclass(eq=False)
class Node:
    """One call in the forward pass, or a leaf. Most fields keep their default on most nodes."""

    # Its place in the graph.
    kind: Kind
    operator: Operator
    site: Site = field(default_factory=Site)
    sources: list[Edge | None] = field(default_factory=list)
    """For each input, where its gradient goes. None for a constant."""
    order: int = field(default_factory=_orders.__next__)
    key: Hashable = None
    """The same for the same call in another step."""
    name: str | None = None
    """A parameter's name, or why the node is unrecorded."""

    # What is needed to run it again.
    function: Callable[..., Any] | None = None
    arguments: tuple[tuple[Any, ...], dict[str, Any]] = field(default_factory=lambda: ((), {}))
    inputs: list[Snapshot | None] | None = None
    """None once released, or if the scope keeps no values of this node."""
    outputs: list[Snapshot | None] = field(default_factory=list)
    sample: "Sample | None" = None
    devices: list[torch.device] = field(default_factory=list)
    autocast: Autocast = NO_AUTOCAST
    written: int | None = None
    """The input that it overwrites."""
    view: View | None = None
    """The part of that input that it overwrites."""
    draws: list[Tensor] | None = None
    hides_draws: bool = False
    random_states: dict[torch.device, Tensor] = field(default_factory=dict)
    """Where the draws are not known: the generators that moved meanwhile, as they were before."""

    # What is needed to read and judge its gradients.
    unit: float = FLOAT32_UNIT
    judged: list["Judged"] = field(default_factory=list)
    """The aten kernels of its forward pass."""
    opaque: bool = False
    """Some of its kernels cannot be judged alone, so it is judged as a whole."""
    shapes: dict[int, torch.Size] = field(default_factory=dict)
    """Of the outputs whose gradient may arrive in the shape of their base."""
    hooks: dict[int, Site] = field(default_factory=dict)
    """By output, where a gradient hook was registered."""
    differentiated: bool = False
    """A derivative of it is part of the loss, so gradient also enters it from the side."""
    is_distributed: bool = False
    """Its tensors are spread over ranks or on their way, so no values are kept and it cannot run again."""

    # What may explain a wrong or a missing gradient.
    saved_through: str | None = None
    """The hook that packed what it saved for backward."""
    edited: bool = False
    """One of its tensors was overwritten behind autograd's back before the backward pass."""
    shares_memory: bool = False
    """One of its inputs can be overwritten from outside torch, as through a NumPy array."""
    leaks: tuple[Leak, ...] = ()
    """Among its constants."""
    borrowers: dict["Leak", "Node"] = field(default_factory=dict)
    """By the place that a leak of its own came from, an operator on the way to the loss that used it."""

    # What only some kinds of node have.
    body: Body | None = None
    kernel: Kernel | None = None
    region: Region | None = None
    crossing: "Crossing | None" = None
    items: Tensor | int | None = None
    """For a reduction to one number: over how many items."""
    value: Tensor | None = None
    """For a parameter that is a piece of a flat one, and so no leaf of autograd's."""

    @staticmethod
    def next_order() -> int:
        """A node comes after all its sources."""
        return next(_orders)

    @property
    def signature(self) -> Hashable:
        """Shared by the calls that one line makes for all layers."""
        return self.operator.name, self.site.location, self.kernel and self.kernel.custom

    def filled(self, inputs: Sequence[Any], arguments: Any = None) -> tuple[tuple[Any, ...], dict[str, Any]]:
        arguments = arguments or self.arguments
        inputs = list(inputs)
        if self.kernel:
            for index, wrap in self.kernel.wrappers.items():
                inputs[index] = wrap(inputs[index])
        args, kwargs = map_leaves(lambda each: inputs[each.index] if type(each) is Slot else each, arguments)
        return args, kwargs

    def release(self) -> None:
        self.inputs = self.draws = self.body = self.sample = self.crossing = None
        self.outputs = []
        if self.kernel:
            self.kernel.closure = []
            self.kernel.region = None
        if self.region:
            for graph in self.region.graphs:
                graph.release()
        self.region = None


@dataclass(eq=False)
class Call:
    """A node, or a corner of one, with all that is needed to run it again."""

    node: Node
    inputs: list[Tensor]
    outputs: list[Tensor | None]
    incoming: Gradients
    outgoing: Gradients | None
    """As training computed them. None where they could not be told apart, and a repeat must stand in."""
    wanted: list[int]
    """The inputs whose gradient leads to a parameter."""
    draws: list[Tensor] | None = None
    body: Body | None = None
    whole: bool = True
    hooked: bool = False
    """A hook on its autograd node may have changed `outgoing`."""
    addresses: tuple[int, ...] = ()
    compared: list[int] = field(default_factory=list)
    """Those of `wanted` for which `outgoing` is training's own."""
    arguments: tuple[tuple[Any, ...], dict[str, Any]] | None = None
    """For a corner, in place of the node's."""


@dataclass
class Live:
    """What the backward pass showed of one node."""

    incoming: Gradients = field(default_factory=dict)
    outgoing: Gradients = field(default_factory=dict)
    reached: bool = False
    wired: bool = False
    hooked: bool = False
    before_hooks: Gradients = field(default_factory=dict)
    after_hooks: Gradients = field(default_factory=dict)
    """For hooked outputs, fingerprints of the gradient."""
    nested: list[Tensor] | None = None
    """For a kernel whose backward ran a backward pass of its own: fingerprints of that pass's roots and results."""
    given: list[Tensor | None] = field(default_factory=list)
    returned: Gradients = field(default_factory=dict)
    """For a kernel, fingerprints of the gradients that it was given and that it returned."""
    recomputed: Fingerprints = field(default_factory=dict)
    remade: dict[Hashable, Node] = field(default_factory=dict)
    """By place, the operators that its backward pass computed again with a graph."""
    judged: list["Judged"] = field(default_factory=list)
    """The aten kernels of its backward pass."""
    total: Tensor | None = None
    """For a parameter, the sum of its gradient, which shows a NaN or an infinity."""
    eager: "Recording | NotCheckable | None" = None
    """For a compiled region, the same backward pass through its eager run, or why there is none."""
    arrival: "Arrival | None" = None
    """For a leaf under an engine, the slopes of its gradient before the reduction."""
    overwrote: tuple[Edge, float] | None = None
    """Whose gradient it overwrote, and by what relative amount."""


@dataclass(eq=False)
class Recording:
    model: Model
    nodes: list[Node]
    """In the order of the forward pass."""
    roots: dict[Edge, Tensor]
    leaves: list[Node]
    """Those that the pass computes a gradient for."""
    complete: bool
    """Whether every operator's values were kept, and not only a sample's."""
    site: Site = field(default_factory=Site)
    live: dict[Node, Live] = field(default_factory=dict)
    calls: list[Call] = field(default_factory=list)
    """Whole ones: all if it is complete, and otherwise those among the samples."""
    samples: list[Call] = field(default_factory=list)
    beyond: Sequence[str] = (OUTSIDE,)
    """The parameters nearest behind the leaves that are none, such as a checkpointed block's inputs."""
    further: Sequence[str] = ()
    """All parameters behind those leaves."""
    losses: list[Tensor] = field(default_factory=list)
    """Fingerprints of the roots' values."""
    handed_in: "dict[Edge, Arrival]" = field(default_factory=dict)
    """Under an engine, the roots that are no losses, such as a pipeline stage's outputs."""
    measures_crossings: bool = False
    accumulates: bool = True
    began_earlier: bool = False
    """It reaches a parameter through a forward pass that began before the recording did."""
    enclosing: Live | None = None
    """Of the kernel in whose backward this pass ran."""
    objective: "Objective | None" = None

    def continues_in(self, outer: "Recording", edges: Sequence[Edge | None]) -> None:
        """The gradients of its leaves that are no parameters go on along these edges of `outer`."""
        self.beyond = [name for edge in edges for name in outer.nearest(edge)] or self.beyond
        self.further = [*outer.behind(edge[0] for edge in edges if edge), *outer.further]

    def calls_of(self, *kinds: Kind) -> list[Call]:
        """Those that a gradient reached, from the loss backwards."""
        calls = [
            call for call in self.calls if call.node.kind in kinds and call.incoming and call.node in self.upstream
        ]
        return sorted(calls, key=lambda call: -call.node.order)

    def reached(self, names: Iterable[str]) -> list[Node]:
        """The nodes that gradient passed on its way to these parameters, from the loss backwards."""
        wanted = self.bits(names, others=True)
        return [node for node in reversed(self.nodes) if self.live[node].reached and self.upstream[node] & wanted]

    @cached_property
    def upstream(self) -> dict[Node, int]:
        """For each node, one bit for each of `leaves` that its gradient reaches."""
        bits = {leaf: 1 << index for index, leaf in enumerate(self.leaves)}
        for node in self.nodes:
            for source in all_sources(node):
                bits[node] = bits.get(node, 0) | bits.get(source[0], 0)
            bits.setdefault(node, 0)
        return bits

    @cached_property
    def call_of(self) -> dict[Node, Call]:
        return {call.node: call for call in self.calls}

    @cached_property
    def parameters(self) -> dict[str, Node]:
        return {leaf.name: leaf for leaf in self.leaves if leaf.name}

    @cached_property
    def positions(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.model.parameters())}

    def bits(self, names: Iterable[str], others: bool = False) -> int:
        """Those of the named parameters, and perhaps of the leaves that are no parameters."""
        chosen = set(names)
        flags = [leaf.name in chosen or (others and leaf.name is None) for leaf in self.leaves]
        return int("".join("1" if flag else "0" for flag in reversed(flags)) or "0", 2)  # adding up bits is quadratic

    def names(self, bits: int) -> list[str]:
        pairs = zip(self.leaves, reversed(f"{bits:b}"), strict=False)
        return [leaf.name for leaf, digit in pairs if digit == "1" and leaf.name]

    def behind(self, nodes: Iterable[Node]) -> list[str]:
        """The parameters whose gradient passes through any of these nodes."""
        bits = 0
        for node in nodes:
            bits |= self.upstream.get(node, 0)
        return self.names(bits)

    def nearest(self, edge: Edge | None) -> list[str]:
        """The parameters of the first layers that a gradient along this edge reaches."""
        if edge is None:
            return []
        names: list[str] = []
        for name in self._nearest.get(edge[0], ()):
            names += [name] if name else self.beyond
        return list(dict.fromkeys(names))

    @cached_property
    def _nearest(self) -> dict[Node, tuple[str | None, ...]]:
        """None stands for a leaf that is no parameter. A residual stream reaches all layers, so only the last count."""
        found: dict[Node, tuple[str | None, ...]] = {}
        for node in filter(self.upstream.get, self.nodes):
            sources = sorted((edge[0] for edge in all_sources(node) if edge[0] in found), key=lambda each: -each.order)
            own = [name for each in (node, *sources) if (name := parameter_of(each))]
            further = list(dict.fromkeys(name for each in sources for name in found[each]))[:MOST_NEAREST]
            is_outside = node.kind is Kind.LEAF and not own
            found[node] = (None,) if is_outside else tuple(own or further)
        return found


def all_sources(node: Node) -> list[Edge]:
    sources = [source for source in node.sources if source]
    if node.kernel:
        sources += node.kernel.hidden.values()
    return sources


def parameter_of(node: Node) -> str | None:
    """The parameter that this node is, or is only a cast or a view of."""
    while node.operator.moves and len(node.sources) == 1 and node.sources[0]:
        node = node.sources[0][0]
    return node.name if node.kind is Kind.LEAF else None


def ancestors(edges: Iterable[Edge | None]) -> list[Node]:
    """Every node that gradient flows to from these edges, in the order of the forward pass."""
    stack = [edge[0] for edge in edges if edge]
    found = set()
    while stack:
        if (node := stack.pop()) not in found:
            found.add(node)
            stack += [source[0] for source in all_sources(node)]
    return sorted(found, key=lambda node: node.order)


def values_of(snapshots: Iterable[Snapshot | None]) -> list[Any]:
    return [each and each.tensor for each in snapshots]


def add_to(gradients: dict[Any, Tensor], more: Mapping[Any, Tensor]) -> None:
    for key, gradient in more.items():
        if (held := gradients.get(key)) is not None:
            gradient = gradient.to(held.device)
            gradient = gradient + held if held.is_sparse else held + gradient  # torch adds sparse to dense only
        gradients[key] = gradient
