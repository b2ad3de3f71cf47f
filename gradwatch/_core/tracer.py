"""Builds a run's trace from what a backend shows it, without waiting for a device."""

import inspect
import math
import sys
import time
import zlib
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from types import FrameType
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import numpy as np

from gradwatch._core.monitor import Monitor
from gradwatch._core.trace import Activation, Change, Rows, Settings, Trace, TracedUpdate, Weight
from gradwatch._numerics.sketch import VALUES_PER_BUCKET, Floats, Sketch, summed_axes

Value = TypeVar("Value", covariant=True)
TRACED_UPDATES = 3
MOST_TRACES = 8  # a loop may go back to a checkpoint any number of times
MOST_ACTIVATIONS = 2500  # in one update
MOST_CALLS = 200_000  # of modules, in one update
MOST_LOSSES = 200_000
MOST_FORWARDS = 256  # of one outermost module without a backward pass, as in a validation with gradients on
MOST_INPUTS = 32
REMEMBERED = 8  # activations


class Later(Protocol, Generic[Value]):
    """A result on its way from a device."""

    @property
    def has_arrived(self) -> bool: ...

    def wait(self) -> Value: ...


class Values(Protocol):
    """A backend's view of a tensor. Each method reads it as it is at the time of the call."""

    shape: list[int]
    """Of the whole tensor."""
    share: float
    """Of its values, the part that this rank holds."""
    is_shard: bool
    unit: float

    def identity(self) -> Hashable:
        """The same for as long as the tensor is unchanged."""

    def sketch(self) -> Later[Sketch]: ...

    def pooled(self) -> Later[Sketch]:
        """The sketch of its sum over `summed_axes`, with the sum's own squares."""

    def sample(self) -> Later[Floats]:
        """Every `sample_stride`-th value of the whole tensor, with zeros for those of other ranks."""


class Stepped(NamedTuple):
    """A parameter that an optimizer is about to update."""

    name: str
    settings: Settings
    weight: Values | None
    gradient: Values | None
    """None if it cannot be read."""


class _Stepping(NamedTuple):
    settings: Settings
    weight: Values
    read: list[Later[Any]]


class Tracer:
    """The methods stand in the order of a step. Call them inside `guard`, and only while it `is_listening`."""

    def __init__(
        self, monitor: Monitor, libraries: tuple[str, ...], deliver: Callable[[Trace], None], is_on: bool
    ) -> None:
        """`libraries` are the folders whose lines are not the user's."""
        self.is_listening = is_on
        self._is_on = is_on
        self._monitor = monitor
        self._libraries = libraries
        self._deliver = deliver
        self._trace = Trace(time.time())
        self._weighed: set[str] = set()
        self._traces = 1
        self._step: int | None = None
        self._update = TracedUpdate()
        """The one whose passes run. It joins the trace at its first optimizer."""
        self.has_given_up = False
        """On the rest of this update's calls of modules."""
        self._calls = 0
        self._forwards: Counter[str] = Counter()
        self._losses: list[Later[float]] = []
        self._ordinals: Counter[tuple[str, bool]] = Counter()
        self._readings: dict[Hashable, tuple[Later[Sketch], Later[Sketch]]] = {}
        self._stepping: dict[str, _Stepping] | None = None
        self._waiting: deque[tuple[Callable[..., None], Sequence[Later[Any]]]] = deque()

    @contextmanager
    def guard(self) -> Iterator[None]:
        """An update with a piece missing would differ from its twin, so a failure ends the trace before it."""
        with self._monitor.guard("tracing an update"):
            try:
                yield
            except BaseException:
                self._trace.updates = [each for each in self._trace.updates if each is not self._update]
                self.is_listening = False
                raise

    def begin_step(self, step: int) -> None:
        """This and `close` are called whether it listens or not."""
        has_jumped = self._step is not None and not 0 <= step - self._step <= 2
        self._step = step
        self._stepping = None
        if has_jumped and self._is_on and self._traces < MOST_TRACES:  # a resume
            self.close()
            self._traces += 1
            self.is_listening = True
        elif self._trace.updates:
            if len(self._trace.updates) >= TRACED_UPDATES:
                self.is_listening = False
            self._collect(waits=False)
            if not (self.is_listening or self._waiting):
                self.close()

    def follows_passes(self) -> bool:
        """Ask before noting anything of a pass. An optimizer that evaluates its closure again is not followed."""
        if self._stepping is not None or not self.is_listening:
            return False
        if self._has_stepped():
            self._start_update()
        return self.is_listening

    def follows_calls(self) -> bool:
        return self.follows_passes() and not self.has_given_up

    def _has_stepped(self) -> bool:
        return bool(self._trace.updates) and self._trace.updates[-1] is self._update

    def _start_update(self) -> None:
        self.is_listening = len(self._trace.updates) < TRACED_UPDATES
        self._update = TracedUpdate()
        self.has_given_up = False
        self._calls = 0
        self._forwards.clear()
        self._losses = []
        self._ordinals.clear()

    def begin_call(self, module: str, unit: float, random_state: int) -> None:
        """Of an outermost module. Each call of the whole model is a micro-batch."""
        update = self._update
        update.unit = max(update.unit, unit)
        if "data" not in update.locations:
            update.locations["data"] = self.users_line()
            update.random_state = random_state
        if not module:
            self._ordinals.clear()
        self._forwards[module] += 1
        self.has_given_up |= self._forwards[module] > MOST_FORWARDS
        update.is_cut_short |= self.has_given_up

    def note_rows(self, module: str, rows: Callable[[], Later[Rows]]) -> None:
        place = f"inputs of {module}", True
        key = f"{module or 'model'}#{self._ordinals[place]}"
        self._ordinals[place] += 1
        data = self._update.data

        def keep(new: Rows) -> None:
            data[key] = data[key] + new if key in data else new

        if self._ordinals[place] <= MOST_INPUTS and self._has_room(len(data) >= MOST_ACTIVATIONS):
            self._then(keep, rows())

    def _has_room(self, is_full: bool) -> bool:
        """Counts one more call, and marks the update as cut short if that cannot be kept."""
        self._calls += 1
        self.has_given_up |= self._calls > MOST_CALLS
        has_room = not (is_full or self.has_given_up)
        self._update.is_cut_short |= not has_room
        return has_room

    def note_activation(self, module: str, is_input: bool, values: Values, location: str | None, random: int) -> None:
        update = self._update
        call = self._ordinals[module, is_input]
        self._ordinals[module, is_input] += 1
        key = f"{module}#{call} {'input' if is_input else 'output'}"

        def is_full() -> bool:
            return key not in update.activations and len(update.activations) >= MOST_ACTIVATIONS

        if math.prod(values.shape) < VALUES_PER_BUCKET or not self._has_room(is_full()):
            return
        update.unit = max(update.unit, values.unit)
        split = zlib.crc32(repr(values.shape).encode())
        pooled_shape = values.shape[len(summed_axes(len(values.shape))) :]

        def keep(whole: Sketch, pooled: Sketch) -> None:
            pooled = Sketch(whole.count, whole.squares, pooled.sums)
            new = Activation(module, is_input, call, location, random, split, whole, pooled_shape, pooled)
            if is_full():
                update.is_cut_short = True
            else:
                update.activations[key] = update.activations[key] + new if key in update.activations else new

        self._then(keep, *self._read(values))

    def _read(self, values: Values) -> tuple[Later[Sketch], Later[Sketch]]:
        """One module's output is mostly the next one's input."""
        identity = values.identity()
        if identity not in self._readings:
            self._readings[identity] = values.sketch(), values.pooled()
            if len(self._readings) > REMEMBERED:
                del self._readings[next(iter(self._readings))]
        return self._readings[identity]

    def has_read(self, values: Values | None) -> bool:
        return values is not None and values.identity() in self._readings

    def note_loss_at(self, location: str) -> None:
        """For a module that returns it. Otherwise the loss's line is that of the backward pass."""
        self._update.locations["loss"] = location

    def note_backward(self, losses: Sequence[Later[float]], random_state: int) -> None:
        update = self._update
        if not update.passes:
            update.locations.setdefault("loss", self.users_line())
            update.last_random_state = random_state
        update.passes += 1
        if len(self._losses) < MOST_LOSSES:
            self._losses += losses
        self._forwards.clear()
        self._ordinals.clear()
        self._readings.clear()

    @property
    def wants_weights(self) -> bool:
        return not self._trace.updates

    def note_model(self, weights: Mapping[str, Values], settings: Settings, modules: dict[str, Settings]) -> None:
        """Just before the first update: by then a checkpoint is loaded, and lazy layers have their weights."""
        self._trace.settings = settings
        self._trace.modules = modules
        for name, values in weights.items():
            self._note_weight(name, values)

    def _note_weight(self, name: str, values: Values) -> None:
        weights = self._trace.weights
        weight = partial(Weight, values.shape, values.unit, values.is_shard)
        self._weighed.add(name)
        self._then(lambda sketch: weights.update({name: weight(sketch)}), values.sketch())

    def before_update(self, step: int, parameters: Sequence[Stepped], unit: float, has_kinks: bool) -> None:
        if self._has_stepped() and step > self._update.step:  # its passes were not seen
            self._start_update()
        if not self.is_listening:
            return
        update = self._update
        if not self._has_stepped():
            update.step = step
            update.locations["update"] = self.users_line()
        self._readings.clear()
        update.has_kinks |= has_kinks
        self._stepping = {}
        for name, settings, weight, gradient in parameters:
            if weight and name not in self._weighed:  # an engine shows its weights one group at a time
                self._note_weight(name, weight)
            if weight and gradient:
                update.unit = max(update.unit, unit, weight.unit)
                read: list[Later[Any]] = [gradient.sketch(), gradient.sample(), weight.sample()]
                self._stepping[name] = _Stepping(settings, weight, read)
            else:
                update.unread.append(name)

    def after_update(self, gradient_factor: float, loss_factor: float) -> None:
        """The factors take out a loss scale, or a sum over the batch."""
        stepping = self._stepping
        self._stepping = None
        if stepping is None:
            return
        update = self._update

        def keep_loss(*parts: float) -> None:
            # It has no squares, so that those of several ranks add up to their mean.
            update.loss = Sketch(1, 0.0, np.array([sum(parts) * loss_factor]))

        def keep_change(name: str, settings: Settings, share: float, *read: Any) -> None:
            update.changes[name] = _change(settings, share, gradient_factor, *read)

        if not self._has_stepped():
            self._trace.updates.append(update)
            if self._losses:
                self._then(keep_loss, *self._losses)
        for name, each in stepping.items():
            self._then(partial(keep_change, name, each.settings, each.weight.share), *each.read, each.weight.sample())

    def close(self) -> None:
        self.is_listening = False
        self._stepping = None
        self._readings.clear()
        self._collect(waits=True)
        trace = self._trace
        self._trace = Trace(time.time())
        self._weighed = set()
        self._update = TracedUpdate()
        self._losses = []
        if trace.updates:
            self._deliver(trace)

    def _then(self, keep: Callable[..., None], *results: Later[Any]) -> None:
        """Calls `keep` with the results once they have arrived, and after all that was asked for earlier."""
        self._waiting.append((keep, results))
        self._collect(waits=False)

    def _collect(self, waits: bool) -> None:
        while self._waiting and (waits or all(each.has_arrived for each in self._waiting[0][1])):
            keep, results = self._waiting.popleft()
            with np.errstate(all="ignore"):  # a NaN is kept as one, whatever the user has asked of NumPy
                keep(*(each.wait() for each in results))

    def users_line(self) -> str | None:
        frame: FrameType | None = sys._getframe(1)
        while frame and (frame.f_code.co_filename.startswith(self._libraries) or _only_passes_on(frame)):
            frame = frame.f_back
        return frame and f"{frame.f_code.co_filename}:{frame.f_lineno}"

    def definition_of(self, kind: type, method: str) -> str | None:
        """None for the framework's own layers."""
        code = getattr(inspect.unwrap(inspect.getattr_static(kind, method, None)), "__code__", None)
        if code is None or code.co_filename.startswith(self._libraries):
            return None
        return f"{code.co_filename}:{code.co_firstlineno}"


def _only_passes_on(frame: FrameType) -> bool:
    return frame.f_code.co_name == "__call__" or frame.f_code.co_filename.endswith("contextlib.py")


def _change(
    settings: Settings, share: float, factor: float, gradient: Sketch, sample: Floats, before: Floats, after: Floats
) -> Change:
    sample = sample * factor
    size = np.abs(sample)
    return Change(
        settings,
        gradient=gradient.times(factor),
        sampled_gradient=Sketch.of(sample, share),
        before=Sketch.of(before, share),
        after=Sketch.of(after, share),
        weighted_step=Sketch.of(size * (after - before), share),
        weighted_weight=Sketch.of(size * before, share).in_at_most(0),  # only its size is used
    )
