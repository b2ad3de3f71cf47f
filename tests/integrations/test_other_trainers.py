"""Hugging Face's Trainer, Accelerate and Fabric."""

import json
import math

import logs
import pytest
import torch
import transformers
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from gradwatch.integrations.transformers import GradWatchCallback
from lightning.fabric import Fabric
from torch_cases import Net, assert_same_state, found, in_stem, net_batches, net_loss, plant

import gradwatch

pytestmark = pytest.mark.filterwarnings("ignore")
WRONG = {"transformer.wpe.weight"}


@pytest.fixture(autouse=True)
def _forget_accelerate():
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


def hugging_face(directory, *callbacks, factor=1.0, start=2, resume=None, **arguments):
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=50, n_positions=12, n_embd=16, n_layer=1, n_head=2)
    model, tokens = transformers.GPT2LMHeadModel(config), torch.randint(50, (48, 12))
    plant(model.transformer.wpe, lambda gradient: gradient * (factor if trainer.state.global_step == start else 1))
    defaults = {"max_steps": 4, "per_device_train_batch_size": 4, "save_strategy": "no", "report_to": []}
    settings = transformers.TrainingArguments(directory, use_cpu=True, disable_tqdm=True, **{**defaults, **arguments})
    data = [{"input_ids": row, "labels": row} for row in tokens]
    trainer = transformers.Trainer(model, settings, train_dataset=data, callbacks=list(callbacks))
    trainer.train(resume)
    return trainer


@pytest.mark.parametrize("scope", ["auto", "operators"])
@pytest.mark.parametrize(
    "arguments", [{}, {"bf16": True}, {"gradient_accumulation_steps": 2, "gradient_checkpointing": True}]
)
def test_the_trainer_is_unchanged_and_a_fault_is_found(tmp_path, arguments, scope):
    callback = GradWatchCallback(every_n_steps=2, scope=scope)
    bare = hugging_face(tmp_path / "bare", factor=-1, **arguments)
    watched = hugging_face(tmp_path / "watched", callback, factor=-1, **arguments)
    assert_same_state(bare.model, watched.model)
    assert bare.state.log_history[-1]["train_loss"] == watched.state.log_history[-1]["train_loss"]
    assert found(callback.alerts) == {(2, "sign_flip", name) for name in WRONG} and not callback.notices
    assert list(logs.scalars(tmp_path / "watched")["gradwatch/coverage"]) == [0, 2]
    assert not watched.model._forward_hooks


def test_the_trainer_skips_stops_and_raises_before_the_update(tmp_path):
    for action, steps in (("skip", 4), ("stop", 3)):
        callback = GradWatchCallback(every_n_steps=100, on_alert=action)
        trainer = hugging_face(tmp_path, callback, factor=math.nan)
        assert trainer.state.global_step == steps and found(callback.alerts) == {(2, "nonfinite", *WRONG)}
        assert all(parameter.isfinite().all() for parameter in trainer.model.parameters())
    with pytest.raises(gradwatch.GradientError):
        hugging_face(tmp_path, GradWatchCallback(on_alert="raise"), factor=math.nan)


def test_the_trainer_resumes_with_its_alerts(tmp_path):
    first, second = GradWatchCallback(every_n_steps=2), GradWatchCallback(every_n_steps=2)
    hugging_face(tmp_path, first, factor=-1, save_strategy="steps", save_steps=3)
    stored = json.loads((tmp_path / "checkpoint-3" / "trainer_state.json").read_text())
    assert stored["stateful_callbacks"]["gradwatch"]["attributes"]["version"] == 1
    hugging_face(tmp_path, second, factor=0, start=3, resume=tmp_path / "checkpoint-3")
    assert second.alerts[:1] == first.alerts and found(second.alerts[1:]) == {(3, "zero", *WRONG)}
    assert hugging_face(tmp_path, resume=tmp_path / "checkpoint-3").state.global_step == 4


def forward_of(watch, model, through_watch):
    return (lambda batch: watch.forward(net_loss, batch)) if through_watch else (lambda batch: net_loss(model, batch))


@pytest.mark.parametrize("through_watch", [True, False])
@pytest.mark.parametrize("precision", ["no", "bf16"])
def test_accelerate(precision, through_watch):
    def train(watched):
        accelerator = Accelerator(cpu=True, mixed_precision=precision, gradient_accumulation_steps=2)
        model, optimizer = accelerator.prepare(model := Net(), torch.optim.AdamW(model.parameters(), 0.01))
        watch = gradwatch.watch(model, optimizer, every_n_steps=2) if watched else None
        for batch in net_batches(8, {4: -1, 5: -1}):
            with accelerator.accumulate(model):
                accelerator.backward(forward_of(watch, model, watched and through_watch)(batch))
                optimizer.step()
                optimizer.zero_grad()
        return model, watch

    (bare, _), (model, watch) = train(False), train(True)
    watch.close()
    assert_same_state(bare, model)
    assert found(watch.alerts) == in_stem(2, "sign_flip") and not watch.notices


@pytest.mark.parametrize("through_watch", [True, False])
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_fabric(precision, through_watch):
    def train(watched):
        fabric = Fabric(accelerator="cpu", precision=precision)
        model, optimizer = fabric.setup(model := Net(), torch.optim.AdamW(model.parameters(), 0.01))
        watch = gradwatch.watch(model, optimizer, every_n_steps=2) if watched else None
        for batch in net_batches(4, {2: -1}):
            fabric.backward(forward_of(watch, model, watched and through_watch)(batch))
            fabric.clip_gradients(model, optimizer, max_norm=0.1)
            optimizer.step()
            optimizer.zero_grad()
        return model, watch

    (bare, _), (model, watch) = train(False), train(True)
    watch.close()
    assert_same_state(bare, model)
    assert found(watch.alerts) == in_stem(2, "sign_flip") and not watch.notices
