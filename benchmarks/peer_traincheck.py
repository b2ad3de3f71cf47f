"""TrainCheck on some of the cases of peers.py. It learns invariants from a healthy run, then checks other runs' traces.

usage: pip install traincheck; python benchmarks/peer_traincheck.py
Tracing takes about half a minute for each three-step run, so it gets only a few cases.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

SCRIPT = """
import torch
from sklearn.datasets import load_digits

class BadKernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * {factor}

torch.manual_seed({seed})
x, y = load_digits(return_X_y=True)
x, y = torch.tensor(x[:48], dtype=torch.float32) / 16, torch.tensor(y[:48])
model = torch.nn.Sequential(torch.nn.Linear(64, 16), torch.nn.Linear(16, 10))
optimizer = torch.optim.AdamW(model.parameters(), 0.01)
for step in range(3):
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(model[1](BadKernel.apply(model[0](x))), y).backward()
    optimizer.step()
"""
CASES = {"healthy, another seed": 1, "kernel flips the sign": -1, "kernel gives zeros": 0}


def traincheck(folder, tool, *arguments):
    command = [sys.executable, "-m", f"traincheck.{tool}", *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)


def trace(folder, name, factor, seed):
    Path(folder, f"{name}.py").write_text(SCRIPT.format(factor=factor, seed=seed))
    start = time.perf_counter()
    traincheck(folder, "collect_trace", "--pyscript", f"{name}.py", "--models-to-track", "model", "--output-dir", name)
    return time.perf_counter() - start


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        print(f"tracing the reference run takes {trace(folder, 'reference', 1, seed=0):.0f} s", flush=True)
        traincheck(folder, "infer_engine", "-f", "reference", "-o", "invariants.json")
        print(f"{len(Path(folder, 'invariants.json').read_text().splitlines())} invariants", flush=True)
        for index, (case, factor) in enumerate(CASES.items()):
            trace(folder, f"run{index}", factor, seed=1)
            traincheck(folder, "checker", "-f", f"run{index}", "-i", "invariants.json", "-o", f"result{index}")
            failed = "".join(log.read_text() for log in Path(folder, f"result{index}").rglob("failed.log"))
            print(case, "violates", failed.count('"invariant"'), "invariants", flush=True)
