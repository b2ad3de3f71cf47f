"""Real Apprise, against a server on localhost."""

import json
import logging
import pickle
import queue
import random
import sys
import threading
import traceback
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from core.staged import alert, check
from staged_runs import monitor_in, run

from gradwatch import GradientError
from gradwatch._api import parse_options
from gradwatch._core.options import Options
from gradwatch._reporting import notifications, open_monitor
from gradwatch._reporting.notifications import QUIET_SECONDS, Notifier

SECRET = "s3cr3t-t0ken"


class Webhook(BaseHTTPRequestHandler):
    def do_POST(self):
        message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.messages.put({"path": self.path, **message})
        self.server.answering.wait(60)
        self.send_response(self.server.status)
        self.end_headers()

    def log_message(self, *args):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Webhook) as server:
        server.messages, server.answering, server.status = queue.Queue(), threading.Event(), 200
        server.url = f"json://user:{SECRET}@127.0.0.1:{server.server_port}/hook/{SECRET}"
        server.answering.set()
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        yield server
        server.answering.set()
        server.shutdown()
        thread.join()


def test_one_cause_is_one_message_to_each_url(tmp_path, server, monkeypatch):
    monkeypatch.setenv("SECOND_HOOK", f"{server.url}/second?format=html")
    stream = random.getstate()
    names = ("<b>stem</b>.weight", "stem.bias")
    monitor = run(tmp_path, steps=20, wrong_from=4, names=names, notify=[server.url, "env:SECOND_HOOK"])
    plain, html = sorted(server.messages.queue, key=lambda message: message["path"])
    assert (plain["title"], plain["type"]) == ("gradwatch: wrong gradients at step 4", "failure")
    assert monitor.alerts[0].message in plain["message"] and str(tmp_path) in plain["message"]
    assert "&lt;b&gt;stem" in html["message"] and "<b>" not in html["message"]
    assert not monitor.notices and random.getstate() == stream


def test_a_healthy_run_and_other_ranks_send_nothing_and_a_raise_sends(tmp_path, server):
    options = pickle.loads(pickle.dumps(Options(notify=server.url, on_alert="raise", log_dir=tmp_path)))
    healthy, other_rank, first_rank = (open_monitor(options, rank) for rank in (0, 1, 0))
    check(healthy, 1)
    for step, monitor in enumerate([other_rank, first_rank], 2):
        with pytest.raises(GradientError):
            check(monitor, step, wrong=["stem.bias"])
    assert "step 3" in server.messages.get(timeout=60)["title"]  # with no close, as when the error ends the job
    for monitor in (healthy, other_rank, first_rank):
        monitor.close()
    assert server.messages.empty()


def test_a_run_that_closes_unchecked_says_why(tmp_path, server):
    monitor = monitor_in(tmp_path, notify=server.url)
    check(monitor, 0, uncovered=["stem.bias"])
    monitor.close()
    (message,) = server.messages.queue
    assert message["title"] == "gradwatch: No alert, but coverage is only 75%"
    assert "stem.bias: fft has no float64" in message["message"]


def test_causes_that_follow_soon_go_out_together_later_or_at_close(tmp_path, server):
    notifier = Notifier(server.url, str(tmp_path), pytest.fail)
    for step in range(10):
        notifier.announce([alert(step, "weight", operation=f"operator{step}")], now=step)
    notifier.tend(QUIET_SECONDS - 1)
    notifier.announce([alert(10, "weight")], now=QUIET_SECONDS)
    notifier.announce([alert(11, "weight")], now=QUIET_SECONDS + 1)
    notifier.close()
    messages = {int(each["title"].split()[-1]): each["message"] for each in server.messages.queue}
    assert sorted(messages) == [0, 1, 11] and server.messages.qsize() == 3
    assert "operator5" in messages[1] and "and 5 more causes" in messages[1]


def test_a_server_that_hangs_holds_up_neither_training_nor_close(tmp_path, server, monkeypatch):
    server.answering.clear()
    monitor = monitor_in(tmp_path, notify=f"{server.url}?rto=600")
    check(monitor, 0, wrong=["stem.bias"])
    server.messages.get(timeout=60)
    check(monitor, 1)
    assert not monitor.notices
    late = notifications.time.monotonic() + notifications.DELIVERY_SECONDS
    monkeypatch.setattr(notifications.time, "monotonic", lambda: late)
    monitor.close()
    (notice,) = monitor.notices
    assert "not delivered" in notice


def test_a_refusal_is_a_notice_and_the_secret_is_nowhere(tmp_path, server, caplog, capfd):
    server.status = 500
    with caplog.at_level(logging.NOTSET):
        monitor = run(tmp_path, wrong_from=0, notify=server.url)
    (notice,) = monitor.notices
    assert "not delivered" in notice and SECRET in server.messages.get_nowait()["path"]
    files = [file.read_bytes().decode("latin-1") for file in tmp_path.rglob("*") if file.is_file()]
    assert any("not delivered" in text for text in files)
    for text in [*files, notice, caplog.text, *capfd.readouterr(), repr(monitor.options), repr(monitor.state_dict())]:
        assert SECRET not in text


@pytest.mark.parametrize(
    ("notify", "error", "words"),
    [
        (["json://127.0.0.1", f"slak://{SECRET}"], ValueError, "does not accept URL 2 of 2"),
        (SECRET, ValueError, "does not accept URL 1 of 1"),
        (" ", ValueError, "is empty"),
        (f"env:{SECRET}", ValueError, "variable that is not set"),
        ({"url": SECRET}, TypeError, "not dict"),
        ([SECRET.encode()], TypeError, "not bytes"),
    ],
    ids=range(6),
)
def test_a_bad_url_is_refused_without_being_shown(notify, error, words, capfd):
    with pytest.raises(error, match=words) as raised:
        parse_options({"notify": notify})
    assert SECRET not in "".join([*traceback.format_exception(raised.value), *capfd.readouterr()])


def test_missing_apprise_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "apprise", None)
    with pytest.raises(ModuleNotFoundError, match=r"\[notify\]"):
        parse_options({"notify": "json://127.0.0.1"})
    assert parse_options({"notify": []}).notify == []
