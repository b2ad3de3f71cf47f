"""Catch wrong gradients while a PyTorch, Lightning or MXNet Gluon job trains."""

from gradwatch.api import check, watch
from gradwatch.records import Alert, Comparison, GradientError, GradientWarning, Notice, Report, Skipped
from gradwatch.replaying import is_replaying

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
