from types import SimpleNamespace

import pytest
from core.staged import flipped, right

from gradwatch._core.causes import Cause
from gradwatch._core.checks import Cadence, Finding, Request, Result, Row, Runner
from gradwatch._core.coverage import coverage_of
from gradwatch._core.errors import NotCheckable
from gradwatch._core.options import Options


def row(name, cadence=Cadence.ALWAYS, cost=1, is_path=True):
    """Its check takes its findings, or an error to raise, from the recording."""

    def run(recording, request):
        if isinstance(planned := recording.get(name, []), Exception):
            raise planned
        return Result([right("w", path=name)], planned, scalars={name: cost})

    return Row(name, lambda: SimpleNamespace(run=run), cadence, cost, is_path)


TABLE = [
    row("float64", cost=1),
    row("finite_difference", Cadence.RARE, 10),
    row("native", Cadence.ON_REQUEST, 100),
    row("wiring", cost=1000, is_path=False),
]


@pytest.mark.parametrize(
    ("paths", "thorough", "cost"),
    [("auto", True, 1011), ("auto", False, 1001), ("all", False, 1111), (["native"], True, 1100)],
)
def test_the_checks_that_are_due_run_and_add_up(paths, thorough, cost):
    request, runner = Request(Options(paths=paths), ["w"], thorough), Runner(TABLE)
    result = runner.run({}, request)
    assert runner.cost(request) == sum(result.scalars.values()) == cost
    assert {verdict.path for verdict in result.verdicts} == set(result.scalars)


@pytest.mark.parametrize("deliberate", [False, True])
def test_a_rare_check_that_found_a_fault_keeps_it_in_view(deliberate):
    runner, finding = Runner(TABLE), Finding([flipped("w")], Cause(deliberate=deliberate))
    runner.run({"finite_difference": [finding]}, Request(Options(), ["w"]))
    assert ("finite_difference" in runner.run({}, Request(Options(), ["w"], False)).scalars) is not deliberate


@pytest.mark.parametrize(("error", "code"), [(NotCheckable("no"), "unchecked"), (KeyError(), "internal_error")])
def test_a_failing_check_leaves_the_others(error, code, monkeypatch):
    monkeypatch.delenv("GRADWATCH_DEBUG")
    result = Runner(TABLE).run({"float64": error}, Request(Options(), ["w"]))
    (notice,) = result.notices
    assert notice.code == code and notice.startswith("the float64 check")
    assert set(result.scalars) == {"finite_difference", "wiring"}


def test_a_failing_check_leaves_nothing_covered_where_its_table_gives_coverage():
    result = Runner(TABLE, gives_coverage=True).run({"float64": NotCheckable("no")}, Request(Options(), ["w"]))
    assert coverage_of(result.verdicts, Options(), ["w"], None).share == 0
