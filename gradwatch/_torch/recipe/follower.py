"""What the recipe's followers share."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from gradwatch._core.checks import Result
from gradwatch._core.monitor import Monitor
from gradwatch._core.records import Notice
from gradwatch._torch import devices, private
from gradwatch._torch.followers import Follower
from gradwatch._torch.model import Model
from gradwatch._torch.trace import calls

if TYPE_CHECKING:
    from gradwatch._torch.update import Update


class RecipeFollower(Follower):
    def __init__(self, model: Model, monitor: Monitor) -> None:
        super().__init__(model, monitor)
        self.unsaid: list[Notice] = []

    def suspect(self, update: "Update") -> Iterable[Notice]:
        return ()

    def before_update(self, update: "Update") -> Result | None:
        self.unsaid += self.suspect(update)
        if not self.unsaid:
            return None
        # Ranks must act together, and they meet only at checks.
        acts = any(self.monitor.options.acts_on(notice.code) for notice in self.unsaid)
        if acts and self.monitor.rank is not None and not update.check:
            return None
        return self._say()

    def finish(self, failed: bool) -> Result | None:
        return self._say()

    def _say(self) -> Result | None:
        notices = self.unsaid
        self.unsaid = []
        return Result(notices=notices) if notices else None


class Numbers:
    """A few of a tensor's values, which come from a device without a wait. Make it with torch's modes off."""

    def __init__(self, tensor: Tensor) -> None:
        self.is_on_host = tensor.is_cpu
        self._values = tensor.tolist() if self.is_on_host else None
        self._transfer = None if self.is_on_host else devices.Transfer(tensor.detach())

    @property
    def has_arrived(self) -> bool:
        return self._transfer is None or self._transfer.has_arrived

    def read(self) -> Any:
        if self._transfer is None:
            return self._values
        with private.without_function_modes(), private.without_dispatch_modes():
            return self._transfer.wait().tolist()


class FirstCall:
    """Shows `take` the arguments of each training call of the model or of compiled code, until it returns True."""

    def __init__(self, model: Model, monitor: Monitor, take: Callable[[Any], bool]) -> None:
        self.modules: set[int] = set()
        """By id. Clear it when the model may have changed."""
        self._model = model
        self._monitor = monitor
        self._take = take
        self._stop: Callable[[], None] | None = None

    def start(self) -> None:
        self._stop = self._stop or calls.listen(self)

    def stop(self) -> None:
        stop = self._stop
        self._stop = None
        if stop:
            stop()

    def around_call(self, module: nn.Module, proceed: Callable[[], Any], arguments: Any) -> Any:
        self._show(module, arguments)
        return proceed()

    def before_compiled(self, arguments: Any) -> None:
        self._show(None, arguments)

    def _show(self, module: nn.Module | None, arguments: Any) -> None:
        if self._stop and torch.is_grad_enabled():
            is_done = True
            with (
                self._monitor.guard("looking at a forward pass"),
                private.without_function_modes(),
                private.without_dispatch_modes(),
            ):
                self.modules = self.modules or set(map(id, self._model.modules()))
                is_done = (module is None or id(module) in self.modules) and self._take(arguments)
            if is_done:
                self.stop()
