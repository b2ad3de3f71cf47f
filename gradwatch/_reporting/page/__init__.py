"""`gradwatch report --html`: one page with no script, which loads nothing."""

from collections.abc import Sequence

from gradwatch._reporting import wording
from gradwatch._reporting.page.markup import Markup, document, tag
from gradwatch._reporting.page.sections import story
from gradwatch._reporting.run_report import RunReport


def render(runs: Sequence[RunReport]) -> str:
    """Of several runs, the worst comes first."""
    runs = sorted(runs, key=lambda run: ["bad", "doubtful", "good"].index(wording.tone(run.totals)))
    stories = [tag("article", story(run), id=f"run-{number}") for number, run in enumerate(runs, 1)]
    body = tag("body", _contents(runs) if len(runs) > 1 else None, stories)
    return document(runs[0].headline, body)


def _contents(runs: Sequence[RunReport]) -> Markup:
    entries = [
        tag("li", tag("a", run.headline, href=f"#run-{number}"), str(run.folder), class_=wording.tone(run.totals))
        for number, run in enumerate(runs, 1)
    ]
    return tag("nav", tag("h2", f"{len(runs)} runs"), tag("ul", entries))
