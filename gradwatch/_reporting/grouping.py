"""Folds a run's alerts into one entry for each cause."""

from collections.abc import Iterable
from dataclasses import dataclass

from gradwatch._core.records import Alert, cause_of
from gradwatch._numerics.gap import Kind


@dataclass(frozen=True)
class AlertGroup:
    operation: str | None
    module: str | None
    """That of the first alert."""
    location: str | None
    source: str | None
    first_step: int
    last_step: int
    kinds: list[Kind]
    ranks: list[int]
    parameters: list[str]
    alerts: int
    message: str
    """That of the first alert, whose parameter is the nearest to the cause."""
    paths: list[str]
    persistent: bool | None
    """That of the first alert."""

    @property
    def steps(self) -> str:
        return str(self.first_step) + (f" to {self.last_step}" if self.last_step > self.first_step else "")


def group_by_cause(alerts: Iterable[Alert]) -> list[AlertGroup]:
    """The earliest cause comes first."""
    groups: dict[object, list[Alert]] = {}
    for alert in sorted(alerts, key=lambda alert: alert.step):
        groups.setdefault(cause_of(alert), []).append(alert)
    return [_group(each) for each in groups.values()]


def modules_of(cause: AlertGroup, alerts: Iterable[Alert]) -> list[str]:
    """Those in which its line was wrong."""
    if not (cause.operation and cause.location):
        return [cause.module] if cause.module else []
    parameters = set(cause.parameters)
    same_line = (each for each in alerts if (each.operation, each.location) == (cause.operation, cause.location))
    return list(dict.fromkeys(each.module for each in same_line if each.module and each.parameter in parameters))


def _group(alerts: list[Alert]) -> AlertGroup:
    first = alerts[0]
    return AlertGroup(
        operation=first.operation,
        module=first.module,
        location=first.location,
        source=first.source,
        first_step=first.step,
        last_step=alerts[-1].step,
        kinds=list(dict.fromkeys(alert.kind for alert in alerts)),
        ranks=sorted({alert.rank for alert in alerts}),
        parameters=list(dict.fromkeys(alert.parameter for alert in alerts)),
        alerts=len(alerts),
        message=first.message,
        paths=list(dict.fromkeys(alert.path for alert in alerts)),
        persistent=first.persistent,
    )
