"""`gradwatch report --html`, and a Report in a notebook, in a real browser."""

import json
import os
from dataclasses import replace

import pytest
from browsing import chromium
from core.staged import NAMES, NO_FLOAT64, alert, check, flipped, right, sentinel, spike
from staged_runs import AWKWARD_NAMES, OLD, monitor_in, run

from gradwatch import Notice, Skipped
from gradwatch._cli import main
from gradwatch._core.causes import Cause
from gradwatch._core.checks import Finding, Result
from gradwatch._core.coverage import Coverage
from gradwatch._core.outcome import Outcome
from gradwatch._numerics.verdict import Unchecked
from gradwatch._reporting import wording
from gradwatch._reporting.grouping import group_by_cause
from gradwatch._reporting.text import printable_lines

MANY = [f"blocks.{number // 4}.linear{number % 4}.weight" for number in range(10_000)]


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


class Page:
    def __init__(self, browser, file):
        browser.get(file.as_uri())
        self.browser, self.size = browser, file.stat().st_size

    def each(self, selector, expression="it.textContent"):
        script = f"return [...document.querySelectorAll(arguments[0])].map(it => {expression})"
        return self.browser.execute_script(script, selector)

    def facts(self, selector):
        return dict(self.each(f"{selector} dl > div", "[...it.children].map(child => child.innerText)"))

    def findings(self, figure=0):
        """What a map says in words. Its picture must have loaded."""
        return self.each(".layers img", "it.naturalWidth && it.alt")[figure].split("; ")

    @property
    def fits(self):
        """Nothing is wider than the window, and no label is cut off."""
        cut = self.each("svg text", "it.getBoundingClientRect().left < it.closest('svg').getBoundingClientRect().left")
        return self.each("html", "it.scrollWidth <= it.clientWidth")[0] and not any(cut)


@pytest.fixture
def page_of(browser, tmp_path):
    def page_of(directory, status):
        assert main(["report", str(directory), "--html", str(tmp_path / "new" / "page.html")]) == status
        return Page(browser, tmp_path / "new" / "page.html")

    return page_of


def test_one_line_in_many_layers_is_one_cause_with_every_alert_marked(page_of):
    monitor, names, steps = monitor_in("run"), ["first.weight", "second.weight"], range(0, 300, 10)
    for step in steps:
        faults = list(map(flipped, names))
        causes = [Cause("ldexp", name.partition(".")[0], "/code/model.py:13") for name in names]
        findings = [Finding([fault], cause) for fault, cause in zip(faults, causes, strict=True)]
        monitor.settle([monitor.conclude(step, Result(faults, findings), names)])
    monitor.close()
    page = page_of("run", 1)
    assert page.each("header .lead") == ["Flipped sign in ldexp, model.py:13"]
    assert page.each(".causes h3") == ["1. Flipped sign in ldexp"]
    assert page.facts(".causes")["Modules"] == "first, second"
    assert len(monitor.alerts) < 60
    assert page.each(".causes > .note")[0].startswith(f"{len(monitor.alerts)} of the 60 alerts are on record")
    assert len(page.each(".charts figure:first-child line.alert")) == len(steps)


def test_the_page_tells_a_runs_story_in_order(tmp_path, page_of):
    monitor = monitor_in("run")
    monitor.declare(NAMES)
    fault = flipped("body.weight")
    cause = Cause("Flip", "body", "model.py:13", ("it is the kernel",), False, lambda at, _: (at / "repro.py").touch())
    for step in range(8):
        sentinel(monitor, step)
        result = Result([*map(right, NAMES[1:]), Unchecked(NO_FLOAT64, NAMES[:1], quiet=True)])
        result.add(Result([fault], [Finding([fault], cause)]) if step >= 5 else Result(scalars={"update_ratio": 0.1}))
        result.notices += [spike(step)] * (step == 2)
        monitor.settle([monitor.conclude(step, result, NAMES)])
    monitor.close()
    page = page_of("run", 1)
    headings = ["Causes", "Suspicions", "What was covered", "Layers and steps", "Curves"]
    assert page.each("h1, h2") == ["Wrong gradients, first at step 5", *headings]
    assert page.facts("header").items() >= {"Alerts": "3", "Suspicions": "1", "Coverage": "75%"}.items()
    assert page.facts(".cause").items() >= {"Operator": "Flip", "Line": "model.py:13", "Module": "body"}.items()
    evidence = page.each(".cause li")
    assert "has the wrong sign (cosine -1.000" in evidence[0] and "it is the kernel" in evidence
    assert page.each(".cause pre") == ["python run/gradwatch/step_5/repro.py"]
    assert page.each(".cause img", "it.naturalWidth") == [520]
    assert page.each(".suspicions h3") == ["spike"] and page.each(".coverage td") == ["stem.weight", NO_FLOAT64]
    assert page.findings() == ["body, step 5 to 7: wrong"]
    assert page.each(".curves circle[r='4']") == ["step 2: 3"] and len(page.each(".curves figure")) == 6
    threshold = page.each(".threshold", "it.y1.baseVal.value")[0]
    heights = page.each(".curves figure:first-child circle", "it.cy.baseVal.value")
    assert [height < threshold for height in heights] == [step >= 5 for step in range(8)]
    assert page.fits and not page.each("script, link, iframe, [src]:not([src^='data:']), [href]")


def test_ten_thousand_parameters_give_a_small_page_that_names_the_wrong_one(tmp_path, page_of):
    monitor = monitor_in("run")
    monitor.declare(MANY)
    for step in range(0, 1000, 100):
        check(monitor, step, MANY, wrong=[MANY[7777]] if step == 700 else ())
    monitor.close()
    page = page_of("run", 1)
    assert page.findings(0) == page.findings(1) == ["blocks.1944.linear1, step 688 to 703: wrong"]
    assert page.size < 500_000 and page.each("body", "it.scrollHeight")[0] < 4000 and page.fits


def test_a_nan_in_ten_thousand_parameters_is_one_cause_with_a_folded_list(page_of):
    monitor = monitor_in("run")
    sentinel(monitor, 0, nan_in=MANY)
    monitor.close()
    page = page_of("run", 1)
    assert page.facts(".cause")["Parameters"].endswith("and 9998 more") and len(page.findings()) == 32
    assert page.each(".names pre")[0].split() == MANY and page.each("body", "it.scrollHeight")[0] < 3000


@pytest.mark.parametrize("name", [*AWKWARD_NAMES, "\"'></title></svg><script>x()</script>" * 9], ids=range(6))
def test_a_name_stays_text(page_of, name):
    monitor = monitor_in("<b>run")
    wrong = replace(alert(0, name, operation=name), module=name, location=name, path=name)
    gaps = Coverage(["covered.weight"], [Skipped(name, None, (name,))])
    notices = [Notice(name, "clipping"), Notice(f"{name}!")]
    monitor.settle([Outcome(0, gaps, [flipped(name, path="<i>")], [wrong], notices)])
    monitor.close()
    page, shown = page_of("<b>run", 1), "\n".join(printable_lines(name))
    assert page.each(".cause dd code") == [shown] * 4 and page.each(".coverage td") == [shown] * 2
    assert not page.each("script, b, a, h1 ~ h1, img:not([src^='data:']), p > i") and len(page.each("h1")) == 1
    assert page.fits


def test_several_runs_are_listed_with_the_worst_first(page_of):
    run("runs/a")
    monitor_in("runs/b").close()
    run("runs/c", wrong_from=0)
    page = page_of("runs", 1)
    assert (
        page.each("h1") == page.each("nav a") == ["Wrong gradients, first at step 0", "Nothing was checked", "Healthy"]
    )
    assert page.each("nav a", "document.querySelector(it.hash + ' header code').textContent")[0] == "runs/c/gradwatch"


def test_the_map_joins_attempts_and_shows_alerts_that_a_kill_kept_from_it(tmp_path, page_of):
    run("run", steps=4, wrong_from=2)
    killed = monitor_in("run")
    check(killed, 9, wrong=["head.weight"])
    for file in tmp_path.rglob("*tfevents*"):
        os.truncate(file, file.stat().st_size - 9)
    page = page_of("run", 1)
    killed.close()
    assert page.findings() == ["stem, step 2: wrong", "head, step 9: wrong"]
    assert (
        "has not closed" in page.each("header")[0]
        and page.each(".curves figure:first-child circle")[-1][:6] == "step 9"
    )


def test_old_folders_have_a_page(page_of):
    page = page_of(OLD / "run", 1)
    assert page.facts(".cause")["Line"] == "train.py:2" and len(page.findings()) == 4
    assert page.facts("header")["Overhead (a start-up cost)"] == "1.1 s"
    page = page_of(OLD / "reversal", 0)
    assert page.each("h1") == ["No alert, but 1 suspicion (altered_gradient)"] and page.each(".curves polyline")
    assert page.each(".layers img", "it.naturalWidth")[0] > 500


def test_a_page_that_cannot_be_made_is_an_error(tmp_path, capsys):
    run("run")
    assert main(["report", "run", "--html", "run"]) == 2 and "writing run failed" in capsys.readouterr().err
    (file,) = tmp_path.rglob("layers.*.json")
    file.write_text(json.dumps({**json.loads(file.read_text()), "cells": ["?"] * 3}))
    assert main(["report", "run", "--html", "page.html"]) == 2 and "no valid 'cells'" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({}, "If mul is your own, correct its backward"),
        ({"persistent": False, "rank": 3}, "other hardware than that of rank 3"),
        ({"path": "update", "operation": "Adam"}, "the optimizer's step"),
        ({"path": "reduction", "operation": None}, "no_sync()"),
        ({"kind": "nonfinite"}, "the inputs of mul"),
        ({"operation": None}, "the output of head.weight"),
    ],
)
def test_the_next_step_fits_the_cause(changes, words):
    (cause,) = group_by_cause([replace(alert(0, "head.weight"), **changes)])
    assert words in wording.next_step(cause)


def test_a_report_is_a_table_in_a_notebook(browser, tmp_path):
    name = AWKWARD_NAMES[1]
    verdicts = [*map(right, [*MANY, AWKWARD_NAMES[-1]]), flipped(name)]
    report = Outcome(
        0, Coverage(["covered.weight"], []), verdicts[-2:] + verdicts[:-2], [alert(0, name)], [spike(0)]
    ).report()
    (tmp_path / "cell.html").write_text('<meta charset="utf-8">' + report._repr_html_(), "utf-8")
    page = Page(browser, tmp_path / "cell.html")
    assert page.each("tbody tr:first-child td") == [name, "float64", "2.0e+00", "1.0e-06", "-1.0000", "1", "sign_flip"]
    assert page.each("p") == ["alerts: 1, suspicions: 1, coverage: 100%", "and 9952 more rows: print(report) shows all"]
    assert page.each("pre")[0] == report.alerts[0].message and not page.each("img, h1")
