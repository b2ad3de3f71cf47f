"""`make test-gpu`, at toy sizes."""

import importlib.util
import sys
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.simulated  # on a real device, the benchmark is what runs these tests


@pytest.fixture
def gpu(tmp_path, monkeypatch):
    """With a stand-in for the device tests."""
    spec = importlib.util.spec_from_file_location("gpu", Path(__file__).parents[2] / "benchmarks" / "gpu.py")
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, "gpu", module)
    spec.loader.exec_module(module)
    module.DEVICE_TESTS = tmp_path / "test_stand_in.py"
    module.DEVICE_TESTS.write_text("def test_it(): pass")
    return module


def test_every_job_passes_and_the_table_says_that_it_is_simulated(gpu, capsys):
    status = gpu.main(["--small", "--backend", "aot_eager"])
    printed = capsys.readouterr().out
    assert status == 0, printed
    assert printed.startswith("SIMULATED")
    assert (printed.count("| pass |"), printed.count("| not judged |")) == (9, 4)


def test_a_failure_is_a_row_and_the_exit_status(gpu, capsys, monkeypatch):
    gpu.DEVICE_TESTS.write_text("def test_it(): assert False")
    monkeypatch.setattr(gpu, "WORKLOADS", [gpu.Workload("broken", lambda small: 1 / 0, "", "", None)])
    assert gpu.main(["--small"]) == 1
    printed = capsys.readouterr().out
    assert "| device tests | FAIL | 1 failed" in printed and "test_stand_in.py::test_it" in printed
    assert printed.count("| FAIL | ZeroDivisionError") == 6


def test_without_an_accelerator_it_fails(gpu, monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available: None)
    with pytest.raises(SystemExit, match="finds no accelerator"):
        gpu.main([])


def test_the_full_sizes_are_those_of_the_real_models(gpu):
    with torch.device("meta"):
        sizes = [sum(map(torch.numel, each.build(False)[0].parameters())) for each in gpu.WORKLOADS]
    assert sizes == [124_439_808 - 512 * 768, 25_557_032]  # GPT-2 has 512 more positions
