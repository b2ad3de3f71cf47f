"""Where MXNet cannot be installed, its suite must not pass in silence."""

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
