"""The values that gradwatch hands to its users."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, get_args

Kind = Literal["nonfinite", "sign_flip", "scale", "zero", "diverged"]
KINDS: tuple[Kind, ...] = get_args(Kind)


@dataclass(frozen=True)
class Comparison:
    """One parameter's gradient against one path."""

    parameter: str
    path: str
    relative_error: float
    cosine: float
    scale: float
    """The gradient's norm over the reference's."""
    noise: float
    """The relative error that rounding explains."""
    excess: float
    """The error over its allowance: above 1 is a fault."""


@dataclass(frozen=True)
class Alert:
    """One parameter's gradient is wrong at one step."""

    kind: Kind
    step: int
    parameter: str
    path: str
    message: str
    operation: str | None = None
    module: str | None = None
    location: str | None = None
    """The file and line that called `operation`."""
    rank: int = 0
    persistent: bool | None = None
    """Whether a repeat of the step gave the same wrong value; None when it was not repeated."""

    def __str__(self) -> str:
        return self.message


class Notice(str):
    """Worth knowing, said once, and no reason for any action."""

    @property
    def message(self) -> str:
        return str(self)


@dataclass(frozen=True)
class Skipped:
    """Something that could not be checked. No `parameters` means all of them."""

    reason: str
    path: str | None = None
    parameters: tuple[str, ...] = ()

    def __str__(self) -> str:
        subject = list_names(self.parameters) if self.parameters else "gradients"
        return f"{subject} not checked{f' against {self.path}' if self.path else ''}: {self.reason}"


@dataclass(frozen=True)
class Report:
    """The outcome of one check. It prints as a table."""

    comparisons: list[Comparison]
    alerts: list[Alert]
    notices: list[Notice]
    skipped: list[Skipped]

    def raise_for_alerts(self) -> None:
        """Raises GradientError if a gradient is wrong, and RuntimeError if none could be compared.

        A test that passed because nothing was checked would be a silent skip.
        """
        __tracebackhide__ = True  # pytest then points at the test
        if self.alerts:
            raise GradientError(self.alerts)
        if all(_verdict(each) == _TOO_NOISY for each in self.comparisons):
            raise RuntimeError(f"no gradient could be checked\n{self}".rstrip())

    def __str__(self) -> str:
        kinds = {(alert.parameter, alert.path): alert.kind for alert in self.alerts}
        rows = [("parameter", "path", "error", "noise", "cosine", "scale", "verdict")]
        for each in self.comparisons:
            figures = f"{each.relative_error:.1e}", f"{each.noise:.1e}", f"{each.cosine:.4f}", f"{each.scale:.4g}"
            kind = kinds.get((each.parameter.replace("_orig_mod.", ""), each.path))
            rows.append((each.parameter, each.path, *figures, kind or _verdict(each)))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows] if self.comparisons else []
        remarks = [alert.message for alert in first_of_each_cause(self.alerts)]
        remarks += [f"notice: {notice}" for notice in self.notices] + [str(each) for each in self.skipped]
        return "\n".join([*table, *remarks])


class GradientError(RuntimeError):
    """Raised before the update when `on_alert` says "raise", and by `Report.raise_for_alerts`."""

    def __init__(self, alerts: Sequence[Alert]) -> None:
        super().__init__(alerts)
        self.alerts = list(alerts)

    def __str__(self) -> str:
        return "\n".join(alert.message for alert in first_of_each_cause(self.alerts))


class GradientWarning(UserWarning):
    """Issued once for each cause of wrong gradients."""


class NotCheckable(Exception):
    """Internal: a step or a path cannot be checked. The text gives the reason and the remedy."""


# Above this, a reversed gradient (relative error 2) is within three times the noise, so agreement means nothing.
BLIND_NOISE = 2 / 3
_TOO_NOISY = "too noisy to tell"


def _verdict(comparison: Comparison) -> str:
    if comparison.excess > 1:
        return "differs"
    return _TOO_NOISY if comparison.noise > BLIND_NOISE else "ok"


def first_of_each_cause(alerts: Sequence[Alert]) -> list[Alert]:
    leads: dict[object, Alert] = {}
    for alert in alerts:
        leads.setdefault((alert.step, alert.rank, alert.operation, alert.module, alert.location), alert)
    return list(leads.values())


def list_names(names: Sequence[str], most: int = 3) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
