"""A log_dir that is a URL, on fsspec's file system in memory."""

import json
import subprocess
import sys
import threading
import time
from pathlib import Path

import fsspec
import logs
import pytest
from core.staged import check
from fsspec.implementations.memory import MemoryFileSystem
from staged_runs import monitor_in, run

from gradwatch._cli import report
from gradwatch._core.causes import Cause
from gradwatch._reporting import bundles_in, files, new_run_directory

URL = "memory://bucket/run[1]"


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch):
    """Like an object store, it takes only whole files."""
    monkeypatch.setattr(MemoryFileSystem, "store", {})
    monkeypatch.setattr(MemoryFileSystem, "pseudo_dirs", [""])
    real = MemoryFileSystem._open

    def whole_files_only(self, path, mode="rb", **kwargs):
        assert mode in ("rb", "wb")
        return real(self, path, mode, **kwargs)

    monkeypatch.setattr(MemoryFileSystem, "_open", whole_files_only)
    yield fsspec.filesystem("memory")
    assert not [path for path in tmp_path.iterdir() if path.name not in ("copy", "page.html")]


def downloaded(store, tmp_path):
    for name in store.find("/"):
        (file := tmp_path / "copy" / name.lstrip("/")).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(store.cat_file(name))
    return tmp_path / "copy"


def eventually(condition):
    for _ in range(6000):
        if condition():
            return True
        time.sleep(0.01)
    return False


def test_every_file_arrives_and_the_report_reads_it(store, tmp_path, capsys):
    assert not run(URL, wrong_from=2).notices
    assert f"logs in {URL}/gradwatch" in capsys.readouterr().err
    copy = downloaded(store, tmp_path)
    assert logs.scalars(copy)["gradwatch/excess/float64"] == pytest.approx({0: 1e-4, 2: 200, 4: 200})
    assert len(logs.alert_lines(copy)) == 4
    for location in ("memory://", "memory://bucket/", URL, f"{URL}/gradwatch"):
        assert report(location, as_json=True, html=tmp_path / "page.html") == 1
        (only,) = json.loads(capsys.readouterr().out)["runs"]
        assert (only["directory"], only["finished"], only["alert_count"]) == (f"{URL}/gradwatch", True, 4)
        assert "<polyline" in (tmp_path / "page.html").read_text()


def test_an_alert_is_published_before_the_run_closes(store):
    monitor = monitor_in(URL)
    check(monitor, 0, wrong=["stem.bias"])
    assert eventually(lambda: store.isfile(f"{URL}/gradwatch/alerts.jsonl"))
    monitor.close()


def test_a_second_attempt_continues_the_alerts_after_a_torn_line(store, capsys):
    run(URL, wrong_from=4)
    name = f"{URL}/gradwatch/alerts.jsonl"
    store.pipe_file(name, store.cat_file(name)[:-20])
    second = monitor_in(URL)
    for step in (7, 8):
        check(second, step, wrong=["head.weight"], operation="add")
        assert eventually(lambda step=step: second.output._files.publish() or b"step %d" % step in store.cat_file(name))
    second.close()
    report(URL, as_json=True)
    (only,) = json.loads(capsys.readouterr().out)["runs"]
    assert [cause["alerts"] for cause in only["causes"]] == [1, 2] and only["damaged_lines"] == [2]


def test_a_store_that_fails_for_a_while_is_one_notice_and_loses_nothing(store, tmp_path, monkeypatch):
    class Throttled(Exception):
        """Drivers raise errors of their own."""

    def refuse(*args, **kwargs):
        raise Throttled("slow down")

    with monkeypatch.context() as outage:
        outage.setattr(MemoryFileSystem, "pipe_file", refuse)
        monitor = monitor_in(URL)
        check(monitor, 0, wrong=["stem.bias"])
        assert eventually(lambda: monitor.output._files.publish() or monitor.notices)
    monitor.close()
    (notice,) = monitor.notices
    assert notice.code == "unchecked" and f"uploading to {URL}/gradwatch failed with Throttled: slow down" in notice
    assert len(logs.alert_lines(downloaded(store, tmp_path))) == 1


def test_a_store_that_hangs_holds_up_neither_training_nor_close(monkeypatch):
    release = threading.Event()
    monkeypatch.setattr(MemoryFileSystem, "pipe_file", lambda *args: release.wait())
    monkeypatch.setattr(files, "CLOSING_SECONDS", 0)
    try:
        (notice,) = run(URL, wrong_from=2).notices
    finally:
        release.set()
    assert "did not answer" in notice
    assert eventually(lambda: "gradwatch-uploads" not in [thread.name for thread in threading.enumerate()])


def test_a_job_that_dies_without_closing_still_uploads():
    script = """
import atexit, fsspec
from core.staged import check
from reporting.staged_runs import monitor_in
atexit.register(lambda: print(fsspec.filesystem("memory").cat_file("/run/gradwatch/alerts.jsonl").count(b"\\n")))
monitor = monitor_in("memory://run")
for step in range(5):
    check(monitor, step, wrong=["stem.bias"])
raise RuntimeError
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "5\n")


def test_a_bundle_is_written_locally_and_then_uploaded(store):
    given = []

    def write(directory, allows_data):
        given.append(directory)
        (directory / "repro.py").write_text("print()")
        (directory / "inputs.pt").write_bytes(b"data")

    lines = [bundles_in(URL).write(Cause("mul", write_bundle=write), 3, None) for _ in range(2)]
    assert lines[1] == [f"reproduce: download {URL}/gradwatch/step_3_2, and run python repro.py in it"]
    assert store.cat_file(f"{URL}/gradwatch/step_3/inputs.pt") == b"data"
    assert isinstance(given[0], Path) and not given[0].exists()


def test_a_new_run_below_a_url_is_a_url():
    assert new_run_directory("memory://bucket/").startswith("memory://bucket/runs/2")
    assert new_run_directory("memory://").startswith("memory://runs/2")


def test_a_file_url_is_a_local_folder(tmp_path):
    run(f"file://{tmp_path}/copy")
    assert (tmp_path / "copy/gradwatch/run.json").exists()


def test_a_password_is_not_shown(capsys):
    monitor = run("memory://user:hunter2@host/run")
    report("memory://user:hunter2@host/run")
    said = "".join([*capsys.readouterr(), *monitor.notices])
    assert said.count("memory://user@host/run/gradwatch") == 2 and "hunter2" not in said


@pytest.mark.parametrize(
    ("location", "words"),
    [
        ("s4://bucket", "unknown scheme s4://"),
        ("simplecache::s4://bucket", "unknown scheme s4://"),
        ("driverless://bucket", "needs fsspec's driver for driverless://, which is missing: pip install it"),
        (Path("memory://bucket"), "Pass a URL as a string"),
    ],
)
def test_a_url_that_cannot_work_is_refused_on_every_rank(location, words, monkeypatch, capsys):
    driver = {"class": "gradwatch.no_such_driver.System", "err": "pip install it"}
    monkeypatch.setitem(sys.modules["fsspec.registry"].known_implementations, "driverless", driver)
    with pytest.raises(ValueError, match=words):
        monitor_in(location, rank=1)
    assert report(location) == 2 and words in capsys.readouterr().err


def test_a_url_without_a_run_or_that_cannot_be_read_is_an_error(monkeypatch, capsys):
    assert report("memory://nothing") == 2 and "is not a directory" in capsys.readouterr().err
    run(URL)
    monkeypatch.setattr(MemoryFileSystem, "find", lambda *args: {}["credentials"])
    assert report(URL) == 2 and f"reading {URL} failed with KeyError" in capsys.readouterr().err
