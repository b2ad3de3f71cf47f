"""What a run keeps of its first updates, for `gradwatch compare`. docs/compare.md describes the stored form."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TypeVar

from gradwatch._numerics.sketch import Sketch

Setting = str | float | int | bool | None
Settings = dict[str, Setting]
Item = TypeVar("Item")
HASH_RANGE = 2**32


@dataclass(frozen=True)
class Weight:
    shape: list[int]
    unit: float
    """The rounding unit of its dtype."""
    is_shard: bool
    values: Sketch

    def __add__(self, other: "Weight") -> "Weight":
        return replace(self, values=self.values + other.values)


@dataclass(frozen=True)
class Rows:
    """One input of the model. The hashes of its rows are summed, so their order and their split do not matter."""

    shape: list[int]
    """Of one row."""
    is_integer: bool
    count: int
    digest: int

    def __add__(self, other: "Rows") -> "Rows":
        return replace(self, count=self.count + other.count, digest=(self.digest + other.digest) % HASH_RANGE)

    def matches(self, other: "Rows") -> bool:
        """By their means, since a mask that all rows share goes in once for each micro-batch."""
        return (self.digest * other.count - other.digest * self.count) % HASH_RANGE == 0


@dataclass(frozen=True)
class Activation:
    """The input or the output of one call of a module, summed over micro-batches and ranks."""

    module: str
    is_input: bool
    call: int
    location: str | None
    random_state: int
    """A hash of it, at the first micro-batch."""
    split: int
    """A hash of the micro-batches' shapes. Where it differs, only `pooled` can be compared."""
    whole: Sketch
    pooled_shape: list[int]
    pooled: Sketch
    """Of its sum over the batch."""

    def __add__(self, other: "Activation") -> "Activation":
        split = (self.split + other.split) % HASH_RANGE
        return replace(self, split=split, whole=self.whole + other.whole, pooled=self.pooled + other.pooled)


@dataclass(frozen=True)
class Change:
    """One parameter in one update. All but `gradient` are sketches of a sample of its elements."""

    settings: Settings
    gradient: Sketch
    sampled_gradient: Sketch
    before: Sketch
    after: Sketch
    weighted_step: Sketch
    """Each element's step times the size of its gradient. Adam makes a whole step of a gradient that is rounding."""
    weighted_weight: Sketch
    """The same for the weight, whose rounding is the step's."""

    def __add__(self, other: "Change") -> "Change":
        sketches = {name: each for name, each in vars(self).items() if isinstance(each, Sketch)}
        return Change(self.settings, **{name: each + getattr(other, name) for name, each in sketches.items()})


@dataclass
class TracedUpdate:
    """Forward and backward passes, and the steps of all optimizers that follow them."""

    step: int = 0
    unit: float = 0.0
    """The coarsest rounding that took part."""
    has_kinks: bool = False
    """Whether an operator's slope may jump, as a ReLU's does."""
    random_state: int = 0
    """Before the first module."""
    last_random_state: int = 0
    """At the first loss."""
    locations: dict[str, str | None] = field(default_factory=dict)
    """By stage."""
    data: dict[str, Rows] = field(default_factory=dict)
    activations: dict[str, Activation] = field(default_factory=dict)
    """In the order in which they were computed."""
    is_cut_short: bool = False
    loss: Sketch | None = None
    passes: int = 0
    changes: dict[str, Change] = field(default_factory=dict)
    unread: list[str] = field(default_factory=list)
    """Parameters that have a gradient which cannot be read."""

    def add(self, other: "TracedUpdate") -> None:
        self.unit = max(self.unit, other.unit)
        self.has_kinks |= other.has_kinks
        self.is_cut_short |= other.is_cut_short
        if other.loss:
            self.loss = self.loss + other.loss if self.loss else other.loss
        _add_all(self.data, other.data, Rows.__add__)
        _add_all(self.activations, other.activations, Activation.__add__)
        _add_all(self.changes, other.changes, Change.__add__)


@dataclass
class Trace:
    time: float
    settings: Settings = field(default_factory=dict)
    modules: dict[str, Settings] = field(default_factory=dict)
    weights: dict[str, Weight] = field(default_factory=dict)
    """Before the first update."""
    updates: list[TracedUpdate] = field(default_factory=list)
    missing_ranks: int = 0

    @property
    def first_step(self) -> int:
        return self.updates[0].step

    def add(self, other: "Trace") -> None:
        """Another rank's. It must hold only shards of parameters, and no copies."""
        _add_all(self.weights, other.weights, Weight.__add__)
        del self.updates[len(other.updates) :]
        for ours, theirs in zip(self.updates, other.updates, strict=False):
            ours.add(theirs)


def _add_all(total: dict[str, Item], more: dict[str, Item], add: Callable[[Item, Item], Item]) -> None:
    for key, each in more.items():
        total[key] = add(total[key], each) if key in total else each
