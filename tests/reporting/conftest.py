import pytest

from gradwatch._reporting.run_log import RunLog


@pytest.fixture
def no_pictures(monkeypatch):
    """Spares the drawing at close in tests that never look at it."""
    monkeypatch.setattr(RunLog, "finish_pictures", lambda self: None)
