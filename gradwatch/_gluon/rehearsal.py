"""Runs the user's own step on the side: on copies of the weights, with random numbers of gradwatch's own."""

from collections.abc import Callable
from typing import Any

import mxnet as mx

from gradwatch._gluon import interception, internals, isolation
from gradwatch._gluon.internals import Array, Block
from gradwatch._gluon.recorder import Pass, Recorder
from gradwatch._core.options import LossFunction
from gradwatch._core.errors import NotCheckable

Rerun = Callable[[], object]
"""One forward and backward pass of the user's."""


class BadLoss(TypeError):
    """The user's function returned something that is no loss."""


def losses_in(result: Any) -> list[Array]:
    """A tuple starts with the loss, and a list holds one loss for each context."""
    losses = internals.as_list(result[0] if isinstance(result, tuple) and result else result)
    if not losses or not all(isinstance(loss, mx.nd.NDArray) for loss in losses):
        raise BadLoss(f"the loss function must return an NDArray, or a tuple that starts with one, not {result!r:.80}")
    return losses


def rerun_of(net: Block, loss_fn: LossFunction, batch: Any, training: bool = True) -> Rerun:
    def rerun() -> None:
        own_batch = isolation.copied(batch)
        with mx.autograd.record(training):
            losses = losses_in(loss_fn(net, own_batch))
        try:
            mx.autograd.backward(losses, train_mode=training)
        except mx.MXNetError as error:
            if "not in a computational graph" not in str(error):
                raise
            raise NotCheckable("the loss depends on no trainable parameter. Look for detach() or asnumpy().") from None

    return rerun


def rehearse(net: Block, rerun: Rerun, times: int = 1) -> list[Pass]:
    """Call it through `isolation.aside`."""
    passes: list[Pass] = []
    with isolation.sandbox(net):
        recorder = Recorder(internals.parameters_of(net), passes.append, lists_idle=True)
        with interception.listening(recorder, rehearsal=True):
            for _ in range(times):
                isolation.reseed()
                rerun()
    if recorder.failure:
        raise NotCheckable(recorder.failure)
    return passes
