"""An alert names the operator and the line, and its bundle shows the fault in a fresh process."""

import gc
import math
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch_cases import around, autocast, left_padded_attention, overwriting, plant, regression

import gradwatch
from gradwatch._reporting import bundles

# Runs each script as `python repro.py` would, except that torch is imported only once.
RUNNER = """
import runpy, sys
sys.modules["gradwatch"] = None
for script in sys.argv[1:]:
    print("###")
    runpy.run_path(script, run_name="__main__")
"""


def stale_cast():
    def loss_fn(model, batch):
        prediction = model(batch[0])
        model[1].weight.data.mul_(1.3)
        with torch.no_grad():
            target = model(batch[0])
        model[1].weight.data.div_(1.3)
        return F.mse_loss(prediction, batch[1]) + F.mse_loss(prediction, target)

    model, _, batch = around()
    return model, autocast(loss_fn), batch


def planted():
    case = around(nn.Tanh())
    plant(case[0][1], torch.neg)
    return case


def compiled_pooling():
    model, loss_fn, batch = around(lambda x: F.avg_pool2d(x.view(32, 1, 4, 4), 3, ceil_mode=True).flatten(1).tile(4))
    return torch.compile(model), loss_fn, batch


CAUSES = {
    "scaled_dot_product_attention": lambda: around(left_padded_attention),
    "expm1": lambda: around(lambda x: torch.expm1(x - 18) * 1e7),
    "index_put": lambda: around(overwriting),
    "sqrt": lambda: around(lambda x: torch.where(x > 0, x.sqrt(), x)),
    "autocast": stale_cast,
    "Faulty": planted,
    "torch.compile": compiled_pooling,
}


def test_each_bundle_shows_its_fault_without_gradwatch(tmp_path):
    for operation, build in CAUSES.items():
        alerts = gradwatch.check(*build(), log_dir=tmp_path / f"it's {operation}", repro_bundles="data").alerts
        assert {alert.operation for alert in alerts} == {operation}
    scripts = sorted(tmp_path.rglob("repro.py"))
    for script in scripts:
        assert torch.load(script.with_name("inputs.pt"), weights_only=True)["version"] == 1
    printed = subprocess.run(
        [sys.executable, "-c", RUNNER, *scripts], capture_output=True, text=True, check=True
    ).stdout
    shown = ["WRONG" in part and torch.__version__ in part for part in printed.split("###")[1:]]
    assert shown == [True] * len(CAUSES), printed


def test_the_alert_is_a_finished_report():
    alerts = gradwatch.check(*around(nn.Linear(16, 16), left_padded_attention)).alerts
    line = left_padded_attention.__code__.co_firstlineno + 3
    assert {(alert.module, alert.location) for alert in alerts} == {
        ("2", f"{left_padded_attention.__code__.co_filename}:{line}")
    }
    assert alerts[0].parameter == "1.weight" and "3 more parameters follow from it" in alerts[0].message
    assert "goes away on the native path, not on float64" in alerts[0].message


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Linear(8, 4), nn.Linear(8, 4)
        plant(self.left, torch.neg)

    def forward(self, x):
        return self.left(x) + torch.expm1(self.right(x) - 18) * 1e7


def test_two_causes_are_kept_apart_and_each_can_be_ignored():
    def causes(**options):
        alerts = gradwatch.check(Branches(), regression, around()[2], **options).alerts
        return {(alert.parameter.partition(".")[0], alert.operation) for alert in alerts}

    assert causes() == {("left", "Faulty"), ("right", "expm1")}
    assert causes(ignore="expm1") == causes(ignore=["right.*"]) == {("left", "Faulty")}


@pytest.mark.parametrize(
    ("middle", "spoil_batch", "operation", "origin"),
    [
        (torch.tanh, True, "linear", "came with the batch"),
        (torch.log, False, "log", "forward pass"),
        (lambda x: (x + 200).exp() * 0, False, "mul", "forward pass"),
        (lambda x: (x * 0).sqrt(), False, "sqrt", "backward pass"),
    ],
)
def test_a_nan_is_traced_to_its_origin(middle, spoil_batch, operation, origin):
    model, loss_fn, batch = around(middle)
    batch[0][0, 0] = math.nan if spoil_batch else 0
    alert = gradwatch.check(model, loss_fn, batch).alerts[0]
    assert (alert.kind, alert.operation) == ("nonfinite", operation) and origin in alert.message


def test_bundles_can_be_turned_off_and_are_capped(tmp_path, monkeypatch):
    gradwatch.check(*planted(), log_dir=tmp_path, repro_bundles=False)
    assert not list(tmp_path.iterdir())
    messages = [
        gradwatch.check(*planted(), log_dir=tmp_path).alerts[0].message for _ in range(bundles.MOST_BUNDLES + 1)
    ]
    assert len(list(tmp_path.rglob("repro.py"))) == bundles.MOST_BUNDLES and "no repro bundle" in messages[-1]
    monkeypatch.setattr("gradwatch._torch.localize.bundle.MOST_BYTES", 100)
    assert "over the limit" in gradwatch.check(*planted(), log_dir=tmp_path / "large").alerts[0].message
    assert not list((tmp_path / "large").rglob("*.pt"))


def test_a_check_runs_the_users_code_once_and_never_in_float64():
    (model, _, batch), seen = around(nn.Tanh(), lambda x: torch.expm1(x - 18) * 1e7), []
    report = gradwatch.check(model, lambda m, b: seen.append(m[0].weight.dtype) or regression(m, b), batch)
    assert seen == [torch.float32] and report.alerts and not report.skipped


@pytest.mark.parametrize("scope", ["step", "operators"])
@pytest.mark.parametrize("name", ["healthy", "expm1", "index_put", "sqrt", "Faulty"])
def test_a_check_frees_its_tensors_without_the_garbage_collector(name, scope):
    def tensors():
        return sum(type(each) in (torch.Tensor, nn.Parameter) for each in gc.get_objects())

    case = CAUSES.get(name, around)()
    gradwatch.check(*case, scope=scope)
    gc.collect()
    gc.disable()
    try:
        before = tensors()
        gradwatch.check(*case, scope=scope)
        assert tensors() == before
    finally:
        gc.enable()
