"""Catch wrong gradients while a PyTorch, Lightning or MXNet Gluon job trains."""

from gradwatch._api import check, watch
from gradwatch._core.records import Alert, Comparison, GradientError, GradientWarning, Notice, Report, Skipped
from gradwatch._core.replaying import is_replaying

__all__ = [
    "Alert",
    "Comparison",
    "GradientError",
    "GradientWarning",
    "Notice",
    "Report",
    "Skipped",
    "check",
    "is_replaying",
    "watch",
]
