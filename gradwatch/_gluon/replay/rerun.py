"""Runs the user's own step again: on copies of the weights, with every generator that it draws from put back."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import mxnet as mx

from gradwatch._core.errors import NotCheckable
from gradwatch._core.options import LossFunction
from gradwatch._gluon import arrays
from gradwatch._gluon.capture import interception, private
from gradwatch._gluon.capture.batches import MicroBatch
from gradwatch._gluon.capture.private import Array, Block
from gradwatch._gluon.capture.recorder import Recorder
from gradwatch._gluon.capture.recording import BackwardPass
from gradwatch._gluon.replay import isolation
from gradwatch._gluon.replay.user_code import UserKernels, copied, on_copies
from gradwatch._numerics.gap import Gradients


@dataclass(frozen=True)
class RepeatedStep:
    passes: list[BackwardPass]
    gradients: Gradients
    """What the gradient buffers hold at the end, summed over contexts."""
    is_random: bool
    """Whether the step may have drawn anything but dropout masks."""


def losses_in(result: Any) -> list[Array]:
    """A tuple starts with the loss, and a list holds one loss for each context."""
    losses = private.as_list(result[0] if isinstance(result, tuple) and result else result)
    if not losses or not all(isinstance(loss, mx.nd.NDArray) for loss in losses):
        raise TypeError(
            f"the loss function must return an NDArray, or a tuple that starts with one, not {result!r:.80}"
        )
    return losses


def micro_batch_of(net: Block, loss_fn: LossFunction, batch: Any, training: bool = True) -> MicroBatch:
    return MicroBatch(batch, partial(_forward_and_backward, net, loss_fn, training))


def _forward_and_backward(net: Block, loss_fn: LossFunction, training: bool, batch: Any) -> None:
    with mx.autograd.record(training):
        losses = losses_in(loss_fn(net, batch))
    try:
        mx.autograd.backward(losses, train_mode=training)
    except mx.MXNetError as error:
        if "not in a computational graph" not in str(error):
            raise
        raise NotCheckable("the loss depends on no trainable parameter. Look for detach() or asnumpy().") from None


def rerun(net: Block, micro_batches: Sequence[MicroBatch], seed: int = 0) -> RepeatedStep:
    """Call it through `isolation.aside`. An error in the user's code is raised as it is."""
    passes: list[BackwardPass] = []
    parameters = private.parameters_of(net)
    recorder = Recorder(parameters, passes.append, lists_idle=True)
    with on_copies(net), UserKernels() as kernels:
        # A Function's forward method runs on this thread, which is followed as a whole.
        state = interception.Rerun(partial(kernels.enclose, methods=("backward",)))
        with interception.listening_to_rerun(recorder, state), kernels.streams.following():
            for each in micro_batches:
                isolation.reseed(seed)
                each.run(copied(each.batch))
        if recorder.failure:
            raise NotCheckable(recorder.failure)
        buffers = {name: private.gradient_arrays(parameter) for name, parameter in parameters.items()}
        gradients = {name: sum(map(arrays.flat, each)) for name, each in buffers.items() if each}
    return RepeatedStep(passes, gradients, state.is_random or kernels.streams.drew)
