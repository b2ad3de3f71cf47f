"""The MXNet Gluon backend."""

from gradwatch._gluon.capture.batches import MicroBatch
from gradwatch._gluon.loop import GluonWatch, trained_parameters, watch
from gradwatch._gluon.once import check

__all__ = ["GluonWatch", "MicroBatch", "check", "trained_parameters", "watch"]
