"""`gradwatch report`, also on what a killed run leaves."""

import codecs
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import logs
import numpy as np
import pytest
from core.staged import NO_FLOAT64, check, sentinel, spike
from staged_runs import AWKWARD_NAMES, monitor_in, run

from gradwatch import Skipped
from gradwatch._cli import main
from gradwatch._core.coverage import Coverage
from gradwatch._core.outcome import Outcome


@pytest.fixture
def report(capsys):
    def report(directory, *flags):
        capsys.readouterr()
        status = main(["report", str(directory), *flags])
        out, err = capsys.readouterr()
        return status, json.loads(out) if "--json" in flags and out else out + err

    return report


def test_a_healthy_run_from_any_of_its_directories(tmp_path, report):
    run(tmp_path / "a")
    for directory in (tmp_path, tmp_path / "a", tmp_path / "a" / "gradwatch"):
        status, text = report(directory)
        assert status == 0 and "Healthy" in text and "3 of 6 steps checked, coverage 100%, 0 alerts, overhead" in text
        assert "not closed" not in text


@pytest.mark.parametrize("interval", [None, 3, np.int64(3)], ids=repr)
def test_the_report_keeps_the_interval_that_set_the_overhead(tmp_path, report, interval):
    monitor = monitor_in(tmp_path, every_n_steps=interval)
    check(monitor, 0)
    monitor.close()
    status, whole = report(tmp_path, "--json")
    assert (status, whole["runs"][0]["every_n_steps"]) == (0, interval)


def test_alerts_are_grouped_by_cause(tmp_path, report):
    monitor = monitor_in(tmp_path)
    check(monitor, 0)
    for step in (1, 2, 3):
        check(monitor, step, wrong=["stem.weight", "stem.bias"], rank=step // 2)
    sentinel(monitor, 4, nan_in=["head.weight"])
    monitor.close()
    status, whole = report(tmp_path, "--json")
    (only,) = whole["runs"]
    assert (status, whole["version"], whole["verdict"], only["alert_count"]) == (1, 1, "alerts", 7)
    keys = "operation", "first_step", "last_step", "kinds", "ranks", "parameters", "alerts"
    assert [[cause[key] for key in keys] for cause in only["causes"]] == [
        ["mul", 1, 3, ["sign_flip"], [0, 1], ["stem.weight", "stem.bias"], 6],
        [None, 4, 4, ["nonfinite"], [0], ["head.weight"], 1],
    ]
    text = report(tmp_path)[1]
    assert "first at step 1" in text and "Cause 1: Flipped sign in mul, steps 1 to 3, on rank 0, 1, 6 alerts" in text


def test_a_run_that_checked_nothing_does_not_pass(tmp_path, report):
    monitor = monitor_in(tmp_path)
    sentinel(monitor, 0)
    monitor.settle([Outcome(0, Coverage([], [Skipped("out of memory", None, ("head.weight",))]))])
    monitor.close()
    status, text = report(tmp_path)
    assert status == 3 and "Nothing was checked" in text and "out of memory" in text


def test_the_worst_of_several_runs_decides(tmp_path, report):
    run(tmp_path / "a")
    monitor_in(tmp_path / "b").close()
    assert report(tmp_path)[0] == 3
    run(tmp_path / "c", wrong_from=0)
    status, whole = report(tmp_path, "--json")
    assert status == 1 and [each["verdict"] for each in whole["runs"]] == ["healthy", "unchecked", "alerts"]


def test_no_run_is_an_error(tmp_path, report):
    assert report(tmp_path / "absent") == (2, f"gradwatch: {tmp_path / 'absent'} is not a directory\n")
    status, text = report(tmp_path)
    assert status == 2 and "holds no gradwatch run" in text


@pytest.mark.parametrize(
    ("name", "old", "new", "words"),
    [
        ("run.json", '"version": 1', '"version": 2', "run.json has format version 2; upgrade"),
        ("run.json", '"steps": 6', '"steps": "6"', "run.json has no valid 'steps'"),
        ("run.json", '"suspicions": []', '"suspicions": [{"code": 1}]', "run.json has no valid 'suspicions'"),
        ("run.json", '"coverage": 1.0', '"coverage": NaN', "run.json has no valid 'coverage'"),
        ("run.json", '"coverage": 1.0', '"coverage": 7.5', "run.json has no valid 'coverage'"),
        pytest.param("run.json", '"steps": 6', f'"steps": {10**400}', "run.json has no valid 'steps'", id="huge"),
        pytest.param("run.json", '"steps": 6', '"steps": ' + "[" * 100_000, "run.json is not JSON", id="deep"),
        ("run.json", "}", "", "run.json is not JSON"),
        ("alerts.jsonl", '"version": 1', '"version": 2', "line 1, has format version 2; upgrade"),
    ],
)
def test_an_unreadable_file_is_named(tmp_path, report, name, old, new, words):
    run(tmp_path, wrong_from=0)
    file = tmp_path / "gradwatch" / name
    file.write_text(file.read_text().replace(old, new))
    status, text = report(tmp_path)
    assert status == 2 and words in text


def test_files_saved_by_an_editor_read_the_same(tmp_path, report):
    run(tmp_path, wrong_from=0)
    clean = report(tmp_path, "--json")
    for name in ("run.json", "alerts.jsonl"):
        file = tmp_path / "gradwatch" / name
        file.write_bytes(codecs.BOM_UTF8 + b"\r\n" + file.read_bytes().replace(b"\n", b" \r\n\r\n"))
    assert report(tmp_path, "--json") == clean


def test_a_resume_from_an_earlier_checkpoint_counts_nothing_twice(tmp_path, report):
    first = monitor_in(tmp_path)
    check(first, 0)
    state = json.loads(json.dumps(first.state_dict()))
    check(first, 1, wrong=["stem.bias"])
    first.close()
    second = monitor_in(tmp_path)
    second.load_state_dict(state)
    for step in (1, 2):
        check(second, step, wrong=["stem.bias"])
    second.close()
    (only,) = report(tmp_path, "--json")[1]["runs"]
    assert [only[key] for key in ("steps", "checked_steps", "alert_count", "coverage")] == [3, 3, 2, 1]


def test_names_cannot_steer_the_terminal_or_break_its_encoding(tmp_path):
    run(tmp_path, wrong_from=0, names=AWKWARD_NAMES[::-1])
    command = [sys.executable, "-m", "gradwatch", "report", tmp_path]
    result = subprocess.run(command, capture_output=True, text=True, env={**os.environ, "PYTHONIOENCODING": "ascii"})
    assert (result.returncode, result.stderr) == (1, "")
    assert "\x1b" not in result.stdout and r"\x1b[31m\x00 \ud800 \u5c42" in result.stdout


@pytest.mark.parametrize("flags", [[], ["--json"]], ids=["text", "json"])
def test_a_reader_that_leaves_early_changes_no_exit_status(tmp_path, flags):
    run(tmp_path)
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "wb") as pipe:
        command = [sys.executable, "-m", "gradwatch", "report", tmp_path, *flags]
        result = subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE, text=True)
    assert (result.returncode, result.stderr) == (0, "")


KILLED = """
import os, signal, sys
from core.staged import check
from reporting.staged_runs import monitor_in
monitor = monitor_in(sys.argv[1])
for step in range(5):
    check(monitor, step, wrong=["stem.weight", "stem.bias"] if step >= 3 else ())
os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="needs SIGKILL")
def test_a_killed_run_is_readable_and_its_torn_ends_block_nothing(tmp_path, report):
    killed = subprocess.run(
        [sys.executable, "-c", KILLED, tmp_path], cwd=Path(__file__).parents[1], capture_output=True
    )
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    assert list(logs.scalars(tmp_path)["gradwatch/excess/float64"]) == [0, 1, 2, 3, 4]
    assert list(logs.texts(tmp_path)) == [3, 4] and len(logs.alert_lines(tmp_path)) == 4
    for file in [*tmp_path.rglob("alerts.jsonl"), *tmp_path.rglob("*tfevents*")]:
        os.truncate(file, file.stat().st_size - 20)
    status, text = report(tmp_path)
    assert status == 1 and all(words in text for words in ("first at step 3", "3 alerts", "not closed", "line 4 of"))

    resumed = monitor_in(tmp_path)
    check(resumed, 5, wrong=["head.weight"], operation="add")
    resumed.close()
    (only,) = report(tmp_path, "--json")[1]["runs"]
    assert [cause["alerts"] for cause in only["causes"]] == [3, 1] and only["damaged_lines"] == [4]
    assert {0, 3, 5} <= set(logs.scalars(tmp_path)["gradwatch/excess/float64"])


def test_a_suspicion_is_no_all_clear_and_fails_only_strict(tmp_path, report):
    monitor = monitor_in(tmp_path)
    for step in range(3):
        check(monitor, step)
        monitor.notice(spike(step))
    monitor.close()
    status, text = report(tmp_path)
    assert status == 0 and "Healthy" not in text and "0 alerts," not in text
    assert "Suspicion: spike, 3 times, first at step 0" in text and text.count("the norm jumps") == 1
    status, whole = report(tmp_path, "--json", "--strict")
    assert (status, whole["verdict"]) == (1, "healthy")
    assert whole["runs"][0]["suspicions"] == [
        {"code": "spike", "message": "step 0: the norm jumps", "parameters": ["head.weight"], "step": 0, "count": 3}
    ]


@pytest.mark.parametrize(("missing", "expected", "headline"), [(100, 0, "Healthy"), (101, 3, "coverage is only 89%")])
def test_what_is_not_covered_is_listed_and_health_takes_nine_tenths(tmp_path, report, missing, expected, headline):
    names = [f"p{number}" for number in range(1000)]
    monitor = monitor_in(tmp_path)
    check(monitor, 0, names, uncovered=names[:missing])
    monitor.close()
    status, text = report(tmp_path)
    assert status == expected and text.splitlines()[0].endswith(headline)
    assert f"Not covered:\n  p0, p1, p2 and {missing - 3} more: {NO_FLOAT64}" in text
    status, whole = report(tmp_path, "--strict", "--json")
    assert status == expected
    assert whole["runs"][0]["uncovered"] == [{"reason": NO_FLOAT64, "parameters": names[:20], "count": missing}]


def test_strict_leaves_the_other_statuses(tmp_path, report):
    run(tmp_path / "healthy")
    run(tmp_path / "wrong", wrong_from=0)
    monitor_in(tmp_path / "idle").close()
    assert [report(tmp_path / name, "--strict")[0] for name in ("healthy", "wrong", "absent", "idle")] == [0, 1, 2, 3]


def test_the_help_names_every_flag(capsys):
    with pytest.raises(SystemExit):
        main(["report", "--help"])
    text = capsys.readouterr().out
    assert all(words in text for words in ("--json", "--html FILE", "--strict", "90%"))
