"""For `gradwatch run`: finds the net behind each of a script's Trainers, and watches it."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import mxnet as mx

from gradwatch._core.errors import NotCheckable
from gradwatch._core.instances import instances_of
from gradwatch._core.patch import patch
from gradwatch._core.replaying import is_replaying
from gradwatch._core.runs import Origin, Run, Runs
from gradwatch._core.watch import Watch
from gradwatch._gluon.capture import private
from gradwatch._gluon.capture.private import Block, Parameter, Trainer
from gradwatch._gluon.loop import watch
from gradwatch._gluon.replay import isolation


class Discovery:
    """A watch follows one Trainer, so each Trainer is a run."""

    def __init__(self, runs: Runs) -> None:
        self._runs = runs
        self._trained: weakref.WeakKeyDictionary[Run[Watch], set[Parameter]] = weakref.WeakKeyDictionary()
        self._updates = 0
        self._idle_passes = 0
        patch(mx.nd.NDArray, "backward", self._on_backward)
        patch(mx.autograd, "backward", self._on_backward)

    @property
    def _open(self) -> list[Run[Watch]]:
        return [run for run in self._runs.open if run in self._trained]

    def on_trainer(self, trainer: Trainer) -> None:
        if is_replaying() or isolation.is_aside():
            return
        with self._runs.guard():
            if not self._runs.has_room():
                return
            parameters = set(private.trained_by(trainer))
            origin = Origin.here(shapes=None)
            for run in self._open:
                if self._trained[run] & parameters or (run.updates and run.origin.stack == origin.stack):
                    self._runs.finish(run)
            try:
                run = self._runs.start(partial(watch, _net_of(parameters), trainer, self._runs.options), origin)
            except ValueError as error:  # params= matches nothing
                raise NotCheckable(str(error)) from error
            run.has_stepped[trainer] = False
            self._trained[run] = parameters

    def _on_backward(self, proceed: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not (is_replaying() or isolation.is_aside()):
            with self._runs.guard():
                for run in self._open:
                    self._runs.open_logs(run)
                updates = sum(run.updates for run in self._open)
                self._idle_passes = self._idle_passes + 1 if updates == self._updates else 1
                self._updates = updates
            self._runs.note_backward(self._idle_passes)
        return proceed(*args, **kwargs)


def _net_of(parameters: set[Parameter]) -> Block:
    """The outermost blocks that hold any of them, as one."""
    blocks = [each for each in instances_of(mx.gluon.Block) if private.is_constructed(each)]
    inner = {id(each) for block in blocks for each in private.blocks_in(block)[1:]}
    outermost = [(block, set(private.parameters_of(block).values())) for block in blocks if id(block) not in inner]
    roots = []
    for block, held in sorted(outermost, key=lambda pair: -len(pair[1] & parameters)):
        if held & parameters:
            roots.append(block)
            parameters = parameters - held
    if not roots:
        raise NotCheckable("no Block holds the Trainer's parameters. Put them in one.")
    if len(roots) == 1:
        return roots[0]
    net = mx.gluon.nn.Sequential(prefix="")  # with no prefix it takes no number, which would rename later blocks
    net.add(*roots)
    return net
