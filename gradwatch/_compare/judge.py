"""Measures two traces against each other, and says how much of each distance rounding explains.

Rounding grows along a computation, but slowly. So a distance is a difference when it is `MARGIN` times what had been
reached before it.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

from gradwatch._compare.alignment import Alignment, parent_of
from gradwatch._core.trace import Activation, Change, Trace, TracedUpdate
from gradwatch._numerics.sketch import Sketch
from gradwatch._numerics.tolerances import BFLOAT16_UNIT, FLOAT32_UNIT, FLOOR, LONG_SUM_ERROR, MARGIN

STAGES = ("weights", "data", "forward", "loss", "gradient", "update")
COARSEST_GRADIENT = 0.9  # allowed before any is measured, so that a reversed one shows; and for one that is lost
NORM_GAIN = 4  # a norm takes out the mean, and leaves its rounding
FEW_BUCKETS = 16
HEALED = 30  # times closer, for an enclosing module to show that a difference inside it came to nothing
# In the others, such as Lion and Muon, a rounding can turn the step of an element whose gradient is large.
SMOOTH_OPTIMIZERS = ("sgd", "nag", "adam", "adamw", "adamax", "rmsprop", "adagrad", "adadelta")


@dataclass(frozen=True)
class Place:
    """One quantity, in both runs."""

    step: int
    stage: str
    name: str | None
    """A module or a parameter, as the first run calls it."""
    distance: float
    explained: float
    locations: tuple[str | None, str | None] = (None, None)
    labels: tuple[str, str] | None = None
    """What each run calls the module or the parameter that was measured."""
    is_input: bool = False
    """`name` is then the module around that one, whose code has computed the input."""
    kind: str = ""
    """What more is known, as a key of `result.ADVICE`."""
    sizes: tuple[float, float] = (math.nan, math.nan)
    least_size: float = 0.0
    """The distance is relative to this where both sizes are smaller."""
    is_harmless: bool = False
    """It is more than rounding, but what follows from it is not."""

    @property
    def jumps(self) -> bool:
        return self.distance > self.explained

    @property
    def differs(self) -> bool:
        return self.jumps and not self.is_harmless

    @property
    def could_hide(self) -> float:
        """The largest difference that would pass as rounding, relative to the quantity's own size."""
        size = max(self.sizes)
        return self.explained * self.least_size / size if 0 < size < self.least_size else self.explained


class Judge:
    """Call `places` for each update in turn: it carries what rounding has done so far."""

    def __init__(self, a: Trace, b: Trace, alignment: Alignment) -> None:
        self._traces = a, b
        self._alignment = alignment
        self._last_changes: dict[str, tuple[int, Change, Change]] = {}
        """With their step."""
        self._gradient_distances: dict[str, float] = defaultdict(float)
        self._drift = 0.0
        self._level = 0.0
        """The largest distance in a forward pass that was rounding."""

    def places(self, index: int) -> list[Place]:
        self._a, self._b = (trace.updates[index] for trace in self._traces)
        self._floor = max(2 * self._a.unit, 2 * self._b.unit, LONG_SUM_ERROR)
        weights = self._later_weights() if index else list(self._first_weights())
        self._note_drift()
        forward = list(self._forward())
        loss = list(self._loss())
        gradients = self._gradients(forward)
        forward = _excuse_forward(forward, gradients)
        if gradients and not any(each.jumps for each in gradients):
            loss = [replace(each, is_harmless=each.jumps) for each in loss]
        data = self._data(forward, [*loss, *gradients])
        return [*weights, *data, *forward, *loss, *gradients, *self._updates()]

    def _place(self, stage: str, name: str | None, distance: float, explained: float) -> Place:
        locations = self._a.locations.get(stage), self._b.locations.get(stage)
        return Place(self._a.step, stage, name or None, distance, explained, locations)

    def _at_parameter(self, stage: str, name: str, distance: float, explained: float) -> Place:
        other = self._alignment.parameters[name].other
        locations = _location_of(self._a, name), _location_of(self._b, other)
        return Place(self._a.step, stage, name, distance, explained, locations, (name, other))

    def _changes(self) -> Iterator[tuple[str, Change, Change]]:
        for name, match in self._alignment.parameters.items():
            if name in self._a.changes and match.other in self._b.changes:
                yield name, self._a.changes[name], self._b.changes[match.other]

    def _first_weights(self) -> Iterator[Place]:
        a, b = self._traces
        for name, match in self._alignment.parameters.items():
            place = self._at_parameter("weights", name, match.distance, match.explained)
            counts = math.prod(a.weights[name].shape), math.prod(b.weights[match.other].shape)
            yield replace(place, kind="shape", sizes=counts) if counts[0] != counts[1] else place

    def _later_weights(self) -> list[Place]:
        """The last update has been judged, so this is about what the loop did to them since."""
        places = []
        for name, ours, theirs in self._changes():
            match = self._alignment.parameters[name]
            if match.is_transposed or name not in self._last_changes:
                continue
            step, old, other_old = self._last_changes[name]
            moved = max(ours.before.distance(old.after), theirs.before.distance(other_old.after))
            carried = old.after.distance(other_old.after) + moved * math.sqrt(self._gradient_distances[name])
            distance = ours.before.distance(theirs.before)
            place = self._at_parameter("weights", name, distance, MARGIN * carried + match.explained)
            if moved and not (old.weighted_step.size or other_old.weighted_step.size):  # the loop has no optimizer
                places.append(replace(place, step=step, stage="update", kind="by_hand"))
            else:
                places.append(replace(place, kind="edited"))
        return places

    def _note_drift(self) -> None:
        """How far apart rounding has taken the weights. A bias starts at zero, so it counts with its module's rest."""
        moved: dict[str, list[tuple[float, float]]] = defaultdict(list)
        sketches = {name: (ours.after, theirs.after) for name, (_, ours, theirs) in self._last_changes.items()}
        sketches |= {name: (ours.before, theirs.before) for name, ours, theirs in self._changes()}
        for name, (ours, theirs) in sketches.items():
            if not self._alignment.parameters[name].is_transposed and ours.is_finite:
                norm = ours.size * math.sqrt(math.prod(self._traces[0].weights[name].shape))
                moved[parent_of(name)].append((ours.distance(theirs) * norm, norm))
        for of_module in moved.values():
            distance, norm = (math.hypot(*column) for column in zip(*of_module, strict=True))
            self._drift = max(self._drift, distance / norm if norm else 0.0)

    def _data(self, forward: list[Place], later: list[Place]) -> list[Place]:
        """An input that only one run gives its model, such as the labels, is no difference."""
        a, b = self._a.data.values(), self._b.data.values()
        if not (a and b):
            return []
        ours = [each for each in a if not any(map(each.matches, b))]
        theirs = [each for each in b if not any(map(each.matches, a))]
        place = self._place("data", None, float(bool(ours and theirs)), 0.0)
        # A hash changes with the layout, and with the rounding of floats. Then the first module must differ too.
        is_proof = any(x.is_integer and y.is_integer and x.shape == y.shape for x in ours for y in theirs)
        effects = [*forward, *later] if is_proof or not forward else forward[:1]
        return [replace(place, is_harmless=place.jumps and not any(each.differs for each in effects))]

    def _forward(self) -> Iterator[Place]:
        theirs_by_call = {(each.module, each.is_input, each.call): each for each in self._b.activations.values()}
        states = self._a.random_state, self._b.random_state
        for ours in self._a.activations.values():
            if ours.module not in self._alignment.modules:
                continue
            theirs = theirs_by_call.get((self._alignment.modules[ours.module], ours.is_input, ours.call))
            if theirs is None or (distance := _distance(ours, theirs)) is None:
                continue
            name = parent_of(ours.module) if ours.is_input else ours.module
            is_norm = "Norm" in str(self._traces[0].modules.get(ours.module, {}).get("class")) and not ours.is_input
            inherited = max(self._level * (NORM_GAIN if is_norm else 1), self._drift * _gain(ours, theirs))
            place = self._place("forward", name, distance, MARGIN * (inherited + self._floor))
            kind = self._draws(states, (ours.random_state, theirs.random_state), ours.split == theirs.split)
            states = ours.random_state, theirs.random_state
            if not place.jumps:
                self._level = max(self._level, distance)
            place = replace(place, locations=(ours.location, theirs.location), labels=(ours.module, theirs.module))
            place = replace(place, is_input=ours.is_input, kind=kind)
            yield _sized(place, ours.whole, theirs.whole)
        self._states = states

    def _draws(self, before: tuple[int, int], after: tuple[int, int], has_same_split: bool) -> str:
        """What the runs did with their random generators since the last place that both have."""
        drew = [old != new for old, new in zip(before, after, strict=True)]
        if not all(drew):
            return "one_draws" if any(drew) else ""
        # On an accelerator, the same state gives another mask in each dtype.
        is_alike = self._a.unit == self._b.unit or self._traces[0].settings.get("device") == "cpu"
        return "" if after[0] == after[1] and has_same_split and is_alike else "masks"

    def _loss(self) -> Iterator[Place]:
        a, b = self._a, self._b
        if a.loss and b.loss:
            explained = MARGIN * (max(self._level, self._drift) + self._floor)
            place = self._place("loss", None, a.loss.distance(b.loss), explained)
            kind = self._draws(self._states, (a.last_random_state, b.last_random_state), a.passes == b.passes)
            place = replace(place, kind=kind, sizes=(a.loss.mean, b.loss.mean))
            yield place if a.loss.is_finite and b.loss.is_finite else replace(place, kind="nonfinite")

    def _gradient_pairs(self) -> dict[str, tuple[Sketch, Sketch]]:
        """From the loss backwards. One that is missing is zero."""
        pairs = {}
        for name, match in reversed(self._alignment.parameters.items()):
            found = self._a.changes.get(name), self._b.changes.get(match.other)
            known = [each.gradient for each in found if each]
            if known and name not in self._a.unread and match.other not in self._b.unread:
                ours, theirs = (each.gradient if each else known[0].times(0.0) for each in found)
                pairs[name] = ours.in_at_most(0) if match.is_transposed else ours, theirs
        return pairs

    def _gradients(self, forward: list[Place]) -> list[Place]:
        pairs = self._gradient_pairs()
        least = _least_sizes(pairs, self._floor)
        inherited = min(self._inherited_by_gradients(forward), COARSEST_GRADIENT / MARGIN)
        level = 0.0  # the largest distance so far that was rounding
        level_of_long = 0.0  # a short gradient's distance says little about the others
        places = list(self._common_factor(pairs))
        for name, (ours, theirs) in pairs.items():
            explained = MARGIN * (max(level if _is_short(ours) else level_of_long, inherited) + self._floor)
            if not (ours.size and theirs.size):
                explained = min(explained, COARSEST_GRADIENT)
            place = self._at_parameter("gradient", name, ours.distance(theirs, least[name]), explained)
            if not place.jumps:
                level = max(level, place.distance)
                if not _is_short(ours):
                    level_of_long = max(level_of_long, place.distance)
            places.append(_sized(replace(place, least_size=least[name]), ours, theirs))
        for name, (ours, theirs) in pairs.items():
            distance = ours.distance(theirs)
            if len(ours.sums) < FEW_BUCKETS and ours.size:  # its own estimate may be far too small
                distance = max(distance, level * max(least[name] / ours.size, 1.0))
            self._gradient_distances[name] = max(self._gradient_distances[name], distance)
        return places

    def _inherited_by_gradients(self, forward: list[Place]) -> float:
        """What the forward pass's rounding becomes in the backward pass."""
        is_measured = len(forward) > 1 and not any(each.jumps for each in forward)
        if is_measured and not (self._level or self._drift):  # the forward passes agree in every bit
            return 0.0
        level = self._level if is_measured else max(self._level, self._floor / 2)
        # A softmax feels the absolute error of its logits, and a squared error that error over the residual.
        output = max(forward[-1].sizes) if forward else 1.0
        loss = abs(self._a.loss.mean) if self._a.loss else 1.0
        through_loss = level * output / math.sqrt(loss) if 0 < loss < 1 else level * output
        # A rounding that flips a ReLU or a maximum changes that unit's gradient whole, hence the root.
        flips = math.sqrt(2 * level) if self._a.has_kinks or self._b.has_kinks else 0.0
        return max(FLOOR / MARGIN, level, self._drift, through_loss, flips)

    def _common_factor(self, pairs: dict[str, tuple[Sketch, Sketch]]) -> Iterator[Place]:
        """What is left once the factor is taken out measures the rounding."""
        sized = [(x, y) for x, y in pairs.values() if x.is_finite and y.is_finite and x.size and y.size]
        if len(sized) > 1:
            factor = statistics.median_low(y.size / x.size for x, y in sized)
            left = statistics.median_high(x.times(factor).distance(y) for x, y in sized)
            explained = MARGIN * (left + self._floor + max(self._level, self._drift))
            place = self._place("loss", None, abs(factor - 1) / max(factor, 1), explained)
            yield replace(place, stage="gradient", kind="factor", sizes=(1.0, factor))

    def _updates(self) -> Iterator[Place]:
        """Each is judged given its gradient."""
        for name, ours, theirs in self._changes():
            match = self._alignment.parameters[name]
            self._last_changes[name] = self._a.step, ours, theirs
            if not match.is_transposed and (ours.weighted_step.size or theirs.weighted_step.size):
                in_sample = ours.sampled_gradient.distance(theirs.sampled_gradient)
                self._gradient_distances[name] = max(self._gradient_distances[name], in_sample)
                distance = ours.weighted_step.distance(theirs.weighted_step)
                place = self._place("update", name, distance, self._explained_in_update(name, ours, theirs))
                yield _sized(replace(place, labels=(name, match.other)), ours.weighted_step, theirs.weighted_step)

    def _explained_in_update(self, name: str, ours: Change, theirs: Change) -> float:
        carried = self._gradient_distances[name]
        optimizers = [str(each.settings.get("optimizer")).lower() for each in (ours, theirs)]
        if carried and not all(each.endswith(SMOOTH_OPTIMIZERS) for each in optimizers):
            carried = math.sqrt(carried) + BFLOAT16_UNIT
        a, b = self._traces
        unit = max(a.weights[name].unit, b.weights[self._alignment.parameters[name].other].unit, FLOAT32_UNIT)
        step = max(ours.weighted_step.size, theirs.weighted_step.size)
        stored = unit * ours.weighted_weight.size / step if step else 0.0
        return MARGIN * (carried + LONG_SUM_ERROR + stored)


def _sized(place: Place, ours: Sketch, theirs: Sketch) -> Place:
    kind = place.kind if ours.is_finite and theirs.is_finite else "nonfinite"
    return replace(place, kind=kind, sizes=(ours.size, theirs.size))


def _distance(ours: Activation, theirs: Activation) -> float | None:
    if ours.split == theirs.split:
        return ours.whole.distance(theirs.whole)
    return ours.pooled.distance(theirs.pooled) if ours.pooled_shape == theirs.pooled_shape else None


def _gain(ours: Activation, theirs: Activation) -> float:
    """A bias that has drifted moves all rows alike, and so counts for more in a sum in which the rest cancels."""
    pooled = ours.pooled
    if ours.split == theirs.split or not (pooled.is_finite and pooled.squares):
        return 1.0
    rows = pooled.count / math.prod(ours.pooled_shape)
    return max(math.sqrt(rows * pooled.squares / max(pooled.squares, float(pooled.sums @ pooled.sums))), 1.0)


def _is_short(gradient: Sketch) -> bool:
    """A short bias is a few sums over the batch, which may all happen to cancel."""
    return 0 < len(gradient.sums) < 4


def _least_sizes(pairs: dict[str, tuple[Sketch, Sketch]], floor: float) -> dict[str, float]:
    """A gradient that is zero in truth, such as a key's bias's, is all rounding. It is measured by its neighbours."""
    sizes = {name: max(x.size, y.size) for name, (x, y) in pairs.items() if x.is_finite and y.is_finite}
    usual = statistics.median_low(sizes.values()) if sizes else 0.0
    of_modules: dict[str, float] = defaultdict(lambda: usual)
    for name, size in sizes.items():
        of_modules[parent_of(name)] = max(of_modules[parent_of(name)], size)
    share = math.sqrt(min(floor / (2 * BFLOAT16_UNIT), 1.0))
    shares = {name: share * (MARGIN if _is_short(ours) else 1) for name, (ours, _) in pairs.items()}
    return {name: shares[name] * of_modules[parent_of(name)] for name in pairs}


def _excuse_forward(forward: list[Place], gradients: list[Place]) -> list[Place]:
    """Padding may hold anything, and a port may scale in another module. Neither changes what is learned."""
    agree = bool(gradients) and not any(each.jumps for each in gradients)
    largest = MARGIN * max(each.distance for each in gradients) if agree else math.inf
    outputs: dict[str, float] = defaultdict(float)  # a larger distance inside this module has come to nothing
    for each in forward:
        if not each.is_input:
            module = each.name or ""
            outputs[module] = max(outputs[module], math.inf if each.jumps else HEALED * each.distance)

    def is_harmless(place: Place) -> bool:
        name = place.labels[0] if place.labels else ""
        around = [largest, outputs.get(name, math.inf)]
        while name:
            name = parent_of(name)
            around.append(outputs.get(name, math.inf))
        return place.jumps and min(around) < place.distance

    return [replace(each, is_harmless=is_harmless(each)) for each in forward]


def _location_of(update: TracedUpdate, parameter: str) -> str | None:
    """Where the module that holds it is defined or called."""
    name = parent_of(parameter)
    while name and f"{name}#0 output" not in update.activations:
        name = parent_of(name)
    found = update.activations.get(f"{name}#0 output")
    return found.location if found else update.locations.get("loss")
