"""`gradwatch run`: its verdicts, its options and its last line."""

import json
import subprocess
import sys
from pathlib import Path

import logs
import pytest
from scripts import GRADWATCH, IN_STEM, PYTHON, alerted, run, totals

LOOP = "train(Net())\n"
LIGHTNING = """
import pytorch_lightning as pl
class Module(Net, pl.LightningModule):
    def training_step(self, x):
        return self(x)
    def configure_optimizers(self):
        return adam(self)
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


@pytest.mark.parametrize("state", ["healthy", "broken"])
@pytest.mark.parametrize("body", [LOOP, LIGHTNING, TRAINER], ids=["loop", "lightning", "trainer"])
def test_the_verdict(body, state):
    done = run(body, "train.py", state, cold=state == "broken")
    assert done.returncode == 0 and "of 3 steps checked, coverage 100%" in done.stderr, done.stderr
    assert alerted() == (IN_STEM if state == "broken" else set())
    assert 0 in logs.scalars(Path("logs"))["gradwatch/coverage"]


def test_training_and_its_output_are_unchanged():
    arguments = ["--log-dir", "-m", "--", "a b"]
    bare = run(
        LOOP + "os.chdir('/'); sys.stderr.close(); sys.exit(7)", "train.py", *arguments, command=PYTHON, cold=True
    )
    for target in (["train.py"], ["-m", "train"]):
        done = subprocess.run([*GRADWATCH, "--html", "page.html", *target, *arguments], capture_output=True, text=True)
        assert (done.returncode, done.stdout) == (7, bare.stdout), done.stderr
        assert done.stderr.count("3 steps checked, coverage 100%, 0 alerts") == 1
    assert Path("page.html").exists()


@pytest.mark.parametrize(
    ("ending", "crash"),
    [
        ("train(Net()); 1 / 0", "ZeroDivisionError"),
        ("train(Net()); raise SystemExit('no disk')", "SystemExit"),
        ("train(Net()); os._exit(0)", None),
        ("import threading; threading.Thread(target=lambda: (train(Net()), {}[0])).start()", "KeyError"),
        ("import threading; threading.Timer(0.5, lambda: train(Net())).start(); import torch._dynamo", None),
    ],
)
def test_it_reports_however_the_script_ends(ending, crash):
    done = run(ending)
    assert "logs/gradwatch: " in done.stderr, done.stderr
    assert [(each["finished"], each["steps"], each["crash"]) for each in totals().values()] == [(True, 3, crash)]


def test_a_step_that_is_compiled_with_its_update():
    body = """
        model = Net()
        optimizer = adam(model)
        for _ in range(3):
            torch.compile(step, backend="aot_eager")(model, optimizer)
    """
    done = run(body)
    assert (totals()["logs"]["steps"], totals()["logs"]["coverage"]) == (3, 1), done.stderr


def test_stop_ends_the_script_without_a_traceback():
    done = run(LOOP, "--on-alert", "stop", "train.py", "broken")
    assert done.returncode == 1 and not done.stdout and "Traceback" not in done.stderr and alerted() == IN_STEM


def test_other_modules_are_not_called():
    body = """
        class Odd(nn.Module):
            def refuse(self, *_):
                os._exit(9)
            parameters = children = modules = named_modules = __hash__ = __eq__ = __len__ = refuse
        others = Odd(), Odd.__new__(Odd), torch.jit.trace(nn.Linear(2, 2), torch.ones(2))
        train(Net())
    """
    done = run(body)
    assert done.returncode == 0 and totals()["logs"]["coverage"] == 1, done.stderr


def test_a_failure_to_find_the_model_does_not_reach_the_script(monkeypatch):
    monkeypatch.delenv("GRADWATCH_DEBUG")
    done = run("model = Net()\nmodel.named_parameters = None\nmodel.parameters = model.stem.parameters\ntrain(model)")
    assert done.returncode == 0 and done.stdout and "TypeError" in done.stderr.splitlines()[-1], done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--"], "give a script"),
        (["other.py"], "no script other.py"),
        (["python", "train.py"], "takes the place of `python`"),
        (["train.ipynb"], "gradwatch.watch(model, optimizer)"),
        (["--budget", "2", "train.py"], "budget is a share"),
        (["--scope", "all", "train.py"], "unknown scope"),
        (["--log-dir", "nowhere://logs", "train.py"], "unknown scheme"),
        (["--steps", "0", "train.py"], "from 1 up"),
        (["--steps", "2", "--budget", "1", "train.py"], "checks every update"),
        (["--bundle-data", "--no-repro-bundles", "train.py"], "not allowed with"),
    ],
)
def test_bad_input_is_refused(arguments, message):
    Path("train.ipynb").write_text(json.dumps({"cells": []}))
    done = run(LOOP, *arguments)
    assert done.returncode == 2 and message in done.stderr and not done.stdout


@pytest.mark.parametrize(
    ("body", "arguments", "reason"),
    [
        ("", [], "made no optimizer and ran no backward pass"),
        ("del sys.modules['torch']", [], "imported neither torch nor mxnet"),
        ("import missing", [], "ended with ModuleNotFoundError"),
        ("adam(Net())", [], "made an optimizer, but ran no backward pass"),
        ("model = Net()\nfor x in torch.randn(5, 2, 4): model(x).backward()", [], "no weight changed"),
        (LOOP, ["--params", "tail.*"], "matches no parameter"),
        ("train(Net(), 10**9)", ["--steps", "1", "--params", "tail.*"], "matches no parameter"),
    ],
)
def test_the_last_line_says_why_nothing_was_checked(body, arguments, reason):
    last = run(body, *arguments, "train.py").stderr.splitlines()[-1]
    assert last.startswith("gradwatch: nothing was checked: ") and reason in last and last.count("the script") <= 1
    assert not Path("logs").exists()


@pytest.mark.parametrize(
    ("flags", "expected"), [([], "True"), (["--bundle-data"], "data"), (["--no-repro-bundles"], "False")]
)
def test_the_flags_for_bundles(flags, expected):
    body = "import json, os\nprint(json.loads(os.environ['GRADWATCH_RUN'])[0]['repro_bundles'])"
    assert run(body, *flags, "train.py", start="").stdout.strip() == expected


def test_the_package_has_its_public_names():
    code = "import gradwatch as g; print(all(getattr(g, name).__name__ == name in dir(g) for name in g.__all__))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "True"
