"""`gradwatch run`, on scripts that know nothing of gradwatch."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import logs
import pytest
from torch_cases import TORCHRUN

START = """
import os, sys
assert "torch" not in sys.modules or "RANK" in os.environ
import torch
from torch import nn
torch.manual_seed(0)

class Tanh(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: ctx.save_for_backward(x.tanh()) or x.tanh())
    backward = staticmethod(lambda ctx, g: g * (1 - ctx.saved_tensors[0] ** (1 if "broken" in sys.argv else 2)))

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Linear(4, 8), nn.Linear(8, 1)
    def forward(self, x):
        return self.head(Tanh.apply(self.stem(x))).square().mean()

def train(model, *optimizers):
    for x in torch.randn(3, 16, 4):
        model.zero_grad()
        model(x).backward()
        for optimizer in optimizers:
            optimizer.step()
    print(sys.argv[1:], __name__, sum(p.sum().item() for p in model.parameters()))
"""
LOOP = "model = Net()\ntrain(model, torch.optim.Adam(model.parameters()))\n"
LIGHTNING = """
import pytorch_lightning as pl
class Module(Net, pl.LightningModule):
    def training_step(self, x):
        return self(x)
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())
pl.Trainer(max_epochs=1, accelerator="cpu").fit(Module(), torch.utils.data.DataLoader(torch.randn(48, 4), 16))
"""
TRAINER = """
import transformers
class Module(Net):
    def forward(self, x):
        return {"loss": super().forward(x)}
arguments = transformers.TrainingArguments("out", max_steps=3, use_cpu=True, save_strategy="no", report_to=[])
transformers.Trainer(Module(), arguments, train_dataset=[{"x": x} for x in torch.randn(24, 4)]).train()
"""
GRADWATCH = [sys.executable, "-m", "gradwatch", "run", "--log-dir", "logs"]


def run(body, *arguments, command=GRADWATCH):
    Path("train.py").write_text(START + body)
    return subprocess.run([*command, *arguments], capture_output=True, text=True, timeout=280)


def alerted():
    return {(line["parameter"], line["operation"]) for line in logs.alert_lines(Path("logs"))}


IN_STEM = {("stem.weight", "Tanh"), ("stem.bias", "Tanh")}


@pytest.mark.parametrize("state", ["healthy", "broken"])
@pytest.mark.parametrize("body", [LOOP, LIGHTNING, TRAINER], ids=["loop", "lightning", "trainer"])
def test_the_verdict(body, state):
    done = run(body, "train.py", state)
    assert done.returncode == 0 and "of 3 steps checked, coverage 100%" in done.stderr, done.stderr
    assert alerted() == IN_STEM if state == "broken" else "0 alerts, " in done.stderr
    assert 0 in logs.scalars(Path("logs"))["gradwatch/coverage"]


def test_arguments_output_and_exit_code_are_the_scripts_own():
    arguments = ["--log-dir", "-m", "--", "a b"]
    bare = run(LOOP + "os.chdir('/'); sys.exit(7)", "train.py", *arguments, command=[sys.executable])
    for target in (["train.py"], ["-m", "train"]):
        done = subprocess.run([*GRADWATCH, "--html", "page.html", *target, *arguments], capture_output=True, text=True)
        assert (done.returncode, done.stdout) == (7, bare.stdout), done.stderr
    assert done.stderr.count("3 steps checked, coverage 100%, 0 alerts") == 2 and Path("page.html").exists()


def test_an_error_or_a_signal_ends_it_as_it_would_the_script():
    done = run(LOOP + "1 / 0", "train.py")
    assert done.returncode == 1 and "ZeroDivisionError" in done.stderr and "3 steps checked" in done.stderr
    assert run(LOOP + f"os.kill(os.getpid(), {signal.SIGTERM})", "train.py").returncode == -signal.SIGTERM


def test_a_second_model_is_named_after_its_variable():
    body = """
class Both:
    def zero_grad(self): first.zero_grad(), critic.zero_grad()
    def parameters(self): return []
    def __call__(self, x): return first(x).sum() + critic(x)
first, critic = nn.Linear(4, 1), Net()
train(Both(), torch.optim.SGD(first.parameters()), torch.optim.SGD(critic.parameters()))
"""
    done = run(body, "--every-n-steps", "1", "--on-alert", "spike=skip", "train.py", "broken")
    assert alerted() == {(f"critic.{name}", operation) for name, operation in IN_STEM}, done.stderr


def test_under_torchrun():
    body = """
torch.distributed.init_process_group("gloo")
sys.argv += ["broken"] * torch.distributed.get_rank()
model = nn.parallel.DistributedDataParallel(Net())
train(model, torch.optim.Adam(model.parameters()))
torch.distributed.destroy_process_group()
"""
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    done = run(body, "train.py", command=[*TORCHRUN, *GRADWATCH[1:]])
    assert done.returncode == 0 and alerted() == IN_STEM, done.stderr
    assert {line["rank"] for line in logs.alert_lines(Path("logs"))} == {1}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [([], "give a script"), (["other.py"], "no script other.py"), (["--budget", "2", "train.py"], "budget is a share")],
)
def test_bad_input_is_refused(arguments, message):
    done = run(LOOP, *arguments)
    assert done.returncode == 2 and message in done.stderr and not done.stdout


def test_a_script_without_an_optimizer_is_told_so():
    assert "nothing was checked" in run("", "train.py").stderr
