"""Turns the sentinel's finding into alerts, with a replay to explain it where one is still possible."""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from gradwatch.causes import Cause
from gradwatch.examination import Examination
from gradwatch.policy import worth_explaining
from gradwatch.pytorch.ambient import Modes, RandomStates, torch_generators
from gradwatch.pytorch.localise import nonfinite
from gradwatch.pytorch.localise.search import Scene
from gradwatch.pytorch.replay import RecordedStep
from gradwatch.pytorch.sentinel import local_part
from gradwatch.pytorch.snapshot import Snapshot
from gradwatch.pytorch.window import Entry, Forward, Step, Window, loss_in

KEPT_MICRO_BATCHES = 16


@dataclass(frozen=True)
class _Memento:
    """The little that is kept of an unchecked forward call."""

    step: Step
    batch: Any
    modes: Modes
    random: RandomStates
    losses: list[Tensor]


class NanReporter:
    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._mementos: deque[_Memento] = deque(maxlen=KEPT_MICRO_BATCHES)
        self._open: _Memento | None = None
        self._count = 0

    def open(self, step: Step, batch: Any) -> None:
        self._open = _Memento(step, batch, Modes.current(), RandomStates(torch_generators()), [])

    def finish(self, result: Any) -> None:
        memento, self._open = self._open, None
        if memento and (outputs := memento.step.outputs(result)):
            # A model's outputs can be large, and are not worth keeping.
            memento.losses.extend(each.detach() for each in outputs if memento.step.outputs is loss_in)
            self._mementos.append(memento)

    def forget(self) -> None:
        self._mementos.clear()

    def report(
        self,
        examination: Examination,
        spoiled: Sequence[Tensor],
        parameters: Mapping[str, Tensor],
        window: Window | None,
        replayable: bool,
        details: Sequence[str],
    ) -> bool:
        """Returns whether the NaN is known to have arisen in this process."""
        known = {id(parameter): name for name, parameter in parameters.items()}
        names = [known.get(id(each), f"a parameter of shape {tuple(each.shape)} outside the model") for each in spoiled]
        # A recorded window has the gradients from before clipping or averaging could spread the NaN.
        own = nonfinite.among(window.gradients, names) if window else []
        names = own or names
        self._count += 1
        if replayable and not nonfinite.finite(map(local_part, parameters.values())):
            details = [*details, "the weights were not finite before this step"]
        elif replayable and worth_explaining(self._count):
            with examination.attempt():
                if entries := window.entries if window else self._entries():
                    scene = Scene(RecordedStep(entries, parameters), self._model, window.compiled if window else True)
                    nonfinite.explain(examination, scene, names, details)
        examination.blame(examination.unmeasured(names), Cause(details=tuple(details)))
        return bool(own) or any(alert.persistent for alert in examination.alerts)

    def _entries(self) -> list[Entry]:
        entries: list[Entry] = []
        for memento in self._mementos:
            roots = [self._model, memento.batch, memento.step.function, *memento.step.roots]
            with memento.random.rewound():
                snapshot = Snapshot(roots, entries[-1].forward.snapshot if entries else None)
            forward = Forward(memento.step, memento.batch, snapshot, memento.modes, memento.losses)
            entries.append(Entry(forward, {0: torch.ones(())}))
        return entries


class BufferBackup:
    """For on_alert="skip": a NaN in the forward pass also reaches running statistics."""

    def __init__(self, model: nn.Module) -> None:
        self._saved = [
            (module, name, buffer.detach().clone())
            for module in model.modules()
            for name, buffer in module.named_buffers(recurse=False)
            if buffer.is_floating_point() and not nn.parameter.is_lazy(buffer)
        ]

    def repair(self) -> None:
        with torch.no_grad():
            for module, name, saved in self._saved:
                buffer = getattr(module, name)
                if buffer.shape == saved.shape and not nonfinite.finite([buffer]):
                    buffer.copy_(saved)
