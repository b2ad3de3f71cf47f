"""The callback for Keras 3 on its torch backend."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import keras
import torch
from torch import Tensor
from typing_extensions import Unpack

from gradwatch._adapter import Adapter
from gradwatch._core.options import OptionKeywords
from gradwatch._core.patch import patch
from gradwatch._core.watch import UnreportedError
from gradwatch._torch import TorchWatch

if TYPE_CHECKING:
    Callback = object
else:
    from keras.callbacks import Callback

__all__ = ["GradWatchCallback"]


class GradWatchCallback(Adapter[TorchWatch], Callback):
    """Checks gradients while `Model.fit` runs. docs/options.md lists the options."""

    model: Any

    def __init__(self, **options: Unpack[OptionKeywords]) -> None:
        if keras.backend.backend() != "torch":
            raise RuntimeError(f"gradwatch needs KERAS_BACKEND=torch, not {keras.backend.backend()}")
        Callback.__init__(self)
        super().__init__(**options)
        self._step = 0

    def on_train_batch_begin(self, batch: int, logs: object = None) -> None:
        if self._watch is None:  # not earlier: a model may be built by its first batch
            names = {variable.path: variable.value for variable in self.model.trainable_variables}
            watch = self._start(partial(TorchWatch, self.model, [], self._options, names=names))
            watch.closes_on_raise = True
            watch.on_close.callback(patch(self.model.optimizer, "apply", partial(_apply, watch, self.model.optimizer)))
            self._step = int(self.model.optimizer.iterations)
        assert self._watch is not None
        self._watch.begin(self._step)

    def on_train_batch_end(self, batch: int, logs: object = None) -> None:
        if self._watch:
            self._watch.end()
            self.model.stop_training |= self._watch.stopped
            self._step += 1

    def on_train_begin(self, logs: object = None) -> None:
        self._finish(UnreportedError())

    def on_train_end(self, logs: object = None) -> None:
        self._finish()


class _Scaler:
    def __init__(self, optimizer: Any) -> None:
        self.scale = optimizer.scale_loss

    def get_scale(self) -> float:
        return float(self.scale(torch.ones(())))


def _apply(
    watch: TorchWatch, optimizer: Any, proceed: Callable[..., Any], gradients: Any, variables: Any = None
) -> Any:
    listed: list[Tensor] = [each.value for each in variables or optimizer._trainable_variables]
    scales = isinstance(optimizer, keras.optimizers.LossScaleOptimizer) or optimizer.loss_scale_factor is not None
    drops = watch.before_update(optimizer, _Scaler(optimizer) if scales else None, scales, listed)
    result = None if drops else proceed(gradients, variables)
    watch.after_update(optimizer, 0)
    return result
