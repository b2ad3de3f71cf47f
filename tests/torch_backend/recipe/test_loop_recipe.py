"""`train_mode`, `schedule`, `resume` and `repeated_data`, each beside what looks like it and is meant."""

import copy
import json
from functools import partial

import lightning.pytorch as pl
import pytest
import torch
import torch.nn.functional as F
from gradwatch.integrations.lightning import GradWatchCallback
from recipes import Applied, examined, suspicions
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

import gradwatch
from gradwatch._reporting.run_log import RunLog

DATA = torch.randn(80, 8, 6, generator=torch.Generator().manual_seed(0))


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 8, bias=False), nn.BatchNorm1d(8), nn.Dropout(0.1), nn.Linear(8, 6))


def step(model, optimizer, x):
    optimizer.zero_grad()
    F.mse_loss(model(x), x.sin()).backward()
    optimizer.step()


def run(model, after_step, steps=12, scheduler=None):
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    scheduler = scheduler and scheduler(optimizer)
    with gradwatch.watch(model, optimizer, every_n_steps=100) as watch:
        for index, x in enumerate(DATA[:steps]):
            step(model, optimizer, x)
            after_step(index, scheduler or model)
    return suspicions(watch)


def test_a_validation_that_leaves_eval_mode_on():
    message = run(network(), lambda index, model: model.train(index < 4))["train_mode"]
    assert message.startswith("1, 2 trained in train mode until step 4")


class Functional(nn.Linear):
    def forward(self, x):
        return F.dropout(super().forward(x), 0.1, self.training)


def test_dropout_as_a_function():
    assert "train_mode" in run(Functional(6, 6), lambda index, model: model.train(index < 4))


def freeze_a_part(index, model):
    if index == 4:
        model[0].eval().requires_grad_(False)


@pytest.mark.parametrize(
    ("model", "after_step"),
    [
        (lambda: network().eval(), lambda index, model: None),
        (network, lambda index, model: model[1].train(index < 4)),
        (network, lambda index, model: model.train(index % 2 == 0)),
        (lambda: nn.Sequential(network(), nn.Linear(6, 6)), freeze_a_part),
        (lambda: nn.Sequential(nn.Linear(6, 6), nn.Dropout(0)), lambda index, model: model.eval()),
        (lambda: Applied(lambda inner, x: inner(x), nn.Linear(6, 6)), lambda index, model: model.eval()),
    ],
    ids=["always", "frozen statistics", "in turns", "a frozen part", "a rate of zero", "no mode"],
)
def test_eval_mode_that_is_meant(model, after_step):
    assert not run(model(), after_step)


def every(updates):
    return lambda index, scheduler: (index + 1) % updates or scheduler.step()


def one_cycle(length):
    return partial(lr_scheduler.OneCycleLR, max_lr=0.01, total_steps=length)


def cosine(length):
    return partial(lr_scheduler.CosineAnnealingLR, T_max=length)


def linear(length):
    def factor(position, *, num_training_steps):
        return max(0.0, 1 - position / num_training_steps)

    return partial(lr_scheduler.LambdaLR, lr_lambda=partial(factor, num_training_steps=length))


def warm_cosine(optimizer):
    parts = [lr_scheduler.LinearLR(optimizer, total_iters=5), cosine(55)(optimizer)]
    return lr_scheduler.SequentialLR(optimizer, parts, [5])


@pytest.mark.parametrize(
    ("scheduler", "updates", "words"),
    [
        (one_cycle(6000), 20, "moves once in 20 updates"),
        (cosine(60), 20, "is at its step 3 after 60 updates"),
        (one_cycle(60), 1000, "is at its step 0 after 60 updates"),
        (cosine(3), 1, "rising again"),
        (linear(15), 1, "a learning rate of zero"),
    ],
)
def test_a_schedule_in_the_wrong_unit(scheduler, updates, words):
    assert words in run(network(), every(updates), 60, scheduler)["schedule"]


@pytest.mark.parametrize(
    ("scheduler", "updates"),
    [
        *[(kind(length), 1) for kind in (one_cycle, cosine, linear) for length in (60, 6000)],
        *[(one_cycle(3), 20), (cosine(3), 20), (cosine(100), 20), (linear(200), 4), (warm_cosine, 1)],
        (partial(lr_scheduler.CosineAnnealingWarmRestarts, T_0=7), 1),
    ],
)
def test_a_schedule_that_fits(scheduler, updates):
    assert not run(network(), every(updates), 60, scheduler)


def warm_up(optimizer):
    return lr_scheduler.LambdaLR(optimizer, lambda position: min((position + 1) / 8, 1))


def job(batches, restore=None, scheduler=warm_up):
    model = network()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler(optimizer)}
    with gradwatch.watch(model, optimizer, every_n_steps=100) as parts["watch"]:
        if restore:
            restore(parts)
        for x in batches:
            step(model, optimizer, x.to(model[0].weight.dtype))
            parts["scheduler"].step()
        saved = copy.deepcopy({name: part.state_dict() for name, part in parts.items()})
    saved["watch"] = json.loads(json.dumps(saved["watch"], allow_nan=False))
    return saved, parts["watch"]


EVERYTHING = ("model", "optimizer", "scheduler", "watch")


def resumed(names=EVERYTHING, edit=None, then=None, before=DATA[:12], after=DATA[12:18], **options):
    saved, _ = job(before, **options)
    if edit:
        edit(saved)

    def restore(parts):
        for name in names:
            parts[name].load_state_dict(saved[name], **{"strict": False} if name == "model" else {})
        if then:
            then(parts)

    return suspicions(job(after, restore, **options)[1])


@pytest.mark.parametrize("names", [EVERYTHING, EVERYTHING[::-1]])
def test_a_whole_resume_in_any_order(names):
    assert not resumed(names)
    assert examined()["resume"] == examined()["repeated_data"] == ""


def swap_moments(saved):
    state = saved["optimizer"]["state"]
    state[1], state[2] = state[2], state[1]


LOSSES = {
    "1 of 5 weights are not those that were saved: 3.bias": {"edit": lambda saved: saved["model"].pop("3.bias")},
    "1 of 3 buffers": {"edit": lambda saved: saved["model"].pop("1.running_var"), "names": EVERYTHING[::-1]},
    "AdamW has no state for 0.weight": {"names": ("model", "scheduler", "watch")},
    "2 of 5 parameters' optimizer states": {"edit": swap_moments},
    "LambdaLR is at its step 1, though it was at 12": {"names": ("model", "optimizer", "watch")},
    "CosineAnnealingLR is at its step 0": {"names": ("model", "optimizer", "watch"), "scheduler": cosine(99)},
    "as it was when the run began": {"then": lambda parts: parts["optimizer"].param_groups[0].update(lr=0.01 / 8)},
}


@pytest.mark.parametrize("words", LOSSES)
def test_what_did_not_come_back_is_named(words):
    found = resumed(**LOSSES[words])
    assert set(found) == {"resume"} and words in found["resume"]


def stored_in(dtype, saved):
    saved["model"] = {name: each.to(dtype) if each.dim() else each for name, each in saved["model"].items()}


def from_before_fingerprints(saved):
    for key in ("fingerprints", "rates", "batches", "train_mode", "examined"):
        del saved["watch"][key]


@pytest.mark.parametrize(
    "options",
    [
        {"edit": partial(stored_in, torch.bfloat16)},
        {"edit": partial(stored_in, torch.float16)},
        {"edit": from_before_fingerprints, "names": ("watch",)},
        {"then": lambda parts: parts["optimizer"].param_groups[0].update(lr=0.003)},
        {"scheduler": partial(lr_scheduler.StepLR, step_size=12)},
        {"scheduler": partial(lr_scheduler.CosineAnnealingWarmRestarts, T_0=12)},
    ],
    ids=["bfloat16", "float16", "an older state", "a new rate", "a decay just there", "a restart just there"],
)
def test_resumes_that_are_meant(options):
    assert not resumed(**options)


def test_a_weight_that_was_saved_under_another_name_is_not_ruled_out():
    def rename(saved):
        saved["model"]["head.weight"] = saved["model"].pop("3.weight")
        fingerprints = saved["watch"]["fingerprints"]["weights"]
        fingerprints["head.weight"] = fingerprints.pop("3.weight")

    assert not resumed(edit=rename)
    assert examined()["resume"] == "nothing was saved with the name and shape of 3.weight"


def test_a_validation_right_after_the_resume_that_leaves_eval_mode_on():
    assert "until step 11" in resumed(then=lambda parts: parts["model"].eval())["train_mode"]


def test_damaged_fingerprints_cost_only_their_check():
    saved, _ = job(DATA[:2])
    saved["watch"]["fingerprints"]["weights"]["3.bias"] = 7
    _, watch = job(DATA[2:4], lambda parts: parts["watch"].load_state_dict(saved["watch"]))
    assert [notice for notice in watch.notices if "fingerprints was left out" in notice]


@pytest.mark.parametrize("start", [0, 7])
def test_a_resume_that_replays_batches(start):
    message = resumed(after=DATA[start : start + 6])["repeated_data"]
    assert f"at steps 12, 13, 14 as at steps {start}, {start + 1}, {start + 2}" in message


def test_a_loader_that_does_not_feed_the_training_excuses_no_replay():
    idle = DataLoader(DATA[:1], batch_size=None)
    half_read = iter(DataLoader(DATA[:4], batch_size=None))
    next(half_read)
    assert 12 % len(idle) == 12 % len(half_read) == 0
    assert "went back by 12 steps" in resumed(after=DATA[:6])["repeated_data"]


def test_data_that_comes_round_again():
    assert not resumed(before=DATA[:4].repeat(3, 1, 1))
    assert not resumed(before=DATA[:4].repeat(3, 1, 1), after=DATA[:4])
    assert not resumed(after=torch.cat([DATA[12:13], DATA[:5]]))
    loader = DataLoader(DATA[:12], batch_size=None)
    assert not resumed(before=loader, after=loader)


class Lit(pl.LightningModule):
    def __init__(self, resets=False):
        super().__init__()
        self.net = network()
        self.resets = resets

    def on_fit_start(self):
        if self.resets:
            self.net[3].reset_parameters()

    def training_step(self, x):
        return F.mse_loss(self.net(x), x.sin())

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters())
        return [optimizer], [{"scheduler": warm_up(optimizer), "interval": "step"}]


@pytest.mark.parametrize(
    ("steps", "resets", "codes"), [(12, False, set()), (12, True, {"resume"}), (7, False, {"repeated_data"})]
)
def test_lightning_resumes(steps, resets, codes):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    loader = DataLoader(DATA[:12], batch_size=None)
    saving = pl.callbacks.ModelCheckpoint(every_n_train_steps=steps)
    pl.Trainer(max_steps=steps, callbacks=[GradWatchCallback(), saving], **quiet).fit(Lit(), loader)
    callback = GradWatchCallback()
    trainer = pl.Trainer(max_steps=steps + 5, callbacks=[callback], enable_checkpointing=False, **quiet)
    trainer.fit(Lit(resets), loader, ckpt_path=saving.best_model_path)
    assert set(suspicions(callback)) == codes


def test_a_suspicion_on_every_step_does_not_use_up_the_time_for_checks(monkeypatch):
    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    passed = []
    monkeypatch.setattr(RunLog, "suspicion", lambda *_: passed.append(0.2))
    with gradwatch.watch(model, optimizer) as watch:
        schedule = watch._monitor.schedule
        monkeypatch.setattr(schedule, "_clock", lambda: schedule._started + sum(passed))
        monkeypatch.setattr(schedule, "charge", lambda *_: None)
        checked = []
        for _ in range(200):
            passed.append(1.0)
            optimizer.zero_grad()
            (model(torch.randn(8, 4)).square().mean() + torch.inf).backward()
            optimizer.step()
            checked.append(watch.state_dict()["checked_steps"])
    assert 0.2 in passed and checked[-1] > checked[60]
