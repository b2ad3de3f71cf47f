"""Where bundles go, and what the alert says of them."""

import shlex

import pytest

from gradwatch._core.causes import Cause
from gradwatch._core.errors import NotCheckable
from gradwatch._reporting import bundles_in
from gradwatch._reporting.bundles import MOST_BUNDLES


def cause(operation, error=None):
    def write(directory, allows_data):
        (directory / "repro.py").write_text(operation)
        if error:
            raise error

    return Cause(operation, write_bundle=write)


def test_each_cause_gets_one_folder_and_a_command_that_a_shell_reads(tmp_path):
    bundles = bundles_in("my $runs")
    (first,), (again,), (other,) = (bundles.write(cause(name), 3, 1) for name in ("mul", "mul", "add"))
    assert first == again and shlex.split(first)[1:] == ["python", "my $runs/gradwatch/step_3_rank_1/repro.py"]
    assert (tmp_path / shlex.split(other)[-1]).read_text() == "add" and "step_3_rank_1_2" in other


def test_a_directory_holds_only_a_few(tmp_path):
    lines = [bundles_in(tmp_path).write(cause("mul"), step, None) for step in range(MOST_BUNDLES + 1)]
    assert len(list(tmp_path.rglob("repro.py"))) == MOST_BUNDLES and "already holds" in lines[-1][0]


@pytest.mark.parametrize("error", [NotCheckable("too large"), OSError("too large"), RuntimeError("too large")])
def test_a_bundle_that_fails_leaves_nothing_and_says_why(tmp_path, error):
    (line,) = bundles_in(tmp_path).write(cause("mul", error), 0, None)
    assert line.startswith("no repro bundle: ") and "too large" in line
    assert not list(tmp_path.rglob("step_*"))
