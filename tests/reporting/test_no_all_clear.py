"""A run without alerts that is not healthy says why, wherever its verdict is shown."""

import json
import signal
from contextlib import contextmanager

import logs
import numpy as np
import pytest
from core.staged import NAMES, NO_FLOAT64, check, spike
from staged_runs import monitor_in, run

from gradwatch._cli import report


@pytest.fixture
def read(capsys):
    def read(directory):
        capsys.readouterr()
        status = report(str(directory), as_json=True)
        out, err = capsys.readouterr()
        return status, json.loads(out)["runs"][-1] if out else err

    return read


@contextmanager
def full_disk():
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def crash(monitor):
    monitor.crash = "KeyError"


def second_optimizer(monitor):
    monitor.follow("Adam", ["head.weight"]).note(1, np.ones(1), is_checked=False)


def unseen_parameter(monitor):
    monitor.coverage.note_trained(["critic.weight"])


def unseen_function(monitor):
    monitor.note_backward(1, [], ["Swish"], is_checked=False)


def disk_that_frees_up(monitor):
    with full_disk():
        check(monitor, 1)


@pytest.mark.parametrize(
    ("event", "status", "reason"),
    [
        (crash, 3, "the run ended with KeyError"),
        (second_optimizer, 3, "no update of Adam was checked"),
        (unseen_parameter, 3, "coverage is only 80%"),
        (disk_that_frees_up, 3, "some findings could not be written"),
        (unseen_function, 0, "the backward of Swish was never checked"),
    ],
)
def test_the_headline_gives_the_reason(tmp_path, read, event, status, reason):
    monitor = monitor_in(tmp_path)
    check(monitor, 0)
    event(monitor)
    monitor.close()
    found, whole = read(tmp_path)
    assert (found, whole["headline"]) == (status, f"No alert, but {reason}")
    assert whole["reservations"] == ([reason] if status else [])
    report(str(tmp_path), html="page.html")
    page = (tmp_path / "page.html").read_text("utf-8")
    assert f"<h1>No alert, but {reason}</h1>" in page and "No gradient was compared" not in page
    assert ("hand-written backward of Swish" in page) == (event is unseen_function)


def test_a_run_that_has_not_closed_shows_what_it_has_checked_so_far(tmp_path, read):
    monitor = monitor_in(tmp_path)
    check(monitor, 0)
    status, whole = read(tmp_path)
    assert (status, whole["headline"], whole["coverage"]) == (3, "No alert, but the run has not closed", 1)
    monitor.close()
    assert "Healthy" in list(logs.texts(tmp_path, "gradwatch/status").values())[-1]


def test_an_earlier_healthy_run_does_not_pass_for_one_that_could_write_nothing(tmp_path, read):
    run(tmp_path / "a")
    with full_disk():
        run(tmp_path / "a", wrong_from=0)
    assert read(tmp_path)[1]["reservations"] == ["some findings could not be written"]
    with full_disk():
        run(tmp_path / "b", wrong_from=0)
    status, text = read(tmp_path)
    assert status == 2 and "could not write its findings" in text


def with_findings(directory):
    monitor = monitor_in(directory)
    check(monitor, 0, uncovered=NAMES[:1])
    monitor.notice(spike(0))
    unseen_function(monitor)
    return monitor


@pytest.mark.parametrize("overlaps", [False, True])
def test_a_second_watch_keeps_the_suspicions_and_gaps_of_the_first(tmp_path, read, overlaps):
    second = monitor_in(tmp_path) if overlaps else None
    with_findings(tmp_path).close()
    second = second or monitor_in(tmp_path)
    check(second, 0, ["other.weight"])
    second.close()
    status, whole = read(tmp_path)
    assert (status, whole["coverage"], whole["unchecked_backwards"]) == (3, 0.75, ["Swish"])
    assert [each["code"] for each in whole["suspicions"]] == ["spike"]
    assert whole["uncovered"] == [{"reason": NO_FLOAT64, "parameters": [NAMES[0]], "count": 1}]


def test_a_resumed_run_can_close_the_gaps_of_one_that_crashed(tmp_path, read):
    first = with_findings(tmp_path)
    crash(first)
    first.close()
    second = monitor_in(tmp_path)
    second.load_state_dict(first.state_dict())
    check(second, 2)
    second.note_backward(2, [], ["Swish"], is_checked=True)
    second.close()
    status, whole = read(tmp_path)
    assert (status, whole["headline"]) == (0, "No alert, but 1 suspicion (spike)")


@pytest.mark.parametrize("name", ["alerts.jsonl", "totals.1.json", "layers.1.json"])
@pytest.mark.parametrize(
    "damage", [b"[" * 100_000, b'{"version": 1, "ki', b"\xff\xfe\x00"], ids=["deep", "torn", "binary"]
)
def test_a_damaged_file_beside_healthy_totals_is_unreadable(tmp_path, capsys, name, damage):
    run(tmp_path, steps=1)
    (tmp_path / "gradwatch" / name).write_bytes(damage)
    assert report(str(tmp_path), html="page.html") == 2
    assert name in capsys.readouterr().err
