"""For `gradwatch run`: finds the modules behind a script's optimizers, and watches them."""

import gc
import os
import sys
import weakref
from collections.abc import Iterator
from functools import partial
from itertools import count
from types import FrameType

from torch import distributed, nn
from torch.optim import Optimizer

from gradwatch._core.options import Options
from gradwatch._core.replaying import is_replaying
from gradwatch._torch.capture.steps import parameters_of
from gradwatch._torch.loop import OpenMonitor, TorchWatch


class Discovery:
    """The watch starts with the first optimizer, so that the first step is recorded too."""

    def __init__(self, options: Options, open_monitor: OpenMonitor) -> None:
        self._make = partial(TorchWatch, optimizers=[], options=options, open_monitor=open_monitor, counts_steps=True)
        self.watch: TorchWatch | None = None
        self._seen: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._prefixes: set[str] = set()
        self._process = os.getpid()

    def on_optimizer(self, optimizer: Optimizer, has_stepped: bool) -> None:
        if optimizer in self._seen or is_replaying() or os.getpid() != self._process:
            return
        if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not (has_stepped or distributed.is_initialized()):
            return  # its rank is not known yet
        self._seen.add(optimizer)
        known = set(map(id, self.watch.model.parameters().values())) if self.watch else set()
        parameters = parameters_of(optimizer)
        roots = _roots_of({id(each) for each in parameters} - known)
        is_first = self.watch is None
        self.watch = watch = self.watch or self._make(roots.pop() if len(roots) == 1 else nn.Module())
        for root in roots:
            watch.model.add(root, self._prefix(root))
        watch.model.names_of(parameters)
        if is_first:
            watch.begin(int(has_stepped))
        elif has_stepped:
            watch.adopt(optimizer)

    def _prefix(self, root: nn.Module) -> str:
        """The variable that holds it, or else its class."""
        name = next((name for name, value in _variables() if value is root and name != "self"), type(root).__name__)
        numbered = (f"{name}_{number}" if number > 1 else name for number in count(1))
        self._prefixes.add(prefix := next(each for each in numbered if each not in self._prefixes))
        return prefix


def _roots_of(wanted: set[int]) -> list[nn.Module]:
    """The outermost modules that hold any of these parameters."""
    modules = (
        [each for each in gc.get_objects() if issubclass(type(each), nn.Module) and "_modules" in vars(each)]
        if wanted
        else []
    )
    children = {id(child) for module in modules for child in module.children()}
    roots = []
    for module in sorted((each for each in modules if id(each) not in children), key=lambda m: -len(list(m.modules()))):
        if held := wanted.intersection(map(id, module.parameters())):
            roots.append(module)
            wanted = wanted - held
    return roots


def _variables() -> Iterator[tuple[str, object]]:
    frame: FrameType | None = sys._getframe()
    while frame:
        if not frame.f_globals.get("__name__", "").startswith(("gradwatch.", "torch.")):
            yield from list(frame.f_locals.items())
        frame = frame.f_back
