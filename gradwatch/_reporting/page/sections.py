"""One run's part of the page, in the order of a reader's questions."""

from collections.abc import Iterator, Sequence

from gradwatch._core import stages
from gradwatch._core.records import Alert, list_names
from gradwatch._core.summary import Summary, Suspicion, counted, some_of
from gradwatch._reporting import events, layer_log, wording
from gradwatch._reporting.grouping import AlertGroup, modules_of
from gradwatch._reporting.page import charts, layer_map
from gradwatch._reporting.page.markup import Content, Markup, image, section, tag
from gradwatch._reporting.run_report import RunReport

OPEN_CAUSES = 5
NAMED_PARAMETERS = 4


def story(run: RunReport) -> list[Markup | None]:
    totals = run.totals
    logged = events.read(run.folder)
    causes = [_cause(number, cause, run.alerts, logged) for number, cause in enumerate(run.causes, 1)]
    suspicions = [_suspicion(each) for each in totals.suspicions]
    figures = list(charts.figures(logged.curves, run.alerts))
    return [
        _verdict(run),
        section("Causes", causes, " ".join(run.thinning), class_="causes"),
        section("Suspicions", suspicions, "Each is often a bug, and sometimes meant.", class_="suspicions"),
        section("What was covered", list(_coverage(totals, logged)), class_="coverage"),
        section("What was ruled out", list(_stages(totals)), class_="stages"),
        section("Layers and steps", list(_layers(run, logged)), class_="layers"),
        section("Curves", tag("div", figures, class_="charts") if figures else None, class_="curves"),
    ]


def _verdict(run: RunReport) -> Markup:
    totals = run.totals
    overhead, _, detail = totals.overhead_text.replace(" (", ", ").rstrip(")").partition(", ")
    figures: dict[str, Content] = {
        "Causes": f"{len(run.causes):,}" if run.causes else None,
        "Alerts": f"{totals.alert_count:,}",
        "Suspicions": f"{len(totals.suspicions):,}",
        "Coverage": totals.coverage_text,
        "Steps checked": f"{totals.checked_steps:,} of {totals.steps:,}",
        f"Overhead ({detail})" if detail else "Overhead": overhead,
        "Loss-scale overflows": f"{totals.overflows:,}" if totals.overflows else None,
    }
    return tag(
        "header",
        tag("p", "gradwatch report of ", tag("code", str(run.folder)), class_="note"),
        tag("h1", run.headline),
        tag("p", wording.first_cause(run.causes), class_="lead") if run.causes else None,
        [tag("p", line) for line in run.caveats],
        _facts(figures),
        class_=wording.tone(totals),
    )


def _cause(number: int, cause: AlertGroup, alerts: Sequence[Alert], logged: events.Logged) -> Markup:
    modules = modules_of(cause, alerts)
    facts: dict[str, Content] = {
        "Operator": tag("code", cause.operation) if cause.operation else "not found",
        "Line": cause.location and tag("code", cause.location),
        "Source": cause.source and tag("code", cause.source),
        "Modules" if len(modules) > 1 else "Module": _names(modules, len(modules)) if modules else None,
        "Compared with": ", ".join(path for path in cause.paths if path != "sentinel"),
        "Rank": list_names([str(rank) for rank in cause.ranks], 8) if cause.ranks != [0] else None,
        "Parameters": _names(cause.parameters, len(cause.parameters)),
    }
    command = wording.reproduction(cause)
    text = [
        _facts(facts),
        tag("h4", "Evidence"),
        tag("ul", [tag("li", line) for line in wording.evidence(cause)]),
        tag("h4", "Next step"),
        tag("p", wording.next_step(cause), " To reproduce it:" if command else None),
        command and tag("pre", command),
    ]
    scatter_tags = map(events.scatter_tag, cause.parameters)
    plot = next((logged.pictures[each] for each in scatter_tags if each in logged.pictures), None)
    noun = "steps" if cause.last_step > cause.first_step else "step"
    steps = f"{noun} {cause.steps}, {counted(cause.alerts, 'alert')} on record"
    return tag(
        "details",
        tag("summary", tag("h3", f"{number}. {wording.title(cause)}"), tag("span", steps, class_="note")),
        tag("div", tag("div", text), image(plot, "Training against the reference") if plot else None, class_="cause"),
        class_="card bad",
        open="" if number <= OPEN_CAUSES else None,
    )


def _suspicion(suspicion: Suspicion) -> Markup:
    heading = tag("h3", suspicion["code"]), tag("span", wording.occurrence(suspicion), class_="note")
    return tag("div", heading, _lines(suspicion["message"]), class_="card doubtful")


def _coverage(totals: Summary, logged: events.Logged) -> Iterator[Markup]:
    paths = [name.removeprefix("excess/") for name in logged.curves if name.startswith("excess/")]
    yield tag(
        "p",
        f"In checks of {totals.checked_steps:,} of {counted(totals.steps, 'step')}, {totals.coverage_text} of the "
        "parameters that trained had their gradient compared, from the loss on, with an independent reference."
        if totals.checked_steps
        else "No gradient was compared with an independent reference.",
        f" The paths were: {', '.join(paths)}." if paths else None,
        [f" The {line}." for line in totals.sensitivity],
    )
    yield tag("div", tag("div", style=f"width: {totals.coverage:.1%}"), class_="meter")
    if gaps := wording.gaps(totals):
        head = tag("tr", tag("th", "Not covered"), tag("th", "Reason and remedy"))
        rows = [tag("tr", tag("td", _names(gap["parameters"], gap["count"])), tag("td", gap["reason"])) for gap in gaps]
        yield tag("table", tag("thead", head), tag("tbody", rows))
    if totals.other_notices:
        yield tag("h3", "Notices")
        yield tag("ul", [tag("li", _lines(notice)) for notice in totals.other_notices])


def _stages(totals: Summary) -> Iterator[Markup]:
    if totals.stages:
        head = tag("tr", tag("th", "Stage"), tag("th", "Ruled out"), tag("th", "Not ruled out"))
        cells = [(stage.name, "; ".join(stage.ruled_out), " ".join(stage.caveats)) for stage in totals.stages]
        rows = [tag("tr", [tag("td", cell) for cell in row]) for row in cells]
        yield tag("table", tag("thead", head), tag("tbody", rows))
        before, command, after = stages.COMPARE.split("`")
        yield tag("p", f"{stages.UNSEEN} {before}", tag("code", command), after)


def _layers(run: RunReport, logged: events.Logged) -> Iterator[Markup]:
    attempts = layer_log.read(run.folder)
    if not attempts and "heat_map" in logged.pictures:  # a folder from before there were layer files
        yield image(logged.pictures["heat_map"], "The worst finding in each layer, by step")
    elif grid := layer_map.combined(attempts, run.alerts):
        if not attempts:
            yield tag("p", "This folder holds no map, so only the alerts on record are shown.", class_="note")
        yield from layer_map.figures(grid)


def _names(names: list[str], count: int) -> Markup:
    """`names` may be only the first few of `count`."""
    if len(names) <= NAMED_PARAMETERS:
        return tag("code", some_of(names, count))
    first = tag("summary", tag("code", some_of(names[:2], count)))
    lines = [*names, "…"] if count > len(names) else names
    return tag("details", first, tag("pre", "\n".join(lines)), class_="names")


def _facts(facts: dict[str, Content]) -> Markup:
    """Those without a value are left out."""
    return tag("dl", [tag("div", tag("dt", name), tag("dd", value)) for name, value in facts.items() if value])


def _lines(text: str) -> Markup:
    return tag("p", "\n".join(line.strip() for line in text.split("\n")), class_="lines")
