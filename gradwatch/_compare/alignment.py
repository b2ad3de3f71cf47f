"""Which parameter and which module of one run is which of the other."""

import math
from collections import defaultdict
from dataclasses import dataclass

from gradwatch._core.trace import Trace
from gradwatch._numerics.tolerances import MARGIN

SKETCH_ERROR = 2.0**-19  # of a sketch's own float32 sums


@dataclass(frozen=True)
class Match:
    """Two weights before the first update."""

    other: str
    distance: float
    explained: float
    is_transposed: bool = False

    @property
    def agrees(self) -> bool:
        return self.distance <= self.explained


@dataclass(frozen=True)
class Alignment:
    parameters: dict[str, Match]
    """By the first run's names, in the order of their use."""
    modules: dict[str, str]
    unaligned: tuple[list[str], list[str]]


def parent_of(name: str) -> str:
    return name.rpartition(".")[0]


def align(a: Trace, b: Trace) -> Alignment:
    """Pairs the parameters by their values where their names differ, then by name, and the rest by their order."""
    ours, theirs = _in_order_of_use(a), _in_order_of_use(b)
    pairs = {} if set(ours) == set(theirs) else _by_weights(a, b, ours, theirs)
    taken = set(pairs.values())
    pairs |= {name: name for name in ours if name in b.weights and name not in pairs and name not in taken}
    left = _left_over(ours, theirs, pairs)
    if [a.weights[name].shape for name in left[0]] == [b.weights[name].shape for name in left[1]]:
        pairs |= dict(zip(*left, strict=True))  # the same layers, with other weights
    matches = {name: _match(a, b, name, pairs[name]) for name in ours if name in pairs}
    return Alignment(matches, _modules(a, pairs), _left_over(ours, theirs, pairs))


def _left_over(ours: list[str], theirs: list[str], pairs: dict[str, str]) -> tuple[list[str], list[str]]:
    taken = set(pairs.values())
    return [name for name in ours if name not in pairs], [name for name in theirs if name not in taken]


def _in_order_of_use(trace: Trace) -> list[str]:
    """By when the module that holds each, or the nearest around it, began to run."""
    starts: dict[str, int] = {}
    for position, activation in enumerate(trace.updates[0].activations.values()):
        name = activation.module
        while name not in starts:
            starts[name] = position
            name = parent_of(name)

    def start_of(name: str) -> int:
        while name and name not in starts:
            name = parent_of(name)
        return starts.get(name, 0)

    return sorted(trace.weights, key=lambda name: start_of(parent_of(name)))


def _match(a: Trace, b: Trace, name: str, other: str) -> Match:
    ours, theirs = a.weights[name], b.weights[other]
    unit = max(ours.unit, theirs.unit)
    shapes = [[size for size in each.shape if size != 1] for each in (ours, theirs)]
    distance = ours.values.distance(theirs.values) if shapes[0] == shapes[1] else 1.0
    straight = Match(other, distance, MARGIN * (unit + SKETCH_ERROR))
    classes = {trace.modules.get(parent_of(each), {}).get("class") for trace, each in ((a, name), (b, other))}
    if straight.agrees or shapes[0] != shapes[1][::-1] or len(shapes[0]) != 2:
        return straight
    if shapes[0] == shapes[1] and len(classes) == 1:
        return straight
    # As between Linear and GPT-2's Conv1D. Only their norms can be compared, in which roundings mostly cancel.
    explained = MARGIN * (unit / math.sqrt(math.prod(shapes[0])) + unit**2 + SKETCH_ERROR)
    transposed = Match(other, ours.values.in_at_most(0).distance(theirs.values), explained, is_transposed=True)
    return transposed if transposed.agrees else straight


def _candidates(a: Trace, b: Trace, ours: list[str], theirs: list[str]) -> dict[str, list[str]]:
    """For each of A's weights, those of B that have its values, the nearest first."""
    by_count = defaultdict(list)
    for other in theirs:
        by_count[math.prod(b.weights[other].shape)].append(other)
    candidates = {}
    for name in ours:
        weight = a.weights[name]
        alike = by_count[math.prod(weight.shape)]
        alike = [each for each in alike if math.isclose(weight.values.size, b.weights[each].values.size, rel_tol=0.1)]
        matches = sorted((_match(a, b, name, other) for other in alike), key=lambda match: match.distance)
        candidates[name] = [match.other for match in matches if match.agrees]
    return candidates


def _by_weights(a: Trace, b: Trace, ours: list[str], theirs: list[str]) -> dict[str, str]:
    """Zeros and ones agree with many. They go with the weight beside them, or by name, or else in order."""
    candidates = _candidates(a, b, ours, theirs)
    pairs: dict[str, str] = {}
    owners: dict[str, str] = {}
    taken = set()
    for name in sorted(ours, key=lambda name: len(candidates[name]) > 1):
        free = [other for other in candidates[name] if other not in taken]
        if parent_of(name) in owners and len(candidates[name]) > 1:
            free = [other for other in free if parent_of(other) == owners[parent_of(name)]]
        elif len(candidates[name]) > 1:
            free = [other for other in free if parent_of(other) not in owners.values()]
        if free:
            pairs[name] = name if name in free else free[0]
            owners[parent_of(name)] = parent_of(pairs[name])
            taken.add(pairs[name])
    return pairs


def _modules(a: Trace, pairs: dict[str, str]) -> dict[str, str]:
    """Under other names: those that hold aligned weights, and those around them whose children are named alike."""
    if all(name == other for name, other in pairs.items()):
        return {name: name for name in a.modules}
    modules: dict[str, str] = {}
    for name, other in pairs.items():
        modules.setdefault(parent_of(name), parent_of(other))
    for name, other in list(modules.items()):
        while name and other and name.rpartition(".")[2] == other.rpartition(".")[2]:
            name, other = parent_of(name), parent_of(other)
            modules.setdefault(name, other)
    return modules
