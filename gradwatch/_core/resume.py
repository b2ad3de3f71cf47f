"""Fingerprints of a run's tensors and rates, and what a resumed run shows of them. docs/formats.md has the format."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypedDict

import numpy as np

from gradwatch._core.records import Notice, list_names
from gradwatch._core.stages import RULED_OUT

# Of a tensor's length. Several lie near its start, so that the first of any number of shards holds some.
PLACES = (0.0, 0.003, 0.017, 0.071, 0.23, 0.47, 0.69, 0.93)
OTHER_RATE = 0.1  # relative; a schedule moves less than this in two updates
FIRST_RATES = 2  # a scheduler that starts again overwrites a restored rate only after the first update
NO_FINGERPRINTS = "the checkpoint has no fingerprints"
_REMEDIES = {
    "weights": "Check the keys that the load skips, and what resets the model after it.",
    "buffers": "Save and load them with the weights.",
}


class Fingerprint(TypedDict):
    shape: list[int]
    values: list[float | None]
    """At `places_in` the whole tensor. None for one that another rank holds, or that is not finite."""


Fingerprints = dict[str, Fingerprint]


def places_in(shape: Sequence[int]) -> list[int]:
    return sorted({int(share * math.prod(shape)) for share in PLACES})


def fingerprint_of(shape: Sequence[int], values: Sequence[float | None]) -> Fingerprint:
    finite = [float(each) if each is not None and math.isfinite(each) else None for each in values]
    return Fingerprint(shape=list(shape), values=finite)


def distances(saved: Mapping[str, Fingerprint], now: Mapping[str, Fingerprint]) -> dict[str, float]:
    """For the tensors that can be compared, the relative distance. It is zero where a cast explains it."""
    found = {}
    for name, fingerprint in now.items():
        if _is_comparable(saved.get(name), fingerprint):
            both = zip(saved[name]["values"], fingerprint["values"], strict=True)
            pairs = [pair for pair in both if None not in pair]
            if pairs:
                before, after = np.array(pairs, np.float64).T
                size = max(np.linalg.norm(before), np.linalg.norm(after))
                is_cast = any(np.array_equal(each, after) for each in _casts(before))
                found[name] = 0.0 if is_cast else float(np.linalg.norm(after - before) / size)
    return found


def _is_comparable(saved: Fingerprint | None, now: Fingerprint) -> bool:
    return saved is not None and saved["shape"] == now["shape"]


def _casts(values: Any) -> list[Any]:
    with np.errstate(over="ignore"):
        single = values.astype(np.float32)
        bits = single.view(np.uint32)
        bfloat16 = ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).astype(np.uint32).view(np.float32)
        return [values, single, single.astype(np.float16), bfloat16]


def lost(what: str, found: Mapping[str, float], remedy: str) -> Iterator[Notice]:
    """`found` has the distances of one kind of tensors."""
    if names := [name for name, distance in found.items() if distance]:
        text = (
            f"after the resume, {len(names)} of {len(found)} {what} are not those that were saved: "
            f"{list_names(names)}. The values sampled from {names[0]} are {100 * found[names[0]]:.2g}% away. {remedy}"
        )
        yield Notice(text, "resume", names, key=f"resume {what}")


def lost_state(optimizer: str, saved: Mapping[str, Fingerprints], now: Mapping[str, Fingerprints]) -> Iterator[Notice]:
    """Both are by parameter, and then by the key in its state."""
    held = [name for name in now if saved.get(name)]
    remedy = "Load the optimizer's state too, with its parameters in the same order."
    if empty := [name for name in held if not now[name]]:
        text = (
            f"after the resume, {optimizer} has no state for {list_names(empty)}, though it had some "
            f"({', '.join(saved[empty[0]])}) when the checkpoint was saved. {remedy}"
        )
        yield Notice(text, "resume", empty, key=f"resume {optimizer}")
    else:
        found = {name: max(distances(saved[name], now[name]).values(), default=0.0) for name in held}
        yield from lost(f"parameters' optimizer states in {optimizer}", found, remedy)


def restarted_rate(optimizer: str, saved: Mapping[str, Any], update: int, rate: float) -> Iterator[Notice]:
    """`update` counts from the resume. Any rate but the one that the run began with is taken to be a choice."""
    first = saved["first_rates"]
    has_moved = len(first) > update and is_other_rate(first[0], saved["rate"])
    if has_moved and math.isclose(rate, first[update], rel_tol=1e-6) and is_other_rate(rate, saved["rate"]):
        text = (
            f"after the resume, the learning rate of {optimizer} is {rate:.3g}, as it was when the run began, though "
            f"it was {saved['rate']:.3g} when the checkpoint was saved. Restore the scheduler or its count of steps, "
            "and build it before the optimizer's state is loaded."
        )
        yield Notice(text, "resume", key="resume rate")


def is_other_rate(one: float, other: float) -> bool:
    return not math.isclose(one, other, rel_tol=OTHER_RATE)


def restarted_scheduler(name: str, position: float, saved: float) -> Notice:
    text = (
        f"after the resume, {name} is at its step {position:g}, though it was at {saved:g} when the checkpoint was "
        "saved. So the learning rate follows its schedule from the start. Load the scheduler's state too."
    )
    return Notice(text, "resume", key="resume rate")


class ModelComparison:
    """The loop may load the model before gradwatch's state or after it, so a tensor may match at either time."""

    def __init__(self, saved: Mapping[str, Any], read: Callable[[], dict[str, Fingerprints]]) -> None:
        self._saved = saved
        self._read = read
        self._distances: dict[str, dict[str, float]] = {kind: {} for kind in _REMEDIES}
        self._unmatched: list[str] = []
        self._has_seen_forward = False
        self._compare()

    def _compare(self) -> None:
        self._unmatched = []
        for kind, now in self._read().items():
            saved = self._saved[kind]
            known = self._distances[kind]
            for name, distance in distances(saved, now).items():
                known[name] = 0.0 if known.get(name) == 0 else distance
            self._unmatched += [name for name in now if not _is_comparable(saved.get(name), now[name])]

    def before_forward(self) -> None:
        self._compare()
        self._has_seen_forward = True

    @property
    def examined(self) -> str:
        if not self._distances["weights"]:
            return "no weight could be compared with a saved one"
        if self._unmatched:
            return f"nothing was saved with the name and shape of {list_names(self._unmatched)}"
        return RULED_OUT

    def conclude(self) -> list[Notice]:
        """Before the first update."""
        self._compare()
        if not self._has_seen_forward:  # it has moved the buffers, but not the weights
            self._distances["buffers"] = {}
        return [notice for kind, found in self._distances.items() for notice in lost(kind, found, _REMEDIES[kind])]
