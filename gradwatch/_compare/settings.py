"""The settings in which two runs differ, likeliest cause first."""

from collections.abc import Iterator
from dataclasses import dataclass

from gradwatch._compare.alignment import Alignment
from gradwatch._compare.judge import Place
from gradwatch._core.records import list_names
from gradwatch._core.settings import LIBRARIES, OF_MODULES, OF_OPTIMIZERS
from gradwatch._core.trace import Setting, Settings, Trace

_SPLIT = ("ranks", "contexts", "backward passes")
_CHOICE_OF_KERNEL = ("fused", "foreach")
LIKELY = {
    "weights": ("seed",),
    "data": ("seed", *_SPLIT),
    "masks": ("seed", "compiled", "device", *_SPLIT),
    "loss": _SPLIT,
    "gradient": ("grad_req", "gradient_checkpointing", *_SPLIT),
    "update": ("optimizer", *(name for name in OF_OPTIMIZERS if name not in _CHOICE_OF_KERNEL)),
}


@dataclass(frozen=True)
class DifferentSetting:
    name: str
    a: Setting
    b: Setting


def different_settings(a: Trace, b: Trace, alignment: Alignment, first: Place | None) -> list[DifferentSetting]:
    """One that differs alike in many modules or parameters is listed once."""
    holders: dict[tuple[str, Setting, Setting, str], list[str]] = {}
    seen = set()
    for holder, when, ours, theirs in _tables(a, b, alignment):
        for key in {**ours, **theirs}:
            if ours.get(key) != theirs.get(key) and (holder, key) not in seen:
                seen.add((holder, key))
                names = holders.setdefault((key, ours.get(key), theirs.get(key), when), [])
                if holder:
                    names.append(holder)
    ranked = sorted(holders.items(), key=lambda pair: _rank(pair[0][0], pair[1], first))
    return [
        DifferentSetting(f"{key} of {list_names(names, 1)}{when}" if names else f"{key}{when}", ours, theirs)
        for (key, ours, theirs, when), names in ranked
    ]


def _tables(a: Trace, b: Trace, alignment: Alignment) -> Iterator[tuple[str, str, Settings, Settings]]:
    """What holds the settings, the words for their step, and the settings in each run. The job's have no holder."""
    yield "", "", a.settings, b.settings
    yield "", "", {"backward passes": a.updates[0].passes}, {"backward passes": b.updates[0].passes}
    for name, other in alignment.modules.items():
        ours, theirs = a.modules.get(name, {}), b.modules.get(other, {})
        yield name or "the model", "", *_shared(ours, theirs)
    for first, second in zip(a.updates, b.updates, strict=False):
        when = "" if first is a.updates[0] else f" at step {first.step}"
        for name, match in alignment.parameters.items():
            if name in first.changes and match.other in second.changes:
                yield name, when, *_shared(first.changes[name].settings, second.changes[match.other].settings)


def _shared(ours: Settings, theirs: Settings) -> tuple[Settings, Settings]:
    """Another class, or another release, has other attributes. That alone says nothing."""
    keys = [key for key in ours if key in theirs]
    return {key: ours[key] for key in keys}, {key: theirs[key] for key in keys}


def _rank(key: str, holders: list[str], first: Place | None) -> int:
    if first and key in LIKELY.get("masks" if first.kind == "masks" else first.stage, ()):
        return 0
    is_the_optimizers = key in LIKELY["update"] + _CHOICE_OF_KERNEL and key not in OF_MODULES
    if first and not is_the_optimizers and any(f"{first.name}.".startswith(f"{each}.") for each in holders):
        return 0
    if key in LIBRARIES:
        return 1
    return 2 if holders and key not in _CHOICE_OF_KERNEL else 3
