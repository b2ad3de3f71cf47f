"""The watched model: the names of its parameters and modules, and where in the user's code an operator is called."""

import os
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache
from itertools import chain
from types import FrameType
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

import gradwatch

_NOT_THE_USERS = tuple(os.path.dirname(package.__file__ or "") + os.sep for package in (torch, gradwatch))
_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module", "_forward_module")
_UNSUPPORTED = ("FullyShardedDataParallel", "DeepSpeedEngine", "XlaFullyShardedDataParallel")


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

    def _named_roots(self) -> Iterator[tuple[str, nn.Module]]:
        return ((prefix, root) for prefix, reference in self._roots.items() if (root := reference()) is not None)

    def parameters(self) -> dict[str, Tensor]:
        """Without the prefixes that wrappers add."""
        named = {id(parameter): (name, parameter) for name, parameter in self._outside.items()}
        for prefix, root in self._named_roots():
            for name, parameter in _unwrapped(root).named_parameters(prefix):
                named.setdefault(id(parameter), (_plain(name), parameter))
        for reference, names in self._optimizers:
            optimizer = reference()
            held = parameters_of(optimizer) if optimizer else []
            for position, tensor in enumerate(held):
                if id(tensor) not in named:
                    names[position] = names.get(position) or self._new_name(tensor)
                    named[id(tensor)] = names[position], tensor
        return dict(named.values())

    def _new_name(self, parameter: Tensor) -> str:
        self._unnamed += 1
        return f"parameter {self._unnamed - 1} outside the model {list(parameter.shape)}"

    def names_of(self, parameters: Sequence[Tensor]) -> list[str]:
        """One that is not known yet gets a name here."""
        names = {id(parameter): name for name, parameter in self.parameters().items()}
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
        """The name of a wrapper or device under which only the sentinel can run."""
        wrapper = next((type(each).__name__ for each in self.modules() if type(each).__name__ in _UNSUPPORTED), None)
        return wrapper or ("XLA" if any(each.device.type == "xla" for each in self.parameters().values()) else None)


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return list(chain.from_iterable(group["params"] for group in optimizer.param_groups))


def _plain(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS) if "_" in name else name


def _unwrapped(model: nn.Module) -> nn.Module:
    inner = getattr(model, "_forward_module", model)  # Fabric
    inner = getattr(inner, "_orig_mod", inner)
    return (
        _unwrapped(inner.module) if isinstance(inner, nn.parallel.DistributedDataParallel | nn.DataParallel) else inner
    )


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
