"""Writes down a live forward and backward pass, without changing it.

Only calls that depend on a watched parameter are kept. Everything else that they read (the batch, frozen weights,
samples, detached values) is copied, and is a constant from then on.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext

import mxnet as mx
import numpy as np

from gradwatch._core.errors import NotCheckable
from gradwatch._core.records import Notice
from gradwatch._gluon import arrays, devices
from gradwatch._gluon.capture import draws, private
from gradwatch._gluon.capture.interception import Event
from gradwatch._gluon.capture.private import Array, Parameter, Symbol
from gradwatch._gluon.capture.recording import BackwardPass, Call, Recording, Site, Value, by_name, calls_behind

MOST_CALLS = 200_000  # a loop that records for ever and never updates must not fill the memory


class Recorder:
    def __init__(
        self,
        parameters: Mapping[str, Parameter],
        on_pass: Callable[[BackwardPass], None],
        timed: Callable[[], AbstractContextManager[None]] = nullcontext,
        lists_idle: bool = False,
    ) -> None:
        """With `lists_idle`, the parameters that a pass does not read are compared too: their buffers are empty."""
        self._lists_idle = lists_idle
        self.failure: Notice | None = None
        self.kernel_draws = False
        """Whether a kernel of the user's drew from MXNet's generator, which nothing can put back."""
        self.began_earlier: set[str] = set()
        """Parameters that got gradient from a backward pass of which no forward call was recorded."""
        self.hand_written: set[tuple[str, str | None]] = set()
        """The name and line of each of the user's operators that has run on values that take a gradient."""
        self._read_by_functions: set[str] = set()
        self._parameters = parameters
        self._on_pass = on_pass
        self._timed = timed
        self._calls: list[Call] = []
        self._sizes: dict[Call, int] = {}
        # By the name of the array's node in autograd's graph, which follows it through copies and `detach`.
        self._computed: dict[str, dict[int, Value]] = {}
        self._copies: dict[str, Value] = {}
        self._variables: dict[str, tuple[str, int] | None] = {}
        self._numpy_shapes = False

    def unrecordable(self, reason: Notice) -> None:
        """Gives the step up, and frees every copy."""
        self.failure = self.failure or reason
        self._calls = []
        self._sizes = {}
        self._computed = {}
        self._copies = {}

    def drawn_in_kernel(self, operator: str) -> None:
        """Called on one of MXNet's threads."""
        self.kernel_draws = True
        self.failure = self.failure or Notice(
            f"a custom operator calls {operator}, and a replay would change the random numbers that it gets. "
            "Draw them outside the operator and pass them in."
        )

    def overwritten(self, written: Sequence[Array]) -> None:
        if self._copies:
            for key in _keys(written):
                self._copies.pop(key, None)

    def read_inside_function(self, read: Sequence[Array]) -> None:
        for key in _keys(read):
            if owner := self._owner(key):
                self._read_by_functions.add(owner[0])

    def call(self, event: Event) -> Callable[[], None]:
        if self.failure:
            return lambda: None
        with self._timed():
            traced = [self._trace(array, event.site) for array in event.inputs]
            if not any(traced):
                return lambda: None
            inputs = [value or self._constant(array) for value, array in zip(traced, event.inputs, strict=True)]
        return lambda: self._keep(event, inputs)

    def _keep(self, event: Event, inputs: list[Value]) -> None:
        if self.failure:
            return
        with self._timed():
            self._numpy_shapes |= mx.is_np_shape()
            drawn = {index: arrays.snapshot(array) for index, array in event.drawn.items()}
            if event.graph:
                shapes = [array.shape for array in event.inputs]
                calls, outputs, size = event.graph.expand(inputs, shapes, drawn, event.site)
            else:
                outputs = [Value() for _ in event.outputs]
                calls = _calls_for(event, inputs, outputs, drawn.get(0))
                size = sum(map(arrays.count, event.outputs))
            self._calls += calls
            self.hand_written.update((call.name, call.site.location) for call in calls if call.is_users)
            if calls:
                self._sizes[calls[-1]] = size
            for array, value in zip(event.outputs, outputs, strict=True):
                if (node := _node(array)) is not None:
                    self._computed.setdefault(_key(node), {})[id(array)] = value
            if len(self._calls) > MOST_CALLS:
                raise NotCheckable(f"the step has over {MOST_CALLS} operators. Check a shorter one.")

    def backward(
        self, heads: list[Array], gradients: list[Array], retain_graph: bool, train_mode: bool
    ) -> Callable[[], None]:
        if self.failure:
            return lambda: None
        with self._timed():
            site = Site(None, None, train_mode, heads[0].context)
            values = [self._trace(head, site) or self._constant(head) for head in heads]
            calls = calls_behind(values, self._calls)
            gradients = [None if gradient is None else arrays.snapshot(gradient) for gradient in gradients]
            elements = sum(self._sizes.get(call, 0) for call in calls)
            recording = Recording(calls, values, gradients, train_mode, self._numpy_shapes, elements)
            if self._lists_idle:
                recording.idle = self._idle_leaves(recording)
            _require_room(recording.leaves)
            recording.before = {leaf: arrays.snapshot(leaf.buffer) for leaf in recording.leaves}
            hidden = frozenset(self._read_by_functions).union(*(value.hides for value in recording.sources))
            ended = BackwardPass(recording, [arrays.snapshot(head) for head in heads], hidden)
            self._copies.clear()
            if not retain_graph:
                self._forget(set(calls))
        return lambda: self._finish(ended)

    def _idle_leaves(self, recording: Recording) -> list[Value]:
        read = {value.parameter for call in recording.calls for value in call.inputs}
        return [
            self._leaf(name, name, 0)
            for name, parameter in self._parameters.items()
            if name not in read and private.gradient_arrays(parameter)
        ]

    def _forget(self, spent: set[Call]) -> None:
        """MXNet has freed this graph too. A long accumulation window would otherwise keep every copy."""
        self._calls = [call for call in self._calls if call not in spent]
        self._sizes = {call: size for call, size in self._sizes.items() if call not in spent}
        values = {value for call in spent for value in call.outputs}
        self._computed = {key: known for key, known in self._computed.items() if values.isdisjoint(known.values())}

    def _finish(self, ended: BackwardPass) -> None:
        if not ended.recording.leaves:
            self.began_earlier |= ended.hidden
        elif not self.failure:
            with self._timed():
                ended.gradients = by_name({leaf: leaf.buffer for leaf in ended.recording.leaves})
            self._on_pass(ended)

    def _trace(self, array: Array, site: Site) -> Value | None:
        """The value of an array that depends on a watched parameter."""
        node = _node(array)
        return None if node is None else self._trace_node(node, site, id(array))

    def _trace_node(self, node: Symbol, site: Site, identity: int = 0) -> Value | None:
        key = _key(node)
        if known := self._computed.get(key):  # two outputs of a hybridized block can have one name
            return next(iter(known.values())) if len(known) == 1 else known.get(identity)
        if owner := self._owner(key):
            return self._leaf(key, *owner)
        # Reshaping and slicing along the first axis make views, which pass through no operator call.
        children = node.get_children()
        if children is None or len(children.list_outputs()) != 1:
            return None
        attributes = node.list_attr()
        if set(attributes) not in ({"shape"}, {"begin", "end"}):
            return None
        base = self._trace_node(children, site)
        if base is None:
            return None
        operator = "Reshape" if "shape" in attributes else "slice"
        if attributes.get("shape") == "[]":
            operator = "_np_reshape"
            attributes = {"newshape": "()"}
        view = Value()
        self._calls.append(Call(operator, attributes, [base], [view], site))
        self._computed[key] = {identity: view}
        return view

    def _owner(self, key: str) -> tuple[str, int] | None:
        """The watched parameter behind a variable, and the index of its context."""
        if key.startswith("var") and key not in self._variables:  # deferred initialization adds variables
            self._variables[key] = None
            for name, parameter in self._parameters.items():
                if parameter.grad_req != "null":
                    for index, node in enumerate(map(_node, private.weight_arrays(parameter))):
                        self._variables["" if node is None else _key(node)] = name, index
        return self._variables.get(key)

    def _leaf(self, key: str, name: str, index: int) -> Value:
        if key not in self._copies:
            parameter = self._parameters[name]
            data = _copy(private.weight_arrays(parameter)[index])
            self._copies[key] = Value(data, name, parameter.grad_req, private.gradient_arrays(parameter)[index])
        return self._copies[key]

    def _constant(self, array: Array) -> Value:
        if (node := _node(array)) is None:
            return Value(_copy(array))
        if (key := _key(node)) not in self._copies:
            variables = [name for name in node.list_inputs() if name.startswith("var")]
            hides = frozenset(owner[0] for owner in map(self._owner, variables) if owner)
            # Some kernels go wrong only when an input wants no gradient, so replays must know which ones do.
            value = Value(_copy(array), grad_req="write" if variables else "null", hides=hides)
            if key in self._computed:
                return value
            self._copies[key] = value
        return self._copies[key]


def _calls_for(event: Event, inputs: list[Value], outputs: list[Value], drawn: Array) -> list[Call]:
    """What a replay runs in place of one imperative call. `drawn` is its dropout mask, if that was seen."""
    call = Call(event.operator, event.attributes, inputs, outputs, event.site, function=event.function)
    if call.is_users:
        call.seen = [arrays.snapshot(array) for array in event.outputs]
    if call.operator == "_copyto":
        target = event.outputs[0]
        place = {"device": target.context.device_type, "id": str(target.context.device_id)}
        call.attributes = {**place, "dtype": np.dtype(target.dtype).name}  # `astype` is a copy too
    if draws.is_constant(call.operator, call.attributes, len(inputs)):
        drawn = arrays.snapshot(event.outputs[0])
    return draws.without_draws(call, drawn)


def _copy(array: Array) -> Array:
    if array.stype == "default" and (size := 4 * array.size) > 2**22:
        devices.require_memory(8 * size, array.context)
    return arrays.snapshot(array)


def _require_room(leaves: Sequence[Value]) -> None:
    """For the gradient buffers as they were, and for the new gradients in float64."""
    if (size := sum(arrays.count(leaf.data) for leaf in leaves)) > 2**20:
        devices.require_memory(16 * size, leaves[0].data.context)


def _node(array: Array) -> Symbol | None:
    try:
        return mx.autograd.get_symbol(array)
    except mx.MXNetError:  # it is in no graph
        return None


def _key(node: Symbol) -> str:
    return str(node.list_outputs()[0])


def _keys(given: Sequence[Array]) -> list[str]:
    """Of those that are in a graph."""
    return [_key(node) for node in map(_node, given) if node is not None]
