from dataclasses import replace

import pytest
from core.staged import NAMES, flipped, right

from gradwatch import Notice, Skipped
from gradwatch._core.causes import Cause
from gradwatch._core.checks import Finding, Result
from gradwatch._core.options import Options
from gradwatch._core.outcome import conclude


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
    blind = replace(right("w", 5.0), allowance=15.0)
    verdicts = [right("w", 1e-4), right("w", 1e-3), blind, right("w", 1e-5), right("w", path="cpu")]
    assert concluded(Result(verdicts)).verdicts == [verdicts[1], verdicts[4]]
    assert concluded(Result([verdicts[1], flipped("w"), blind])).verdicts == [flipped("w")]


def test_whatever_is_not_covered_has_a_reason():
    skipped = [Skipped("no kernel", "float64", ("stem.bias",))]
    result = Result([right("body.weight", 5.0)], skipped=skipped, covered={"stem.weight", "body.weight"})
    outcome = concluded(result, selected=NAMES[:3])
    reasons = missing(outcome)
    assert outcome.coverage.share == outcome.report().coverage == 0.25 and reasons["stem.bias"] == "no kernel"
    assert "mostly rounding" in reasons["body.weight"] and "params=" in reasons["head.weight"]
    assert set(missing(concluded(Result(skipped=[Skipped("out of memory")]))).values()) == {"out of memory"}


def test_a_gradient_that_is_zero_in_truth_counts_as_covered():
    verdicts = [replace(right(name, 5.0), negligible=True) for name in NAMES]
    assert concluded(Result(verdicts, covered=set(NAMES))).coverage.share == 1


def test_a_comparison_with_the_same_kernels_covers_nothing():
    outcome = concluded(Result([right(name, path="native") for name in NAMES]), paths=["native"])
    assert outcome.coverage.share == 0 and all('Add "float64"' in reason for reason in missing(outcome).values())


@pytest.mark.parametrize(("error", "codes"), [(0.05, []), (0.3, ["precision_loss"]), (50, [])])
def test_only_a_noteworthy_loss_of_precision_is_a_suspicion(error, codes):
    outcome = concluded(Result([right("w", error).as_rounding(precision_loss=True)]))
    assert [notice.code for notice in outcome.notices] == codes
