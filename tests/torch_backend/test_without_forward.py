"""Loops that never call `watch.forward`, and resuming."""

import copy
import io
import math
import pickle
import subprocess
import sys

import logs
import pytest
import torch
from loops import plain, train
from torch import nn
from torch_cases import Net, assert_same_state, found, in_stem, net_batches, net_loss

import gradwatch


def untouched(watch, model, optimizer, batches):
    for batch in batches:
        optimizer.zero_grad()
        net_loss(model, batch).backward()
        optimizer.step()
        with torch.no_grad():
            model(batch[0])


@pytest.mark.parametrize("scope", ["auto", "operators"])
def test_the_models_own_backward_is_checked(scope):
    faults = {2: -1, 5: math.nan}
    bare, _ = train(untouched, faults, steps=5)
    assert_same_state(bare, train(untouched, faults, steps=5, every_n_steps=2, scope=scope)[0])
    _, watch = train(untouched, faults, every_n_steps=2, scope=scope)
    assert found(watch.alerts) == in_stem(2, "sign_flip") | in_stem(5, "nonfinite") and not watch.notices
    assert {alert.operation for alert in watch.alerts if alert.step == 2} == {"Faulty"}
    assert "watch.forward" in watch.alerts[-1].message


class TwoOutputs(Net):
    def forward(self, x, factor):
        logits = super().forward(x, factor)
        return {"penalty": logits.square().mean(), "logits": logits, "unused": logits.exp()}


def test_outputs_that_feed_each_other_are_not_counted_twice():
    def loop(watch, model, optimizer, batches):
        for x, y, factor in batches:
            optimizer.zero_grad()
            result = model(x, factor=float(factor))
            (result["penalty"] + nn.functional.cross_entropy(result["logits"], y)).backward()
            optimizer.step()

    _, watch = train(loop, {4: 2}, model=TwoOutputs(), every_n_steps=2)
    assert found(watch.alerts) == in_stem(4, "scale") and not watch.notices


def test_copies_of_a_watched_model_are_not_watched():
    model = Net()
    with gradwatch.watch(model, torch.optim.SGD(model.parameters(), 0.1)):
        pickled, twin = pickle.dumps(model), copy.deepcopy(model)
    assert b"gradwatch" not in pickled
    torch.testing.assert_close(pickle.loads(pickled).eval()(torch.ones(2, 6)), twin.eval()(torch.ones(2, 6)))
    assert not model._forward_hooks and not model._forward_pre_hooks


def test_a_resumed_loop_keeps_its_step_and_its_alerts(tmp_path):
    _, first = train(faults={4: -1}, every_n_steps=4, log_dir=tmp_path)
    torch.save(first.state_dict(), stored := io.BytesIO())

    def resumed(watch, *arguments):
        watch.load_state_dict(torch.load(io.BytesIO(stored.getvalue()), weights_only=True))
        plain(watch, *arguments)

    _, second = train(resumed, {2: 0}, steps=3, every_n_steps=4, log_dir=tmp_path)
    assert second.alerts[:2] == first.alerts and found(second.alerts[2:]) == in_stem(8, "zero")
    assert list(logs.scalars(tmp_path)["gradwatch/coverage"]) == [0, 4, 6, 8]


def test_an_unchecked_step_calls_no_more_python_for_more_parameters():
    def calls(layers):
        """The fewest of any step, since some steps are traced, and some write the logs."""
        model, steps = nn.Sequential(*(nn.Linear(2, 2) for _ in range(layers))), []
        optimizer = torch.optim.SGD(model.parameters(), 0.0)
        with gradwatch.watch(model, optimizer, every_n_steps=100) as watch:
            for _ in range(16):
                steps.append([])
                sys.setprofile(lambda frame, event, _: steps[-1].append(frame.f_code.co_filename))
                watch.forward(lambda m, b: m(b).sum(), torch.randn(2)).backward()
                optimizer.step()
                sys.setprofile(None)
        return min(sum(filename.startswith(gradwatch.__path__[0]) for filename in step) for step in steps)

    assert calls(2) == calls(20)


def test_the_norm_that_clipping_computes_is_reused(tmp_path, monkeypatch):
    monkeypatch.setattr("gradwatch._torch.capture.norms._norms", None)
    monkeypatch.setattr("gradwatch._torch.capture.norms._small_norms", None)
    model, norms = Net(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with gradwatch.watch(model, optimizer, log_dir=tmp_path) as watch:
        for batch in net_batches(3):
            optimizer.zero_grad()
            watch.forward(net_loss, batch).backward()
            norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.01).item())
            optimizer.step()
    assert list(logs.scalars(tmp_path)["gradwatch/grad_norm"].values()) == pytest.approx(norms) and not watch.notices


def test_an_optimizer_of_another_model_is_a_notice():
    with gradwatch.watch(Net(), torch.optim.SGD(Net().parameters(), 0.1)) as watch:
        assert "none of the model's parameters" in watch.notices[0]


def test_a_watch_that_is_never_closed_finishes_its_checks_at_exit(tmp_path):
    script = """
import gradwatch, torch
model = torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
watch = gradwatch.watch(model, optimizer, scope="operators", log_dir=".")
watch.forward(lambda m, x: torch.expm1(m(x) - 19).sum(), torch.ones(4)).backward()
optimizer.step()
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    assert {line["operation"] for line in logs.alert_lines(tmp_path)} == {"expm1"}
