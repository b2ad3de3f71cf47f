"""Liger's Triton kernels, in the interpreter, and torch's own Functions."""

import subprocess
import sys
from pathlib import Path

import pytest

BENCHMARK = Path(__file__).parents[2] / "benchmarks/third_party_kernels.py"


@pytest.mark.skipif(sys.platform != "linux", reason="Triton runs only on Linux")
def test_healthy_ones_are_quiet():
    # A process of its own, since Triton must be told to interpret before it is imported.
    printed = subprocess.check_output([sys.executable, BENCHMARK, "--errors"], text=True).splitlines()
    judged = [line for line in printed if "alerts" in line]
    assert len(judged) >= 24 and all(": 0 alerts" in line for line in judged), printed
