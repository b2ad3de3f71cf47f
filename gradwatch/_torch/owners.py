"""For `gradwatch run`: which modules hold some parameters, and what the script calls them.

Any module in the process may be met here, half built or with methods overridden, so none of their code is called.
"""

import gc
import sys
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import count
from types import FrameType
from typing import Any

from torch import Tensor, nn

from gradwatch._core.instances import instances_of
from gradwatch._torch.tensors import distinct


def roots_of(parameters: Sequence[Tensor], are_young: bool = False) -> list[nn.Module]:
    """The outermost modules that hold any. Those that were just made are found without going through every object."""
    wanted = set(map(id, parameters))
    if not wanted:
        return []
    if are_young:
        young = [*gc.get_objects(0), *gc.get_objects(1)]
        roots = _roots_among([each for each in young if issubclass(type(each), nn.Module)], wanted)
        if wanted <= _held_by(roots):
            return roots
    return _roots_among(instances_of(nn.Module), wanted)


def all_parameters() -> list[Tensor]:
    """Those of every module, in each model's order."""
    return distinct(_parameters_in(_outermost(instances_of(nn.Module))))


def _outermost(modules: list[nn.Module]) -> list[nn.Module]:
    children = {id(child) for module in modules for child in _registered(module, "_modules")}
    return [module for module in modules if id(module) not in children]


def _roots_among(modules: list[nn.Module], wanted: set[int]) -> list[nn.Module]:
    outermost = [(module, _held_by([module])) for module in _outermost(modules)]
    roots = []
    for module, held in sorted(outermost, key=lambda pair: (-len(pair[1] & wanted), -len(pair[1]))):
        if held & wanted:
            roots.append(module)
            wanted = wanted - held
    return roots


def _held_by(roots: Iterable[object]) -> set[int]:
    return set(map(id, _parameters_in(roots)))


def _parameters_in(roots: Iterable[object]) -> Iterator[Any]:
    seen = {id(root): root for root in roots}
    waiting = list(reversed(seen.values()))
    while waiting:
        module = waiting.pop()
        yield from _registered(module, "_parameters")
        new = {id(child): child for child in _registered(module, "_modules") if id(child) not in seen}
        seen |= new
        waiting += reversed(new.values())


def _registered(module: object, table: str) -> list[object]:
    entries = object.__getattribute__(module, "__dict__").get(table)
    # A scripted module keeps them in a wrapper, and one that is still being built has none.
    return [each for each in entries.values() if each is not None] if hasattr(entries, "values") else []


class Names:
    """Within one run."""

    def __init__(self) -> None:
        self._taken: set[str] = set()
        self._by_place: dict[Hashable, str] = {}

    def of_module(self, module: nn.Module, place: Hashable = None, replaces: bool = False) -> str:
        """Its variable, or else its class. One that `replaces` the last from the same `place` takes over its name."""
        if not (replaces and place in self._by_place):
            self._by_place[place] = self._unique(_variable_of(module) or type(module).__name__)
        return self._by_place[place]

    def of_loose_tensors(self, parameters: Sequence[Tensor], roots: Sequence[nn.Module]) -> dict[str, Tensor]:
        """Those outside the modules, by their variables."""
        held = _held_by(roots)
        loose = [each for each in parameters if id(each) not in held]
        return {self._unique(_variable_of(each) or "tensor"): each for each in loose}

    def _unique(self, name: str) -> str:
        numbered = (f"{name}_{number}" if number > 1 else name for number in count(1))
        unique = next(each for each in numbered if each not in self._taken)
        self._taken.add(unique)
        return unique


def _variable_of(value: object) -> str | None:
    """The outermost one, since a helper calls every model `model`."""
    names = [name for name, each in _variables() if each is value and name != "self"]
    return names[-1] if names else None


def _variables() -> Iterator[tuple[str, object]]:
    frame: FrameType | None = sys._getframe()
    while frame:
        if not frame.f_globals.get("__name__", "").startswith(("gradwatch.", "torch.")):
            yield from reversed(list(frame.f_locals.items()))
        frame = frame.f_back
