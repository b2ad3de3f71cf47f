from dataclasses import replace

import pytest
from core.staged import NAMES, flipped, right

from gradwatch import Notice
from gradwatch._core.causes import Cause
from gradwatch._core.checks import Finding, Result
from gradwatch._core.options import Options
from gradwatch._core.outcome import conclude
from gradwatch._numerics.verdict import Unchecked


def concluded(result, selected=None, **options):
    return conclude(result, Options(**options), 7, trained=NAMES, selected=selected)


def finding(names=NAMES[:3], path="float64", **cause):
    return Finding([flipped(name, path=path) for name in names], Cause("Flip", location="model.py:3", **cause))


def missing(outcome):
    return {name: gap.reason for gap in outcome.coverage.uncovered for name in gap.parameters}


@pytest.mark.parametrize(("module", "lead"), [(None, "body.weight"), ("stem", "stem.weight")])
def test_the_parameter_nearest_the_cause_leads(module, lead):
    alerts = concluded(Result(findings=[finding(module=module)])).alerts
    assert len(alerts) == 3 and alerts[0].message.startswith(f"step 7: {lead} has the wrong sign")
    assert "first wrong in Flip, model.py:3" in alerts[0].message and "2 more parameters follow" in alerts[0].message


def test_a_parameter_gets_one_alert_for_its_gradient_and_one_for_its_update():
    findings = [finding(NAMES[:1], path) for path in ("float64", "native", "update")]
    assert [alert.path for alert in concluded(Result(findings=findings)).alerts] == ["float64", "update"]


def test_a_deliberate_change_is_a_suspicion_unless_paths_are_named():
    result = Result(findings=[finding(deliberate=True)])
    outcome = concluded(result)
    (notice,) = outcome.notices
    assert not outcome.alerts and (notice.code, notice.step, len(notice.parameters)) == ("altered_gradient", 7, 3)
    assert "ignore='Flip'" in notice and len(concluded(result, paths="all").alerts) == 3


def test_a_deliberate_change_does_not_hide_a_fault_in_the_same_parameter():
    findings = [finding(NAMES[:1], deliberate=True), finding(NAMES[:1], "native")]
    assert concluded(Result(findings=findings), paths="all").alerts[0].path == "native"


def test_ignore_takes_parameters_and_operators():
    result = Result(findings=[finding()], notices=[Notice("idle", "no_gradient", ["stem.bias"]), Notice("a gap")])
    outcome = concluded(result, ignore="stem.*")
    assert [alert.parameter for alert in outcome.alerts] == ["body.weight"] and outcome.notices == ["a gap"]
    outcome = concluded(result, ignore="Flip")
    assert not outcome.alerts and outcome.notices == ["idle", "a gap"]


def test_the_worst_verdict_of_a_parameter_and_path_is_kept():
    blind = replace(right("w", 5.0), allowance=15.0, advisory=True)
    verdicts = [right("w", 1e-4), right("w", 1e-3), blind, right("w", 1e-5), right("w", path="cpu")]
    assert concluded(Result(verdicts)).verdicts == [verdicts[1], verdicts[4]]
    assert concluded(Result([verdicts[1], flipped("w"), blind])).verdicts == [flipped("w")]


def test_whatever_is_not_covered_has_a_reason():
    blind = replace(right("body.weight"), allowance=0.11, detail="softmax")
    verdicts = [*map(right, NAMES), blind, Unchecked("no kernel", ("stem.bias",), "float64")]
    outcome = concluded(Result(verdicts), selected=NAMES[:3])
    reasons = missing(outcome)
    assert outcome.coverage.share == outcome.report().coverage == 0.25 and reasons["stem.bias"] == "no kernel"
    assert "rounding in softmax" in reasons["body.weight"] and "params=" in reasons["head.weight"]
    assert set(missing(concluded(Result([Unchecked("out of memory")]))).values()) == {"out of memory"}


def test_a_parameter_that_no_verdict_reached_is_not_covered():
    assert list(missing(concluded(Result(list(map(right, NAMES[1:])))))) == [NAMES[0]]


def test_a_gradient_that_is_zero_in_truth_counts_as_covered():
    verdicts = [replace(right(name, 5.0), allowance=20.0, advisory=True) for name in NAMES]
    assert concluded(Result(verdicts)).coverage.share == 1


def test_the_smallest_error_of_a_precision_is_that_of_its_weakest_covering_check():
    in_bfloat16 = [
        replace(right(name), unit=2**-8, allowance=size)
        for name, size in zip(NAMES, (0.02, 0.05, 0.5, 0.03), strict=True)
    ]
    in_float64 = replace(right(NAMES[0], path="finite_difference"), unit=2**-53)
    report = concluded(Result([*map(right, NAMES), *in_bfloat16, in_float64])).report()
    assert report.smallest_errors == {"bfloat16": 0.05, "float32": 0.01}
    assert "smallest error that would have shown: 5% in bfloat16, 1% in float32" in str(report)


def test_a_comparison_with_the_same_kernels_covers_nothing():
    outcome = concluded(Result([right(name, path="native") for name in NAMES]), paths=["native"])
    assert outcome.coverage.share == 0 and all('Add "float64"' in reason for reason in missing(outcome).values())


def test_one_loss_of_precision_is_said_once_in_its_closest_words():
    places = ["", "sum (a.py:1)", "sum (a.py:1), a sum that is kept in 16 bits"]
    (notice,) = concluded(
        Result([replace(right("w", 0.3), precision_loss=True, detail=each) for each in places])
    ).notices
    assert places[-1] in notice


@pytest.mark.parametrize(("error", "codes"), [(0.05, []), (0.3, ["precision_loss"]), (50, [])])
def test_only_a_noteworthy_loss_of_precision_is_a_suspicion(error, codes):
    outcome = concluded(Result([replace(right("w", error), precision_loss=True)]))
    assert [notice.code for notice in outcome.notices] == codes
