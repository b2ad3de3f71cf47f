"""Compiles device.cpp against the installed torch, once. It must not import torch."""

import hashlib
import importlib.metadata
import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

SOURCE = Path(__file__).with_name("device.cpp")
CACHE = Path(__file__).parents[3] / "build" / "simulator"


class Unavailable(Exception):
    """The device cannot be simulated on this machine."""


def library():
    if sys.platform != "linux":
        raise Unavailable("the simulated device needs Linux. `make test-gpu` tests a real one.")
    torch = Path(importlib.util.find_spec("torch").origin).parent
    if any((torch / f"lib/libtorch_{vendor}.so").exists() for vendor in ("cuda", "hip", "xpu")):
        raise Unavailable(
            "the simulated device needs a CPU-only build of torch: "
            "pip install --force-reinstall torch==2.13.0 --index-url https://download.pytorch.org/whl/cpu"
        )
    recipe = f"{SOURCE.read_text()} {torch} {importlib.metadata.version('torch')}"
    built = CACHE / f"device-{hashlib.sha256(recipe.encode()).hexdigest()[:16]}.so"
    if not built.exists():
        _compile(torch, built)
    return built


def _compile(torch, target):
    compiler = os.environ.get("CXX", "g++")
    if not shutil.which(compiler):
        raise Unavailable(f"the simulated device needs a C++20 compiler, and {compiler} is not there. Install g++.")
    CACHE.mkdir(parents=True, exist_ok=True)
    unfinished = target.with_suffix(f".{os.getpid()}")  # another run may be building it too
    command = [compiler, "-std=c++20", "-shared", "-fPIC", "-isystem", torch / "include", SOURCE, "-o", unfinished]
    command += [f"-L{torch / 'lib'}", f"-Wl,-rpath,{torch / 'lib'}", "-lc10", "-ltorch_cpu"]
    run = subprocess.run(command, capture_output=True, text=True)
    if run.returncode:
        raise Unavailable(f"{compiler} could not build the simulated device:\n{run.stderr}")
    unfinished.replace(target)
