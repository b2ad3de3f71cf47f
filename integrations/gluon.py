"""gradwatch for Gluon's Estimator."""

from functools import partial
from typing import Any

from mxnet.gluon.contrib.estimator import BatchBegin, BatchEnd, EpochEnd, TrainBegin, TrainEnd
from typing_extensions import Unpack

from gradwatch._adapter import Adapter
from gradwatch._core.options import OptionKeywords
from gradwatch._core.records import Alert, Notice
from gradwatch._core.watch import UnreportedError
from gradwatch._gluon import GluonWatch, MicroBatch, trained_parameters

__all__ = ["GradWatchHandler"]


class GradWatchHandler(Adapter[GluonWatch], TrainBegin, BatchBegin, BatchEnd, EpochEnd, TrainEnd):  # type: ignore[misc]
    """Pass it in `estimator.fit(..., event_handlers=[...])`. It takes the options of `gradwatch.watch`.

    `alerts` and `notices` hold those of every fit that it has taken part in.
    """

    def __init__(self, **options: Unpack[OptionKeywords]) -> None:
        self._alerts: list[list[Alert]] = []
        self._notices: list[list[Notice]] = []
        super().__init__(**options)

    # The adapter assigns each fit's own list, which the watch goes on filling.
    @property
    def alerts(self) -> list[Alert]:
        return [alert for of_fit in self._alerts for alert in of_fit]

    @alerts.setter
    def alerts(self, of_fit: list[Alert]) -> None:
        self._alerts.append(of_fit)

    @property
    def notices(self) -> list[Notice]:
        return [notice for of_fit in self._notices for notice in of_fit]

    @notices.setter
    def notices(self, of_fit: list[Notice]) -> None:
        self._notices.append(of_fit)

    def train_begin(self, estimator: Any, *args: Any, **kwargs: Any) -> None:
        self._finish(UnreportedError())  # the Estimator leaves out `train_end` when a fit raises
        trained_parameters(estimator.net, estimator.trainer, self._options)

    def batch_begin(self, estimator: Any, *args: Any, batch: Any, **kwargs: Any) -> None:
        # Not earlier: a CheckpointHandler restores the step count in its `train_begin`.
        make = partial(GluonWatch, estimator.net, estimator.trainer, self._options, in_estimator=True)
        (self._watch or self._start(make)).take_batch(MicroBatch(batch, partial(_fit_batch, estimator)))

    def batch_end(self, estimator: Any, *args: Any, **kwargs: Any) -> bool:
        """True ends the epoch. The update, and the verdict before it, came in an earlier handler."""
        return bool(self._watch and self._watch.stopped)

    def epoch_end(self, estimator: Any, *args: Any, **kwargs: Any) -> bool:
        return self.batch_end(estimator)

    def train_end(self, estimator: Any, *args: Any, **kwargs: Any) -> None:
        self._finish()


def _fit_batch(estimator: Any, batch: Any) -> None:
    if hasattr(estimator, "batch_processor"):
        estimator.batch_processor.fit_batch(estimator, batch, estimator.batch_axis)
    else:  # MXNet 1.6
        estimator.fit_batch(batch, estimator.batch_axis)
