"""Tells people about alerts and unchecked runs, through Apprise. No text in here may contain a URL: it is a secret."""

import json
import math
import os
import platform
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from gradwatch._core.records import Alert, Notice
from gradwatch._core.summary import counted
from gradwatch._reporting.failures import Notify, tolerated
from gradwatch._reporting.text import printable, printable_lines

QUIET_SECONDS = 600.0  # causes that turn up within this time of a message wait, and go out together
DELIVERY_SECONDS = 20.0
MOST_CAUSES = 5
LONGEST_TITLE = 200
LONGEST_BODY = 3000  # characters; escaped, they still fit a pipe's buffer, so handing them over never waits

_SCRIPT = Path(__file__).with_name("send_notification.py")


def validate(notify: object) -> None:
    """Refuses what could never be delivered. It sends nothing."""
    if not (urls := _urls(notify)):
        return
    if find_spec("apprise") is None:
        raise ModuleNotFoundError("notify= needs Apprise: install gradwatch with the extra [notify]")
    order = json.dumps({"urls": urls}) + "\n"
    answer = subprocess.run(**_process_options(), input=order.encode(), stdout=subprocess.PIPE, check=False)
    if answer.returncode:
        raise RuntimeError("notify= needs Apprise, which is installed but fails; try `python -m apprise.cli --version`")
    if refused := json.loads(answer.stdout.splitlines()[-1]):
        raise ValueError(
            f"notify: Apprise does not accept URL {refused[0]} of {len(urls)} (not shown: it may hold a secret). "
            "The forms are like slack://TokenA/TokenB/TokenC, mailtos://user:password@host and, for a webhook, "
            "jsons://host/path; `apprise --details` lists them all."
        )


def _urls(notify: object) -> list[str]:
    if notify is None:
        return []
    entries = notify if isinstance(notify, list | tuple) else [notify]
    urls = []
    for position, entry in enumerate(entries, 1):
        if not isinstance(entry, str):
            raise TypeError(f"notify must be a URL or a list of URLs, not {type(entry).__name__}")
        url = os.environ.get(entry.removeprefix("env:"), "") if entry.startswith("env:") else entry
        if not url.strip():
            reason = "names an environment variable that is not set" if entry.startswith("env:") else "is empty"
            raise ValueError(f"notify: URL {position} of {len(entries)} {reason}")
        urls.append(url.strip())
    return urls


def _process_options() -> dict[str, Any]:
    """URLs go to the script through a pipe, since other users can read a command line."""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, map(str, sys.path)))}
    return {"args": [sys.executable, _SCRIPT], "env": environment, "stderr": subprocess.DEVNULL}


class Notifier:
    def __init__(self, notify: object, location: str, report: Notify) -> None:
        self._urls = _urls(notify)
        self._location = location
        self._report = report
        self._waiting: list[Alert] = []
        self._unlisted = 0
        self._quiet_until = -math.inf
        self._deliveries: list[tuple[subprocess.Popen[bytes], float]] = []

    def announce(self, leads: Sequence[Alert], now: float) -> None:
        """`leads` holds the first alert of each new cause."""
        if self._urls:
            waiting = [*self._waiting, *leads]
            self._waiting = waiting[:MOST_CAUSES]
            self._unlisted += len(waiting[MOST_CAUSES:])
            self.tend(now)

    def announce_unchecked(self, headline: str, lines: Sequence[str]) -> None:
        """For a run that closes without alerts, and is not healthy either. Silence would read as an all-clear."""
        if self._urls:
            self._deliver(printable(headline), "\n".join(map(printable, lines))[:LONGEST_BODY])

    def tend(self, now: float) -> None:
        """Called on every step. It never waits for a server."""
        if self._deliveries:
            self._reap(wait=False)
        if self._waiting and now >= self._quiet_until:
            self._quiet_until = now + QUIET_SECONDS
            self._send()

    def close(self) -> None:
        try:
            if self._waiting:
                self._send()
        finally:
            self._reap(wait=True)

    def _send(self) -> None:
        leads = self._waiting
        causes = "\n\n".join("\n".join(printable_lines(lead.message)) for lead in leads)[:LONGEST_BODY]
        more = f"\n\nand {counted(self._unlisted, 'more cause')}" if self._unlisted else ""
        self._waiting = []
        self._unlisted = 0
        self._deliver(f"wrong gradients at step {leads[0].step}", causes + more)

    def _deliver(self, title: str, body: str) -> None:
        order = {
            "urls": self._urls,
            "title": f"gradwatch: {title[:LONGEST_TITLE]}",
            "body": f"{body}\n\nLogs on {platform.node()}: {self._location}",
        }
        # In a session of its own, the message outlives a Ctrl-C or a kill of the job.
        with tolerated("sending a notification", "The alerts are in alerts.jsonl.", self._report):
            process = subprocess.Popen(
                **_process_options(), stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True
            )
            self._deliveries.append((process, time.monotonic() + DELIVERY_SECONDS))
            assert process.stdin is not None
            with process.stdin as pipe:
                pipe.write(json.dumps(order).encode() + b"\n")

    def _reap(self, wait: bool) -> None:
        for delivery in list(self._deliveries):
            process, deadline = delivery
            if wait:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(max(deadline - time.monotonic(), 0))
            if process.poll() is None and (wait or time.monotonic() > deadline):
                process.kill()
                process.wait()
            if process.returncode is not None:
                self._deliveries.remove(delivery)
            if process.returncode:
                text = (
                    "a notification was not delivered: a server refused it or did not answer. The alerts are in "
                    "alerts.jsonl. To see why, send a message to the same URL with `apprise -vv -b test URL`."
                )
                self._report(Notice(text))
