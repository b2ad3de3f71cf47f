"""Real TensorBoard in headless Chromium."""

import os
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager

import pytest

# TensorBoard's older tabs are built from shadow trees, which selectors do not enter.
_FIND = """
const [selector] = arguments, found = [];
(function search(root) {
    found.push(...root.querySelectorAll(selector));
    for (const each of root.querySelectorAll("*")) if (each.shadowRoot) search(each.shadowRoot);
})(document);
return found.filter(each => each.checkVisibility({visibilityProperty: true}));
"""


@contextmanager
def tensorboard(directory):
    """Yields its address."""
    command = [sys.executable, "-m", "tensorboard.main", "--logdir", directory, "--host", "127.0.0.1", "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            said = ""
            while not (address := re.search(r"http://127\.0\.0\.1:\d+/", said)):
                said += (line := server.stderr.readline())
                assert line, f"TensorBoard did not start:\n{said}"
            yield address[0]
        finally:
            server.terminate()


@contextmanager
def chromium():
    browser, driver = shutil.which("chromium") or shutil.which("chromium-browser"), shutil.which("chromedriver")
    if not (browser and driver):
        pytest.skip("needs chromium and chromedriver on PATH; .ci/install-browser installs them on Debian")
    webdriver = pytest.importorskip("selenium.webdriver")
    options = webdriver.ChromeOptions()
    options.binary_location = browser
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    for flag in [*flags.split(), "disable-sync", "disable-dev-shm-usage", "window-size=1400,1000"]:
        options.add_argument(f"--{flag}")
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as page:
        yield page


def find(page, selector):
    """The visible elements that match."""
    return page.execute_script(_FIND, selector)


def wait_for(page, condition):
    """Reloads nothing but the data, which TensorBoard may still be reading."""
    from selenium.common import StaleElementReferenceException
    from selenium.webdriver.support.wait import WebDriverWait

    def met(page):
        if not (result := condition()):
            for button in find(page, "app-header-reload button"):
                page.execute_script("arguments[0].click()", button)
        return result

    return WebDriverWait(page, 60, 1, [StaleElementReferenceException]).until(met)
