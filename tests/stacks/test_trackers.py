"""Weights & Biases, offline, and MLflow, on local files, get a run's findings and keep the script's own logs."""

import json
import os
import random
import subprocess
import sys
from pathlib import Path

os.environ |= {
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_SILENT": "true",
    "WANDB_CONSOLE": "off",
    "WANDB_X_DISABLE_STATS": "true",
    "WANDB_X_DISABLE_META": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_ALLOW_FILE_STORE": "true",
}

import mlflow
import pytest
import torch
import wandb
from handwritten import function
from torch import nn
from wandb.proto.wandb_internal_pb2 import Record

import gradwatch

RIGHT = function(torch.tanh, lambda g, x: g * (1 - x.tanh() ** 2))
WRONG = function(torch.tanh, lambda g, x: g * (1 - x.tanh()))
SCRIPT = """
import sys, mlflow, torch, wandb

class Sine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, sign):
        ctx.x, ctx.sign = x, sign
        return x.sin()
    @staticmethod
    def backward(ctx, g):
        return ctx.sign * g * ctx.x.cos(), None

def train(sign):
    model = torch.nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(25):
        optimizer.zero_grad()
        Sine.apply(model(torch.randn(8, 4)), sign).square().mean().backward()
        optimizer.step()
        wandb.log({"loss": step})

for name, sign in [("wrong", -1), ("right", 1)]:
    wandb.init(id=name)
    with mlflow.start_run(run_name=name):
        train(sign)
    if name == "wrong":  # the other is left to the exit
        wandb.finish()
"""


@pytest.fixture(autouse=True)
def _local_stores(tmp_path, monkeypatch):
    for variable in ("WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(variable, str(tmp_path))
    mlflow.set_tracking_uri((tmp_path / "mlruns").as_uri())
    monkeypatch.setenv("MLFLOW_TRACKING_URI", mlflow.get_tracking_uri())
    mlflow.MlflowClient().search_experiments()
    yield
    mlflow.end_run()
    wandb.teardown()
    mlflow.set_tracking_uri(None)


class Offline:
    """What an offline W&B run would upload."""

    def __init__(self, run_id):
        (file,) = Path("wandb").glob(f"offline-run-*-{run_id}/*.wandb")
        records = list(_records(file.read_bytes()))
        self.rows = [_values(each.history.item) for each in records if each.HasField("history")]
        self.summary = _values(item for each in records for item in each.summary.update)
        self.alerts = [each.alert for each in records if each.HasField("alert")]
        self.axes = {each.metric.name: each.metric.step_metric for each in records if each.HasField("metric")}
        self.pages = [page.read_text() for page in file.parent.rglob("*.html")]

    def curve(self, tag, axis):
        return {row[axis]: row[tag] for row in self.rows if tag in row}


def _records(content):
    """LevelDB's log: blocks of 32 KiB, in which each piece has a checksum, a length and a kind before it."""
    position, record = 7, b""
    while position + 7 <= len(content):
        if (room := -position % 2**15) < 7 and room:
            position += room
            continue
        end = position + 7 + int.from_bytes(content[position + 4 : position + 6], "little")
        record += content[position + 7 : end]
        if content[position + 6] in (1, 4):  # a whole record, or its last piece
            yield Record.FromString(record)
            record = b""
        position = end


def _values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def watched(middle, log=lambda step: None, model=None):
    """Returns the watch, still open."""
    model = model or nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    watch = gradwatch.watch(model, optimizer, every_n_steps=2, repro_bundles=False)
    for step in range(6):
        optimizer.zero_grad()
        middle(model(torch.randn(8, 4))).square().mean().backward()
        optimizer.step()
        log(step)
    return watch


def mlflow_run(name):
    (run,) = mlflow.MlflowClient().search_runs(["0"], f"run_name = '{name}'")
    return run


@pytest.mark.parametrize("stride", [None, 10])
def test_wandb_gets_the_findings_and_keeps_the_scripts_steps(stride):
    with wandb.init(id="run"):
        watch = watched(WRONG, lambda step: wandb.log({"loss": step}, step=stride and stride * step))
        watch.close()
    run = Offline("run")
    assert run.curve("loss", "_step") == {(stride or 1) * step: step for step in range(6)} and len(run.rows) == 6
    alerts = run.curve("gradwatch/alerts", "gradwatch/step")
    assert alerts == {0: 2, 2: 4, 4: 6} and run.axes["gradwatch/coverage"] == "gradwatch/step"
    assert run.summary["gradwatch/verdict"] == "alerts" and "Kernel" in run.summary["gradwatch/cause"]
    (alert,) = run.alerts
    assert alert.level == "ERROR" and alert.text == watch.alerts[0].message
    assert any("Wrong gradients, first at step 0" in page for page in run.pages) and not watch.notices


@pytest.mark.parametrize(("exit_code", "verdict"), [(0, "healthy"), (1, "unchecked")])
def test_a_wandb_run_that_ends_before_the_watch_gets_its_verdict(exit_code, verdict):
    wandb.init(id="run")
    watch = watched(RIGHT)
    wandb.finish(exit_code)
    with wandb.init(id="next"):
        watch.close()
    assert Offline("run").summary["gradwatch/verdict"] == verdict and not watch.notices
    assert "gradwatch/verdict" not in Offline("next").summary


def test_an_error_that_ends_a_wandb_run_is_not_healthy():
    with pytest.raises(KeyError), wandb.init(id="run"):
        watch = watched(RIGHT)
        raise KeyError
    watch.close()
    assert "ended with exit code 1" in Offline("run").summary["gradwatch/headline"]


def test_mlflow_gets_the_findings_after_its_run_has_ended():
    with mlflow.start_run(run_name="run"):
        watch = watched(RIGHT, lambda step: mlflow.log_metric("loss", step, step))
    assert mlflow_run("run").data.tags["gradwatch/verdict"] == "unchecked"
    watch.close()
    run, client = mlflow_run("run"), mlflow.MlflowClient()
    assert (run.info.status, run.data.tags["gradwatch/verdict"]) == ("FINISHED", "healthy") and not watch.notices
    assert {each.step for each in client.get_metric_history(run.info.run_id, "gradwatch/coverage")} == {0, 2, 4}
    assert [each.step for each in client.get_metric_history(run.info.run_id, "loss")] == list(range(6))
    assert mlflow.active_run() is None and len(client.search_runs(["0"])) == 1


def test_a_second_model_does_not_replace_the_first_ones_verdict_and_names_stay_text():
    with mlflow.start_run(run_name="run"):
        model = nn.Sequential()
        model.add_module("<b>bold", nn.Linear(4, 4))
        watched(WRONG, model=model).close()
        watched(RIGHT).close()
    run = mlflow_run("run")
    assert (run.data.tags["gradwatch/verdict"], run.data.tags["gradwatch_2/verdict"]) == ("alerts", "healthy")
    page = mlflow.artifacts.load_text(f"{run.info.artifact_uri}/gradwatch/status.html")
    assert "&lt;b&gt;bold" in page and "<b>" not in page


def test_a_store_that_fails_is_one_notice():
    with mlflow.start_run(run_name="run") as run:
        mlflow.delete_run(run.info.run_id)
        watch = watched(WRONG)
        watch.close()
        mlflow.MlflowClient().restore_run(run.info.run_id)
    (notice,) = watch.notices
    assert "logging to MLflow failed" in notice and len(watch.alerts) == 6


def test_no_run_is_opened_and_none_is_used_when_switched_off(monkeypatch):
    watched(RIGHT).close()
    assert wandb.run is None and not mlflow.MlflowClient().search_runs(["0"])
    monkeypatch.setenv("GRADWATCH_NO_TRACKERS", "1")
    with mlflow.start_run(run_name="run"):
        watched(RIGHT).close()
    assert not mlflow_run("run").data.metrics


def test_the_random_streams_are_left_alone():
    with wandb.init(), mlflow.start_run():
        before = random.getstate()
        watched(WRONG).close()
        assert random.getstate() == before


def command(*options):
    Path("train.py").write_text(SCRIPT)
    arguments = [sys.executable, "-m", "gradwatch", "run", *options, "train.py"]
    done = subprocess.run(arguments, capture_output=True, text=True, timeout=280)
    assert "failed with" not in done.stderr and "Traceback" not in done.stderr, done.stderr


def test_the_run_command_gives_each_run_of_a_sweep_its_own_verdict():
    command()
    for name, verdict in [("wrong", "alerts"), ("right", "healthy")]:
        assert Offline(name).summary["gradwatch/verdict"] == mlflow_run(name).data.tags["gradwatch/verdict"] == verdict
        assert Offline(name).curve("loss", "_step") == {step: step for step in range(25)}


def test_steps_ends_the_runs_with_their_verdict():
    command("--steps", "2")
    run = mlflow_run("wrong")
    assert (run.info.status, run.data.tags["gradwatch/verdict"]) == ("KILLED", "alerts")
    assert "2 of 2 steps checked" in Offline("wrong").summary["gradwatch/summary"]


def test_lightnings_wandb_logger_gets_no_extra_rows():
    import pytorch_lightning as pl
    from gradwatch.integrations.lightning import GradWatchCallback

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(4, 4)

        def training_step(self, batch):
            self.log("loss", loss := self.layer(batch).square().mean())
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    settings = {"max_epochs": 1, "log_every_n_steps": 1, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = pl.Trainer(logger=pl.loggers.WandbLogger(id="run"), callbacks=GradWatchCallback(), **settings)
    trainer.fit(Module(), torch.utils.data.DataLoader(torch.randn(32, 4), 8))
    wandb.finish()
    run = Offline("run")
    assert list(run.curve("loss", "_step")) == [0, 1, 2, 3] and run.summary["gradwatch/verdict"] == "healthy"
    assert run.curve("gradwatch/coverage", "gradwatch/step")[0] == 1
