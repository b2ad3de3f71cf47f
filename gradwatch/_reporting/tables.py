"""The dashboard's text. It is HTML on one line: TensorBoard reads Markdown everywhere but inside an HTML block."""

import html
from collections.abc import Iterable, Sequence

from gradwatch._core.records import Alert, list_names
from gradwatch._core.summary import Summary, counted, some_of
from gradwatch._reporting import wording
from gradwatch._reporting.grouping import AlertGroup, group_by_cause
from gradwatch._reporting.text import printable, printable_lines

MOST_ROWS = 10


def alerts(found: Iterable[Alert]) -> str:
    return _causes(group_by_cause(found))


def status(summary: Summary, found: Iterable[Alert]) -> str:
    groups = group_by_cause(found)
    suspicions = [
        [_text(each["code"]), wording.occurrence(each), _lines(each["message"])] for each in summary.suspicions
    ]
    gaps = [
        [_text(some_of(gap["parameters"][:3], gap["count"])), _lines(gap["reason"])] for gap in wording.gaps(summary)
    ]
    return (
        f"<h3>{_text(wording.headline(summary, groups))}</h3><p>{_text(str(summary))}</p>{_causes(groups)}"
        + _table(["Suspicion", "When", "Message"], suspicions)
        + _table(["Not covered", "Reason and remedy"], gaps)
        + _table(["Notices"], [[_lines(notice)] for notice in summary.other_notices])
    )


def _causes(groups: Sequence[AlertGroup]) -> str:
    """Messages get a table of their own: beside them, TensorBoard would break the other cells' words."""
    rows = [
        [
            group.steps,
            ", ".join(group.kinds),
            _text(list_names(group.parameters)),
            _text(wording.place(group) or "not found"),
            list_names([str(rank) for rank in group.ranks]),
        ]
        for group in groups
    ]
    messages = [[_lines(group.message)] for group in groups[:MOST_ROWS]]
    return _table(["Steps", "Kind", "Parameters", "Cause", "Rank"], rows) + _table(["First alert"], messages)


def _table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    if not rows:
        return ""
    head = "".join(f"<th>{heading}</th>" for heading in headings)
    body = "".join(f"<tr>{''.join(f'<td>{cell}</td>' for cell in row)}</tr>" for row in rows[:MOST_ROWS])
    table = f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"
    if len(rows) > MOST_ROWS:
        table += f"<p>{counted(len(rows) - MOST_ROWS, 'more row')}: see <code>gradwatch report</code></p>"
    return table


def _lines(text: str) -> str:
    return "<br>".join(html.escape(line.strip()) for line in printable_lines(text))


def _text(text: str) -> str:
    return html.escape(printable(text))
