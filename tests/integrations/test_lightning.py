import copy
import csv
import math
import pickle
import subprocess
import sys

import lightning.pytorch
import logs
import pytest
import pytorch_lightning as pl
import torch
import torchmetrics
from gradwatch.integrations.lightning import GradWatchCallback
from pytorch_lightning.cli import LightningCLI
from pytorch_lightning.loggers import CSVLogger, TensorBoardLogger
from pytorch_lightning.plugins import MixedPrecision
from torch import nn
from torch.utils.data import DataLoader
from torch_cases import Faulty, Net, assert_same_state, found, in_stem, net_batches

import gradwatch

pytestmark = pytest.mark.filterwarnings("ignore")


class Classifier(Net, pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)

    def training_step(self, batch, batch_idx):
        x, y, factor = batch
        logits = self(x, float(factor))
        loss = nn.functional.cross_entropy(logits, y) * (1 + self.global_step / 10)
        self.accuracy(logits, y)
        self.log_dict({"loss": loss, "accuracy": self.accuracy}, on_step=True, on_epoch=True)
        if isinstance(self.logger, TensorBoardLogger) or gradwatch.is_replaying():
            for logger in self.loggers:
                logger.experiment.add_scalar("direct", 1 + gradwatch.is_replaying(), self.global_step)
        return {"loss": loss, "logits": logits}

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.01)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 2), "interval": "step"}]


class Fused(Classifier):
    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.01, fused=True)


class Closure(Classifier):
    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters(), 0.1, max_iter=3)


class Thawing(Classifier):
    def on_train_batch_start(self, batch, batch_idx):
        self.stem.requires_grad_(batch_idx >= 1)
        self.body[3].requires_grad_(batch_idx < 4)


class Pausing(Classifier):
    def training_step(self, batch, batch_idx):
        return None if batch_idx == 1 else super().training_step(batch, batch_idx)


class Adversarial(pl.LightningModule):
    """The generator's loss goes through the critic as the first optimizer has just left it."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.automatic_optimization = False
        self.stem, self.critic = nn.Linear(4, 6), nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 1))

    def training_step(self, batch, batch_idx):
        real, _, factor = batch
        for_critic, for_stem = self.optimizers()
        fake = Faulty.apply(self.stem(torch.randn(24, 4)), lambda gradient: gradient * float(factor))
        loss = (self.critic(fake.detach()) - self.critic(real)).sigmoid().mean()
        for_critic.zero_grad()
        self.manual_backward(loss)
        self.clip_gradients(for_critic, 0.05, "norm")
        for_critic.step()
        self.toggle_optimizer(for_stem)
        loss = -self.critic(fake).sigmoid().mean() * (1 + self.global_step)
        for_stem.zero_grad()
        self.manual_backward(loss)
        for_stem.step()
        self.untoggle_optimizer(for_stem)
        self.lr_schedulers().step()
        self.log("loss", loss)

    def configure_optimizers(self):
        optimizers = [torch.optim.Adam(part.parameters(), 0.1) for part in (self.critic, self.stem)]
        return optimizers, [torch.optim.lr_scheduler.StepLR(optimizers[0], 2)]


class ManualClosure(Classifier):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        def closure():
            self.optimizers().zero_grad()
            self.manual_backward(Classifier.training_step(self, batch, batch_idx)["loss"])

        self.optimizers().step(closure=closure)


def scaling(start=256.0):
    return {"plugins": [MixedPrecision("16-mixed", "cpu", torch.GradScaler("cpu", init_scale=start))]}


def fit(directory, *callbacks, module=Classifier, faults=None, package=pl, resume=None, batches=7, **options):
    model = module()
    quiet = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
    defaults = {"accelerator": "cpu", "max_epochs": 1, "log_every_n_steps": 1, "default_root_dir": directory}
    defaults["logger"] = package.loggers.TensorBoardLogger(directory)
    trainer = package.Trainer(callbacks=list(callbacks), **{**quiet, **defaults, **copy.deepcopy(options)})
    trainer.fit(model, DataLoader(net_batches(batches, faults), batch_size=None), ckpt_path=resume)
    return model


SETUPS = {
    **{name: {"precision": name} for name in ("32-true", "bf16-mixed", "bf16-true", "64-true")},
    "16-mixed": scaling(),
    "fused": {"module": Fused},
    "fused 16-mixed": {"module": Fused, **scaling()},
    "clipping": {"gradient_clip_val": 0.01},
    "closure": {"module": Closure},
    "thawing": {"module": Thawing},
    "pausing": {"module": Pausing},
    "manual": {"module": Adversarial},
    "manual bf16-mixed": {"module": Adversarial, "precision": "bf16-mixed"},
    "manual 16-mixed": {"module": Adversarial, **scaling()},
    "manual closure": {"module": ManualClosure},
}


def expected_codes(options):
    if options.get("module") is Adversarial and "plugins" in options:
        return {"clipping"}  # with manual optimization, Lightning's clip_gradients does not unscale
    return (
        {"lost_update"}
        if options.get("precision") == "bf16-true"
        else {"unchecked"}
        if options.get("module") is Closure
        else set()
    )


def own_curves(directory):
    return {tag: points for tag, points in logs.scalars(directory).items() if not tag.startswith("gradwatch/")}


@pytest.mark.parametrize("options", [*SETUPS.values(), {"accumulate_grad_batches": 3}], ids=[*SETUPS, "accumulation"])
def test_training_is_checked_and_unchanged(tmp_path, options):
    callback = GradWatchCallback(every_n_steps=2)
    assert_same_state(fit(tmp_path / "bare", **options), fit(tmp_path / "watched", callback, **options))
    assert own_curves(tmp_path / "bare") == own_curves(tmp_path / "watched") != {}
    assert not callback.alerts and {notice.code for notice in callback.notices} - {"precision_loss"} == expected_codes(
        options
    )
    coverage = logs.scalars(tmp_path / "watched" / "lightning_logs" / "version_0" / "gradwatch")["gradwatch/coverage"]
    assert coverage == dict.fromkeys([0, 2] if "accumulate_grad_batches" in options else [0, 2, 4, 6], 1)


@pytest.mark.parametrize("name", [name for name in SETUPS if name != "64-true"])
def test_a_fault_is_found(tmp_path, name):
    callback = GradWatchCallback(every_n_steps=2)
    fit(tmp_path, callback, faults={3: 1.2, 4: 1.2}, **SETUPS[name])
    assert found(callback.alerts) == in_stem(4, "scale")


@pytest.mark.parametrize("name", ["32-true", "clipping", "fused", "closure", "manual", "manual closure"])
def test_a_nan_between_checks_is_skipped(tmp_path, name):
    callback = GradWatchCallback(every_n_steps=100, on_alert="skip")
    model = fit(tmp_path, callback, faults={3: math.nan}, **SETUPS[name])
    assert found(callback.alerts) == in_stem(3, "nonfinite")
    assert all(parameter.isfinite().all() for parameter in model.parameters())


def test_skip_under_a_fused_optimizer_with_loss_scaling(tmp_path):
    options = SETUPS["fused 16-mixed"]
    skipped = fit(tmp_path, GradWatchCallback(every_n_steps=2, on_alert="skip"), faults={6: -1}, **options)
    assert all(map(torch.equal, skipped.parameters(), fit(tmp_path, batches=6, **options).parameters()))


def test_a_fault_in_the_short_last_window(tmp_path):
    callback = GradWatchCallback(every_n_steps=1)
    fit(tmp_path, callback, faults={6: -1}, accumulate_grad_batches=3)
    assert found(callback.alerts) == in_stem(2, "sign_flip")


@pytest.mark.parametrize("module", [Classifier, Fused])
def test_overflows_are_no_alerts(tmp_path, module):
    callback = GradWatchCallback(every_n_steps=100)
    fit(tmp_path, callback, module=module, **scaling(2.0**20))
    curves = logs.scalars(tmp_path)
    assert curves["gradwatch/nonfinite"][0] > 0 and not callback.alerts
    assert len(curves["gradwatch/coverage"]) == 1 and max(curves["gradwatch/grad_norm"].values()) < 10


def test_stop_drops_the_update_and_ends_the_run(tmp_path):
    stopped = fit(tmp_path, GradWatchCallback(every_n_steps=1, on_alert="stop"), faults={3: -1})
    assert all(map(torch.equal, stopped.parameters(), fit(tmp_path, batches=3).parameters()))


def test_raise_leaves_no_hook_behind(tmp_path):
    original = torch.autograd._engine_run_backward
    with pytest.raises(gradwatch.GradientError):
        fit(tmp_path, GradWatchCallback(on_alert="raise"), faults={0: -1})
    assert torch.autograd._engine_run_backward is original


def test_the_first_step_after_a_resume_is_checked(tmp_path):
    fit(tmp_path).trainer.save_checkpoint(tmp_path / "last.ckpt")
    options = {"resume": tmp_path / "last.ckpt", "max_epochs": 2}
    resumed = fit(tmp_path / "watched", GradWatchCallback(every_n_steps=5), **options)
    assert_same_state(resumed, fit(tmp_path / "bare", **options))
    assert list(logs.scalars(tmp_path / "watched")["gradwatch/coverage"]) == [7, 10]


@pytest.mark.parametrize("logger", [False, CSVLogger("csv")])
def test_without_a_tensorboard_logger_it_writes_under_runs(tmp_path, logger):
    callback = GradWatchCallback()
    fit(tmp_path, callback, logger=logger)
    assert logs.scalars(tmp_path / "runs")["gradwatch/coverage"][0] == 1 and not callback.notices


def test_the_lightning_package(tmp_path):
    class Module(Net, lightning.pytorch.LightningModule):
        configure_optimizers = Fused.configure_optimizers

        def training_step(self, batch):
            loss = nn.functional.cross_entropy(self(batch[0], float(batch[2])), batch[1])
            self.log("loss", loss)
            return loss

    callback = GradWatchCallback(every_n_steps=2)
    fit(tmp_path, callback, module=Module, package=lightning.pytorch, faults={2: 0})
    assert found(callback.alerts) == in_stem(2, "zero")
    assert set(logs.texts(tmp_path / "lightning_logs")) == {2}


def test_a_compiled_module(tmp_path):
    class Module(pl.LightningModule):
        configure_optimizers = Fused.configure_optimizers

        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.net = nn.Sequential(nn.Linear(6, 8), nn.GELU(), nn.Linear(8, 3))

        def training_step(self, batch):
            loss = nn.functional.cross_entropy(self.net(batch[0]), batch[1])
            self.note(loss)
            return loss

        @torch.compiler.disable  # Dynamo cannot trace `log`
        def note(self, loss):
            self.log("loss", loss)

    def run(*callbacks):
        torch.compiler.reset()
        graphs = []

        def counting(graph, inputs):
            graphs.append(graph)
            return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

        return fit(tmp_path, *callbacks, module=lambda: torch.compile(Module(), backend=counting)), len(graphs)

    callback = GradWatchCallback(every_n_steps=2)
    (bare, bare_graphs), (watched, graphs) = run(), run(callback)
    assert_same_state(bare, watched)
    assert (graphs, callback.alerts, callback.notices) == (bare_graphs, [], [])


def test_bad_options_are_refused_before_the_first_step(tmp_path):
    with pytest.raises(ValueError, match="float64, cpu, native"):
        GradWatchCallback(paths=["float128"])
    with pytest.raises(ValueError, match=r"stem\.weight"):
        fit(tmp_path, GradWatchCallback(params="encoder.*"))


def test_the_model_and_the_callback_can_be_pickled_during_training(tmp_path):
    callback, copies = GradWatchCallback(every_n_steps=1), []
    saver = pl.callbacks.LambdaCallback(on_after_backward=lambda _, m: copies.append(pickle.dumps((m, callback))))
    fit(tmp_path, callback, saver, batches=2)
    assert [type(each) for each in pickle.loads(copies[-1])] == [Classifier, GradWatchCallback]


def test_alert_history_travels_in_a_checkpoint_that_needs_no_gradwatch(tmp_path):
    first, second = GradWatchCallback(every_n_steps=3), GradWatchCallback(every_n_steps=3)
    saver = pl.callbacks.ModelCheckpoint(tmp_path, "last")
    fit(tmp_path, first, saver, faults={3: -1}, enable_checkpointing=True)
    loading = "import sys, torch; sys.modules['gradwatch'] = None; torch.load(sys.argv[1], weights_only=True)"
    subprocess.run([sys.executable, "-c", loading, tmp_path / "last.ckpt"], check=True)
    fit(tmp_path, second, faults={2: 0}, resume=tmp_path / "last.ckpt", max_epochs=2)
    assert second.alerts[:2] == first.alerts and found(second.alerts[2:]) == in_stem(9, "zero")


@pytest.mark.parametrize("name", ["32-true", "bf16-mixed", "clipping", "manual", "closure"])
def test_operator_scope(tmp_path, name):
    callback, options = GradWatchCallback(every_n_steps=4, scope="operators"), {"faults": {4: -1}, **SETUPS[name]}
    assert_same_state(fit(tmp_path, **options), fit(tmp_path, callback, **options))
    assert found(callback.alerts) == in_stem(4, "sign_flip")
    assert {notice.code for notice in callback.notices} <= expected_codes(options)


def test_scalars_reach_the_other_loggers(tmp_path):
    fit(tmp_path, GradWatchCallback(every_n_steps=3), logger=CSVLogger(tmp_path))
    with next(tmp_path.rglob("metrics.csv")).open() as file:
        steps = [row["step"] for row in csv.DictReader(file) if row["gradwatch/excess/update"]]
    assert steps == ["0", "3", "6"]


def test_it_is_configured_from_yaml(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py"])
    (tmp_path / "config.yaml").write_text("""
trainer:
  max_epochs: 1
  callbacks:
    - class_path: gradwatch.integrations.lightning.GradWatchCallback
      init_args:
        every_n_steps: 2
        params: ["stem.w*"]
        paths: [float64]
        on_alert: {nonfinite: raise, sign_flip: skip}
""")
    cli = LightningCLI(Classifier, run=False, args=["--config", "config.yaml"])
    cli.trainer.fit(cli.model, DataLoader(net_batches(3, {2: -1}), batch_size=None))
    (callback,) = (each for each in cli.trainer.callbacks if isinstance(each, GradWatchCallback))
    assert found(callback.alerts) == {(2, "sign_flip", "stem.weight")}


def test_a_callback_whose_hook_gathers_statistics_counts_each_step_once(tmp_path):
    class Counting(pl.Callback):
        calls = 0

        def on_train_start(self, trainer, module):
            module.stem.register_forward_hook(self.count)

        def count(self, module, inputs, output):
            self.calls += 1
            self.last = output.detach()

    fit(tmp_path, GradWatchCallback(every_n_steps=2), counting := Counting())
    assert counting.calls == 7 and counting.last.dtype == torch.float32
