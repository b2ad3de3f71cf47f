"""`gradwatch report --html`: one page with no script, which loads nothing."""

from collections.abc import Sequence
from importlib.resources import files

from gradwatch._reporting import wording
from gradwatch._reporting.page.markup import Markup, tag
from gradwatch._reporting.page.sections import story
from gradwatch._reporting.run_report import RunReport

_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"


def render(runs: Sequence[RunReport]) -> str:
    """Of several runs, the worst comes first."""
    runs = sorted(runs, key=lambda run: ["bad", "doubtful", "good"].index(wording.tone(run.totals)))
    head = [
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"gradwatch: {runs[0].headline}"),
        tag("style", Markup(files(__name__).joinpath("style.css").read_text("utf-8"))),
    ]
    stories = [tag("article", story(run), id=f"run-{number}") for number, run in enumerate(runs, 1)]
    body = tag("body", _contents(runs) if len(runs) > 1 else None, stories)
    return "<!doctype html>\n" + tag("html", tag("head", head), body, lang="en") + "\n"


def _contents(runs: Sequence[RunReport]) -> Markup:
    entries = [
        tag("li", tag("a", run.headline, href=f"#run-{number}"), str(run.folder), class_=wording.tone(run.totals))
        for number, run in enumerate(runs, 1)
    ]
    return tag("nav", tag("h2", f"{len(runs)} runs"), tag("ul", entries))
