"""The values that gradwatch hands to its users."""

import html
import math
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import get_args

from gradwatch._numerics.gap import Kind
from gradwatch._numerics.tolerances import COARSEST, MARGIN
from gradwatch._numerics.verdict import Compared

KINDS: tuple[Kind, ...] = get_args(Kind)
SUSPICIONS = (
    *("altered_gradient", "precision_loss", "stale_gradient", "accumulation", "no_gradient", "not_optimized"),
    *("stepped_twice", "lost_update", "clipping", "spike", "vanishing", "nonfinite_loss"),
    *("future_leak", "label_shift", "train_mode", "schedule", "resume", "repeated_data", "same_data"),
)
"""The codes of notices about the training. The others, about gradwatch, are `unchecked` and `internal_error`."""
NOT_SELECTED = "params= leaves them out. Drop that option to check them."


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
    """The relative error that rounding explains; NaN where that was not measured."""
    excess: float
    """The error over its allowance: above 1 is a fault."""

    @classmethod
    def of(cls, verdict: Compared) -> "Comparison":
        gap = verdict.gap
        return cls(verdict.parameter, verdict.path, gap.error, gap.cosine, gap.scale, verdict.noise, verdict.excess)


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
    source: str | None = None
    """The text of the line at `location`."""

    def __str__(self) -> str:
        return self.message


class Notice(str):
    """A suspicion about the training, or a gap in gradwatch's checks. It is said once."""

    code: str
    parameters: tuple[str, ...]
    step: int | None
    key: str
    """Notices with the same key are said once in a run."""

    def __new__(
        cls,
        text: str = "",
        code: str = "unchecked",
        parameters: Iterable[str] = (),
        step: int | None = None,
        key: str = "",
    ) -> "Notice":
        notice = super().__new__(cls, text)
        notice.code = code
        notice.parameters = tuple(parameters)
        notice.step = step
        notice.key = key or str(text)
        return notice

    def at(self, step: int) -> "Notice":
        return self if self.step is not None else Notice(self, self.code, self.parameters, step, self.key)

    @property
    def is_suspicion(self) -> bool:
        return self.code in SUSPICIONS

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
    coverage: float = 1.0
    """The share of gradients compared, from the loss to the parameter, with an independent reference."""
    uncovered: list[Skipped] = field(default_factory=list)
    """What is missing from full coverage, and why."""
    smallest_errors: dict[str, float] = field(default_factory=dict)
    """By precision, the smallest relative error that the check would have seen in what it covered."""
    caveats: list[str] = field(default_factory=list)
    """The faults that it could have missed there."""

    def raise_for_alerts(self) -> None:
        """Raises GradientError if a gradient is wrong, and RuntimeError if none could be compared.

        A test that passed because nothing was checked would be a silent skip. One that checked only a part warns.
        """
        __tracebackhide__ = True  # pytest then points at the test
        if self.alerts:
            raise GradientError(self.alerts)
        if all(_verdict(each) == _TOO_NOISY for each in self.comparisons):
            raise RuntimeError(f"no gradient could be checked\n{self}".rstrip())
        if gaps := [str(each) for each in self.uncovered if each.reason != NOT_SELECTED]:
            warnings.warn(f"coverage is {self._coverage_text}: {' '.join(gaps)}", GradientWarning, stacklevel=2)

    @property
    def _coverage_text(self) -> str:
        return f"{min(self.coverage, 0.99) if self.coverage < 1 else 1:.0%}"  # never rounded up to 100%

    def __str__(self) -> str:
        table = in_columns([_COLUMNS, *self._rows()]) if self.comparisons else []
        return "\n".join([*table, *self._remarks()])

    def _repr_html_(self) -> str:
        """For a notebook: what was found, and then the table, with the rows that are not "ok" first."""
        rows = sorted(self._rows(), key=lambda row: (row[-1] not in KINDS, row[-1] == "ok"))
        suspicions = sum(notice.is_suspicion for notice in self.notices if isinstance(notice, Notice))
        counts = [f"alerts: {len(self.alerts)}"]
        if suspicions:
            counts.append(f"suspicions: {suspicions}")
        parts = [f"<p><b>{', '.join(counts)}, coverage: {self._coverage_text}</b></p>"]
        parts += [f'<pre style="white-space: pre-wrap">{_html(remark)}</pre>' for remark in self._remarks()]
        if rows:
            body = "".join(_html_row(row, "td") for row in rows[:_NOTEBOOK_ROWS])
            parts.append(f"<table><thead>{_html_row(_COLUMNS, 'th')}</thead><tbody>{body}</tbody></table>")
        if len(rows) > _NOTEBOOK_ROWS:
            parts.append(f"<p>and {len(rows) - _NOTEBOOK_ROWS} more rows: <code>print(report)</code> shows all</p>")
        # The classes keep a notebook from typesetting what lies between two dollar signs.
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'

    def _rows(self) -> Iterator[tuple[str, ...]]:
        kinds = {(alert.parameter, alert.path): alert.kind for alert in self.alerts}
        for each in self.comparisons:
            noise = "-" if math.isnan(each.noise) else f"{each.noise:.1e}"
            figures = f"{each.relative_error:.1e}", noise, f"{each.cosine:.4f}", f"{each.scale:.4g}"
            kind = kinds.get((each.parameter.replace("_orig_mod.", ""), each.path))
            yield each.parameter, each.path, *figures, kind or _verdict(each)

    def _remarks(self) -> list[str]:
        remarks = [alert.message for alert in first_of_each_cause(self.alerts)]
        remarks += [f"notice: {notice}" for notice in self.notices] + [str(each) for each in self.skipped]
        said = {each.reason for each in self.skipped}
        remarks += [str(each) for each in self.uncovered if each.reason not in said]
        return remarks + self.caveats + describe_sensitivity(self.smallest_errors)


class GradientError(RuntimeError):
    """Raised before the update when `on_alert` says "raise", and by `Report.raise_for_alerts`."""

    def __init__(self, alerts: Sequence[Alert], suspicions: Sequence[Notice] = ()) -> None:
        super().__init__(alerts)
        self.alerts = list(alerts)
        self.suspicions = list(suspicions)

    def __str__(self) -> str:
        return "\n".join([*(alert.message for alert in first_of_each_cause(self.alerts)), *self.suspicions])


class GradientWarning(UserWarning):
    """Issued once for each cause of wrong gradients."""


_TOO_NOISY = "too noisy to tell"
_COLUMNS = ("parameter", "path", "error", "noise", "cosine", "scale", "verdict")
_NOTEBOOK_ROWS = 50


def _html(text: str) -> str:
    return html.escape(text).encode(errors="backslashreplace").decode()  # a notebook cannot save a lone surrogate


def _html_row(row: Sequence[str], cell: str) -> str:
    style = "text-align: left"
    if row[-1] in KINDS:
        style += "; color: #d62728; font-weight: bold"
    return "<tr>" + "".join(f'<{cell} style="{style}">{_html(text)}</{cell}>' for text in row) + "</tr>"


def _verdict(comparison: Comparison) -> str:
    if comparison.excess > 1:
        return "differs"
    is_noisy = comparison.relative_error > COARSEST or MARGIN * comparison.noise > COARSEST
    return _TOO_NOISY if is_noisy and not comparison.excess else "ok"


def describe_sensitivity(smallest_errors: Mapping[str, float]) -> list[str]:
    """One line, or none if nothing was covered."""
    errors = [f"{100 * error:.2g}% in {precision}" for precision, error in sorted(smallest_errors.items())]
    return [f"smallest error that would have shown: {', '.join(errors)}"] if errors else []


def cause_of(alert: Alert) -> tuple[object, ...]:
    """One line of code is one cause, however many layers run it."""
    module = None if alert.operation and alert.location else alert.module
    return alert.operation, module, alert.location, alert.kind == "nonfinite", alert.path == "update"


def first_of_each_cause(alerts: Sequence[Alert]) -> list[Alert]:
    leads: dict[object, Alert] = {}
    for alert in alerts:
        leads.setdefault((alert.step, alert.rank, alert.operation, alert.module, alert.location), alert)
    return list(leads.values())


def in_columns(rows: Sequence[Sequence[str]]) -> list[str]:
    """The lines of a table."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def list_names(names: Sequence[str], most: int = 3) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
