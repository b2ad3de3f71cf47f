import os

import pytest
from selection import pytest_addoption, pytest_collection_modifyitems  # noqa: F401

os.environ.setdefault("GRADWATCH_DEBUG", "1")  # a bug in gradwatch fails the test, in subprocesses too


@pytest.fixture(autouse=True)
def _in_a_scratch_directory(tmp_path, monkeypatch):
    """Runs without a log_dir write below the current directory."""
    monkeypatch.chdir(tmp_path)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """Some tests log names that are not valid Unicode, which pytest-xdist cannot send between its processes."""
    report = yield
    report.sections = [(title, text.encode(errors="backslashreplace").decode()) for title, text in report.sections]
    return report
