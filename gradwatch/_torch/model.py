"""The watched model: the names of its parameters and modules, and where in the user's code an operator is called."""

import os
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

import gradwatch
from gradwatch._torch import private
from gradwatch._torch.engines import table
from gradwatch._torch.engines.layout import Layout, Part, Share
from gradwatch._torch.tensors import is_ordinary

_NOT_THE_USERS = tuple(os.path.dirname(package.__file__ or "") + os.sep for package in (torch, gradwatch))
_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module", "_forward_module")


class Site(NamedTuple):
    location: str | None = None
    module: str | None = None


class Model:
    """Holds its modules weakly, so that a watch which is never closed does not keep them alive."""

    def __init__(
        self, module: nn.Module | None = None, quiet: Callable[[], AbstractContextManager[object]] = nullcontext
    ) -> None:
        """`quiet` silences a trainer while user code runs again."""
        self.quiet = quiet
        self._roots: dict[str, weakref.ref[nn.Module]] = {}
        self._outside: dict[str, Tensor] = {}  # torch cannot swap a tensor that has a weak reference
        self._optimizers: list[tuple[weakref.ref[Optimizer], dict[int, str]]] = []
        """Each with the names of its parameters outside the modules, by position: the loop may replace them."""
        self._unnamed = 0
        self.layouts: weakref.WeakKeyDictionary[Optimizer, Layout] = weakref.WeakKeyDictionary()
        """Of the optimizers that an engine has given other tensors than the modules hold."""
        self.parts: dict[int, Part] = {}
        """By the id of a tensor that such an optimizer holds, or that stands in for a span of one."""
        self.updates_in_backward = False
        self._shares: list[Share] = []
        self._part_names: dict[Part, str] = {}
        self._looked_at: weakref.WeakKeyDictionary[Optimizer, object] = weakref.WeakKeyDictionary()
        if module is not None:
            self.add(module)

    def add(self, module: nn.Module, prefix: str = "") -> None:
        self._roots[prefix] = weakref.ref(module)

    def add_parameter(self, name: str, parameter: Tensor) -> None:
        """For one that no module holds, or that a framework names in its own way."""
        self._outside[name] = parameter

    def add_optimizer(self, optimizer: Optimizer) -> None:
        """It may hold more than the modules do, such as a loss's temperature."""
        self._optimizers = [entry for entry in self._optimizers if entry[0]() is not None]
        if not any(reference() is optimizer for reference, _ in self._optimizers):
            self._optimizers.append((weakref.ref(optimizer), {}))
        self.find_engine(optimizer)

    def find_engines(self) -> None:
        """An engine may take an optimizer over after it has been made."""
        for reference, _ in self._optimizers:
            if (optimizer := reference()) is not None:
                self.find_engine(optimizer)

    def match_masters_again(self) -> None:
        """Those that started with the same values may differ by now."""
        for optimizer, layout in self.layouts.items():
            if not all(part.is_certain for part in layout.parts):
                self._looked_at.pop(optimizer, None)
        self.find_engines()

    def find_engine(self, optimizer: Optimizer) -> Layout | None:
        layout = self.layouts.get(optimizer)
        contents = [(len(group["params"]), *map(id, group["params"][:1])) for group in optimizer.param_groups]
        # DeepSpeed swaps the optimizer's contents for each call.
        if (layout and layout.wrapper) or self._looked_at.get(optimizer) == contents:
            return layout
        self._looked_at[optimizer] = contents
        with private.without_function_modes(), private.without_dispatch_modes():
            found = table.layout_of(optimizer, parameters_of(optimizer), lambda: list(self._own().values()))
        if found is None:
            return layout
        self.layouts[optimizer] = found
        self._name(found.parts)
        self.parts |= {id(part.held): part for part in found.parts}
        for share in found.shares:
            self.add_share(share)
        return found

    def add_share(self, share: Share) -> None:
        self._shares.append(share)  # which keeps the ids its own
        self._name([part for part in share.parts if part not in self._part_names])
        self.parts |= dict(zip(map(id, share.stand_ins), share.parts, strict=True))

    def _name(self, parts: Sequence[Part]) -> None:
        module_names = self.module_names()
        for part, name in zip(parts, self.names_of([part.weight for part in parts]), strict=True):
            if part.position is not None:
                name = table.names_in_flat(part.weight, module_names)[part.position]
            self._part_names[part] = name

    def weights_in(self, optimizer: Any) -> list[Tensor]:
        """The model's tensors that it trains, directly or through copies."""
        layout = self.layouts.get(optimizer)
        held = parameters_of(optimizer)
        parts = layout.parts if layout and layout.shares else filter(None, map(self.parts.get, map(id, held)))
        return [*held, *(part.weight for part in parts)]

    def is_trained_by(self, optimizer: Optimizer) -> bool:
        return not set(map(id, self._own().values())).isdisjoint(map(id, self.weights_in(optimizer)))

    @property
    def has_engine(self) -> bool:
        return bool(self.layouts) or not self.can_run_again

    @property
    def can_run_again(self) -> bool:
        """Not if hooks gather its weights or reduce its gradients, since they keep state and call other ranks."""
        return all(is_ordinary(each) and not table.is_managed(each) for each in self.parameters().values())

    def _named_roots(self) -> Iterator[tuple[str, nn.Module]]:
        return ((prefix, root) for prefix, reference in self._roots.items() if (root := reference()) is not None)

    def parameters(self) -> dict[str, Tensor]:
        """Without the prefixes that wrappers add. A flat parameter of FSDP's has the names of all that are in it."""
        named = self._own()
        known = {*map(id, named.values()), *self.parts}
        for reference, names in self._optimizers:
            optimizer = reference()
            held = parameters_of(optimizer) if optimizer else []
            for position, tensor in enumerate(held):
                if id(tensor) not in known:
                    known.add(id(tensor))
                    names[position] = names.get(position) or self._new_name(tensor)
                    named[names[position]] = tensor
        return named

    def _own(self) -> dict[str, Tensor]:
        by_id = {id(parameter): (name, parameter) for name, parameter in self._outside.items()}
        for prefix, root in self._named_roots():
            for name, parameter in _unwrapped(root).named_parameters(prefix):
                by_id.setdefault(id(parameter), (_plain(name), parameter))
        flats = [parameter for name, parameter in by_id.values() if name.endswith("_flat_param")]
        module_names = self.module_names() if flats else {}
        named: dict[str, Tensor] = {}
        for name, tensor in by_id.values():
            if flats and table.is_flat(tensor):
                named |= dict.fromkeys(table.names_in_flat(tensor, module_names), tensor)
            else:
                named[name] = tensor
        return named

    def _new_name(self, parameter: Tensor) -> str:
        self._unnamed += 1
        return f"parameter {self._unnamed - 1} outside the model {list(parameter.shape)}"

    def names_of(self, parameters: Sequence[Tensor]) -> list[str]:
        """One that is not known yet gets a name here."""
        names = {id(parameter): name for name, parameter in self.parameters().items()}
        names |= {key: self._part_names[part] for key, part in self.parts.items()}
        for parameter in parameters:
            if id(parameter) not in names:
                names[id(parameter)] = self._new_name(parameter)
                self.add_parameter(names[id(parameter)], parameter)
        return [names[id(parameter)] for parameter in parameters]

    def named(self, parameters: Sequence[Tensor]) -> dict[str, Tensor]:
        return dict(zip(self.names_of(parameters), parameters, strict=True))

    def named_modules(self) -> list[tuple[str, nn.Module]]:
        roots = self._named_roots()
        return [
            (_plain(name), m) for prefix, root in roots for name, m in _unwrapped(root).named_modules(prefix=prefix)
        ]

    def module_names(self) -> dict[int, str]:
        return {id(module): name for name, module in self.named_modules()}

    def modules(self) -> list[nn.Module]:
        """With the wrappers."""
        return [module for _, root in self._named_roots() for module in root.modules()]

    def unsupported(self) -> str | None:
        """The name of a device on which only the sentinel can run."""
        return "XLA" if any(each.device.type == "xla" for each in self.parameters().values()) else None


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    parameters: list[Tensor] = []
    for group in optimizer.param_groups:
        parameters += group["params"]
    return parameters


def _plain(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS) if "_" in name else name


def _unwrapped(model: nn.Module) -> nn.Module:
    inner = getattr(model, "_forward_module", model)  # Fabric
    inner = getattr(inner, "_orig_mod", inner)
    is_engine = any(kind.__name__ == "DeepSpeedEngine" for kind in type(inner).__mro__)
    if is_engine or isinstance(inner, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return _unwrapped(inner.module)  # type: ignore[arg-type]
    return inner


def current_site(module_names: Mapping[int, str]) -> Site:
    """The innermost line outside torch, and the innermost module being called."""
    frame: FrameType | None = sys._getframe(1)
    location = module = None
    while frame and (location is None or module is None):
        code = frame.f_code
        # Not the locals of a user's frame: reading them would keep alive what its code goes on to delete.
        if module is None and code.co_name == "_call_impl":
            module = module_names.get(id(frame.f_locals.get("self")))
        elif location is None and _is_users(code.co_filename):
            location = f"{code.co_filename}:{frame.f_lineno}"
        frame = frame.f_back
    return Site(location, module or None)


@lru_cache(4096)
def _is_users(filename: str) -> bool:
    plumbing = os.path.basename(filename) in ("contextlib.py", "functools.py")
    return not (plumbing or filename.startswith(_NOT_THE_USERS))
