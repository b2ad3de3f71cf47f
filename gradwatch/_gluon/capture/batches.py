"""The batches of one step, with the means to run them again."""

import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import mxnet as mx

from gradwatch._core.patch import patch
from gradwatch._gluon.capture.private import Array, as_list

MOST_BATCHES = 64


@dataclass(frozen=True)
class MicroBatch:
    batch: Any
    run: Callable[[Any], object]
    """The user's forward and backward pass, given the batch."""


@dataclass(eq=False)
class Batches:
    kept: list[MicroBatch] = field(default_factory=list)
    losses: list[Array] = field(default_factory=list)
    """What `watch.forward` returned, and no backward pass has yet started from. Kept only for `follow_backward`."""
    is_partial: bool = False
    """Whether the step did more than `kept` would do again."""

    def keep(self, micro_batch: MicroBatch) -> None:
        if len(self.kept) < MOST_BATCHES:
            self.kept.append(micro_batch)
        else:
            self.is_partial = True

    def drop(self, micro_batch: MicroBatch) -> None:
        """For one whose forward pass raised."""
        self.kept = [each for each in self.kept if each is not micro_batch]

    def clear(self) -> None:
        self.kept = []
        self.losses = []
        self.is_partial = False

    def backward_from(self, heads: Sequence[Array], is_weighted: bool) -> None:
        others = [loss for loss in self.losses if not any(loss is head for head in heads)]
        self.is_partial |= is_weighted or len(self.losses) - len(others) != len(heads)
        self.losses = others


def follow_backward(batches: Batches) -> Callable[[], object]:
    """Tells `batches` of this thread's backward passes, until the returned function is called or it is freed."""
    reference = weakref.ref(batches)
    thread = threading.get_ident()

    def backward(run: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if threading.get_ident() == thread and (alive := reference()):
            heads = args[0] if args else kwargs.get("heads", [])
            weights = args[1] if args[1:] else kwargs.get("head_grads", kwargs.get("out_grad"))
            alive.backward_from(as_list(heads), weights is not None)
        run(*args, **kwargs)

    undo = ExitStack()
    undo.callback(patch(mx.nd.NDArray, "backward", backward))
    undo.callback(patch(mx.autograd, "backward", backward))
    return weakref.finalize(batches, undo.close)
