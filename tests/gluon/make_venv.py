"""Creates an environment with one MXNet release, or fails with the reason why this platform cannot have it.

usage: python make_venv.py DIRECTORY REQUIREMENT
DIRECTORY/ready exists afterwards only if the release is installed. With ALLOW_MISSING_MXNET=1, a release that has no
wheel for this platform is left out, and said to be. Any other failure is still an error.
"""

import hashlib
import os
import platform
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).parents[2]


def missing_wheel(requirement: str) -> str | None:
    """Decided without the network, so that an outage is an error and not a skip."""
    if sys.version_info >= (3, 12):
        return f"it needs NumPy below 1.24, which has no wheel for Python {platform.python_version()}"
    machine = sys.platform, platform.machine()
    available = [("linux", "x86_64")]
    if requirement == "mxnet==1.9.1":
        available += [("linux", "aarch64"), ("darwin", "x86_64")]
    return None if machine in available else f"it has no wheel for {' on '.join(machine)}"


def main(directory: Path, requirement: str) -> None:
    ready, python = directory / "ready", str(directory / "bin" / "python")
    stamp = hashlib.sha256((ROOT / "pyproject.toml").read_bytes() + str(ROOT).encode()).hexdigest()
    if ready.exists() and ready.read_text() == stamp:
        return
    ready.unlink(missing_ok=True)
    if reason := missing_wheel(requirement):
        message = f"The Gluon backend is NOT TESTED on {requirement}: {reason}."
        if os.environ.get("ALLOW_MISSING_MXNET") != "1":
            sys.exit(f"{message} To go on without it, run make with ALLOW_MISSING_MXNET=1.")
        print(message)
        return
    print(f"Installing {requirement} into {directory}", flush=True)
    venv.create(directory, with_pip=True)
    install = [python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    subprocess.run([*install, requirement, "numpy<1.24", "pytest", "--editable", str(ROOT)], check=True)
    subprocess.run([python, "-W", "ignore", "-c", "import mxnet"], check=True)
    ready.write_text(stamp)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
