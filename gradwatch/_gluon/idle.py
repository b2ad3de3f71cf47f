"""Notices that the watched Trainer has stopped stepping, since nothing is then checked."""

import weakref
from collections.abc import Collection

from gradwatch._core.monitor import Monitor
from gradwatch._core.records import Notice
from gradwatch._gluon.capture import private
from gradwatch._gluon.capture.private import Parameter, Trainer

LONG_STEP = 128  # passes; a critic may take 100 for each of its generator's updates
LONG_ACCUMULATION = 4096

_watched: weakref.WeakSet[Trainer] = weakref.WeakSet()


class Idleness:
    def __init__(self, trainer: Trainer, parameters: Collection[Parameter], monitor: Monitor) -> None:
        _watched.add(trainer)
        self._trainer = trainer
        self._parameters = parameters
        self._monitor = monitor
        self._passes = 0
        self._has_stepped = False
        self._others = self._other_updates()

    def stepped(self) -> None:
        self._passes = 0
        self._has_stepped = True

    def passed(self) -> None:
        """Called for each pass through the net that gradwatch sees."""
        self._passes += 1
        if self._passes >= 8 and self._passes.bit_count() == 1:  # at powers of two, since looking takes time
            accumulates = any(parameter.grad_req == "add" for parameter in self._parameters)
            self._report(self._passes >= (LONG_ACCUMULATION if accumulates else LONG_STEP))

    def finish(self) -> None:
        self._report(self._passes > 1 and not self._has_stepped)

    def _other_updates(self) -> dict[Trainer, int]:
        others = set(map(private.trainer_of, self._parameters)) - {*_watched, None}
        return {other: private.updates_so_far(other) for other in others}

    def _report(self, is_overdue: bool) -> None:
        if any(count > self._others.get(other, 0) for other, count in self._other_updates().items()):
            text = "another Trainer has updated the net, and its steps are not checked. Watch that one too."
            self._monitor.follow("another Trainer", ()).has_trained = True
        elif is_overdue:
            text = (
                f"the watched Trainer has not stepped in {self._passes} passes through the net, so they are not "
                "checked. Pass the Trainer that the loop steps."
            )
        else:
            return
        self._monitor.notice(Notice(text, key="idle trainer"))
