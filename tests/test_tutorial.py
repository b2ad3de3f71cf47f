"""Follows docs/tutorial.md as a reader would: its commands, its edit, and the output that it quotes."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
PROGRAMS = {"python": [sys.executable], "gradwatch": [sys.executable, "-m", "gradwatch"]}
MEASURED = re.compile(r"(?<!coverage )\b[\d.]+%|-?\d+\.\d+(e-\d+)?")  # these depend on the CPU's rounding


def run(command):
    program, *arguments = shlex.split(command)
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "PYTHONDONTWRITEBYTECODE": "1"}
    words = [*PROGRAMS[program], *arguments]
    return subprocess.run(words, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def assert_quotes(quoted, output):
    """`...` stands for any text. Only whole lines may be left out without it, such as a library's warnings."""
    parts = re.split(r"^\.\.\.\n|\.\.\.", MEASURED.sub("#", quoted), flags=re.M)
    pattern = "^" + ".*".join(map(re.escape, parts))
    assert re.search(pattern, MEASURED.sub("#", output), re.S | re.M), f"quoted:\n{quoted}\nprinted:\n{output}"


def edit(file, diff):
    old, new = (line[1:] for line in diff.splitlines())
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


def test_the_tutorial_goes_as_it_is_written():
    shutil.copytree(ROOT / "examples/tutorial", ".", dirs_exist_ok=True)
    page = (ROOT / "docs/tutorial.md").read_text()
    losses = []
    for language, block in re.findall(r"^```(\w+)\n(.*?)^```", page, re.S | re.M):
        if language == "diff":
            edit(Path("snake.py"), block)
            continue
        for entry in re.split(r"^\$ ", block, flags=re.M)[1:]:
            command, _, quoted = entry.partition("\n")
            if command != "echo $?":
                done = run(command)
                print(f"$ {command}\n{done.stdout}")
                losses += map(float, re.findall(r"held-out loss: (\S+)", done.stdout))
            assert_quotes(quoted, f"{done.returncode}\n" if command == "echo $?" else done.stdout)
    float32, broken, fixed = losses
    assert broken > 3 * max(float32, fixed)
