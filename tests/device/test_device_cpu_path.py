"""The `cpu` path: what only it finds."""

import pytest
import rig
import torch
from rig import DEVICE, Job, batch, causes, loss_fn, network
from torch import nn

import gradwatch
from gradwatch._core import memory
from gradwatch._torch.aten import judge

MIB = 2**20


def wide_job():
    model = nn.Sequential(nn.Linear(8, 256), nn.Tanh(), nn.Linear(256, 256), nn.Softplus(), nn.Linear(256, 4))
    return model.to(DEVICE), loss_fn, (torch.randn(4096, 8).to(DEVICE), torch.randint(4, (4096,)).to(DEVICE))


@pytest.mark.parametrize("scope", ["step", "operators"])
def test_a_kernel_that_is_wrong_in_every_precision_is_named(scope):
    with rig.wrong_tanh():
        alerts = Job().run(1, scope=scope).watch.alerts
    assert causes(alerts) == {("tanh", "scale")}
    assert ("cpu" if rig.has_float64() else "float64") in {alert.path for alert in alerts}


def test_an_output_that_is_wrong_in_every_precision_is_named():
    with rig.kernel("softplus", lambda x, *_: x.exp().log1p() + 0.5):  # its backward pass reads only the input
        alerts = gradwatch.check(network(nn.Softplus()), loss_fn, batch()).alerts
    assert {alert.operation for alert in alerts} == {"softplus"}


@pytest.mark.simulated
def test_a_kernel_inside_an_operator_with_dropout_is_named():
    with rig.kernel("sigmoid_backward", lambda gradient, y: gradient * y * (1 - y) * 1.5):
        alerts = gradwatch.check(network(rig.Recurrent(16, 16, 2, dropout=0.2)), loss_fn, batch()).alerts
    assert {alert.operation for alert in alerts} == {"lstm"}


def test_the_first_check_of_a_large_step_reaches_every_kind_of_operator():
    names = "sin", "cos", "tanh", "sigmoid", "erf", "atan", "asinh", "exp", "sqrt", "log1p", "square", "sinh", "neg"
    model = nn.Sequential(nn.Linear(8, 64), *(rig.Apply(getattr(torch, name)) for name in names), nn.Linear(64, 4))
    with rig.kernel("tanh_backward", lambda gradient, y: -gradient * (1 - y * y)):
        job = Job(model.to(DEVICE))
        with job.watched(scope="step", paths=["cpu"]) as watch:
            job.step(wide_job()[2])
    assert causes(watch.alerts) == {("tanh", "sign_flip")}


@pytest.mark.simulated
@pytest.mark.parametrize("scope", ["step", "operators"])
def test_a_large_product_that_is_wrong_in_every_precision_is_named(scope):
    def product(left, right):
        return 1.2 * torch.mm(*map(torch.ops.simulated.host_alias, (left, right))).to(DEVICE)

    with rig.kernel("mm", product):
        assert {alert.operation for alert in gradwatch.check(*wide_job(), scope=scope).alerts} == {"linear"}


def test_a_fault_that_only_it_finds_is_reported_at_every_check():
    with rig.wrong_tanh():
        assert {alert.step for alert in Job().run(3, every_n_steps=1).watch.alerts} == {0, 1, 2}


@pytest.mark.on("cuda", "sim")
def test_it_says_what_is_too_large_for_it(monkeypatch):
    monkeypatch.setattr(judge, "LARGEST_FOR_CPU", 100)
    watch = Job().run(1, scope="operators").watch
    assert [notice for notice in watch.notices if "not at this size" in notice]


def test_a_containers_limit_counts(tmp_path, monkeypatch):
    for name, text in {"max": 100 * MIB, "current": 90 * MIB, "stat": f"inactive_file {5 * MIB}"}.items():
        (tmp_path / f"memory.{name}").write_text(str(text))
    monkeypatch.setattr(memory, "_CGROUPS", [(tmp_path, "memory.max", "memory.current", "inactive_file")])
    assert rig.devices.free_bytes(torch.device("cpu")) == 15 * MIB
