"""gradwatch for Gluon's Estimator."""

from typing import Any

from mxnet.gluon.contrib.estimator import BatchBegin, BatchEnd, EpochEnd, TrainBegin, TrainEnd

from gradwatch._gluon import internals, isolation
from gradwatch._gluon.loop import GluonWatch
from gradwatch._core.options import Options
from gradwatch._core.records import Alert, Notice

__all__ = ["GradWatchHandler"]


class GradWatchHandler(TrainBegin, BatchBegin, BatchEnd, EpochEnd, TrainEnd):  # type: ignore[misc]
    """Pass it in `estimator.fit(..., event_handlers=[...])`. It takes the options of `gradwatch.watch`."""

    def __init__(self, **options: Any) -> None:
        self._options = Options.parse(options)
        self._watches: list[GluonWatch] = []
        self._watch: GluonWatch | None = None

    @property
    def alerts(self) -> list[Alert]:
        return [alert for watch in self._watches for alert in watch.alerts]

    @property
    def notices(self) -> list[Notice]:
        return [notice for watch in self._watches for notice in watch.notices]

    def train_begin(self, estimator: Any, *args: Any, **kwargs: Any) -> None:
        self.train_end(estimator)  # the Estimator leaves it out when a fit raises
        self._options.select(internals.parameters_of(estimator.net))

    def batch_begin(self, estimator: Any, *args: Any, batch: Any, **kwargs: Any) -> None:
        if self._watch is None:  # not earlier: a CheckpointHandler restores the step count in its train_begin
            self._watch = GluonWatch(estimator.net, estimator.trainer, self._options, in_estimator=True)
            self._watches.append(self._watch)
        self._watch.take_batch(batch, lambda: _fit_batch(estimator, isolation.copied(batch)))

    def batch_end(self, estimator: Any, *args: Any, **kwargs: Any) -> bool:
        """True ends the epoch. The update, and the verdict before it, came in an earlier handler."""
        return bool(self._watch and self._watch.stop_alerts)

    def epoch_end(self, estimator: Any, *args: Any, **kwargs: Any) -> bool:
        return self.batch_end(estimator)

    def train_end(self, estimator: Any, *args: Any, **kwargs: Any) -> None:
        if self._watch:
            self._watch.close()
        self._watch = None


def _fit_batch(estimator: Any, batch: Any) -> None:
    if hasattr(estimator, "batch_processor"):
        estimator.batch_processor.fit_batch(estimator, batch, estimator.batch_axis)
    else:  # MXNet 1.6
        estimator.fit_batch(batch, estimator.batch_axis)
