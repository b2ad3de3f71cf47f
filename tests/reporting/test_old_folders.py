"""Files that version 0.1.0 wrote. tests/fixtures/v1 must stay as it is."""

import json
import shutil
import subprocess
import sys

import pytest
from core.staged import check
from staged_runs import OLD, monitor_in

from gradwatch._cli import report


def within(old, new):
    """Whether `new` differs only by added keys."""
    if isinstance(old, dict):
        return all(key in new and within(value, new[key]) for key, value in old.items())
    return len(old) == len(new) and all(map(within, old, new)) if isinstance(old, list) else old == new


def test_the_json_report_has_only_gained_keys(monkeypatch, capsys):
    monkeypatch.chdir(OLD)
    assert report("run", as_json=True) == 1
    assert within(json.loads((OLD / "report.json").read_text()), json.loads(capsys.readouterr().out))


def test_an_absurd_stored_overhead_is_given_in_seconds(capsys):
    report(str(OLD / "run"))
    assert "coverage 100%, 1 cause behind 4 alerts, overhead 1.1 s, a start-up cost\n" in capsys.readouterr().out


def test_a_suspicion_among_the_old_notices_counts(capsys):
    assert report(str(OLD / "reversal")) == 0 and report(str(OLD / "reversal"), strict=True) == 1
    text = capsys.readouterr().out
    assert "No alert, but 1 suspicion (altered_gradient)" in text and "Notice" not in text


def test_a_run_resumes_from_an_old_checkpoint_in_its_old_folder(tmp_path, capsys):
    shutil.copytree(OLD / "run", tmp_path / "run")
    state = json.loads((OLD / "state.json").read_text())
    monitor = monitor_in(tmp_path / "run")
    monitor.load_state_dict(state)
    assert within({key: state[key] for key in state.keys() - {"step"}}, monitor.state_dict())
    check(monitor, 3, wrong=["stem.bias"])
    monitor.close()
    report("run", as_json=True)
    (only,) = json.loads(capsys.readouterr().out)["runs"]
    assert [only[key] for key in ("steps", "checked_steps", "alert_count", "notices")] == [4, 3, 5, []]
    assert [cause["operation"] for cause in only["causes"]] == ["expm1", "mul"]


def test_an_old_bundle_still_runs():
    pytest.importorskip("torch")
    done = subprocess.run([sys.executable, OLD / "run/gradwatch/step_0/repro.py"], capture_output=True, text=True)
    assert "WRONG" in done.stdout, done.stderr
