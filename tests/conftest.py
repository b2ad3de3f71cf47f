import pytest


@pytest.fixture(autouse=True)
def _in_a_scratch_directory(tmp_path, monkeypatch):
    """Runs without a log_dir write below the current directory."""
    monkeypatch.chdir(tmp_path)
