"""`train_mode`: a model that trained with dropout or batch statistics, and goes on in eval mode."""

import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from torch import nn

from gradwatch._core.modes import UPDATES_IN_EVAL, lost_train_mode
from gradwatch._core.monitor import Monitor
from gradwatch._core.records import Notice
from gradwatch._core.stages import RULED_OUT
from gradwatch._torch.model import Model
from gradwatch._torch.recipe.follower import RecipeFollower

if TYPE_CHECKING:
    from gradwatch._torch.update import Update


@dataclass
class _Owner:
    """The nearest module with weights around some that depend on the mode.

    Validation switches it with them. A loop that freezes its normalisation on purpose switches only those.
    """

    module: "weakref.ref[nn.Module]"
    inside: dict[str, "weakref.ref[nn.Module]"] = field(default_factory=dict)
    trained: list[str] = field(default_factory=list)
    """Those inside that have been in train mode."""
    last_step: int = 0
    is_training: bool = False
    """In any backward pass since the last update."""
    updates_in_eval: int = 0


class Modes(RecipeFollower):
    def __init__(self, model: Model, monitor: Monitor) -> None:
        super().__init__(model, monitor)
        self._owners: dict[str, _Owner] = {}
        self._is_current = False
        self._before_resume: Mapping[str, Any] = {}

    def state_dict(self) -> dict[str, Any]:
        training = {name: each for name, each in self._owners.items() if each.trained and not each.updates_in_eval}
        return {"train_mode": {name: each.last_step for name, each in training.items()}}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._before_resume = dict(state.get("train_mode", {}))

    def before_backward(self, roots: Sequence[Any]) -> None:
        if not self._is_current:
            self._is_current = True
            self._find_owners()
        for owner in self._owners.values():
            if (module := owner.module()) is not None and module.training:
                owner.is_training = True

    def _find_owners(self) -> None:
        modules = dict(self.model.named_modules())
        for name, module in modules.items():
            if depends_on_mode(module):
                place = _owner_of(name, modules)
                if place not in self._owners or self._owners[place].module() is not modules[place]:
                    self._owners[place] = _Owner(weakref.ref(modules[place]))
                owner = self._owners[place]
                owner.inside[name] = weakref.ref(module)
                if place in self._before_resume:
                    owner.trained.append(name)
                    owner.last_step = self._before_resume[place]
        self._before_resume = {}

    def suspect(self, update: "Update") -> Iterator[Notice]:
        lost = []
        for owner in self._owners.values():
            if owner.is_training:
                owner.is_training = False
                owner.updates_in_eval = 0
                owner.last_step = update.step
                if update.check or not owner.trained:
                    owner.trained = _in_train_mode(owner)
            elif owner.trained and owner.updates_in_eval < UPDATES_IN_EVAL and _is_updated(owner, update):
                owner.updates_in_eval += 1
                if owner.updates_in_eval == UPDATES_IN_EVAL:
                    lost.append(owner)
        if update.check:
            self._is_current = False
            is_seen = any(owner.trained for owner in self._owners.values()) or not self._owners
            self.monitor.note_examined({"train_mode": RULED_OUT if is_seen else "the model was never in train mode"})
        names = []
        for owner in lost:
            names += [name or "the model" for name in owner.trained if name not in _in_train_mode(owner)]
        if names:
            yield lost_train_mode(names, lost[0].last_step, "Call model.train() after each validation.")


def _in_train_mode(owner: _Owner) -> list[str]:
    return [name for name, inner in owner.inside.items() if (module := inner()) is not None and module.training]


def _is_updated(owner: _Owner, update: "Update") -> bool:
    """Not a part that has been frozen, nor the other player of a GAN."""
    module = owner.module()
    if module is None:
        return False
    own = {id(each) for each in module.parameters() if each.requires_grad}
    parts = update.run.model.parts
    stepped = (each for each in update.listed if each.grad is not None)
    return bool(own) and any(id(parts[id(each)].weight if id(each) in parts else each) in own for each in stepped)


def _owner_of(name: str, modules: dict[str, nn.Module]) -> str:
    own = set(map(id, modules[name].parameters())) if hasattr(modules[name], "track_running_stats") else set()
    while own.issuperset(map(id, modules[name].parameters())) and name and name.rpartition(".")[0] in modules:
        name = name.rpartition(".")[0]
    return name


def depends_on_mode(module: nn.Module) -> bool:
    return getattr(module, "track_running_stats", False) is True or drops_out(module)


def drops_out(module: nn.Module) -> bool:
    """Also through `F.dropout`, whose rate is usually an attribute and otherwise written in the call."""
    settings = vars(module)
    if "Drop" in type(module).__name__ and isinstance(settings.get("p"), float | int):
        return bool(settings["p"])
    names = getattr(getattr(type(module).forward, "__code__", None), "co_names", ())
    if "training" not in names:
        return False
    rates = [value for key, value in settings.items() if ("drop" in key or key == "p") and type(value) in (float, int)]
    return any(rates) if rates else "F" in names and any(name.startswith("dropout") for name in names)
