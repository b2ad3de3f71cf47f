"""The `cpu` path: what only it finds, and what it may cost."""

import threading
from types import SimpleNamespace

import pytest
import rig
import torch
from rig import DEVICE, Job, batch, causes, loss_fn, network
from torch import nn

import gradwatch
from gradwatch._core import memory
from gradwatch._torch.checks import cpu

MIB = 2**20


@pytest.fixture
def screened(monkeypatch):
    """Each call that the path recomputes: on which thread, and from which tensors."""
    seen, screen = [], cpu._screen

    def spy(task):
        call = task.call
        tensors = [*call.inputs, *call.incoming.values(), *task.observed.values()]
        seen.append(SimpleNamespace(thread=threading.current_thread(), tensors=tensors, name=call.node.operator.name))
        return screen(task)

    monkeypatch.setattr(cpu, "_screen", spy)
    return seen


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
def test_an_operator_with_dropout_inside_is_checked_without_it():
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


def test_it_takes_some_rows_to_the_host_and_works_on_another_thread(screened):
    assert not gradwatch.check(*wide_job(), paths=["cpu"]).alerts
    assert {"linear", "tanh", "softplus", "cross_entropy"} <= {each.name for each in screened}
    assert threading.current_thread() not in {each.thread for each in screened}
    tensors = [tensor for each in screened for tensor in each.tensors]
    assert all(tensor.is_cpu for tensor in tensors)
    assert max(map(torch.numel, tensors)) <= 4096 * 256 / 8


def test_training_goes_on_while_it_works(monkeypatch):
    may_finish, screen_all = threading.Event(), cpu._screen_all
    monkeypatch.setattr(cpu, "_screen_all", lambda *job: may_finish.wait(120) and screen_all(*job))
    job = Job()
    with rig.wrong_tanh(), job.watched(paths=["cpu"], every_n_steps=1) as watch:
        for _ in range(5):
            job.step()
        assert not watch.alerts
        may_finish.set()
    assert {alert.step for alert in watch.alerts} == set(range(cpu.MOST_PENDING))


def test_it_starts_no_job_that_the_budget_has_not_earned(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(cpu, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    allowance, options = cpu._Allowance(), gradwatch._core.options.Options(budget=0.01)
    assert allowance.for_next_job(options)
    allowance.spent, clock.now = 8.0, 250.0  # five seconds are free
    assert not allowance.for_next_job(options)
    clock.now = 350.0
    assert allowance.for_next_job(options)


def test_a_job_stops_when_its_time_is_up(screened, monkeypatch):
    monkeypatch.setattr(cpu, "time", SimpleNamespace(perf_counter=lambda: 4.0 * len(screened)))
    Job().run(1, paths=["cpu"])
    assert len(screened) == 2
    screened.clear()
    Job().run(1, paths=["cpu"], every_n_steps=1)  # whatever it costs
    assert len(screened) == 4
    screened.clear()
    gradwatch.check(network(), loss_fn, batch(), paths=["cpu"])
    assert len(screened) == 4


def test_it_takes_smaller_samples_when_the_host_is_short_of_memory(screened, monkeypatch):
    monkeypatch.setattr(memory, "free_host_bytes", lambda: 8 * MIB)
    gradwatch.check(*wide_job(), paths=["cpu"], scope="step")
    assert 0 < sum(tensor.nbytes for each in screened for tensor in each.tensors) <= MIB + MIB // 2


def test_it_says_what_the_hosts_memory_cannot_hold(monkeypatch):
    monkeypatch.setattr(memory, "free_host_bytes", lambda: 2**10)
    watch = Job().run(1, paths=["cpu"], scope="step").watch
    assert [notice for notice in watch.notices if "host's free memory" in notice]


def test_a_containers_limit_counts(tmp_path, monkeypatch):
    for name, text in {"max": 100 * MIB, "current": 90 * MIB, "stat": f"inactive_file {5 * MIB}"}.items():
        (tmp_path / f"memory.{name}").write_text(str(text))
    monkeypatch.setattr(memory, "_CGROUPS", [(tmp_path, "memory.max", "memory.current", "inactive_file")])
    assert rig.devices.free_bytes(torch.device("cpu")) == 15 * MIB
