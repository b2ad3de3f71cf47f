"""What follows the loop on every step, checked or not, and keeps state of its own."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, get_args

from gradwatch._core.checks import Result
from gradwatch._core.errors import contain
from gradwatch._core.monitor import Monitor
from gradwatch._torch.model import Model

if TYPE_CHECKING:
    from gradwatch._torch.update import Update

Event = Literal["begin_step", "before_backward", "after_backward", "before_update", "after_update", "finish"]
FOLLOWING = "following the loop"


class Follower:
    """The methods stand in the order of a step. On a step where it has no work, each must return at once."""

    def __init__(self, model: Model, monitor: Monitor) -> None:
        self.model = model
        self.monitor = monitor

    def begin_step(self, step: int) -> None:
        """Before its first forward pass."""

    def before_backward(self, roots: Sequence[Any]) -> None: ...

    def after_backward(self) -> None: ...

    def before_update(self, update: "Update") -> Result | None:
        """Torch's function modes are off. What it returns joins the update's outcome."""

    def after_update(self, update: "Update") -> Result | None:
        """What it returns acts at the next update."""

    def finish(self, failed: bool) -> Result | None:
        """As the run ends. After a failure it must wait for nothing."""

    def close(self) -> None: ...

    def state_dict(self) -> dict[str, Any]:
        """Its own keys of the checkpoint's state. It may be called at any time, also after `close`."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The whole state, which may be from before its keys existed."""


class Followers:
    def __init__(self, members: Sequence[Follower], monitor: Monitor) -> None:
        self.members = members
        self._monitor = monitor
        self._handlers = {
            event: [getattr(each, event) for each in members if _overrides(each, event)] for event in get_args(Event)
        }

    def tell(self, event: Event, *arguments: object) -> list[Result]:
        """One that fails does not keep the others from hearing. The caller's guard counts the time."""
        results = []
        for handler in self._handlers[event]:
            try:  # a guard for each would cost more than most of them do
                if result := handler(*arguments):
                    results.append(result)
            except Exception as error:
                contain(error, FOLLOWING, self._monitor.notice)
        return results


def _overrides(follower: Follower, method: str) -> bool:
    return getattr(type(follower), method) is not getattr(Follower, method)
