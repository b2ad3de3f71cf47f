"""Where MXNet cannot be installed, its suite must not pass in silence."""

import subprocess
import sys
from pathlib import Path

import make_venv
import pytest


def test_a_platform_without_a_wheel_fails_unless_that_is_allowed(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(make_venv.platform, "machine", lambda: "riscv64")
    monkeypatch.delenv("ALLOW_MISSING_MXNET", raising=False)
    with pytest.raises(SystemExit, match=r"no wheel for .* riscv64.*ALLOW_MISSING_MXNET=1"):
        make_venv.main(tmp_path, "mxnet==1.9.1")
    monkeypatch.setenv("ALLOW_MISSING_MXNET", "1")
    make_venv.main(tmp_path, "mxnet==1.9.1")
    assert "NOT TESTED on mxnet==1.9.1" in capsys.readouterr().out
    assert not (tmp_path / "ready").exists()


def test_asking_for_these_tests_without_mxnet_is_an_error():
    code = "import sys, pytest; sys.modules['mxnet'] = None; sys.exit(pytest.main(sys.argv[1:]))"
    run = subprocess.run([sys.executable, "-c", code, str(Path(__file__).parent)], capture_output=True, text=True)
    assert run.returncode == pytest.ExitCode.USAGE_ERROR
    assert "make test-gluon" in run.stderr
